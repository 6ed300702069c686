from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import click

import dotgrad
from dotgrad.api.watching import Printer
from dotgrad.base.errors import DotgradError
from dotgrad.base.signals import exit_on_ctrl_c
from dotgrad.cli.console import allows_color
from dotgrad.cli.measuring import check_outputs, for_rank, require_rank_in, script_arguments
from dotgrad.cli.options import deliver, judging_options, output_options, style_options
from dotgrad.model.findings import WORST_FIRST, Severity
from dotgrad.model.graph import Graph
from dotgrad.producer.api import require_torch
from dotgrad.producer.watch.judge import RunJudge
from dotgrad.writers import format_of
from dotgrad.writers.style import Style


@click.command("watch", context_settings={"allow_interspersed_args": False})
@script_arguments
@click.option(
    "--steps", type=click.IntRange(min=1), metavar="N", help="Stop after N backward calls."
)
@click.option(
    "--continue",
    "keep_running",
    is_flag=True,
    help="Let the script run on after --steps, unwatched.",
)
@click.option(
    "--stop-on",
    type=click.Choice(WORST_FIRST[::-1]),
    help="Stop the script at the first finding that is this severe.",
)
@judging_options
@style_options()
@output_options(("json", "dot", "html"))
@click.pass_context
def command(
    ctx: click.Context,
    /,
    script: str,
    args: tuple[str, ...],
    is_module: bool,
    steps: int | None,
    keep_running: bool,
    stop_on: Severity | None,
    fail_on: Severity,
    ignore: tuple[str, ...],
    output: str | None,
    **style: Any,
) -> None:
    """Run a training script, and say what is wrong with the run. This runs your code.

    Findings go to standard error as they arise, and the script runs as it would alone.
    Options go before SCRIPT. OUT stores the run; {rank} in it stands for the rank of the process.

    \b
    Examples:
      dotgrad watch train.py --epochs 3
      dotgrad watch --steps 200 -o run.json -m package.train
      torchrun --nproc-per-node 2 -m dotgrad watch -o 'run{rank}.json' train.py
    """
    start = Path.cwd()
    if output is not None:
        style["format"] = style["format"] or format_of(output, "json")
        if output == "-" or style["format"] not in ("json", "dot", "html"):
            raise DotgradError("a run goes into a .json, .dot or .html file", file=output)
        if not Path(output).parent.is_dir() and "{rank}" not in str(Path(output).parent):
            raise DotgradError("its folder does not exist", file=output)
        require_rank_in([output])
        check_outputs([output], [script, *args], start)
    rank = f" (rank {os.environ['RANK']})" if "RANK" in os.environ else ""
    printer = Printer(Style(color=allows_color(sys.stderr)), f"dotgrad{rank}: ")
    judge = RunJudge(ignore, printer.finding)
    with exit_on_ctrl_c():
        require_torch()
    from dotgrad.producer.launch.script import Script
    from dotgrad.producer.launch.watch import ScriptWatch

    paths: list[str] = []

    def save(run: Graph) -> None:
        # By its end, the script may have changed the working directory and left its process group.
        paths.append(paths.pop() if paths else str(start / for_rank(str(output))))
        deliver(run, default="json", output=paths[0], **style)

    def conclude(run: Graph) -> int:
        printer.summary(run)
        return int(dotgrad.check(run).fails(fail_on))

    watch = ScriptWatch(
        Script(script, args, is_module),
        judge,
        steps,
        keep_running,
        stop_on,
        save if output else None,
        conclude,
    )
    ctx.exit(watch.run())
