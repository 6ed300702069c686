"""A model is trained in evaluation mode, or a layer is trained though it was meant to be frozen."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from dotgrad.producer.frames import callers
from dotgrad.producer.watch.backward import BackwardCall
from dotgrad.producer.watch.judge import RunFinding
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.rules.rule import SURE, CodeLine, Rule, named
from dotgrad.producer.watch.state import RunState, Step, Update

# Attributes that a script may set in the belief that they freeze. torch reads none of them.
_FLAGS = ("requires_grad", "requires_grad_", "require_grad", "required_grad", "requires_grads")


class EvalMode(Rule):
    name = "eval-mode"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._mode_matters: dict[Parameter, bool] = {}
        self._switches: WeakKeyDictionary[nn.Module, CodeLine] = WeakKeyDictionary()  # In order.
        self._in_training: set[Parameter] = set()  # Since their last update.
        self._in_eval: set[Parameter] = set()
        self._trained: set[Parameter] = set()
        self._first_steps: dict[Parameter, int] = {}  # The first update in evaluation mode.

    def after_backward(self, call: BackwardCall, error: Exception | None) -> None:
        if new := call.step.in_eval.difference(self._mode_matters):
            matters = {model: _reads_mode(model) for model in {one.model() for one in new}}
            self._mode_matters |= {one: matters[one.model()] for one in new}

    def before_eval(self, module: nn.Module, caller: FrameType) -> None:
        """A class's own `train` method only passes the call on, so its lines are skipped."""
        methods = [getattr(vars(x).get("train"), "__code__", None) for x in type(module).__mro__]
        caller = next((one for one in callers(caller) if one.f_code not in methods), caller)
        self._switches.pop(module, None)
        self._switches[module] = self.run.lines.in_script(caller)

    def on_step(self, step: Step) -> None:
        self._in_eval |= step.in_eval
        self._in_training |= step.trained

    def on_update(self, update: Update) -> None:
        trained = self._in_training.intersection(update.gradients)
        left = (self._in_eval & self._trained).intersection(update.gradients) - trained
        self._trained |= trained
        self._in_training -= trained
        self._in_eval.difference_update(update.gradients)
        # One update may be on purpose.
        if again := [one for one in self._first_steps if one in left and self._mode_matters[one]]:
            text = (
                "The model was switched to eval() and is still being trained. Dropout is off, and "
                "BatchNorm no longer updates its statistics. Call train() after validation."
            )
            model = again[0].model()
            lines = [line for one, line in self._switches.items() if model in {*one.modules()}]
            self.report(self._first_steps[again[0]], [update.line, *lines][-1], again, text)
            self._trained.difference_update(again)
        kept = {one: first for one, first in self._first_steps.items() if one not in trained}
        self._first_steps = {one: update.step for one in update.gradients if one in left} | kept


def _reads_mode(model: nn.Module | None) -> bool:
    """Whether some `forward` reads `self.training`, as those of Dropout and BatchNorm do."""
    modules = model.modules() if model is not None else ()
    functions = (vars(kind).get("forward") for one in modules for kind in type(one).__mro__)
    codes = filter(None, (getattr(function, "__code__", None) for function in functions))
    return any("training" in code.co_names for code in codes)


class FrozenMoves(Rule):
    name = "frozen-moves"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._updates: dict[Parameter, int] = {}  # Each one's `updates` when first seen frozen.
        self._checksums: dict[Parameter, float] = {}
        # By a flag: the parameters under it, each with the step at which it was first seen.
        self._flagged: dict[str, dict[Parameter, int]] = defaultdict(dict)
        self._next_look = 1

    def before_backward(self, call: BackwardCall) -> None:
        run, step = self.run, call.step
        # Only a parameter with a gradient can be moved.
        frozen = [one for one, x in call.with_gradient.items() if one.steps and not x.requires_grad]
        self._updates = {one: self._updates.get(one, one.updates) for one in frozen}
        if due := [one for one in frozen if 0 < one.updates - self._updates[one] <= SURE]:
            checksums = run.readings.checksums({one: call.with_gradient[one] for one in due})
            run.readings.when_read(partial(self._compare, checksums, step))
        if step.number >= self._next_look and run.parameters.all:
            self._next_look = min(2 * step.number, step.number + 16)
            self._look_for_flags(call)

    def review(self, *, is_over: bool) -> Iterator[RunFinding]:
        for flag, steps in self._flagged.items():
            if moving := [one for one in steps if one.updates and one.has_changed]:
                text = (
                    f"`.{flag} = False` only sets an attribute that torch never reads, so "
                    f"{named(moving)} still learn. Call requires_grad_(False) on the module."
                )
                yield self.finding(steps[moving[0]], moving[0].update_line, moving, text, flag)

    def _compare(self, checksums: dict[Parameter, float], step: Step) -> None:
        old, self._checksums = self._checksums, checksums
        if moved := [one for one, new in checksums.items() if old.get(one, new) != new]:
            text = (
                f"The optimizer still changes {named(moved)}, although requires_grad is False. An "
                "old .grad is left, so momentum and weight decay still apply. Set .grad to None "
                "when you freeze a parameter."
            )
            self.report(step.number - 1, moved[0].update_line, moved, text)

    def _look_for_flags(self, call: BackwardCall) -> None:
        alive = self.run.parameters.alive()
        earlier, self._flagged = self._flagged, defaultdict(dict)
        models = {model for one in alive if (model := one.model()) is not None}
        owners: list[Any] = [*(x for model in models for x in model.modules()), *alive.values()]
        for owner in owners:
            for flag in [name for name in _FLAGS if vars(owner).get(name) is False]:
                for tensor in owner.parameters() if isinstance(owner, nn.Module) else [owner]:
                    if tensor.requires_grad and (one := self.run.parameters.of(tensor)):
                        self._flagged[flag][one] = earlier[flag].get(one, call.step.number)
