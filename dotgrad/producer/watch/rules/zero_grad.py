"""`zero_grad()` is missing, or is called in the wrong place."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

import torch

from dotgrad.producer.capture.nodes import saved_tensors
from dotgrad.producer.tensors import is_parameter
from dotgrad.producer.watch.backward import BackwardCall
from dotgrad.producer.watch.judge import RunFinding
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.rules.rule import SURE, CodeLine, Rule, named
from dotgrad.producer.watch.state import RunState, Step, Update


class Erased(Rule):
    """Gradients are cleared between the backward pass and the optimizer's step."""

    name = "not-updated"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._unused: set[Parameter] = set()
        self._streaks: dict[CodeLine, list[RunFinding]] = defaultdict(list)  # By step()'s line.
        self._sound_lines: set[CodeLine] = set()

    def on_step(self, step: Step) -> None:
        if not step.is_finite:
            self._unused.clear()
        self._unused |= step.useful.intersection(step.after)

    def on_update(self, update: Update) -> None:
        """A script may drop some gradients on purpose, but not all that an optimizer has."""
        expected = [one for group in update.groups.values() for one in group if one in self._unused]
        self._unused.difference_update(expected)
        if any(one in update.gradients and update.norms.get(one) != 0 for one in expected):
            self._sound_lines.add(update.line)
            self._streaks.pop(update.line, None)
        elif expected and len(streak := self._streaks[update.line]) < SURE:
            text = (
                f"The gradients of {named(expected)} are cleared before step() uses them, so these "
                "parameters do not learn. Call zero_grad() before backward() or after step(), and "
                "not between the two."
            )
            streak.append(self.finding(update.step, update.line, expected, text))
            if len(streak) == SURE:
                self.run.judge.add(streak[0])

    def review(self, *, is_over: bool) -> Iterator[RunFinding]:
        """Report the fault in a run that ended before it could repeat `SURE` times."""
        return (found[0] for line, found in self._streaks.items() if line not in self._sound_lines)


class LostBatches(Rule):
    """`zero_grad` erases the micro-batches that an update was meant to add up.

    Other scripts drop gradients on purpose: to attack the input, for a line search, or to combine
    them by hand. So this requires one line, no input gradient, and an untouched last gradient.
    """

    name = "not-updated"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        # For the lines that train only parameters, whether the loss is halved.
        self._is_halved: dict[CodeLine, bool] = {}
        self._last: Step | None = None  # Since the last update.
        self._count = self._repeats = 0  # Erased steps in a row; updates in a row after those.

    def before_backward(self, call: BackwardCall) -> None:
        if call.meter and all(map(is_parameter, call.walk.leaves.values())):
            last_ops = [*call.walk.ops][-2:]  # A loss scaler's product may follow the division.
            saved = (x for live in last_ops for x in saved_tensors(live) if not x.requires_grad)
            numbers = (float(one) for one in saved if one.is_cpu and one.numel() == 1)
            self._is_halved[call.step.line] = not {2, 0.5}.isdisjoint(numbers)

    def on_step(self, step: Step) -> None:
        last, self._last = self._last, step
        is_alike = last and last.useful and (last.line, last.reached) == (step.line, step.reached)
        self._count = self._count + 1 if is_alike and step.starts_from_zero else 1

    def on_update(self, update: Update) -> None:
        if self._last is None or self._last.useful.isdisjoint(update.gradients):
            return
        step, self._last = self._last, None
        ratios = step.changes_to(update.norms)
        is_lost = (
            step.line in self._is_halved
            # Two passes for one update are sharpness-aware minimisation, unless the loss is halved.
            and self._count >= (2 if self._is_halved[step.line] else 3)
            and update.kind is not torch.optim.LBFGS
            and all(update.gradients.values())
            and all(math.isclose(one, ratios[0], rel_tol=0.02) for one in ratios)
        )
        self._repeats = self._repeats + 1 if is_lost else 0
        if self._repeats == SURE and ratios:
            text = (
                f"Each update follows {self._count} backward calls, but uses only the last: "
                "zero_grad() has erased the gradients of the others. Call zero_grad() only after "
                "step()."
            )
            self.report(step.number, step.line, update.gradients, text)


class StaleGradient(Rule):
    """An update uses gradients that an earlier one has already used."""

    name = "stale-gradient"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._used: set[Parameter] = set()  # An update has used what their `.grad` holds.
        self._added_to: set[Parameter] = set()  # And a later step has added to that.
        self._repeats: Counter[Parameter] = Counter()
        self._never_cleared: dict[Parameter, bool] = {}

    def on_step(self, step: Step) -> None:
        left_over = {one for one, size in step.before.items() if size}
        self._used &= left_over
        self._added_to = self._used & (self._added_to | step.useful)
        if not self.run.updates:
            self._check_updates_by_hand(step, left_over)

    def on_update(self, update: Update) -> None:
        stale = [one for one, same in update.gradients.items() if same and one in self._added_to]
        self._used.update(update.gradients)
        self._added_to.difference_update(update.gradients)
        if stale := self._seen_often(stale, 2):  # Once may be on purpose.
            text = (
                f"This step() uses gradients of {named(stale)} that an earlier step() has already "
                "used. So each update uses the sum of all gradients so far. Call "
                "optimizer.zero_grad() after each step()."
            )
            self.report(update.step, update.line, stale, text)

    def _check_updates_by_hand(self, step: Step, left_over: set[Parameter]) -> None:
        """Updates without an optimizer are not seen, so report only a `.grad` never cleared."""
        kept = self._never_cleared
        kept |= {one: one not in kept or (kept[one] and one in left_over) for one in step.reached}
        if stale := self._seen_often([x for x in step.reached if x.has_changed and kept[x]], SURE):
            text = (
                f"The .grad of {named(stale)} still holds the gradient that the last update used. "
                "So each update uses the sum of all gradients so far. Call zero_grad(), or set "
                ".grad to None, after each update."
            )
            self.report(step.number, step.line, stale, text)

    def _seen_often(self, stale: list[Parameter], times: int) -> list[Parameter]:
        self._repeats.update(stale)
        return [one for one in stale if self._repeats[one] == times]
