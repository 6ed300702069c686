"""Which steps are traced: the first few, and a few more whenever the graph takes a new form."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from difflib import SequenceMatcher
from typing import Any

import torch
from torch import nn

from dotgrad.model.node import Node
from dotgrad.producer.capture.compilers import is_compiling
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.capture.flow import Flow
from dotgrad.producer.capture.hooks import fast_paths_kept, module_hooks
from dotgrad.producer.capture.trace import Trace
from dotgrad.producer.capture.walk import AutogradGraph
from dotgrad.producer.interpreter import patched

_WINDOW = 3  # Steps that are traced in a row.
_FREE_WINDOWS = 3  # After these, each takes a doubling of the step count.
_MEASUREMENTS = 2  # Of each form.
_MOST_PASSES = 2_000  # A script may run a model for long before it trains.
_MOST_FORMS = 256
_MOST_TEMPLATES = 8


def form_of(walk: AutogradGraph) -> Hashable:
    """Equal for steps with the same ops and parameters."""
    parameters = (key for key, leaf in walk.leaves.items() if isinstance(leaf, nn.Parameter))
    return hash((*[type(live).__name__ for live in walk.ops], *parameters))


class Tracing:
    """
    Attributes:
        trace: That of the current step, if there is one.
        is_compiled: The script runs generated kernels, so nothing is traced.
        is_paused: Set this while the trace is paused.
    """

    def __init__(self) -> None:
        self.trace: Trace | None = None
        self.is_compiled = self.is_paused = False
        self._undo = ExitStack()
        self._steps_left = self._windows = self._last_start = 0
        self._measured: Counter[Hashable] = Counter()
        self._templates: list[list[Node]] = []

    def start(self, step: int) -> None:
        """Begin a window with the step after `step`, if the budget allows one."""
        if self._steps_left or (self._windows > _FREE_WINDOWS and step < 2 * self._last_start):
            return
        self._steps_left, self._last_start = _WINDOW, step
        self._windows += 1
        self._attach()

    def measure_again(self, step: int) -> None:
        self._measured.clear()
        self.start(step)

    def stop(self) -> None:
        self._undo.close()
        self.trace = None

    def wants(self, form: Hashable) -> bool:
        """Whether this step is to be measured in full."""
        can_measure = self._steps_left and (
            self.trace is not None or self.is_compiled or not self._measured
        )
        return bool(can_measure) and self._measured[form] < _MEASUREMENTS

    def is_new(self, form: Hashable) -> bool:
        return not self._measured[form]

    def note_measured(self, form: Hashable, draft: GraphDraft) -> None:
        if len(self._measured) < _MOST_FORMS:
            self._measured[form] += 1
        if draft.trace is not None:
            nodes = draft.builder.graph.nodes
            template = [nodes[index] for index in draft.ops.values()]
            self._templates = [*self._templates[1 - _MOST_TEMPLATES :], template]

    def after_step(self, step: int, form: Hashable) -> None:
        if self.trace is not None and self.trace.flow is not None:
            self.trace.flow.step += 1
        self._steps_left = max(self._steps_left - 1, 0)
        if self._steps_left:
            self._attach()
        else:
            self.stop()
            if self.is_new(form):
                self.start(step)

    def place_ops(self, draft: GraphDraft) -> None:
        """Give the ops of an untraced step the modules and lines of their like in a traced one."""
        graph, indices = draft.builder.graph, [*draft.ops.values()]
        names = [graph.nodes[index].op for index in indices]
        matchers = {
            SequenceMatcher(None, names, [node.op for node in template], autojunk=False): template
            for template in reversed(self._templates)
        }
        if not matchers:
            return
        best = max(matchers, key=SequenceMatcher.quick_ratio)
        template = matchers[best]
        is_same = names == [node.op for node in template]
        for start, other, length in [(0, 0, len(names))] if is_same else best.get_matching_blocks():
            for index, like in zip(indices[start : start + length], template[other:], strict=False):
                node = graph.nodes[index]
                graph.nodes[index] = node._replace(
                    module=like.module, call=like.call, source=like.source
                )
        graph.caveats.append(
            "This step was not traced. The modules and lines of its ops are those of their like in "
            "an earlier step, and its gradients were only tested for being finite."
        )

    def _attach(self) -> None:
        if self.trace is not None or self.is_compiled:
            return
        trace = self.trace = Trace(flow=Flow())
        self._undo.enter_context(trace.watching())
        self._undo.enter_context(fast_paths_kept(trace))
        self._undo.enter_context(module_hooks(self._limit_passes))
        frames = torch._dynamo.eval_frame
        if original := getattr(frames, "_callback_from_stance", None):
            self._undo.enter_context(patched(frames, original.__name__, self._heeding(original)))

    def _limit_passes(self, _module: nn.Module, _inputs: Any) -> None:
        if is_compiling() or self.trace is None or self.is_paused:
            return
        if len(self.trace.passes) > _MOST_PASSES:
            self._give_up(self.trace)

    def _heeding(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """`original` is asked at each call of compiled code, before any of it runs.

        Inductor's kernels round otherwise and draw other random numbers. To run even one step
        without them would change the weights.
        """

        def callback_from_stance(callback: Any) -> Any:
            if self.trace and not self.is_paused and _is_inductor(callback):
                self.is_compiled = True
                self._give_up(self.trace)
            return original(callback)

        return callback_from_stance

    def _give_up(self, trace: Trace) -> None:
        trace.leave_compilers_alone()
        self.stop()


def _is_inductor(callback: Any) -> bool:
    while inner := getattr(callback, "_torchdynamo_orig_backend", None) or getattr(
        callback, "_torchdynamo_orig_callable", None
    ):
        callback = inner
    return getattr(callback, "compiler_name", None) == "inductor"
