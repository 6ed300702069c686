"""`frozen-moves`: a layer that the script meant to freeze still changes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn

from dotgrad.producer.watch.backward import BackwardCall
from dotgrad.producer.watch.code import line_matching
from dotgrad.producer.watch.judge import RunFinding
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.rules.rule import SURE, Message, Rule
from dotgrad.producer.watch.state import RunState

# What a script may assign in the belief that it freezes. On a tensor, the right name is no entry.
_FLAGS = ("requires_grad", "requires_grad_", "require_grad", "required_grad", "requires_grads")
_LEFT_OVER = Message(
    "frozen-moves",
    "warning",
    "The optimizer still changes {names}, although requires_grad is False. An old .grad is left, "
    "so momentum and weight decay still apply. Set .grad to None when you freeze a parameter.",
)
_NO_EFFECT = Message(
    "frozen-moves",
    "warning",
    "`.{flag} = False` only sets an attribute that torch never reads, so {names} still learn. "
    "Call requires_grad_(False) on the module.",
)


class FrozenMoves(Rule):
    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._updates: dict[Parameter, int] = {}  # Their count when each was first seen frozen.
        self._checksums: dict[Parameter, float] = {}
        self._flagged: dict[tuple[str, str | None], dict[Parameter, int]] = {}  # With the step.
        self._next_look = 1

    def before_backward(self, call: BackwardCall) -> None:
        run, step = self.run, call.step
        # Only parameters with a gradient can be moved.
        frozen = {
            one: tensor for one, tensor in call.with_gradient.items() if not tensor.requires_grad
        }
        self._updates = {one: self._updates.get(one, one.updates) for one in frozen if one.steps}
        due = {
            one: frozen[one]
            for one, first in self._updates.items()
            if 0 < one.updates - first <= SURE
        }
        if due:
            run.when_read(
                partial(self._compare, run.readings.checksums(due), step.number, step.line)
            )
        if step.number >= self._next_look and run.parameters.all:
            self._next_look = min(2 * step.number, step.number + 16)
            self._look_for_flags(call)

    def review(self, *, is_over: bool) -> Iterator[RunFinding]:
        for (flag, line), steps in self._flagged.items():
            if moving := [one for one in steps if one.updates and one.has_changed]:
                yield _NO_EFFECT.at(steps[moving[0]], line, moving, flag=flag)

    def _compare(self, checksums: dict[Parameter, float], step: int, line: str | None) -> None:
        moved = [one for one, new in checksums.items() if self._checksums.get(one, new) != new]
        self._checksums = checksums
        if moved:
            self.run.judge.add(_LEFT_OVER.at(step - 1, self.run.update_line or line, moved))

    def _look_for_flags(self, call: BackwardCall) -> None:
        alive = dict(self.run.parameters.alive())
        flagged: dict[tuple[str, str | None], dict[Parameter, int]] = {}
        models = {model for one in alive if (model := one.model()) is not None}
        owners: list[Any] = [module for model in models for module in model.modules()]
        for owner in (*owners, *alive.values()):
            for flag in (flag for flag in _FLAGS if vars(owner).get(flag) is False):
                tensors = [*owner.parameters()] if isinstance(owner, nn.Module) else [owner]
                line = line_matching(self.run.lines, call.caller, rf"\.{re.escape(flag)} *= *False")
                key = flag, line or call.step.line
                for one in filter(None, map(self.run.parameters.of, tensors)):
                    if alive[one].requires_grad:
                        first = self._flagged.get(key, {}).get(one, call.step.number)
                        flagged.setdefault(key, {})[one] = first
        self._flagged = flagged
