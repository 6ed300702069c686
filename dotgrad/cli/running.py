"""The commands that run a user's code: `export`, `record` and `watch`."""

from __future__ import annotations

import gc
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from subprocess import list2cmdline
from typing import Any

import click

from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import log
from dotgrad.base.signals import exit_on_ctrl_c
from dotgrad.cli.console import allows_color
from dotgrad.cli.options import (
    JUDGING,
    MEASURING,
    MODEL,
    PATH,
    POSITIVE,
    STYLE,
    choice,
    flag,
    option,
    output_options,
)
from dotgrad.cli.output import RunOutput
from dotgrad.model.findings import WORST_FIRST
from dotgrad.model.graph import Graph
from dotgrad.producer.api import require_torch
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
# With `_SCRIPT_SETTINGS`, all that follows the script's name is passed to the script.
_SCRIPT = [
    click.Argument(["script"], type=PATH),
    click.Argument(["args"], nargs=-1, type=click.UNPROCESSED),
    flag("-m is_module", "SCRIPT is the name of a module, as in `python -m`."),
]
_SCRIPT_SETTINGS = {"allow_interspersed_args": False}
_RUN_FORMATS = ("json", "dot", "html")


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
    context_settings=_SCRIPT_SETTINGS,
    params=[
        *_SCRIPT,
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
    _prepare_for_user_code()
    from dotgrad.producer.launch.record import Recorder
    from dotgrad.producer.launch.script import Script

    def save(graph: Graph) -> None:
        output.write(graph)
        log.info(f"recorded backward call {options['step']} in {output.names_for_rank[0]}")

    options["grads"] |= bool(output.gradients_path)
    save_gradients = output.write_gradients if output.gradients_path else None
    Recorder(save, save_gradients, **options).run(Script(script, args, is_module))


@click.command(
    context_settings=_SCRIPT_SETTINGS,
    params=[
        *_SCRIPT,
        option("--steps", "N", "Stop the script after N backward calls.", type=POSITIVE),
        flag("--continue keep_running", "After --steps, stop watching but let the script run on."),
        choice(
            "--stop-on",
            WORST_FIRST[::-1],
            "Stop the script at the first finding that is at least this severe.",
        ),
        *JUDGING,
        *STYLE,
        *output_options(_RUN_FORMATS),
    ],
)
def watch(script: str, args: tuple[str, ...], is_module: bool, **options: Any) -> None:
    """Run a training script, and report what goes wrong.

    This runs your code, which behaves as it does without dotgrad. Findings are printed to standard
    error as they occur, and -o also stores the run. Put dotgrad's options before SCRIPT: all that
    follows is passed to the script. Under torchrun, {rank} in OUT is replaced by the rank.

    \b
    Examples:
      dotgrad watch train.py --epochs 3
      dotgrad watch --steps 200 -o run.json -m package.train
      torchrun --nproc-per-node 2 -m dotgrad watch -o 'run{rank}.json' train.py
    """
    save = None
    if options["output"] is not None:
        output = RunOutput(options, "json", [script, *args])
        if output.path == "-" or output.format not in _RUN_FORMATS:
            raise DotgradError("store a run in a .json, .dot or .html file", file=output.path)
        if not (folder := Path(output.path).parent).is_dir() and "{rank}" not in str(folder):
            raise DotgradError("its folder does not exist", file=output.path)
        output.require_file_for_each_rank()
        save = output.write
    _prepare_for_user_code()
    from dotgrad.api.watching import Printer
    from dotgrad.producer.launch.script import Script
    from dotgrad.producer.launch.watch import ScriptWatch
    from dotgrad.producer.watch.judge import RunJudge

    rank = f" (rank {os.environ['RANK']})" if "RANK" in os.environ else ""
    printer = Printer(f"dotgrad{rank}: ", color=allows_color(sys.stderr))
    watcher = ScriptWatch(
        Script(script, args, is_module),
        RunJudge(options["ignore"], printer.finding),
        options["steps"],
        options["keep_running"],
        options["stop_on"],
        save,
        conclude=lambda run: int(printer.summary(run).fails(options["fail_on"])),
    )
    sys.exit(watcher.run())


def _prepare_for_user_code() -> None:
    """Import torch, and turn on the cycle collector, which the program starts without."""
    with exit_on_ctrl_c():
        require_torch()
    if not gc.isenabled():
        # Collections, the exit and `watch`'s searches of the heap then skip torch's own objects.
        gc.freeze()
        gc.enable()


def exported(targets: list[Target], **options: Any) -> list[Graph]:
    """The graph of one model, or the graphs of two that are to be compared."""
    _prepare_for_user_code()
    from dotgrad.producer.launch.export import export
    from dotgrad.producer.launch.request import Request

    start = Path.cwd()
    try:
        return export(targets, Request(_command_with_guesses, **options))
    finally:
        os.chdir(start)  # The user's code may have left it.


def _command_with_guesses(names: Mapping[Target, str], options: Sequence[tuple[str, str]]) -> str:
    """The user's own command, with the name of each target's model, and with `options` added."""
    words = [*click.get_current_context().meta["words"]]
    for at, target in enumerate(map(Target.parse, words)):
        if at and target in names and not target.hub_name:
            words[at] = str(target._replace(name=names[target]))
    end = words.index("--") if "--" in words else len(words)
    return command_text([*words[:end], *chain(*options), *words[end:]])


def command_text(words: Sequence[str]) -> str:
    """A dotgrad command, quoted for this system's shell."""
    return f"dotgrad {list2cmdline(words) if os.name == 'nt' else shlex.join(words)}"
