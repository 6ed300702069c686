"""`zero`: gradients that are zero for good, and not only in some batch."""

from __future__ import annotations

from collections.abc import Iterator

from dotgrad.producer.watch.events import Step
from dotgrad.producer.watch.judge import RunFinding
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.rules.rule import Rule
from dotgrad.producer.watch.state import RunState

_DEAD_STEPS = 8


class Dead(Rule):
    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._zero_steps: dict[Parameter, tuple[int, int]] = {}  # The first one, and their count.

    def on_step(self, step: Step) -> None:
        for parameter, norm in step.after.items():
            if norm:
                self._zero_steps.pop(parameter, None)
                continue
            first, count = self._zero_steps.get(parameter, (step.number, 0))
            self._zero_steps[parameter] = first, count + 1
            # Only a traced step can tell why. A loss of 0, as a hinge loss reaches, is no fault.
            if count + 1 == _DEAD_STEPS and step.loss and first > 1:
                self.run.tracing.measure_again(self.run.steps)

    def review(self, *, is_over: bool) -> Iterator[RunFinding]:
        dead = {
            one.name: first
            for one, (first, count) in self._zero_steps.items()
            if count >= min(_DEAD_STEPS, one.steps if one.is_declared else self.run.steps)
        }
        for step in reversed(self.run.judge.graphs):
            left = {
                name
                for name in step.names.values()
                if dead.get(name, step.number + 1) <= step.number
            }
            for found in (
                self.run.judge.check("zero", step, {*step.names.values()} - left) if left else ()
            ):
                yield found.dated(min(dead[name] for name in left))
