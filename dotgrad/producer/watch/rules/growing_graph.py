"""`growing-graph`: graphs that grow from step to step, and those of earlier steps that stay alive.

A marker in the metadata of one node of each step's graph lives exactly as long as that node.
"""

from __future__ import annotations

import gc
import re
import weakref

from dotgrad.producer.capture.walk import AutogradGraph
from dotgrad.producer.internals import next_number
from dotgrad.producer.steps import script_variables
from dotgrad.producer.watch.backward import BackwardCall
from dotgrad.producer.watch.code import held_by, line_matching
from dotgrad.producer.watch.judge import RunFinding
from dotgrad.producer.watch.rules.rule import SURE, Message, Rule
from dotgrad.producer.watch.state import RunState

_MARKER = "dotgrad.step"
_KEPT_UPDATES = 12  # A script's variables may well hold the graphs of some earlier updates.
_KEPT_AT_FIRST = 6  # The same, where those are most of all its steps.
_KEPT_STEPS = 4096  # Without an optimizer, nothing tells where an accumulation ends.
# A line that adds to a variable: `x += y`, `x.append(y)`, `x = x + y` or `x[i] = y`.
_GROWS = r"\b{0}(\[.*\])? *(\+=|\.(append|extend|insert)\(|=.*\b{0}\b)|\b{0}\[.*\] *="
_GROWING_STEPS = 16
_GROWN = Message(
    "growing-graph",
    "warning",
    "Each step's graph contains the graph of the step before. It has grown from {first:,} ops to "
    "{last:,}, so each step takes more time and memory. Call detach() on whatever you keep from "
    "the last step, such as a hidden state or a running loss. You then do not need "
    "retain_graph=True.",
)
_KEPT = Message(
    "growing-graph",
    "warning",
    "The graphs of {count:,} steps are still in memory, held by {names}, so memory grows with each "
    "step. Store loss.item() or tensor.detach() instead of the tensor.",
)


class _Marker:
    def __init__(self, step: int, updates: int) -> None:
        self.step, self.updates = step, updates


class GrowingGraph(Rule):
    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._markers: weakref.WeakSet[_Marker] = weakref.WeakSet()
        self._next_look = self._next_number = 0
        self._sizes: list[int] = []  # Of the last graphs, while each has held the one before.
        self._line: str | None = None  # Where they join.
        self._has_shrunk = self._is_reported = False

    def after_backward(self, call: BackwardCall, error: Exception | None) -> None:
        if self._is_reported:
            return
        numbers, previous = call.numbers, self._sizes[-1] if self._sizes else 0
        if new := [number for number in numbers if number >= self._next_number]:
            self._mark(call, new)
        if not (new and len(numbers) > previous and 2 * len(call.carried) > previous):
            self._has_shrunk |= len(self._sizes) > 1
            self._sizes, self._line = [], call.step.line
        elif call.meter and (joint := call.first_user()) is not None:
            self._line = call.draft.builder.graph.nodes[call.draft.ops[joint]].source or self._line
        self._sizes.append(len(numbers))
        self._next_number = next_number()
        if len(self._sizes) > _GROWING_STEPS:
            self._report(self._growth())
        elif len(self._sizes) == 1 and self._keeps_too_many():
            gc.collect()  # Those that only a cycle holds will be freed in time.
            if self._keeps_too_many():
                self._report(self._kept(call))
            self._next_look = 2 * self.run.steps

    def at_end(self, *, is_over: bool) -> None:
        """A short run is over before growth is beyond doubt."""
        if len(self._sizes) > SURE and not (self._has_shrunk or self._is_reported):
            self._report(self._growth())

    def _mark(self, call: BackwardCall, new: list[int]) -> None:
        """The oldest op that takes an activation is kept alive by nearly any later tensor."""
        run, new = self.run, sorted(new)
        inner = (number for number in new if len(call.walk.ops[call.numbers[number]]) > 1)
        updates = run.updates or run.steps * any(one.has_changed for one in run.parameters.all)
        marker = call.numbers[next(inner, new[0])].metadata[_MARKER] = _Marker(run.steps, updates)
        self._markers.add(marker)

    def _keeps_too_many(self) -> bool:
        count, step = len(self._markers), self.run.steps
        tolerated = _KEPT_AT_FIRST if 2 * count > step else _KEPT_UPDATES
        updates = {marker.updates for marker in self._markers} if count > tolerated else ()
        return step >= self._next_look and (len(updates) > tolerated or count > _KEPT_STEPS)

    def _report(self, found: RunFinding) -> None:
        self._is_reported = True
        self.run.judge.add(found)

    def _growth(self) -> RunFinding:
        first, last = self._sizes[0], self._sizes[-1]
        return _GROWN.at(self.run.steps, self._line, ["the loss"], first=first, last=last)

    def _kept(self, call: BackwardCall) -> RunFinding:
        oldest = sorted(marker.step for marker in self._markers)[:-2]
        holder, line = "the script", None
        for name, tensor in held_by(script_variables(call.caller)):
            markers = (live.metadata.get(_MARKER) for live in AutogradGraph([tensor]).ops)
            if any(marker and marker.step in oldest for marker in markers):
                grows = _GROWS.format(re.escape(name.rpartition(".")[2]))
                holder, line = name, line_matching(self.run.lines, call.caller, grows)
                break
        return _KEPT.at(self.run.steps, line or call.step.line, [holder], count=len(self._markers))
