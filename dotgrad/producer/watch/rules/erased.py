"""`not-updated`: gradients are cleared between the backward pass and the optimizer's step."""

from __future__ import annotations

from collections.abc import Iterator

from dotgrad.producer.watch.events import Step, Update
from dotgrad.producer.watch.judge import RunFinding
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.rules.rule import SURE, Message, Rule
from dotgrad.producer.watch.state import RunState

_ERASED = Message(
    "not-updated",
    "warning",
    "The gradients of {names} are cleared before step() uses them, so these parameters do not "
    "learn. Call zero_grad() before backward() or after step(), and not between the two.",
)


class Erased(Rule):
    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._unused: set[Parameter] = set()
        self._streaks: dict[str | None, list[RunFinding]] = {}  # By the line of step().
        self._sound_lines: set[str | None] = set()

    def on_step(self, step: Step) -> None:
        self._unused = self._unused | (step.useful & step.after.keys()) if step.is_finite else set()

    def on_update(self, update: Update) -> None:
        """A script may drop some gradients on purpose, but not all that an optimizer has."""
        expected = [one for group in update.groups.values() for one in group if one in self._unused]
        self._unused.difference_update(expected)
        if any(one in update.gradients and update.norms.get(one) != 0 for one in expected):
            self._sound_lines.add(update.line)
            self._streaks.pop(update.line, None)
        elif expected and len(streak := self._streaks.setdefault(update.line, [])) < SURE:
            streak.append(_ERASED.at(update.step, update.line, expected))
            if len(streak) == SURE:
                self.run.judge.add(streak[0])

    def review(self, *, is_over: bool) -> Iterator[RunFinding]:
        """A short run has no three updates."""
        return (found[0] for line, found in self._streaks.items() if line not in self._sound_lines)
