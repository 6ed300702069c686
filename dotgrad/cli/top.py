from __future__ import annotations

from typing import Any, get_args

import click

import dotgrad
from dotgrad.cli.options import INPUT, deliver, from_option, output_options
from dotgrad.cli.running import sources, with_run
from dotgrad.model.ranking import RankBy, RankPer


@with_run
@click.command("top")
@click.argument("source", metavar="IN", type=INPUT)
@click.option(
    "--by",
    type=click.Choice(get_args(RankBy)),
    default="saved",
    help="Bytes saved for the backward pass (default), time, parameters, or FLOPs.",
)
@click.option(
    "--per",
    type=click.Choice(get_args(RankPer)),
    default="layer",
    help="What a row is (default: a layer, with its repeats).",
)
@click.option(
    "-n",
    type=click.IntRange(min=1),
    metavar="N",
    help="Rows to show (default: 20; in JSON and CSV, all).",
)
@click.option(
    "--depth",
    type=click.IntRange(min=1),
    metavar="N",
    help="One row for each module N levels down, with all that is inside it.",
)
@from_option
@output_options(["text", "json", "markdown", "csv", "latex"])
def command(
    source: str,
    by: RankBy,
    per: RankPer,
    n: int | None,
    depth: int | None,
    input_format: str | None,
    **output: Any,
) -> None:
    """Rank layers by the memory that they keep, their time, parameters or FLOPs.

    \b
    Examples:
      dotgrad top --run model.py
      dotgrad top model.json --by time --per line -n 10
      dotgrad top model.json --by flops --depth 1 -o table.tex
    """
    graph = dotgrad.read(sources(source)[0], format=input_format)
    ranking = dotgrad.top(graph, by=by, per=per, n=n, depth=depth)
    deliver(ranking, default="text", inputs=[source], **output)
