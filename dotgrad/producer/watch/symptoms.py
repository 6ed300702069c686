"""What the parameters' histories add up to."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from dotgrad.model.run import Symptom
from dotgrad.producer.watch.parameters import Ledger, Parameter, names_of

_REPEATS = 2  # Once may be on purpose.
_SURE_REPEATS = 3
_LONG_RUN = 2000  # Updates. A warm-up by epoch may begin with many at a rate of 0.
# A bias before a norm gets only rounding noise, which is this far below its neighbours' gradients.
_NOISE = 1e-4
_DEAD_STEPS = 8


def at_once(ledger: Ledger, step: int, line: str | None) -> Iterator[Symptom]:
    """What no later step can excuse. `line` is that of the backward call."""
    if stale := [one for one in ledger.all if one.stale_updates >= _REPEATS]:
        yield _symptom("never-cleared", step, stale, stale[0].update_line)
    if carried := [one for one in ledger.all if one.carried_steps >= _SURE_REPEATS]:
        yield _symptom("never-cleared-by-hand", step, carried, line)
    if any(one.erased_streak >= _SURE_REPEATS for one in ledger.all):
        yield from _erased(ledger, step, _SURE_REPEATS)


def left_in_eval(ledger: Ledger) -> list[Parameter]:
    """Those for which that has just become sure."""
    left = [one for one in ledger.all if one.eval_streak == _REPEATS]
    heeding = {model for model in {one.model() for one in left} if _heeds_mode(model)}
    return [one for one in left if one.model() in heeding]


def so_far(ledger: Ledger, step: int, line: str | None, *, is_over: bool) -> Iterator[Symptom]:
    """What has not happened yet. `is_over` if the script has run to its end."""
    still = [one for one in ledger.all if one.nonzero_steps and not one.has_changed]
    yield from _not_optimized(ledger, still, step, line)
    yield from _erased(ledger, step, 1)
    waiting = [one for one in still if one.is_held and not one.was_stepped]
    least = _SURE_REPEATS if is_over else None
    if waiting := [
        one
        for one in waiting
        if one.discarded >= _SURE_REPEATS or one.still_steps >= (least or _LONG_RUN)
    ]:
        yield _symptom("never-stepped", step, waiting, line)
    updated = [one for one in ledger.all if one.updates >= _REPEATS and not one.erased_streak]
    if idle := [one for one in updated if _rate_stays_zero(one, is_over)]:
        count = idle[0].zero_rate_streak
        yield _symptom("zero-rate", step, idle, idle[0].update_line, count=count)
    yield from _rounded_away(updated, step)


def is_cut_off(parameter: Parameter, ledger: Ledger) -> bool:
    """Whether it is meant to learn, as a teacher is not, and yet has never had a gradient."""
    is_meant = parameter.is_held or not any(one.is_held for one in ledger.all)
    return is_meant and not parameter.steps and not parameter.has_changed


def is_dead(parameter: Parameter) -> bool:
    """Whether its gradient is zero for good, and not only in some batch."""
    return parameter.zero_streak >= min(_DEAD_STEPS, max(parameter.steps, 1))


def has_just_died(parameter: Parameter) -> bool:
    return parameter.zero_streak == _DEAD_STEPS and parameter.nonzero_steps > 0


def _symptom(
    cause: str, step: int, parameters: Sequence[Parameter], line: str | None, **details: Any
) -> Symptom:
    return Symptom(cause, step, names_of(parameters), line, details)


def _grouped(
    parameters: Sequence[Parameter], key: Callable[[Parameter], Any]
) -> list[list[Parameter]]:
    groups: dict[object, list[Parameter]] = {}
    for parameter in parameters:
        groups.setdefault(key(parameter), []).append(parameter)
    return [*groups.values()]


def _not_optimized(
    ledger: Ledger, still: list[Parameter], step: int, line: str | None
) -> Iterator[Symptom]:
    def cause(parameter: Parameter) -> str:
        model = parameter.model()
        if parameter.stray:
            return parameter.stray
        is_fixed = parameter.is_in_eval if model is None else not model.training
        if is_fixed or (ledger.updates and not parameter.is_declared):
            return "fixed"
        return "left-out"

    def is_proven(parameter: Parameter) -> bool:
        is_short = ledger.updates and parameter.is_declared
        return parameter.still_steps >= (1 if is_short else _SURE_REPEATS)

    for group in _grouped([one for one in still if not one.is_held and is_proven(one)], cause):
        yield _symptom(cause(group[0]), step, group, line)


def _erased(ledger: Ledger, step: int, least: int) -> Iterator[Symptom]:
    """A script may drop some gradients on purpose, but not all that an optimizer has."""
    for group in _grouped([one for one in ledger.all if one.updates], lambda one: one.update_line):
        is_whole = all(one.erased_streak >= min(one.updates, _SURE_REPEATS) for one in group)
        if is_whole and any(one.erased_streak >= least for one in group):
            yield _symptom("erased", step, group, group[0].update_line)


def _rate_stays_zero(parameter: Parameter, is_over: bool) -> bool:
    """A schedule may well end at 0, but not spend a quarter of the run there."""
    streak = parameter.zero_rate_streak
    is_long = streak == parameter.updates or streak >= max(_DEAD_STEPS, parameter.updates / 4)
    return streak >= _LONG_RUN or (is_over and is_long)


def _rounded_away(updated: list[Parameter], step: int) -> Iterator[Symptom]:
    for group in _grouped(updated, lambda one: (one.update_line, one.rate, one.dtype)):
        largest = max(one.size for one in updated)
        judged = [one for one in group if one.size > _NOISE * largest]
        stuck = [one for one in judged if not one.has_changed and one.still_updates >= _REPEATS]
        is_half = group[0].dtype in (torch.float16, torch.bfloat16)
        # In full precision, a few that are stuck have a vanishing gradient, which has its own rule.
        if stuck and (is_half or len(stuck) == len(judged)):
            first = stuck[0]
            if first.rate != 0 and not first.rate_has_risen:
                dtype = str(first.dtype).removeprefix("torch.")
                details = {"count": first.still_updates, "rate": first.rate, "dtype": dtype}
                yield _symptom("rounded", step, stuck, first.update_line, **details)


def _heeds_mode(model: nn.Module | None) -> bool:
    """Whether some `forward` asks for `self.training`, as those of Dropout and BatchNorm do."""
    functions = (
        vars(kind).get("forward")
        for one in (model.modules() if model is not None else ())
        for kind in type(one).__mro__
    )
    codes = (getattr(function, "__code__", None) for function in functions)
    return any(code is not None and "training" in code.co_names for code in codes)
