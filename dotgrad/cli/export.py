from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from dotgrad.cli.measuring import (
    check_outputs,
    for_rank,
    save_grads_option,
    write_gradients,
)
from dotgrad.cli.options import deliver, output_options, style_options
from dotgrad.cli.running import MODEL_PARAMETERS, exported, files_named, model_options


@click.command("export")
@click.argument("target", type=click.Path(readable=False))
@click.argument("out", required=False, type=click.Path(allow_dash=True, readable=False))
@model_options
@save_grads_option
@style_options()
@output_options()
def command(
    target: str,
    out: str | None,
    save_grads: Path | None,
    output: str | None,
    **options: Any,
) -> None:
    """Run a model once and write its graph. This runs your code.

    TARGET is model.py, model.py:Name, package.module:name or hf:NAME, and may end in @REVISION.
    Arguments and inputs that you do not give are guessed, and a note shows them as a command.
    {rank} in OUT stands for the rank of the process.

    \b
    Examples:
      dotgrad export model.py out.dot
      dotgrad export model.py:Net --arg classes=10 --input 2,3,32,32 -o net.json
      dotgrad export model.py out.dot --grads --loss 'output.square().mean()'
      dotgrad export torchvision.models:resnet50 resnet50.dot --device meta
    """
    if out is not None and output is not None:
        raise click.UsageError("give the output as OUT or with -o, not both")
    output = out or output
    style = {name: options.pop(name) for name in [*options] if name not in MODEL_PARAMETERS}
    options["grads"] |= save_grads is not None
    gradients: dict[str, Any] = {}
    (graph,) = exported([target], [output, save_grads], keep=gradients.update, **options)
    output, arrays = (for_rank(name) if name else None for name in (output, save_grads))
    check_outputs([output, arrays], files_named([target], options["values"]), Path.cwd())
    deliver(graph, default="dot", output=output, **style)
    if arrays is not None:
        write_gradients(gradients, arrays)
