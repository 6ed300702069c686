from __future__ import annotations

from typing import Any

import click

import dotgrad
from dotgrad.cli.options import (
    INPUT,
    control_options,
    controls_in,
    deliver,
    from_option,
    level_option,
    output_options,
    style_options,
)
from dotgrad.cli.running import sources, with_run
from dotgrad.model.hierarchy import Level
from dotgrad.writers.html.templates import overriding_files


@with_run
@click.command("report")
@click.argument("source", metavar="IN", type=INPUT)
@click.argument("after", type=INPUT, required=False)
@click.option("--title", metavar="TEXT", help="The heading (default: the name of the file).")
@click.option("--fragment", is_flag=True, help="Write a piece to paste into another page.")
@click.option(
    "--templates",
    type=click.Path(exists=True, file_okay=False),
    metavar="DIR",
    help="Prefer the templates in this folder to the built-in ones.",
)
@control_options
@level_option
@from_option
@style_options()
@output_options(["html", "svg", "png", "pdf"])
def command(
    source: str,
    after: str | None,
    title: str | None,
    level: Level,
    input_format: str | None,
    **output: Any,
) -> None:
    """Write one self-contained, interactive HTML page. Two inputs give the page of their diff.

    \b
    Examples:
      dotgrad report model.dot -o report.html
      dotgrad report before.dot after.dot -o changes.html
      dotgrad report model.dot --fragment -o piece.html
    """
    first, second = sources(source, after) if after else (sources(source)[0], None)
    result = dotgrad.report(
        first, second, format=input_format, title=title, level=level, **controls_in(output)
    )
    inputs = [*filter(None, [source, after]), *overriding_files(output["templates"])]
    deliver(result, default="html", inputs=inputs, **output)
