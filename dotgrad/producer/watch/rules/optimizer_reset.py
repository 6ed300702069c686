"""`optimizer-reset`: an optimizer with state is made anew for every update."""

from __future__ import annotations

import torch

from dotgrad.producer.watch.events import Update
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.rules.rule import SURE, Message, Rule
from dotgrad.producer.watch.state import RunState

_RESET = Message(
    "optimizer-reset",
    "warning",
    "A new {kind} is created for every update of {names}, so it loses its momentum and other state "
    "each time. Create the optimizer once, before the loop. To change the learning rate, set it in "
    "param_groups.",
)


class OptimizerReset(Rule):
    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._lines_with_state: set[str | None] = set()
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
                found = _RESET.at(
                    steps[1], update.line, update.gradients, kind=update.kind.__name__
                )
                self.run.judge.add(found)
