"""The rules for one graph that any one step of a run proves."""

from __future__ import annotations

from dotgrad.producer.watch.events import Step
from dotgrad.producer.watch.rules.rule import Rule

_RULES = (
    "double-softmax",
    "loss-input",
    "target-leak",
    "label-shift",
    "padding-in-loss",
    "broadcast",
    "constant-term",
    "batch-mixing",
)


class OneStep(Rule):
    def on_step(self, step: Step) -> None:
        if step.measured is not None:
            for rule in _RULES:
                for found in self.run.judge.check(rule, step.measured):
                    self.run.judge.add(found)
