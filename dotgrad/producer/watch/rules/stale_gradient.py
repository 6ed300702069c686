"""`stale-gradient`: an update uses gradients that an earlier one has already used."""

from __future__ import annotations

from collections import Counter

from dotgrad.producer.watch.events import Step, Update
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.rules.rule import SURE, Message, Rule
from dotgrad.producer.watch.state import RunState

_SUM = "So each update uses the sum of all gradients so far. "
_BY_OPTIMIZER = Message(
    "stale-gradient",
    "warning",
    "This step() uses gradients of {names} that an earlier step() has already used. "
    f"{_SUM}Call optimizer.zero_grad() after each step().",
)
_BY_HAND = Message(
    "stale-gradient",
    "warning",
    "The .grad of {names} still holds the gradient that the last update used. "
    f"{_SUM}Call zero_grad(), or set .grad to None, after each update.",
)


class StaleGradient(Rule):
    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._used: set[Parameter] = set()  # An update has used what their `.grad` holds.
        self._added_to: set[Parameter] = set()  # And a later step has added to that.
        self._repeats: Counter[Parameter] = Counter()
        self._never_cleared: dict[Parameter, bool] = {}

    def on_step(self, step: Step) -> None:
        left_over = {one for one, norm in step.before.items() if norm}
        self._used &= left_over
        self._added_to = self._used & (self._added_to | step.useful)
        if not self.run.updates:
            self._check_updates_by_hand(step, left_over)

    def on_update(self, update: Update) -> None:
        stale = [
            one for one, is_same in update.gradients.items() if is_same and one in self._added_to
        ]
        self._repeats.update(stale)
        self._used.update(update.gradients)
        self._added_to.difference_update(update.gradients)
        if stale := [one for one in stale if self._repeats[one] == 2]:  # Once may be on purpose.
            self.run.judge.add(_BY_OPTIMIZER.at(update.step, update.line, stale))

    def _check_updates_by_hand(self, step: Step, left_over: set[Parameter]) -> None:
        """Those are not seen, so only a gradient that is never cleared is sure to be stale."""
        for one in step.reached:
            self._never_cleared[one] = one not in self._never_cleared or (
                self._never_cleared[one] and one in left_over
            )
        moving = [one for one in step.reached if one.has_changed and self._never_cleared[one]]
        self._repeats.update(moving)
        if stale := [one for one in moving if self._repeats[one] == SURE]:
            self.run.judge.add(_BY_HAND.at(step.number, step.line, stale))
