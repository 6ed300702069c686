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
    "-n", type=click.IntRange(min=1), metavar="N", help="Rows to show (default: 20; in JSON, all)."
)
@from_option
@output_options(["text", "json", "markdown"])
def command(
    source: str, by: RankBy, per: RankPer, n: int | None, input_format: str | None, **output: Any
) -> None:
    """Rank layers by the memory that they keep, their time, or their parameters.

    \b
    Examples:
      dotgrad export model.py | dotgrad top -
      dotgrad top model.json --by time --per line -n 10
    """
    ranking = dotgrad.top(
        dotgrad.read(sources(source)[0], format=input_format), by=by, per=per, n=n
    )
    deliver(ranking, default="text", inputs=[source], **output)
