"""The commands that run user code to get its graph: `export` and `record`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from dotgrad.base.progress import log
from dotgrad.cli.options import (
    MEASURING,
    MODEL,
    PATH,
    POSITIVE,
    SCRIPT,
    SCRIPT_SETTINGS,
    STYLE,
    flag,
    option,
    output_options,
)
from dotgrad.cli.output import RunOutput
from dotgrad.cli.running import exported, prepare_for_user_code
from dotgrad.model.graph import Graph
from dotgrad.producer.launch.target import Target


def _array_file(_ctx: click.Context, _option: click.Parameter, path: str | None) -> str | None:
    if path is not None and Path(path).suffix.lower() not in (".npz", ".npy", ".pt"):
        raise click.BadParameter("end the name in .npz, .npy or .pt")
    return path


_SAVE_GRADS = option(
    "--save-grads",
    "FILE",
    "Write the gradients of the inputs to a .npz, .npy or .pt file. Implies --grads.",
    type=click.Path(dir_okay=False, readable=False),
    callback=_array_file,
)


@click.command(params=[*MODEL, _SAVE_GRADS, *STYLE, *output_options()])
@click.argument("target", type=PATH)
@click.argument("out", type=PATH, required=False)
def export(target: str, out: str | None, **options: Any) -> None:
    """Run a model once, and write its graph to a file.

    This runs your code. TARGET is model.py, model.py:Name, package.module:name or hf:NAME. Add
    @REVISION for a git revision. Arguments and inputs that you do not give are guessed, and a
    note shows the guesses. Under torchrun, {rank} in OUT is replaced by the rank.

    \b
    Examples:
      dotgrad export model.py out.dot
      dotgrad export model.py:Net --arg classes=10 --input 2,3,32,32 -o net.json
      dotgrad export model.py out.dot --grads --loss 'output.square().mean()'
      dotgrad export torchvision.models:resnet50 resnet50.dot --device meta
    """
    if out is not None and options["output"] is not None:
        raise click.UsageError("give the output as OUT or with -o, not both")
    options["output"] = out or options["output"]
    model = Target.parse(target)
    output = RunOutput(options, "dot", [model.place, *options["args"]])
    options["grads"] |= bool(output.gradients_path)
    gradients: dict[str, Any] = {}
    output.write(*exported([model], keep=gradients.update, **options))
    if output.gradients_path:
        output.write_gradients(gradients)


@click.command(
    context_settings=SCRIPT_SETTINGS,
    params=[
        *SCRIPT,
        option("--step", "N", "Record backward call N (default: 1).", type=POSITIVE, default=1),
        flag("--continue keep_running", "Let the script run to its end afterwards."),
        *MEASURING,
        _SAVE_GRADS,
        *STYLE,
        *output_options(),
    ],
)
def record(script: str, args: tuple[str, ...], is_module: bool, **options: Any) -> None:
    """Write the graph of one step of a training script.

    This runs your code, and stops it at its first backward call. Put dotgrad's options before
    SCRIPT: all that follows is passed to the script. Under torchrun, {rank} in OUT is replaced by
    the rank.

    \b
    Examples:
      dotgrad record -o step.dot train.py --epochs 3
      torchrun --nproc-per-node 2 -m dotgrad record -o 'rank{rank}.dot' train.py
    """
    output = RunOutput(options, "dot", [script, *args])
    if output.path == "-":
        raise click.UsageError("name a file with -o OUT, before SCRIPT")
    output.require_file_for_each_rank()
    prepare_for_user_code()
    from dotgrad.producer.launch.record import Recorder
    from dotgrad.producer.launch.script import Script

    def save(graph: Graph) -> None:
        output.write(graph)
        log.info(f"recorded backward call {options['step']} in {output.names_for_rank[0]}")

    options["grads"] |= bool(output.gradients_path)
    save_gradients = output.write_gradients if output.gradients_path else None
    Recorder(save, save_gradients, **options).run(Script(script, args, is_module))
