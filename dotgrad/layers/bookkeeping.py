"""Layers that compute nothing which a reader of a figure would miss."""

from __future__ import annotations

from dotgrad.layers import Layers
from dotgrad.model import ops


def bookkeeping(layers: Layers) -> set[int]:
    """The ops of empty tensors, of blank ones that are written into, and of mere counting.

    Also those of a concatenation with an empty tensor, as with a cache at its first step.
    """
    nodes, inputs, wiring = layers.graph.nodes, layers.graph.inputs, layers.wiring
    empty = {at for at, node in enumerate(nodes) if node.kind == "op" and 0 in (node.shape or ())}
    found = {op for op in empty if op == layers.layer(op).ops[-1]}
    for op in wiring.named(set(filter(ops.is_concat, wiring.vocabulary))) if empty else ():
        if (
            len([each for each in inputs[op] if each not in empty]) == 1
            and op not in layers.grouped
        ):
            found.add(op)
    for op in sorted(wiring.constants & wiring.forward):
        layer = layers.layer(op)
        if op != layer.ops[-1] or layers.graph.classes.get(nodes[op].module or "") == layer.type:
            continue
        sources = {layers.origins.get(each, each) for own in layer.ops for each in inputs[own]}
        users = {layers.layer(each).ops[-1] for each in layers.consumers[op]} - {op}
        is_blank = "Empty" in layer.type or all(
            wiring.labels[user] in ("CopySlices", "IndexPut", "IndexCopy") for user in users
        )
        is_counting = layer.type != "Mask" and wiring.constants.issuperset(users)
        if users and (is_blank or is_counting) and found.issuperset(sources.difference(layer.ops)):
            found.add(op)
    return {op for last in found for op in layers.layer(last).ops}
