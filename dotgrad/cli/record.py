from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import click

from dotgrad.base.progress import log
from dotgrad.base.signals import exit_on_ctrl_c
from dotgrad.cli.measuring import (
    check_outputs,
    for_rank,
    grads_option,
    require_rank_in,
    save_grads_option,
    script_arguments,
    time_option,
    values_option,
    write_gradients,
)
from dotgrad.cli.options import deliver, output_options, style_options
from dotgrad.model.graph import Graph
from dotgrad.producer.api import require_torch
from dotgrad.writers import format_of


@click.command("record", context_settings={"allow_interspersed_args": False})
@script_arguments
@click.option(
    "--step",
    type=click.IntRange(min=1),
    default=1,
    metavar="N",
    help="Record the Nth backward call (default: the first).",
)
@click.option("--continue", "keep_running", is_flag=True, help="Let the script run on to its end.")
@grads_option
@values_option
@time_option
@save_grads_option
@style_options()
@output_options()
def command(
    script: str,
    args: tuple[str, ...],
    is_module: bool,
    step: int,
    keep_running: bool,
    grads: bool,
    sketch: bool,
    time: bool,
    save_grads: Path | None,
    output: str | None,
    **style: Any,
) -> None:
    """Write the graph behind a training script's loss. This runs your code.

    The script is stopped at its first backward call. Options go before SCRIPT; whatever follows
    it is the script's. {rank} in OUT stands for the rank of the process.

    \b
    Examples:
      dotgrad record -o step.dot train.py --epochs 3
      torchrun --nproc-per-node 2 -m dotgrad record -o 'rank{rank}.dot' train.py
    """
    if output is None or output == "-":
        raise click.UsageError("name a file with -o OUT, before SCRIPT")
    require_rank_in([output, save_grads])
    style["format"] = style["format"] or format_of(output, "dot")
    start = Path.cwd()
    check_outputs([output, save_grads], [script, *args], start)
    with exit_on_ctrl_c():
        require_torch()
    from dotgrad.producer.launch.record import RecordOptions, record
    from dotgrad.producer.launch.script import Script

    target = Script(script, args, is_module)

    def save(graph: Graph) -> None:
        # The script may have changed the working directory.
        path = os.path.join(start, for_rank(output))  # noqa: PTH118 (Path drops a final slash)
        check_outputs([path, save_grads and for_rank(save_grads)], [script, *args], start)
        deliver(graph, default="dot", output=path, **style)
        log.info(f"recorded backward call {step} in {for_rank(output)}")

    def keep(gradients: dict[str, Any]) -> None:
        write_gradients(gradients, for_rank(str(save_grads)))

    if save_grads is None:
        record(target, RecordOptions(step, keep_running, grads, save, None, time, sketch))
    else:
        record(target, RecordOptions(step, keep_running, True, save, keep, time, sketch))
