"""Exports one model, or two that are to be compared, and tells the user what was guessed."""

from __future__ import annotations

from contextlib import nullcontext, suppress
from dataclasses import replace

from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import log, working_on
from dotgrad.base.wording import listed
from dotgrad.model.graph import Graph
from dotgrad.producer.launch.devices import META, TooLarge, find_device
from dotgrad.producer.launch.exporter import Export, Exporter
from dotgrad.producer.launch.request import Guessed, Request
from dotgrad.producer.launch.revisions import checked_out
from dotgrad.producer.launch.target import Target
from dotgrad.producer.launch.user_code import prints_to_stderr


def export(targets: list[Target], request: Request) -> list[Graph]:
    """Build the one or two models that `targets` name, and run each once."""
    if len(targets) == 1:
        exports = [_export(targets[0], request)]
    else:
        exports = _export_pair(targets[0], targets[1], replace(request, is_pair=True))
    _log_notes(dict(zip(targets, exports, strict=True)))
    _log_guesses({one: done.guessed for one, done in zip(targets, exports, strict=True)}, request)
    return [done.graph for done in exports]


def _export_pair(before: Target, after: Target, request: Request) -> list[Export]:
    """Export two models with the same guesses, wherever both can take them."""
    new = _export(after, request)
    old = _export(before, request, new.guessed)
    is_same_file = before.place == after.place and not after.name
    is_renamed = is_same_file and old.guessed.name != new.guessed.name
    if is_renamed or old.guessed.differences(new.guessed):
        new = _export(after, request, old.guessed)
    if unknown := sorted(old.guessed.unknown & new.guessed.unknown):
        raise DotgradError(f"neither model takes {listed(unknown)}")
    return [old, new]


def _export(target: Target, request: Request, other: Guessed | None = None) -> Export:
    """Export on the chosen device, or on `meta` if none was chosen and the model is too large."""
    device = find_device(request.device or "cpu")
    if request.grads and device == META:
        raise DotgradError("--grads needs values, and tensors on meta have none; use --device cpu")
    working_on("")  # The user's code may print to the terminal that shows the progress line.
    is_in_git = target.revision and not target.hub_name
    checkout = checked_out(target) if is_in_git else nullcontext(target.place)
    try:
        with prints_to_stderr(), checkout as place:
            with suppress(TooLarge):
                return Exporter(target, place, request, device, other).run()
            if request.grads or request.values or request.time:
                raise DotgradError(
                    "this model may take more than 4 GB, and on meta nothing can be measured; "
                    "make it smaller with --arg and --input, or allow it with --device cpu"
                )
            return Exporter(target, place, request, META, other).run()
    except SystemExit as stop:
        cause = f"exited with status {stop.code} while its model was built or run"
        raise DotgradError(cause, file=str(target)) from stop


def _log_notes(exports: dict[Target, Export]) -> None:
    """Log the notes. One that holds for both models is shown once; others name their model."""
    levels = {}
    for target, done in exports.items():
        for note, level in done.notes.items():
            is_shared = all(note in one.notes for one in exports.values())
            levels[note if is_shared else f"{target}: {note}"] = level
    for note, level in levels.items():
        log.log(level, note)


def _log_guesses(guesses: dict[Target, Guessed], request: Request) -> None:
    first, last = next(iter(guesses.values())), [*guesses.values()][-1]
    if differences := first.differences(last):
        log.warning(f"no guess suits both models, so they got different {listed(differences)}")
        for target, guessed in guesses.items():
            log.info(f"{target}: {' '.join(map(' '.join, guessed.options()))}")
    elif options := [*dict.fromkeys(last.options() + first.options())]:
        lines = last.explanation() or first.explanation()
        log.info("\n  ".join(["guessed the values that you did not give:", *lines]))
        command = request.command({target: one.name for target, one in guesses.items()}, options)
        log.info(f"to repeat this, or to change a guess, run:\n  {command}")
