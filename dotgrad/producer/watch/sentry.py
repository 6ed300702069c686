"""The cheap watch over one backward pass: enough to say afterwards what went wrong, if anything.

It sums the gradients that leave each op which can make NaN, and reads the sums only on request.
Hooks may run on autograd's device threads, so each does no more than one write to a dict.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from dotgrad.model.node import Gradient
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.capture.walk import AutogradGraph
from dotgrad.producer.measure.failure import is_freed, overwritten
from dotgrad.producer.measure.forward_values import ForwardValues, is_tame
from dotgrad.producer.measure.scaler import is_singular
from dotgrad.producer.measure.statistics import gradient_values, total

Gradients = Sequence[torch.Tensor | None]

_NOT_FINITE = Gradient(finite=False)


class Sentry:
    def __init__(self, walk: AutogradGraph) -> None:
        self._walk = walk
        self._forward = ForwardValues(walk)
        self._sums: dict[LiveNode, list[torch.Tensor]] = {}
        self._started: dict[LiveNode, None] = {}

    @contextmanager
    def hooked(self) -> Iterator[None]:
        handles = []
        for live in self._walk.ops:
            if not is_tame(type(live).__name__):
                handles.append(live.register_prehook(partial(self._before, live)))
                handles.append(live.register_hook(partial(self._after, live)))
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def failed(self, error: Exception) -> LiveNode | None:
        """The op that raised. One without hooks can only have failed to unpack what it saved."""
        if unfinished := self._started.keys() - self._sums.keys():
            return max(unfinished, key=lambda live: live._sequence_nr())
        was_freed = "second time" in str(error)
        for live in sorted(self._walk.ops, key=lambda live: -live._sequence_nr()):
            if was_freed and live not in self._forward.savers and is_freed(live):
                return live
            if "inplace" in str(error) and overwritten(live):
                return live
        return None

    def is_overflow(self) -> bool:
        """Whether a loss scaler's factor can be all that made the gradients not finite."""
        if not self._forward.is_finite_unscaled():
            return False
        first = max(self._spoilt(), key=lambda live: live._sequence_nr(), default=None)
        if first is None or not is_singular(type(first).__name__):
            return True
        near = (first, *(source for source, _ in self._walk.ops[first] if source is not None))
        return any(live._input_metadata[0].dtype == torch.float16 for live in near)

    def note_non_finite(self, draft: GraphDraft, parameters: Collection[int]) -> None:
        """Mark the gradients that are not finite: those of these nodes, and of ops as inferred."""
        graph, spoilt = draft.builder.graph, self._spoilt()
        self._forward.note(draft)
        reached = set(parameters)
        makers = []
        for live, index in reversed(draft.ops.items()):
            if live in spoilt and index not in reached:
                makers.append(index)
            if live in spoilt or (index in reached and live not in self._sums):
                sources = (source for _, source in draft.sources(live))
                reached.update(source for source in sources if graph.nodes[source].kind == "op")
        graph.facts.non_finite_from = tuple(makers) or None
        for index in reached:
            graph.nodes[index] = graph.nodes[index]._replace(grad=_NOT_FINITE)

    def _spoilt(self) -> set[LiveNode]:
        return {live for live, sums in self._sums.items() if not all(map(math.isfinite, sums))}

    def _before(self, live: LiveNode, _incoming: Gradients) -> None:
        self._started[live] = None

    def _after(self, live: LiveNode, gradients: Gradients, _incoming: Gradients) -> None:
        readable = map(gradient_values, gradients)
        self._sums[live] = [total(one) for one in readable if one is not None]
