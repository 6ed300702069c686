"""The options that `export` and `record` share for measuring gradients."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from dotgrad.writers.files import write_whole


def _array_path(_ctx: click.Context, _option: click.Parameter, path: str | None) -> Path | None:
    if path is not None and Path(path).suffix.lower() not in (".npz", ".npy", ".pt"):
        raise click.BadParameter("end the name in .npz, .npy or .pt")
    # The user's code may change the working directory.
    return None if path is None else Path(path).absolute()


grads_option = click.option(
    "--grads", is_flag=True, help="Measure the gradient at every op, for `dotgrad check`."
)
save_grads_option = click.option(
    "--save-grads",
    metavar="FILE",
    type=click.Path(dir_okay=False, readable=False),
    callback=_array_path,
    help="Write the gradients of the inputs to a .npz, .npy or .pt file. Implies --grads.",
)


def write_gradients(gradients: dict[str, Any], path: str) -> None:
    from dotgrad.producer.measure.saliency import array_file

    write_whole(path, array_file(gradients, path))
