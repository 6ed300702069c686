"""The commands that look for problems: `check` in a graph, and `watch` in a running script."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import click

import dotgrad
from dotgrad.api.files import GraphSource
from dotgrad.base.errors import DotgradError
from dotgrad.cli.console import allows_color
from dotgrad.cli.options import (
    POSITIVE,
    SCRIPT,
    SCRIPT_SETTINGS,
    STYLE,
    choice,
    flag,
    option,
    output_options,
)
from dotgrad.cli.output import Output, RunOutput
from dotgrad.cli.reading import IN, reading_command
from dotgrad.cli.running import prepare_for_user_code
from dotgrad.model.findings import WORST_FIRST
from dotgrad.transforms.check.checked_graph import EXPLODING, VANISHING

_RUN_FORMATS = ("json", "dot", "html")
_JUDGING = [
    choice(
        "--fail-on",
        WORST_FIRST[::-1],
        "Exit with status 1 if a finding is at least this severe (default: warning).",
        default="warning",
    ),
    option(
        "--ignore",
        "RULE[:GLOB]",
        "Ignore a rule, everywhere or in some modules ('unused:aux*'). Can be repeated.",
        multiple=True,
    ),
]


@reading_command(
    IN,
    *_JUDGING,
    option(
        "--vanishing",
        "X",
        f"Warn if a gradient's RMS is below X times that at the output (default: {VANISHING:g}).",
        type=float,
        default=VANISHING,
    ),
    option(
        "--exploding",
        "X",
        f"Warn if a gradient's RMS is above X times that at the output (default: {EXPLODING:g}).",
        type=float,
        default=EXPLODING,
    ),
    *STYLE,
    default="text",
)
def check(source: GraphSource, input_format: str | None, output: Output, **options: Any) -> None:
    """Find gradients that are missing, vanish or explode.

    Every graph in the file is checked. If the file lacks the data that a rule needs, the rule is
    listed as not run. The exit status is 1 if there is a warning or an error.

    \b
    Examples:
      dotgrad check --run model.py --grads
      dotgrad check model.dot --color-by grad -o findings.svg
      dotgrad check hooks.log --ignore legacy-hook
    """
    fail_on = options.pop("fail_on")
    result = dotgrad.check(dotgrad.read_all(source, format=input_format), **options)
    output.write(result)
    sys.exit(int(result.fails(fail_on)))


@click.command(
    context_settings=SCRIPT_SETTINGS,
    params=[
        *SCRIPT,
        option("--steps", "N", "Stop the script after N backward calls.", type=POSITIVE),
        flag("--continue keep_running", "After --steps, stop watching but let the script run on."),
        choice(
            "--stop-on",
            WORST_FIRST[::-1],
            "Stop the script at the first finding that is at least this severe.",
        ),
        *_JUDGING,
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
    prepare_for_user_code()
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
