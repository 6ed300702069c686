"""What `export`, `record` and `watch` share: some options, and the check of outputs."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from dotgrad.base.errors import DotgradError
from dotgrad.cli.options import Command
from dotgrad.writers.files import refuse_overwriting, write_whole


def _array_path(_ctx: click.Context, _option: click.Parameter, path: str | None) -> Path | None:
    if path is not None and Path(path).suffix.lower() not in (".npz", ".npy", ".pt"):
        raise click.BadParameter("end the name in .npz, .npy or .pt")
    # The user's code may change the working directory.
    return None if path is None else Path(path).absolute()


grads_option = click.option(
    "--grads", is_flag=True, help="Measure the gradient at every op, for `dotgrad check`."
)
values_option = click.option(
    "--values",
    "sketch",
    is_flag=True,
    help="Store a sketch of every tensor, so that `dotgrad diff` finds where two runs part.",
)
time_option = click.option(
    "--time", is_flag=True, help="Time both passes of every op, for `dotgrad top --by time`."
)
save_grads_option = click.option(
    "--save-grads",
    metavar="FILE",
    type=click.Path(dir_okay=False, readable=False),
    callback=_array_path,
    help="Write the gradients of the inputs to a .npz, .npy or .pt file. Implies --grads.",
)


def script_arguments(command: Command) -> Command:
    module = click.option(
        "-m", "is_module", is_flag=True, help="SCRIPT is a module, as in `python -m`."
    )
    script = click.argument("script", type=click.Path(readable=False))
    return module(script(click.argument("args", nargs=-1, type=click.UNPROCESSED)(command)))


def check_outputs(outputs: Iterable[str | Path | None], words: Iterable[str], start: Path) -> None:
    """Refuse outputs that would replace each other, Python code, or a file that `words` name.

    Args:
        words: The target or script, and its arguments, such as `--config=net.json`.
        start: The working directory that they were given in.
    """
    values = [each for word in words for each in (word, word.partition("=")[2].strip("'\""))]
    targets: set[str] = set()
    for output in map(str, filter(None, outputs)):
        refuse_overwriting(output, [str(start / value) for value in values])
        target = os.path.realpath(output)
        if target.endswith(".py") and os.path.lexists(target):
            raise DotgradError("is Python code; choose another name for the output", file=output)
        if target in targets:
            raise DotgradError("cannot hold both the graph and the gradients", file=output)
        targets.add(target)


def require_rank_in(outputs: Iterable[str | Path | None]) -> None:
    for name in map(str, filter(None, outputs)):
        if os.environ.get("WORLD_SIZE", "1") != "1" and "{rank}" not in name:
            raise DotgradError(
                "every rank would write this file; put {rank} in its name", file=name
            )


def for_rank(name: str | Path) -> str:
    from dotgrad.producer.ranks import rank

    return str(name).replace("{rank}", str(rank()))


def write_gradients(gradients: dict[str, Any], path: str) -> None:
    from dotgrad.producer.measure.saliency import array_file

    write_whole(path, array_file(gradients, path))
