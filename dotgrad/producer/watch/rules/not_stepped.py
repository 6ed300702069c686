"""`not-updated`: an optimizer holds the parameters, but takes no step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from dotgrad.producer.watch.events import Step, Update
from dotgrad.producer.watch.judge import RunFinding
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.rules.rule import SURE, Message, Rule
from dotgrad.producer.watch.state import RunState

_LONG_ACCUMULATION = 2000  # Steps.
_NEVER = Message(
    "not-updated",
    "warning",
    "Gradients reach {names}, but their optimizer has never taken a step, so they do not change. "
    "Call optimizer.step() after backward().",
)


class NotStepped(Rule):
    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._stepped: set[Parameter] = set()
        self._unused: set[Parameter] = set()  # Those with a gradient that no update has used.
        self._discarded: Counter[Parameter] = Counter()
        self._line: str | None = None

    def on_step(self, step: Step) -> None:
        cleared = {one for one in self._unused if not step.before.get(one)}
        self._discarded.update(cleared)
        self._unused = (self._unused - cleared) | (step.useful - self._stepped)
        self._line = step.line

    def on_update(self, update: Update) -> None:
        self._stepped.update(*update.groups.values())
        self._unused -= self._stepped

    def review(self, *, is_over: bool) -> Iterator[RunFinding]:
        least = SURE if is_over else _LONG_ACCUMULATION
        waiting = [
            one
            for one in self.run.parameters.all
            if one.is_held and one.still_steps and not (one in self._stepped or one.has_changed)
            if self._discarded[one] >= SURE or (one in self._unused and one.still_steps >= least)
        ]
        if waiting:
            yield _NEVER.at(self.run.steps, self._line, waiting)
