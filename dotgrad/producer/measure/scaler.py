"""The factor by which a `GradScaler` multiplied the loss."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from dotgrad.producer import internals
from dotgrad.producer.capture import nodes
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.interpreter import live_objects
from dotgrad.producer.tensors import storage_key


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


def _scaling_ops(draft: GraphDraft) -> dict[LiveNode, torch.Tensor]:
    if draft.trace is not None:
        traced = draft.trace.loss_scales
        numbers = ((live, internals.sequence_number(live)) for live in draft.ops)
        return {live: traced[number] for live, number in numbers if number in traced}
    # Without a trace, the multiplication is known by the tensor that it saved: a scaler's own.
    saved = {
        live: storage_key(tensor)
        for live in draft.ops
        if type(live).__name__ == "MulBackward0"
        for tensor in nodes.saved_tensors(live)
        if tensor.numel() == 1
    }
    held = map(internals.scaler_factor, live_objects(torch.amp.GradScaler) if saved else [])
    scales = {storage_key(one): one for one in held if one is not None}
    return {live: scales[key] for live, key in saved.items() if key in scales}
