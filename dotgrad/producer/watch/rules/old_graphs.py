"""Parts of earlier steps' graphs that are still alive, or still in use."""

from __future__ import annotations

import gc
import weakref
from dataclasses import dataclass

from dotgrad.producer import internals
from dotgrad.producer.capture.walk import AutogradGraph, is_accumulator
from dotgrad.producer.steps import script_variables
from dotgrad.producer.watch.backward import BackwardCall
from dotgrad.producer.watch.rules.rule import SURE, CodeLine, Rule, named
from dotgrad.producer.watch.state import RunState
from dotgrad.producer.watch.variables import tensors_in_variables

_MARKER = "dotgrad.step"
_KEPT_UPDATES = 12  # A script's variables may well hold the graphs of some earlier updates.
_KEPT_AT_FIRST = 6  # The lower limit, if more than half of all steps are still in memory.
_KEPT_STEPS = 4096  # Without an optimizer, nothing tells where an accumulation ends.
_GROWING_STEPS = 16


@dataclass(eq=False)
class _Marker:
    """Stored in the metadata of one node of each step, so it lives as long as that node."""

    step: int
    updates: int


class GrowingGraph(Rule):
    name = "growing-graph"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._markers: weakref.WeakSet[_Marker] = weakref.WeakSet()
        self._next_look = self._next_number = 0
        self._sizes: list[int] = []  # Of the last graphs, if each contained the one before.
        self._line: CodeLine = None  # Where they join.
        self._side_lines: dict[int, CodeLine] = {}  # By number, of traced ops that feed no loss.
        self._has_shrunk = self._is_reported = False

    def after_backward(self, call: BackwardCall, error: Exception | None) -> None:
        if self._is_reported:
            return
        size, previous = len(call.numbers), self._sizes[-1] if self._sizes else 0
        if new := sorted([number for number in call.numbers if number >= self._next_number]):
            self._mark(call, new)
        if not (new and size > previous and 2 * len(call.carried) > previous):
            self._has_shrunk |= len(self._sizes) > 1
            self._sizes, self._line = [], call.step.line
        elif call.meter and (joint := call.joining_op()) is not None:
            self._line = call.draft.builder.graph.nodes[joint].source or self._line
        self._sizes.append(size)
        if trace := self.run.tracing.trace:
            lines = self._side_lines if trace.flow.step else {}
            lines |= {at: x.source for at, x in trace.origins.items() if at >= self._next_number}
            self._side_lines = {at: lines[at] for at in lines.keys() - call.numbers}
        self._next_number = internals.next_number()
        if len(self._sizes) > _GROWING_STEPS:
            self._report_growth()
        elif len(self._sizes) == 1 and self._keeps_too_many():
            gc.collect()  # Those that only a cycle holds will be freed in time.
            if self._keeps_too_many():
                self._report_kept(call)
            self._next_look = 2 * self.run.steps

    def at_end(self, *, is_over: bool) -> None:
        """Report growth in a run that ended before `_GROWING_STEPS` steps could show it."""
        if len(self._sizes) > SURE and not (self._has_shrunk or self._is_reported):
            self._report_growth()

    def _mark(self, call: BackwardCall, new: list[int]) -> None:
        """Mark the oldest op with several inputs. Nearly any later tensor keeps that alive."""
        run = self.run
        inner = (number for number in new if len(call.walk.ops[call.numbers[number]]) > 1)
        updates = run.updates or run.steps * any(one.has_changed for one in run.parameters.all)
        marker = call.numbers[next(inner, new[0])].metadata[_MARKER] = _Marker(run.steps, updates)
        self._markers.add(marker)

    def _keeps_too_many(self) -> bool:
        count, step = len(self._markers), self.run.steps
        tolerated = _KEPT_AT_FIRST if 2 * count > step else _KEPT_UPDATES
        updates = {marker.updates for marker in self._markers} if count > tolerated else ()
        return step >= self._next_look and (len(updates) > tolerated or count > _KEPT_STEPS)

    def _report_growth(self) -> None:
        text = (
            "Each step's graph contains the graph of the step before. It has grown from "
            f"{self._sizes[0]:,} ops to {self._sizes[-1]:,}, so each step takes more time and "
            "memory. Call detach() on whatever you keep from the last step, such as a hidden state "
            "or a running loss. You then do not need retain_graph=True."
        )
        self._is_reported = True
        self.report(self.run.steps, self._line, ["the loss"], text)

    def _report_kept(self, call: BackwardCall) -> None:
        oldest = sorted(marker.step for marker in self._markers)[:-2]
        holder, line = "the script", None
        for name, tensor in tensors_in_variables(script_variables(call.caller)):
            ops = AutogradGraph([tensor]).ops
            markers = (live.metadata.get(_MARKER) for live in ops)
            if any(marker and marker.step in oldest for marker in markers):
                # An op that the loss does not need, such as `total += loss`, shows the line.
                numbers = self._side_lines.keys() & map(internals.sequence_number, ops)
                holder, line = name, self._side_lines.get(max(numbers, default=-1))
                break
        text = (
            f"The graphs of {len(self._markers):,} steps are still in memory, held by {holder}, so "
            "memory grows with each step. Keep loss.item() or tensor.detach() instead of the "
            "tensor."
        )
        self._is_reported = True
        self.report(self.run.steps, line or call.step.line, [holder], text)


class StaleWeights(Rule):
    """The forward pass uses a copy of a weight that was cast before its last update."""

    name = "not-updated"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._updates: dict[int, int] = {}  # By a cast's number: its weight's when first seen.

    def after_backward(self, call: BackwardCall, error: Exception | None) -> None:
        ops, old, casts = call.walk.ops, call.carried, {}
        for source in (x for live in ops if live not in old for x, _ in ops[live]) if old else ():
            if source in old and type(source).__name__ == "ToCopyBackward0":
                ((leaf, _),) = ops[source]
                if is_accumulator(leaf) and (parameter := self.run.parameters.of(leaf.variable)):
                    casts[internals.sequence_number(source)] = parameter
        self._updates = {at: self._updates.get(at, one.updates) for at, one in casts.items()}
        if stale := [x for at, x in casts.items() if x.updates - self._updates[at] == SURE - 1]:
            text = (
                f"The forward pass still uses a copy of {named(stale)} that was cast {SURE} "
                "updates ago, so updates have no effect on it. torch.autocast caches such copies "
                "until its block ends. Put the autocast block, or your own cast, inside the loop "
                "and around the forward pass only."
            )
            self.report(call.step.number, call.step.line, stale, text)
