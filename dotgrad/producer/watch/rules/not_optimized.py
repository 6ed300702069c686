"""`not-optimized`: parameters that get gradients, but are in no optimizer and never change."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import torch

from dotgrad.producer.watch.events import Step
from dotgrad.producer.watch.judge import RunFinding
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.rules.rule import SURE, Message, Rule
from dotgrad.producer.watch.state import RunState

_NEVER_LEARNS = (
    "Gradients reach {names}, but these parameters are in no optimizer and never change. "
)
_LEFT_OUT = Message(
    "not-optimized",
    "warning",
    _NEVER_LEARNS + "Pass them to the optimizer, and create it after the model has its final "
    "layers and device. If they should not learn, freeze them with requires_grad_(False).",
)
_FIXED = Message(
    "not-optimized",
    "info",
    _NEVER_LEARNS + "That seems intended. requires_grad_(False) would save time.",
)
_STRAYS = {
    "unregistered": Message(
        "not-optimized",
        "warning",
        _NEVER_LEARNS + "The model does not register them, so parameters() leaves them out. Use "
        "nn.ModuleList or nn.ModuleDict for layers, and nn.Parameter for tensors.",
    ),
    "converted": Message(
        "not-optimized",
        "warning",
        "{names} is not a parameter, but a tensor computed from one, for example by .to() or a "
        "product. The parameter itself is in no optimizer and never changes. Convert first and "
        "wrap last: nn.Parameter(tensor.to(device)).",
    ),
}


class NotOptimized(Rule):
    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._with_gradient: set[Parameter] = set()
        self._in_training: set[Parameter] = set()
        self._line: str | None = None

    def on_step(self, step: Step) -> None:
        self._with_gradient |= step.useful
        self._in_training |= step.useful - step.in_eval
        self._line = step.line

    def review(self, *, is_over: bool) -> Iterator[RunFinding]:
        groups = defaultdict(list)
        for one in self.run.parameters.all:
            if one in self._with_gradient and not (one.is_held or one.has_changed):
                # Half-precision weights rightly stand still while their float32 copies learn.
                has_master = self.run.has_master_weights and one.dtype != torch.float32
                least = 1 if self.run.updates and one.is_declared else SURE
                if one.still_steps >= least and not has_master:
                    groups[self._message(one)].append(one)
        for message, group in groups.items():
            yield message.at(self.run.steps, self._line, group)

    def _message(self, parameter: Parameter) -> Message:
        if parameter.stray:
            return _STRAYS[parameter.stray]
        is_input = self.run.updates and not parameter.is_declared
        return _LEFT_OUT if parameter in self._in_training and not is_input else _FIXED
