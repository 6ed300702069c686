from __future__ import annotations

from typing import Any

import click

import dotgrad
from dotgrad.api.files import read_pair
from dotgrad.cli.options import INPUT, deliver, from_option, output_options, style_options
from dotgrad.cli.running import sources, with_run


@with_run
@click.command("diff")
@click.argument("before", type=INPUT)
@click.argument("after", type=INPUT)
@click.option(
    "--ignore",
    type=click.Choice(["shapes", "names", "values", "constants"]),
    multiple=True,
    help="Do not count these as changes. May be repeated.",
)
@click.option(
    "--only",
    type=click.Choice(["values"]),
    help="Judge by the numbers alone. With --run, this implies --values --eval.",
)
@click.option("--strict", is_flag=True, help="Count other spellings of the same computation too.")
@click.option("--grads", is_flag=True, help="Also report gradients that changed tenfold or more.")
@click.option(
    "--tolerance",
    type=float,
    metavar="X",
    help="Values agree within this relative distance. By default their dtype decides.",
)
@from_option
@style_options()
@output_options()
@click.pass_context
def command(
    ctx: click.Context,
    /,
    before: str,
    after: str,
    ignore: tuple[str, ...],
    only: str | None,
    strict: bool,
    grads: bool,
    tolerance: float | None,
    input_format: str | None,
    **output: Any,
) -> None:
    """Say what changed between two graphs. Exits with 1 if anything did.

    Nodes are matched by structure, so ids, devices and torch versions make no difference.
    Of two files made with --values, it also says where their numbers first differ.

    \b
    Examples:
      dotgrad diff before.dot after.dot
      dotgrad diff before.dot after.dot -o changes.svg
      dotgrad diff --run model.py@main model.py
      dotgrad diff --run --only values reference.py port.py
    """
    first, second = sources(before, after)
    graphs = read_pair(first, second, input_format)
    result = dotgrad.diff(
        *graphs, ignore=ignore, strict=strict, grads=grads, tolerance=tolerance, only=only
    )
    deliver(result, default="text", inputs=[before, after], **output)
    ctx.exit(0 if result.equal else 1)
