from __future__ import annotations

from typing import Any

import click

import dotgrad
from dotgrad.cli.options import INPUT, deliver, from_option, output_options, style_options
from dotgrad.cli.running import sources, with_run


@with_run
@click.command("convert")
@click.argument("source", metavar="IN", type=INPUT)
@from_option
@style_options()
@output_options()
def command(source: str, input_format: str | None, **output: Any) -> None:
    """Write the whole graph, restyled or in another format.

    DOT and JSON from this command hold every fact and read back to the same graph.

    \b
    Examples:
      dotgrad convert resnet.dot -o resnet.json
      dotgrad convert listing.txt -o recovered.dot
    """
    deliver(
        dotgrad.read(sources(source)[0], format=input_format),
        default="dot",
        inputs=[source],
        **output,
    )
