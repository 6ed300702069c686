"""The factor by which a `GradScaler` multiplied the loss."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch

from dotgrad.model.paths import reached
from dotgrad.producer import internals
from dotgrad.producer.capture import nodes
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.interpreter import live_objects
from dotgrad.producer.tensors import storage_key


def loss_scale(draft: GraphDraft) -> tuple[float | None, set[int]]:
    """The factor, and the nodes from that product to the output, whose gradients do not have it.

    There is a factor only if every path from an output to a leaf is scaled, and by the same.
    """
    scales = _scaling_ops(draft)

    def unscaled_inputs(live: LiveNode) -> Iterable[LiveNode]:
        return () if live in scales else filter(None, dict(draft.walk.ops.get(live, ())))

    roots = [output.grad_fn for output in draft.walk.outputs if scales and output.grad_fn]
    unscaled = set(reached(roots, unscaled_inputs))
    factors = {float(scales[live]) for live in unscaled & scales.keys()}
    if unscaled <= draft.ops.keys() and len(factors) == 1 and 0 < min(factors) < math.inf:
        return min(factors), {*draft.builder.graph.outputs, *map(draft.ops.__getitem__, unscaled)}
    return None, set()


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
