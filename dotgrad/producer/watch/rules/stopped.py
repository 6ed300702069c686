"""`not-updated`: updates that stop for good, for an optimizer or for a layer that is cut off."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from dotgrad.producer.watch.events import Step, Update
from dotgrad.producer.watch.judge import RunFinding, StepGraph
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.rules.rule import Message, Rule
from dotgrad.producer.watch.state import RunState

_LONG = 16  # Steps. It must also be four times as long as any pause that has ended.
_NO_STEP = Message(
    "not-updated",
    "warning",
    "Gradients still reach {names}, but their optimizer has taken no step in the last {count:,} "
    "backward calls. Check the condition under which you call step().",
)
_CUT = Message(
    "not-updated",
    "warning",
    "No gradient has reached {names} in the last {count:,} steps, although they were trained "
    "before and are still used. {cut} stops the gradient. Remove that call, or freeze them with "
    "requires_grad_(False).",
)


class Stopped(Rule):
    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._last: Step | None = None
        # The line of the backward call before each one's last update.
        self._update_lines: dict[Parameter, str | None] = {}
        self._waits: Counter[Parameter] = Counter()  # The steps of that line since then.
        self._last_reached: dict[Parameter, int] = {}
        self._longest_pause: Counter[Parameter] = Counter()

    def on_step(self, step: Step) -> None:
        self._last = step
        self._waits.update(
            one for one in step.useful - step.in_eval if self._update_lines.get(one) == step.line
        )
        for one in step.reached:
            if (pause := step.number - self._last_reached.get(one, step.number)) > 1:
                self._longest_pause[one] = max(self._longest_pause[one], pause)
            self._last_reached[one] = step.number
        # Only a traced step tells a cut from a layer that is no longer called.
        if step.number % 4 == 0 and any(
            _LONG // 2 <= step.number - last < _LONG // 2 + 4 and self._is_cut_off(one)
            for one, last in self._last_reached.items()
        ):
            self.run.tracing.measure_again(self.run.steps)

    def on_update(self, update: Update) -> None:
        for one in update.gradients:
            self._update_lines[one] = self._last.line if self._last else None
            if (wait := self._waits.pop(one, 0)) > 1:
                self._longest_pause[one] = max(self._longest_pause[one], wait)

    def review(self, *, is_over: bool) -> Iterator[RunFinding]:
        if self._last is None or self.run.is_ruined:
            return
        now = self._last.number
        waiting = [
            one for one, wait in self._waits.items() if self._is_long(one, wait) and one.updates > 1
        ]
        if waiting:
            count = self._waits[waiting[0]]
            yield _NO_STEP.at(now - count + 1, self._update_lines[waiting[0]], waiting, count=count)
        for step in self.run.judge.graphs[-1:]:
            if cuts := self._cuts(step, now):
                first, line = next(iter(cuts.items()))
                last, cut = self._last_reached[first], step.graph.facts.cuts.get(line, line)
                yield _CUT.at(last + 1, line, cuts, count=now - last, cut=cut)

    def _cuts(self, step: StepGraph, now: int) -> dict[Parameter, str]:
        """The parameters that have long been idle and that `step` shows cut off, with the line."""
        idle = {
            one.name: one
            for one, last in self._last_reached.items()
            if one.updates and last < step.number and self._is_long(one, now - last)
        }
        return {
            idle[name]: node.source
            for node in step.graph.nodes
            if node.status == "detached" and node.source
            if (name := step.names.get(node.name or "")) in idle
        }

    def _is_long(self, parameter: Parameter, steps: int) -> bool:
        return steps >= max(_LONG, 4 * self._longest_pause[parameter])

    def _is_cut_off(self, parameter: Parameter) -> bool:
        tensor = parameter.get()
        was_steady = parameter.updates > 1 and self._longest_pause[parameter] < 4
        return was_steady and tensor is not None and tensor.requires_grad
