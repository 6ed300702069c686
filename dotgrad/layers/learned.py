"""The parameters that enter the flow as data: a class token, a position table, queries."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dotgrad.model import ops
from dotgrad.model.names import lineage

if TYPE_CHECKING:
    from dotgrad.layers import Layers

_SUMS = ("Add", "Sub", "Where")


def learned_tensors(layers: Layers) -> set[int]:
    """Those that are joined to the data or added to it, or that another module takes as input."""
    nodes, weights, found = layers.graph.nodes, layers.weights, set()
    for op, leaves in weights.of.items():
        if (module := nodes[op].module) is None:
            continue
        layer = layers.layer(op)
        sources = (source for each in layer.ops for source in layers.graph.inputs[each])
        has_data = any(each not in weights.carried and each not in layer.ops for each in sources)
        for leaf in leaves:
            is_table = len(nodes[leaf].shape or ()) > 1
            is_foreign = module not in ("", *lineage(nodes[leaf].owner or ""))
            is_joined = ops.is_concat(layer.type) and has_data
            is_input = is_foreign and not has_data and not nodes[leaf].aliases
            if is_joined or (is_table and (layer.type in _SUMS or is_input)):
                found.add(leaf)
    return found
