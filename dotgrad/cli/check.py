from __future__ import annotations

from typing import Any

import click

import dotgrad
from dotgrad.cli.options import (
    INPUT,
    deliver,
    from_option,
    judging_options,
    output_options,
    style_options,
)
from dotgrad.cli.running import sources, with_run
from dotgrad.model.findings import Severity
from dotgrad.transforms.check.checked_graph import EXPLODING, VANISHING


@with_run
@click.command("check")
@click.argument("source", metavar="IN", type=INPUT)
@judging_options
@click.option(
    "--vanishing",
    type=float,
    default=VANISHING,
    metavar="X",
    help=f"Warn below X times the gradient's RMS at the output (default: {VANISHING:g}).",
)
@click.option(
    "--exploding",
    type=float,
    default=EXPLODING,
    metavar="X",
    help=f"Warn above X times that RMS (default: {EXPLODING:g}).",
)
@from_option
@style_options()
@output_options()
@click.pass_context
def command(
    ctx: click.Context,
    /,
    source: str,
    fail_on: Severity,
    ignore: tuple[str, ...],
    vanishing: float,
    exploding: float,
    input_format: str | None,
    **output: Any,
) -> None:
    """Say where gradients die, and why. Exits with 1 on a warning or an error.

    Every graph of the file is checked. Rules that lack their data are listed as not run.

    \b
    Examples:
      dotgrad export model.py --grads | dotgrad check -
      dotgrad check model.dot --color-by grad -o findings.svg
      dotgrad check hooks.log --ignore legacy-hook
    """
    graphs = dotgrad.read_all(sources(source)[0], format=input_format)
    result = dotgrad.check(graphs, ignore=ignore, vanishing=vanishing, exploding=exploding)
    deliver(result, default="text", inputs=[source], **output)
    ctx.exit(int(result.fails(fail_on)))
