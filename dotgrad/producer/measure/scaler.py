"""The factor by which a `GradScaler` multiplied the loss, and the overflows that it causes."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from dotgrad.model import ops
from dotgrad.producer.capture import nodes
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.interpreter import live_objects
from dotgrad.producer.measure.statistics import StatisticsBuffer
from dotgrad.producer.tensors import named_tensors, storage_key

# Their derivatives are infinite somewhere, which no smaller scale mends.
_SINGULAR = re.compile(
    r"Sqrt|Rsqrt|Pow|Log(2|10|1P|it)?|Reciprocal|Std|Xlogy|Div|A(cos|sin|tan)h?|Atan2"
)


def is_singular(op: str) -> bool:
    return _SINGULAR.fullmatch(ops.stem(op)) is not None


def live_scalers() -> list[Any]:
    return live_objects(getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler)


class LossScale(NamedTuple):
    """`unscaled` are the nodes from the multiplication to the output. All others carry `factor`."""

    factor: float
    unscaled: frozenset[int]


def loss_scale(draft: GraphDraft) -> LossScale | None:
    """None unless every path from an output to a leaf is scaled, and by one factor."""
    graph = draft.builder.graph
    scales = _scaling_ops(draft)
    if not scales:
        return None
    live_ops = {index: live for live, index in draft.ops.items()}
    unscaled, factors = set(graph.outputs), set()
    roots = (draft.tensors[output].grad_fn for output in graph.outputs)
    stack = [draft.ops[root] for root in roots if root is not None]
    while stack:
        if (index := stack.pop()) not in live_ops:
            return None
        if index not in unscaled:
            unscaled.add(index)
            if live_ops[index] in scales:
                factors.add(float(scales[live_ops[index]]))
            else:
                stack += [source for _, source in draft.sources(live_ops[index])]
    if len(factors) != 1 or not 0 < min(factors) < math.inf:
        return None
    return LossScale(min(factors), frozenset(unscaled))


class Overflows:
    """Tells an overflow that a smaller scale would avoid from a real NaN or infinity."""

    def __init__(self, draft: GraphDraft, factor: float, statistics: StatisticsBuffer) -> None:
        self._draft = draft
        self._factor = factor
        self._statistics = statistics
        self._may_hide_checkpoints = nodes.may_hide_checkpoints()
        # For each op that may be to blame, the sums of what it passes on without the scaler.
        self._unscaled: dict[int, list[int] | None] = {}

    def after_op(self, live: LiveNode, incoming: Sequence[torch.Tensor | None]) -> None:
        """Run a singular op's backward again, unscaled, while it still has its saved tensors."""
        if not (is_singular(type(live).__name__) and self._is_half(live)):
            return
        self._unscaled[self._draft.ops[live]] = None
        if nodes.can_call(live) and not self._may_hide_checkpoints:
            with suppress(RuntimeError, TypeError), torch.no_grad():
                results = live(*(None if one is None else one / self._factor for one in incoming))
                self._unscaled[self._draft.ops[live]] = [
                    self._statistics.add_sum(one) for _, one in named_tensors(results)
                ]

    def explain(self, makers: Collection[int]) -> bool:
        """Whether the scale accounts for all these ops' having made a gradient not finite."""
        sums = [self._unscaled.get(index, []) for index in makers]
        return (
            self._factor > 1
            and all(self._is_half(live) for live, at in self._draft.ops.items() if at in makers)
            and all(one is not None and all(map(self._statistics.is_finite, one)) for one in sums)
        )

    def _is_half(self, live: LiveNode) -> bool:
        """Whether the op takes or passes on a gradient in float16."""
        draft = self._draft
        indices = (draft.ops[live], *(source for _, source in draft.sources(live)))
        return any(draft.builder.graph.nodes[index].dtype == "float16" for index in indices)


def _scaling_ops(draft: GraphDraft) -> dict[LiveNode, torch.Tensor]:
    if draft.trace is not None:
        traced = draft.trace.loss_scales
        return {live: traced[n] for live in draft.ops if (n := live._sequence_nr()) in traced}
    # Without a trace, the multiplication is known by the tensor that it saved: a scaler's own.
    saved = {
        live: storage_key(tensor)
        for live in draft.ops
        if type(live).__name__ == "MulBackward0"
        for tensor in nodes.saved_tensors(live)
        if tensor.numel() == 1
    }
    scalers = live_scalers() if saved else []
    held = [vars(scaler).get("_scale") for scaler in scalers]
    scales = {storage_key(one): one for one in held if one is not None}
    return {live: scales[key] for live, key in saved.items() if key in scales}
