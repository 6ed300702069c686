from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from dotgrad.base.signals import exit_on_ctrl_c
from dotgrad.cli.measuring import (
    check_outputs,
    for_rank,
    grads_option,
    save_grads_option,
    time_option,
    values_option,
    write_gradients,
)
from dotgrad.cli.options import deliver, output_options, style_options
from dotgrad.producer.api import require_torch
from dotgrad.producer.launch.target import Target


@click.command("export")
@click.argument("target", type=click.Path(readable=False))
@click.argument("out", required=False, type=click.Path(allow_dash=True, readable=False))
@click.option(
    "--input",
    "specs",
    multiple=True,
    metavar="SPEC",
    help="An input, as [name=]1,3,224,224[:dtype] or name=none. Repeat for several.",
)
@click.option(
    "--arg",
    "values",
    multiple=True,
    metavar="VALUE",
    help="An argument of the class or factory, as depth=7, config.depth=7 or config=@FILE.",
)
@click.option(
    "--device", metavar="D", help="cpu (default, if it fits), cuda[:N], mps, meta or auto."
)
@click.option(
    "--order",
    type=click.IntRange(1, 2),
    default=1,
    help="With 2, add the ops of the backward pass, as a double backward sees them.",
)
@click.option("--eval", "evaluate", is_flag=True, help="Run the model in evaluation mode.")
@grads_option
@values_option
@time_option
@click.option(
    "--loss",
    metavar="EXPR",
    help="End the graph in this loss: a function of the file, or an expression in `output`.",
)
@save_grads_option
@style_options()
@output_options()
def command(
    target: str,
    out: str | None,
    specs: tuple[str, ...],
    values: tuple[str, ...],
    device: str | None,
    order: int,
    evaluate: bool,
    grads: bool,
    sketch: bool,
    time: bool,
    loss: str | None,
    save_grads: Path | None,
    output: str | None,
    **style: Any,
) -> None:
    """Run a model once and write its graph. This runs your code.

    TARGET is model.py, model.py:Name or package.module:name. Arguments and inputs that you do
    not give are guessed, and a note shows them as a command. {rank} in OUT stands for the rank
    of the process.

    \b
    Examples:
      dotgrad export model.py out.dot
      dotgrad export model.py:Net --arg classes=10 --input 2,3,32,32 -o net.json
      dotgrad export model.py out.dot --grads --loss 'output.square().mean()'
      dotgrad export torchvision.models:resnet50 resnet50.dot --device meta
    """
    if out is not None and output is not None:
        raise click.UsageError("give the output as OUT or with -o, not both")
    with exit_on_ctrl_c():
        require_torch()
    from dotgrad.producer.launch.export import Request, export

    start, output = Path.cwd(), out or output
    words = [Target.parse(target).place, *(value.replace("=@", "=") for value in values)]
    check_outputs([output, save_grads], words, start)
    if output is not None and output != "-":  # The user's code may change the working directory.
        output = os.path.join(start, output)  # noqa: PTH118 (Path drops a final slash)
    gradients: dict[str, Any] = {}
    request = Request(
        partial(_repeated, target),
        specs=specs,
        values=values,
        device=device,
        order=order,
        evaluate=evaluate,
        grads=grads or save_grads is not None,
        loss=loss,
        keep=gradients.update,
        time=time,
        sketch=sketch,
    )
    graph = export(Target.parse(target), request)
    output, arrays = (for_rank(name) if name else None for name in (output, save_grads))
    check_outputs([output, arrays], words, start)
    deliver(graph, default="dot", output=output, **style)
    if arrays is not None:
        write_gradients(gradients, arrays)


def _repeated(typed: str, target: Target, options: Sequence[str]) -> str:
    """The user's own command, with `target` in place of the one that was typed, and `options`."""
    words = [*click.get_current_context().meta["words"]]
    words[words.index(typed, 1)] = str(target)
    end = words.index("--") if "--" in words else len(words)
    words[end:end] = options
    return f"dotgrad {subprocess.list2cmdline(words) if os.name == 'nt' else shlex.join(words)}"
