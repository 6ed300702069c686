"""Layers that compute nothing which a reader of a figure would miss."""

from __future__ import annotations

from typing import NamedTuple

from dotgrad.layers import Layers

_WRITES = ("Copy", "CopySlices", "IndexPut", "IndexCopy")


class Bookkeeping(NamedTuple):
    """
    Attributes:
        ops: Those of empty tensors, of blank ones that are written into, and of mere counting.
            Also those that invert a mask, or concatenate with an empty tensor as a new cache does.
        joins: The last of several writes that fill a blank tensor, which is a concatenation.
    """

    ops: set[int]
    joins: set[int]


def bookkeeping(layers: Layers) -> Bookkeeping:
    nodes, inputs, constants = layers.graph.nodes, layers.graph.inputs, layers.wiring.constants
    every = {layers.layer(each.main).ops[-1]: layers.layer(each.main) for each in layers}
    taken: dict[int, set[int]] = {}
    users: dict[int, list[int]] = {last: [] for last in every}
    for last, layer in every.items():
        made = (layers.origins.get(each, each) for op in layer.ops for each in inputs[op])
        taken[last] = {layers.layer(each).ops[-1] for each in made} - {last}
        for source in taken[last] & users.keys():
            users[source].append(last)
    empty = {last for last in every if 0 in (nodes[last].shape or ())}
    found, filled, joins = set(empty), set[int](), set[int]()
    for last in sorted(every):
        kind, sources = every[last].type, taken[last]
        types = {every[user].type for user in users[last]}
        is_inverse = len(sources) == 1 and {nodes[at].dtype for at in (last, *sources)} == {"bool"}
        if is_inverse or (kind == "Cat" and len(sources - empty) == 1 < len(sources)):
            found.add(last)
        elif kind in _WRITES and (earlier := sources & filled):
            filled.add(last)
            joins |= {last} if earlier - found else set()
            found |= earlier
        elif last in constants and types and found.issuperset(sources):
            is_module = layers.graph.classes.get(nodes[last].module or "") == kind
            is_counting = kind != "Mask" and constants.issuperset(users[last]) and not is_module
            if is_counting or "Empty" in kind or types.issubset(_WRITES):
                found.add(last)
                filled |= {last} if "Empty" in kind else set()
    return Bookkeeping({op for last in found for op in every[last].ops}, joins)
