"""Exports the models that a command line names, for `export` and for `--run`."""

from __future__ import annotations

import gc
import os
import shlex
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import click

from dotgrad.base.signals import exit_on_ctrl_c
from dotgrad.model.graph import Graph
from dotgrad.producer.api import require_torch
from dotgrad.producer.launch.target import Target


def prepare_for_user_code() -> None:
    """Import torch, and turn on the cycle collector, which the program starts without."""
    with exit_on_ctrl_c():
        require_torch()
    if not gc.isenabled():
        # Collections, the exit and `watch`'s searches of the heap then skip torch's own objects.
        gc.freeze()
        gc.enable()


def exported(targets: list[Target], **options: Any) -> list[Graph]:
    """The graph of one model, or the graphs of two that are to be compared."""
    prepare_for_user_code()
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
    from subprocess import list2cmdline

    return f"dotgrad {list2cmdline(words) if os.name == 'nt' else shlex.join(words)}"
