"""`not-updated`: the script, or its loss scaler, skips every step for its gradients."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from dotgrad.producer.watch.events import Step, Update
from dotgrad.producer.watch.judge import RunFinding
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.rules.rule import SURE, Message, Rule
from dotgrad.producer.watch.state import RunState

_SEARCH = 32  # Skips in a row that a loss scaler may need to find its factor.
_LONG = 12  # The same once training has begun, with no `GradScaler`.
_SKIPS = "The last {count:,} updates were all skipped, since the gradients are not finite, so "
_BY_SCRIPT = Message(
    "not-updated",
    "warning",
    _SKIPS
    + (
        "the model no longer learns. Fix the NaN or infinity; the non-finite finding says "
        "where it starts."
    ),
)
_FIXED_FACTOR = Message(
    "not-updated",
    "warning",
    _SKIPS + "the model does not learn. The GradScaler's factor stays at {factor:,g} instead of "
    "going down. Create one GradScaler before the loop, and call its update() after each step().",
)


class _Streak(NamedTuple):
    first: int
    first_factor: float
    parameters: list[Parameter]
    factor: float = 1
    skips: int = 0


class Skipped(Rule):
    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._streaks: dict[str | None, _Streak] = {}  # By line.
        self._finite_lines: set[str | None] = set()

    def on_step(self, step: Step) -> None:
        if step.is_finite:
            self._finite_lines.add(step.line)
            self._streaks.pop(step.line, None)
        elif not any(step.before.get(one) for one in step.reached):  # A new accumulation.
            streak = self._streaks.get(step.line) or _Streak(step.number, step.scale, step.reached)
            self._streaks[step.line] = streak._replace(factor=step.scale, skips=streak.skips + 1)

    def on_update(self, update: Update) -> None:
        """A script may mend the gradients and go on. A fused optimizer is told to skip instead."""
        for line, streak in [*self._streaks.items()]:
            if not update.may_skip and not update.gradients.keys().isdisjoint(streak.parameters):
                del self._streaks[line]

    def review(self, *, is_over: bool) -> Iterator[RunFinding]:
        for line, streak in () if self.run.is_ruined else self._streaks.items():
            is_searching = 1 < streak.factor < streak.first_factor
            longest = _LONG if line in self._finite_lines and streak.factor == 1 else _SEARCH
            is_whole_run = is_over and line not in self._finite_lines and streak.skips >= SURE
            if (is_whole_run or streak.skips >= longest) and not is_searching:
                message = _FIXED_FACTOR if streak.factor > 1 else _BY_SCRIPT
                details = {"count": streak.skips, "factor": streak.factor}
                yield message.at(streak.first, line, streak.parameters, **details)
