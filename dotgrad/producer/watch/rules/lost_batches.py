"""`not-updated`: `zero_grad` erases the micro-batches that an update was meant to add up.

Other scripts throw gradients away on purpose: for an attack on the input, for a line search, or to
combine them by hand. So this wants one line, no input gradient, and an untouched last gradient.
"""

from __future__ import annotations

import math

from torch.optim import LBFGS

from dotgrad.producer.capture.nodes import saved_tensors
from dotgrad.producer.tensors import is_parameter
from dotgrad.producer.watch.backward import BackwardCall
from dotgrad.producer.watch.events import Step, Update
from dotgrad.producer.watch.rules.rule import SURE, Message, Rule
from dotgrad.producer.watch.state import RunState

_LOST = Message(
    "not-updated",
    "warning",
    "Each update follows {count} backward calls, but uses only the last: zero_grad() has erased "
    "the gradients of the others. Call zero_grad() only after step().",
)


class LostBatches(Rule):
    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        # For the lines that train only parameters, what the loss is multiplied or divided by.
        self._numbers: dict[str | None, set[float]] = {}
        self._last: Step | None = None  # Since the last update.
        self._count = self._repeats = 0  # Of such steps in a row, and of such updates.

    def before_backward(self, call: BackwardCall) -> None:
        if call.meter and all(map(is_parameter, call.walk.leaves.values())):
            last_ops = [*call.walk.ops][-2:]  # A loss scaler's product may follow the division.
            saved = (tensor for live in last_ops for tensor in saved_tensors(live))
            self._numbers[call.step.line] = {
                float(one)
                for one in saved
                if one.is_cpu and one.numel() == 1 and not one.requires_grad
            }

    def on_step(self, step: Step) -> None:
        last, self._last = self._last, step
        is_alike = last and last.useful and (last.line, last.reached) == (step.line, step.reached)
        is_erased = not any(map(step.before.get, step.reached))
        self._count = self._count + 1 if is_alike and is_erased else 1

    def on_update(self, update: Update) -> None:
        if self._last is None or self._last.useful.isdisjoint(update.gradients):
            return
        step, count, self._last = self._last, self._count, None
        # Two passes for one update are sharpness-aware minimisation, unless the loss is halved.
        numbers = self._numbers.get(step.line)
        is_meant = numbers is not None and (count > 2 or (count == 2 and bool(numbers & {2, 0.5})))
        ratios = [
            norm / step.after[one] for one, norm in update.norms.items() if step.after.get(one)
        ]
        is_untouched = all(update.gradients.values()) and all(
            math.isclose(one, ratios[0], rel_tol=0.02) for one in ratios
        )
        is_lost = is_meant and is_untouched and update.kind is not LBFGS
        self._repeats = self._repeats + 1 if is_lost else 0
        if self._repeats == SURE and ratios:
            self.run.judge.add(_LOST.at(step.number, step.line, update.gradients, count=count))
