"""Which steps are traced and measured in full: the first few, and a few more when needed.

A line that calls backward is measured twice, and again once it has a new kind of op or a new
parameter. A graph that only differs in length, as in reinforcement learning, is nothing new.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from difflib import SequenceMatcher
from types import FrameType
from typing import Any

import torch
from torch import nn

from dotgrad.model.graph import Graph
from dotgrad.model.node import Node
from dotgrad.producer import internals
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.capture.trace import Trace
from dotgrad.producer.capture.walk import AutogradGraph
from dotgrad.producer.internals.hooks import module_hooks
from dotgrad.producer.tensors import is_parameter

_MEASUREMENTS = 2
_LONGEST_WINDOW = 6  # A window is a range of consecutive steps that may be traced.
_FREE_WINDOWS = 4  # Later windows are rarer: at most one each time the step count doubles.
_LONGEST_PAUSE = 2_000  # Steps between windows, since a script may train many models in turn.
_MOST_PASSES = 2_000  # A script may run a model for long before it trains.
_MOST_GRAPHS = 8


class Tracing:
    """
    Attributes:
        trace: The trace of the current step, if it is traced.
        is_compiled: The script runs compiled code, so nothing is traced.
        times_measured: How many steps were measured in full, by the line that calls backward.
    """

    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        self.trace: Trace | None = None
        self.is_compiled = self._is_paused = False
        self._on_failure = on_failure
        self._undo = ExitStack()
        self._windows, self._window_start, self._window_end = 1, 0, _LONGEST_WINDOW
        self.times_measured: Counter[str | None] = Counter()
        # By line: the types of its ops and the ids of its parameters, and how often to measure it.
        self._known: dict[str | None, set[object]] = defaultdict(set)
        self._remaining: Counter[str | None] = Counter()
        self._traced_ops: list[list[Node]] = []

    def wants(self, step: int, line: str | None, walk: AutogradGraph) -> bool:
        """Whether this step is to be measured in full."""
        known = self._known[line]
        new_ids = [key for key in walk.leaves.keys() - known if is_parameter(walk.leaves[key])]
        kinds = set(map(type, walk.ops))
        if (new_ids or not kinds <= known) and self._open_window(step):
            known.update(new_ids, kinds)
            # The probe must keep below the peak of memory, which only the second step reaches.
            self._remaining[line] = _MEASUREMENTS + (not walk.outputs[0].is_cpu)
        return step <= self._window_end and self._remaining[line] > 0 and bool(walk.ops)

    def forget(self, parameter_ids: list[int]) -> None:
        for known in self._known.values():
            known.difference_update(parameter_ids)

    def measure_again(self, step: int) -> None:
        """Measure the steps after this one, unless too many were measured lately."""
        if self._open_window(step):
            self._remaining = Counter(dict.fromkeys(self._known, _MEASUREMENTS))

    def note_measured(self, line: str | None, draft: GraphDraft) -> None:
        self.times_measured[line] += 1
        if draft.trace is not None:
            ops = [draft.builder.graph.nodes[index] for index in draft.ops.values()]
            self._traced_ops = [*self._traced_ops, ops][-_MOST_GRAPHS:]
        if draft.trace is not None or self.is_compiled:
            self._remaining -= Counter([line])

    def before_forward(self, step: int) -> None:
        """Start or stop the trace for the forward pass of `step`. Call this while not paused."""
        if self.trace is not None:
            self.trace.flow.step += 1
        if step > self._window_end or (self._known and not self._remaining):
            self._window_end, self._remaining = 0, Counter()
            self.stop()
        elif self.trace is None and not self.is_compiled:
            self.trace = Trace(on_failure=self._on_failure)
            self._undo.enter_context(self.trace.watching())
            self._undo.enter_context(module_hooks(self._limit_passes))
            self._undo.enter_context(internals.compiled_calls_announced(self._leave_to_compiler))

    @contextmanager
    def paused(self, caller: FrameType) -> Iterator[None]:
        with self.trace.paused(caller) if self.trace else nullcontext():
            self._is_paused = True
            try:
                yield
            finally:
                self._is_paused = False

    def stop(self) -> None:
        self._undo.close()
        self.trace = None

    def place_ops(self, graph: Graph, indices: list[int]) -> None:
        """Copy the modules and lines of these ops from the traced step that is most like theirs."""
        names = [graph.nodes[index].op for index in indices]
        matchers = {
            SequenceMatcher(None, names, [node.op for node in traced], autojunk=False): traced
            for traced in reversed(self._traced_ops)
        }
        if not matchers:
            return
        best = max(matchers, key=SequenceMatcher.quick_ratio)
        traced = matchers[best]
        is_same = names == [node.op for node in traced]  # Matching takes quadratic time.
        for start, other, length in [(0, 0, len(names))] if is_same else best.get_matching_blocks():
            for index, like in zip(indices[start : start + length], traced[other:], strict=False):
                graph.nodes[index] = graph.nodes[index]._replace(
                    module=like.module, call=like.call, source=like.source, dtype=like.dtype
                )
        graph.caveats.append(
            "Module names and line numbers are copied from an earlier step that was traced."
        )

    def _open_window(self, step: int) -> bool:
        """Start a window unless one is open, or too many were. Returns whether one is open."""
        if step > self._window_end:
            pause = min(self._window_start, _LONGEST_PAUSE)
            if self._windows >= _FREE_WINDOWS and step < self._window_start + pause:
                return False
            self._windows += 1
            self._window_start, self._window_end = step, step + _LONGEST_WINDOW
        return True

    def _limit_passes(self, _module: nn.Module, _inputs: Any) -> None:
        if torch.compiler.is_compiling() or self.trace is None or self._is_paused:
            return
        if len(self.trace.passes) > _MOST_PASSES:
            self.stop()

    def _leave_to_compiler(self) -> None:
        """Stop tracing. The compiler would see the hooks, and compile again once they are gone."""
        if not self._is_paused:
            self.is_compiled = True
            self.stop()
