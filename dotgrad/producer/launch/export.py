"""From the names of models to their graphs, and the notes on what was guessed."""

from __future__ import annotations

import logging
from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import log, working_on
from dotgrad.base.wording import listed
from dotgrad.model.graph import Graph
from dotgrad.producer.launch.devices import META, TooLarge, find_device
from dotgrad.producer.launch.exporter import Exporter
from dotgrad.producer.launch.request import Guessed, Request
from dotgrad.producer.launch.revisions import checked_out
from dotgrad.producer.launch.target import Target
from dotgrad.producer.launch.user_code import prints_to_stderr

_ON_META = (
    "this model is large, so it is exported on meta, where tensors have shapes but no values; "
    "--device cpu runs it all the same"
)


class _Export(NamedTuple):
    graph: Graph
    guessed: Guessed
    notes: list[tuple[int, str]]


def export(target: Target, request: Request) -> Graph:
    """Build the model that `target` names and run it once."""
    done = _export(target, request)
    _tell({target: done}, request)
    return done.graph


def export_pair(before: Target, after: Target, request: Request) -> tuple[Graph, Graph]:
    """Two models that are to be compared, with the same guesses wherever both can take them."""
    request = replace(request, is_pair=True)
    new = _export(after, request)
    old = _export(before, request, new.guessed)
    is_renamed = (
        before.place == after.place and not after.name and old.guessed.name != new.guessed.name
    )
    if is_renamed or old.guessed.differences(new.guessed):
        new = _export(after, request, old.guessed)
    if unknown := sorted(old.guessed.unknown & new.guessed.unknown):
        raise DotgradError(f"neither model takes {listed(unknown)}")
    _tell({before: old, after: new}, request)
    return old.graph, new.graph


def _export(target: Target, request: Request, like: Guessed | None = None) -> _Export:
    device = find_device(request.device or "cpu")
    if request.grads and device == META:
        raise DotgradError("--grads needs values, and tensors on meta have none; use --device cpu")
    working_on("")  # The user's code may print to the same terminal.
    is_in_git = target.revision and not target.hub_name
    try:
        with (
            prints_to_stderr(),
            checked_out(target) if is_in_git else nullcontext(target.place) as place,
        ):
            with suppress(TooLarge):
                exporter = Exporter(target, place, request, device, like)
                return _Export(*exporter.run(), exporter.notes)
            if request.measures:
                raise DotgradError(
                    "this model may take more than 4 GB, and on meta nothing can be measured; "
                    "make it smaller with --arg and --input, or allow it with --device cpu"
                )
            exporter = Exporter(target, place, request, META, like)
            exporter.notes.append((logging.INFO, _ON_META))
            return _Export(*exporter.run(), exporter.notes)
    except SystemExit as stop:
        cause = f"exited with status {stop.code} while its model was built or run"
        raise DotgradError(cause, file=str(target)) from stop


def _tell(exports: dict[Target, _Export], request: Request) -> None:
    """What holds for all of the exports is said once."""
    notes = {
        (
            level,
            note
            if all((level, note) in one.notes for one in exports.values())
            else f"{target}: {note}",
        ): None
        for target, done in exports.items()
        for level, note in done.notes
    }
    for level, note in notes:
        log.log(level, note)
    guesses = [done.guessed for done in exports.values()]
    if differences := guesses[0].differences(guesses[-1]):
        log.warning(f"no guess suits both models, so they got different {listed(differences)}")
        for target, done in exports.items():
            log.info(f"{target}: {' '.join(chain(*done.guessed.options()))}")
    elif options := dict.fromkeys(option for one in guesses[::-1] for option in one.options()):
        names = {target: done.guessed.name for target, done in exports.items()}
        command = request.command(names, [*chain(*options)])
        lines = guesses[-1].explanation() or guesses[0].explanation()
        log.info("\n  ".join(["guessed the values that you did not give:", *lines]))
        log.info(f"to repeat this, or to change a guess, run:\n  {command}")
