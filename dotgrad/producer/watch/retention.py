"""Graphs that grow from step to step, and graphs of earlier steps that are still alive.

A marker in the metadata of one node of each step's graph lives exactly as long as that node.
"""

from __future__ import annotations

import gc
import re
import weakref
from collections.abc import Iterator
from types import FrameType

from dotgrad.model.run import Symptom
from dotgrad.producer.capture.nodes import LiveNode, next_number
from dotgrad.producer.capture.walk import AutogradGraph
from dotgrad.producer.frames import SourceLines
from dotgrad.producer.steps import script_variables
from dotgrad.producer.watch.code import held_by, line_matching

_MARKER = "dotgrad.step"
_KEPT_UPDATES = 12  # A script's variables may well hold the graphs of some earlier updates.
_KEPT_AT_FIRST = 6  # The same, where those are most of all its steps.
_KEPT_STEPS = 4096  # Without an optimizer, nothing tells where an accumulation ends.
# A line that adds to a variable: `x += y`, `x.append(y)`, `x = x + y` or `x[i] = y`.
_GROWS = r"\b{0}(\[.*\])? *(\+=|\.(append|extend|insert)\(|=.*\b{0}\b)|\b{0}\[.*\] *="
_GROWING_STEPS = 16
_FEWEST_GROWING_STEPS = 3


class _Marker:
    def __init__(self, step: int, updates: int) -> None:
        self.step, self.updates = step, updates


class Retention:
    """
    Attributes:
        joint: The first op of this step that takes a result of the previous step's graph.
    """

    def __init__(self, lines: SourceLines) -> None:
        self.joint: LiveNode | None = None
        self._lines = lines
        self._markers: weakref.WeakSet[_Marker] = weakref.WeakSet()
        self._next_look = 0
        self._next_number = 0
        self._previous: set[int] = set()
        self._sizes: list[
            int
        ] = []  # Of the last graphs, while each has held all of the one before.
        self._has_shrunk = self._is_reported = False
        self._growth: Symptom  # As the last step would report it.

    def before_step(self, walk: AutogradGraph, step: int, updates: int) -> None:
        numbers = {live._sequence_nr(): live for live in walk.ops}
        new = [number for number in numbers if number >= self._next_number]
        if new and not self._is_reported:
            # The oldest op that takes an activation is kept alive by nearly any later tensor.
            inner = [at for at in new if len(walk.ops[numbers[at]]) > 1]
            marker = numbers[min(inner or new)].metadata[_MARKER] = _Marker(step, updates)
            self._markers.add(marker)
        shared = self._previous & numbers.keys()
        users = (
            numbers[number]
            for number in (sorted(numbers.keys() - shared) if shared else ())
            for source, _ in walk.ops[numbers[number]]
            if source is not None and source._sequence_nr() in shared
        )
        self.joint = next(users, None)
        if not (
            new and len(numbers) > len(self._previous) and 2 * len(shared) > len(self._previous)
        ):
            self._has_shrunk |= len(self._sizes) > 1
            self._sizes.clear()
        self._sizes = [*self._sizes[:_GROWING_STEPS], len(numbers)]
        self._previous, self._next_number = set(numbers), next_number()

    def symptoms(self, step: int, caller: FrameType, joint_line: str | None) -> Iterator[Symptom]:
        """Call this after each step."""
        self.joint = None
        self._growth = self._grown(step, joint_line or self._lines.nearest(caller))
        if self._is_reported:
            return
        if len(self._sizes) > _GROWING_STEPS:
            self._is_reported = True
            yield self._growth
        elif len(self._sizes) == 1 and self._keeps_too_many(step):
            gc.collect()  # Those that only a cycle holds will be freed in time.
            self._is_reported = self._keeps_too_many(step)
            self._next_look = 2 * step
            if self._is_reported:
                yield self._kept(step, caller)

    def at_end(self) -> Iterator[Symptom]:
        """A short run is over before growth is beyond doubt."""
        if len(self._sizes) > _FEWEST_GROWING_STEPS and not (self._has_shrunk or self._is_reported):
            yield self._growth

    def _keeps_too_many(self, step: int) -> bool:
        count = len(self._markers)
        tolerated = _KEPT_AT_FIRST if 2 * count > step else _KEPT_UPDATES
        updates = {marker.updates for marker in self._markers} if count > tolerated else ()
        return step >= self._next_look and (len(updates) > tolerated or count > _KEPT_STEPS)

    def _grown(self, step: int, line: str | None) -> Symptom:
        details = {"first": self._sizes[0], "last": self._sizes[-1]}
        return Symptom("graph-grows", step, ("the loss",), line, details)

    def _kept(self, step: int, caller: FrameType) -> Symptom:
        details = {"count": len(self._markers)}
        oldest = sorted(marker.step for marker in self._markers)[:-2]
        for name, tensor in held_by(script_variables(caller)):
            ops = AutogradGraph([tensor]).ops if tensor.grad_fn else {}
            if any(
                _MARKER in live.metadata and live.metadata[_MARKER].step in oldest for live in ops
            ):
                word = re.escape(name.rpartition(".")[2])
                grows = _GROWS.format(word)
                line = line_matching(self._lines, caller, grows) or self._lines.nearest(caller)
                return Symptom("graphs-kept", step, (name,), line, details)
        return Symptom("graphs-kept", step, ("the script",), self._lines.nearest(caller), details)
