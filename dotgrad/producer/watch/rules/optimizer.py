"""An optimizer takes its steps, but its learning rate or its state is wrong."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from dotgrad.producer.watch.judge import RunFinding
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.rules.rule import SURE, CodeLine, Rule, named
from dotgrad.producer.watch.state import RunState, Step, Update

# A rate this far below its peak is as good as 0. A decay that is stepped too often gets there.
_NO_RATE = torch.finfo(torch.float32).eps / 2
_LONG_RUN = 2000  # Updates. A warm-up by epoch may begin with many at a rate of 0.
# A bias before a norm gets only rounding noise, which is this far below its neighbours' gradients.
_NOISE = 1e-4


@dataclass
class _RateGroup:
    """A parameter group. Its last `zero_updates` had a rate of 0, from the step `zero_from` on."""

    parameters: list[Parameter]
    update: Update
    rate: float
    peak: float = 0
    has_risen: bool = False
    updates: int = 0
    zero_updates: int = 0
    zero_from: int = 0

    def stays_zero(self, is_over: bool) -> bool:
        """A schedule may well end at 0, but not spend a quarter of the run there."""
        is_long = self.zero_updates >= min(self.updates, max(8, self.updates / 4))
        return self.zero_updates >= _LONG_RUN or (is_over and is_long)


class LearningRate(Rule):
    """The learning rate is 0, or so small that updates are lost to rounding."""

    name = "not-updated"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._groups: dict[Parameter, _RateGroup] = {}  # By the first parameter.
        self._norms: dict[Parameter, float] = {}

    def on_step(self, step: Step) -> None:
        if step.is_finite:
            self._norms |= step.after

    def on_update(self, update: Update) -> None:
        has_gradients = update.gradients and (not update.norms or any(update.norms.values()))
        if not has_gradients or (self.run.last_step and not self.run.last_step.is_finite):
            return
        for index in update.groups.keys() & update.rates:
            parameters, rate = update.groups[index], update.rates[index]
            group = self._groups.setdefault(parameters[0], _RateGroup(parameters, update, rate))
            group.has_risen, group.rate, group.peak = rate > group.rate, rate, max(group.peak, rate)
            group.updates += 1
            group.zero_updates = group.zero_updates + 1 if rate <= _NO_RATE * group.peak else 0
            group.zero_from = update.step if group.zero_updates == 1 else group.zero_from

    def review(self, *, is_over: bool) -> Iterator[RunFinding]:
        groups = [group for group in self._groups.values() if group.updates > 1]
        idle = [group for group in groups if group.stays_zero(is_over)]
        if stuck := [one for group in idle for one in group.parameters if one.steps]:
            text = (
                f"The learning rate of {named(stuck)} has been 0, or almost 0, for the last "
                f"{idle[0].zero_updates:,} updates, so they do not change. Check the optimizer's "
                "lr, and how often you call the scheduler's step()."
            )
            yield self.finding(idle[0].zero_from, idle[0].update.line, stuck, text)
        # Another library's optimizer may keep what is rounded away, as a copy or a remainder.
        plain = [one for one in groups if one.update.kind.__module__.startswith("torch.optim")]
        yield from self._rounded([one for one in plain if one.rate and not one.has_risen])

    def _rounded(self, groups: list[_RateGroup]) -> Iterator[RunFinding]:
        sizes = {one: norm / (one.elements or 1) ** 0.5 for one, norm in self._norms.items()}
        noise, alike = _NOISE * max(sizes.values(), default=0), defaultdict(list)
        for group in groups:
            for one in group.parameters:
                if sizes.get(one, 0) > noise:
                    alike[group.update.line, group.rate, one.dtype].append(one)
        for (line, rate, dtype), judged in alike.items():
            stuck = [one for one in judged if not one.has_changed and one.unchanged_updates > 1]
            # In full precision, a few that are stuck have a vanishing gradient, with its own rule.
            if stuck and (dtype.itemsize < 4 or stuck == judged):
                text = (
                    f"{stuck[0].unchanged_updates:,} updates at a learning rate of {rate:g} have "
                    f"not changed {named(stuck)} at all. The updates are so small that they are "
                    f"lost to rounding in {str(dtype).removeprefix('torch.')}. Raise the learning "
                    "rate, or keep the weights in a wider dtype and compute under torch.autocast."
                )
                yield self.finding(self.run.steps, line, stuck, text, "rounded")


class OptimizerReset(Rule):
    """An optimizer with state is created anew for every update."""

    name = "optimizer-reset"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._lines_with_state: set[CodeLine] = set()
        self._resets: dict[Parameter, list[int]] = {}  # By the first parameter: steps in a row.

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        if any(optimizer.state.values()):
            self._lines_with_state.add(self.run.update_line)

    def on_update(self, update: Update) -> None:
        if (first := next(iter(update.gradients), None)) is None:
            return
        if update.had_state or update.line not in self._lines_with_state:
            self._resets[first] = []
        elif len(steps := self._resets.setdefault(first, [])) <= SURE:
            steps.append(update.step)
            if len(steps) > SURE:
                text = (
                    f"A new {update.kind.__name__} is created for every update of "
                    f"{named(update.gradients)}, so it loses its momentum and other state each "
                    "time. Create the optimizer once, before the loop. To change the learning "
                    "rate, set it in param_groups."
                )
                self.report(steps[1], update.line, update.gradients, text)
