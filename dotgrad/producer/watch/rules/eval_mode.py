"""`eval-mode`: training goes on after `eval()`."""

from __future__ import annotations

from torch import nn

from dotgrad.producer.watch.backward import BackwardCall
from dotgrad.producer.watch.code import line_matching
from dotgrad.producer.watch.events import Step, Update
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.rules.rule import Message, Rule
from dotgrad.producer.watch.state import RunState

_LEFT = Message(
    "eval-mode",
    "warning",
    "The model was switched to eval() and is still being trained. Dropout is off, and BatchNorm no "
    "longer updates its statistics. Call train() after validation.",
)


class EvalMode(Rule):
    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._heeding: dict[Parameter, bool] = {}
        self._line: str | None = None
        self._in_training: set[Parameter] = set()  # Since their last update.
        self._in_eval: set[Parameter] = set()
        self._trained: set[Parameter] = set()
        self._first_steps: dict[Parameter, int] = {}  # Of the updates in evaluation mode.

    def after_backward(self, call: BackwardCall, error: Exception | None) -> None:
        if new := call.step.in_eval - self._heeding.keys():
            heeds = {model: _heeds_mode(model) for model in {one.model() for one in new}}
            self._heeding |= {one: heeds[one.model()] for one in new}
            line = line_matching(self.run.lines, call.caller, r"\.eval\(\)|\.train\(False\)")
            self._line = line or call.step.line

    def on_step(self, step: Step) -> None:
        self._in_eval |= step.in_eval
        self._in_training |= step.useful - step.in_eval

    def on_update(self, update: Update) -> None:
        trained = self._in_training.intersection(update.gradients)
        left = (self._in_eval.intersection(update.gradients) - trained) & self._trained
        self._trained |= trained
        self._in_training -= trained
        self._in_eval.difference_update(update.gradients)
        again = [one for one in self._first_steps if one in left and self._heeding[one]]
        if again:  # Once may be on purpose.
            self.run.judge.add(_LEFT.at(self._first_steps[again[0]], self._line, again))
            self._trained.difference_update(again)
        kept = {one: first for one, first in self._first_steps.items() if one not in trained}
        self._first_steps = {one: update.step for one in update.gradients if one in left} | kept


def _heeds_mode(model: nn.Module | None) -> bool:
    """Whether some `forward` asks for `self.training`, as those of Dropout and BatchNorm do."""
    functions = (
        vars(kind).get("forward")
        for one in (model.modules() if model is not None else ())
        for kind in type(one).__mro__
    )
    codes = (getattr(function, "__code__", None) for function in functions)
    return any(code is not None and "training" in code.co_names for code in codes)
