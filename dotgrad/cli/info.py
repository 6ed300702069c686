from __future__ import annotations

from typing import Any

import click

import dotgrad
from dotgrad.cli.options import INPUT, deliver, from_option, output_options
from dotgrad.cli.running import sources, with_run


@with_run
@click.command("info")
@click.argument("source", metavar="IN", type=INPUT)
@from_option
@output_options(["text", "json"])
def command(source: str, input_format: str | None, **output: Any) -> None:
    """Say what a file holds.

    A file with several graphs gets a table of them; IN#2 describes the second.

    \b
    Examples:
      dotgrad info resnet.dot
      dotgrad info jit.log#2 -f json
    """
    graphs = dotgrad.read_all(sources(source)[0], format=input_format)
    deliver(dotgrad.info(graphs), default="text", inputs=[source], **output)
