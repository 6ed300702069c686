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
from dotgrad.model.hierarchy import Level, Params


@with_run
@click.command("collapse")
@click.argument("source", metavar="IN", type=INPUT)
@click.option(
    "--depth",
    type=click.IntRange(min=0),
    metavar="N",
    help="Levels of block bodies to draw; 0 is the spine alone (default: all).",
)
@click.option(
    "--open",
    "globs",
    multiple=True,
    metavar="GLOB",
    help="Draw these instances in place: by name ('layer3.*'), or by letter and index (B.2).",
)
@click.option(
    "--params",
    type=click.Choice(["inline", "module", "nodes"]),
    default="inline",
    help="Draw parameters inside their op (default), as a box for each module, or as nodes.",
)
@control_options
@level_option
@from_option
@style_options()
@output_options()
def command(
    source: str,
    depth: int | None,
    globs: tuple[str, ...],
    params: Params,
    level: Level,
    input_format: str | None,
    **output: Any,
) -> None:
    """Fold repeated blocks, and draw each distinct body once.

    \b
    Examples:
      dotgrad collapse resnet.dot -o resnet.svg
      dotgrad collapse resnet.dot --open 'layer3.*' -o layer3.png
      dotgrad collapse llama.json --focus self_attn --dim B=2 --no-legend -o attention.pdf
      dotgrad collapse resnet.dot -f text
    """
    graph = dotgrad.read(sources(source)[0], format=input_format)
    figure = dotgrad.collapse(
        graph, level=level, depth=depth, open=globs, params=params, **controls_in(output)
    )
    deliver(figure, default="dot", inputs=[source], **output)
