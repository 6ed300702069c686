"""`not-updated`: the learning rate is 0, or so small that updates are lost to rounding."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from dotgrad.producer.watch.events import Step, Update
from dotgrad.producer.watch.judge import RunFinding
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.rules.rule import Message, Rule
from dotgrad.producer.watch.state import RunState

# A rate this far below its peak is as good as 0. A decay that is stepped too often gets there.
_NO_RATE = torch.finfo(torch.float32).eps / 2
_LONG_RUN = 2000  # Updates. A warm-up by epoch may begin with many at a rate of 0.
# A bias before a norm gets only rounding noise, which is this far below its neighbours' gradients.
_NOISE = 1e-4
_ZERO = Message(
    "not-updated",
    "warning",
    "The learning rate of {names} has been 0, or almost 0, for the last {count:,} updates, so they "
    "do not change. Check the optimizer's lr, and how often you call the scheduler's step().",
)
_ROUNDED = Message(
    "not-updated",
    "warning",
    "{count:,} updates at a learning rate of {rate:g} have not changed {names} at all. The updates "
    "are so small that they are lost to rounding in {dtype}. Raise the learning rate, or keep the "
    "weights in a wider dtype and compute under torch.autocast.",
)


@dataclass
class _Group:
    """A parameter group. `zero_updates` are those at its end with no rate, from `zero_from` on."""

    parameters: list[Parameter]
    update: Update
    rate: float
    peak: float = 0
    has_risen: bool = False
    updates: int = 0
    zero_updates: int = 0
    zero_from: int = 0


class LearningRate(Rule):
    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._groups: dict[Parameter, _Group] = {}  # By the first parameter.
        self._norms: dict[Parameter, float] = {}
        self._is_finite = True

    def on_step(self, step: Step) -> None:
        self._is_finite = step.is_finite
        if step.is_finite:
            self._norms |= step.after

    def on_update(self, update: Update) -> None:
        has_gradients = update.gradients and (not update.norms or any(update.norms.values()))
        for index in (
            update.groups.keys() & update.rates if has_gradients and self._is_finite else ()
        ):
            parameters, rate = update.groups[index], update.rates[index]
            group = self._groups.setdefault(parameters[0], _Group(parameters, update, rate))
            group.has_risen, group.rate, group.peak = rate > group.rate, rate, max(group.peak, rate)
            group.updates += 1
            group.zero_updates = group.zero_updates + 1 if rate <= _NO_RATE * group.peak else 0
            group.zero_from = update.step if group.zero_updates == 1 else group.zero_from

    def review(self, *, is_over: bool) -> Iterator[RunFinding]:
        groups = [group for group in self._groups.values() if group.updates > 1]
        if idle := [group for group in groups if _stays_zero(group, is_over)]:
            places = [one for group in idle for one in group.parameters if one.steps]
            first = idle[0]
            if places:
                yield _ZERO.at(first.zero_from, first.update.line, places, count=first.zero_updates)
        # Another library's optimizer may keep what is rounded away, as a copy or a remainder.
        plain = [one for one in groups if one.update.kind.__module__.startswith("torch.optim")]
        yield from self._rounded([one for one in plain if one.rate and not one.has_risen])

    def _rounded(self, groups: list[_Group]) -> Iterator[RunFinding]:
        sizes = {one: norm / (one.elements or 1) ** 0.5 for one, norm in self._norms.items()}
        noise = _NOISE * max(sizes.values(), default=0)
        alike: dict[tuple[str | None, float, torch.dtype], list[Parameter]] = defaultdict(list)
        for group in groups:
            for one in group.parameters:
                alike[group.update.line, group.rate, one.dtype] += [one] * (
                    sizes.get(one, 0) > noise
                )
        for (line, rate, dtype), judged in alike.items():
            stuck = [one for one in judged if not one.has_changed and one.still_updates > 1]
            # In full precision, a few that are stuck have a vanishing gradient, with its own rule.
            if stuck and (dtype.itemsize < 4 or len(stuck) == len(judged)):
                name, count = str(dtype).removeprefix("torch."), stuck[0].still_updates
                yield _ROUNDED.at(self.run.steps, line, stuck, count=count, rate=rate, dtype=name)


def _stays_zero(group: _Group, is_over: bool) -> bool:
    """A schedule may well end at 0, but not spend a quarter of the run there."""
    is_long = group.zero_updates >= min(group.updates, max(8, group.updates / 4))
    return group.zero_updates >= _LONG_RUN or (is_over and is_long)
