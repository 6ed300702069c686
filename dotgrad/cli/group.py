from __future__ import annotations

from typing import Any

import click

import dotgrad
from dotgrad.cli.options import (
    INPUT,
    deliver,
    from_option,
    level_option,
    output_options,
    style_options,
)
from dotgrad.cli.running import sources, with_run
from dotgrad.model.hierarchy import Level


@with_run
@click.command("group")
@click.argument("source", metavar="IN", type=INPUT)
@click.option(
    "--depth",
    type=click.IntRange(min=1),
    metavar="N",
    help="Levels of modules (default: as many as fit on a page; in JSON, all).",
)
@click.option("--collapse", is_flag=True, help="Also fold repeated blocks.")
@level_option
@from_option
@style_options()
@output_options()
def command(
    source: str,
    depth: int | None,
    collapse: bool,
    level: Level,
    input_format: str | None,
    **output: Any,
) -> None:
    """Gather parameters by module, with their counts.

    \b
    Examples:
      dotgrad group resnet.dot --depth 1 -f text
      dotgrad group resnet.dot --collapse -o resnet.svg
    """
    figure = dotgrad.group(
        dotgrad.read(sources(source)[0], format=input_format),
        level=level,
        depth=depth,
        collapse=collapse,
    )
    deliver(figure, default="dot", inputs=[source], **output)
