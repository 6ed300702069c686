"""Finds the layers that only prepare tensors for others, which a figure leaves out."""

from __future__ import annotations

from typing import NamedTuple

from dotgrad.layers import Layers

_WRITES = ("Copy", "CopySlices", "IndexPut", "IndexCopy")


class Bookkeeping(NamedTuple):
    """The ops that a figure leaves out, and the writes that it draws as `Cat`.

    Attributes:
        ops: Those that make empty tensors, blank ones to write into, or counts. Also those that
            invert a mask, or concatenate with an empty tensor as a new cache does.
        joins: The last of several writes that fill a blank tensor, which is a concatenation.
    """

    ops: set[int]
    joins: set[int]


def bookkeeping(layers: Layers) -> Bookkeeping:
    nodes, constants, by_id = layers.graph.nodes, layers.wiring.constants, layers.by_id
    empty = {last for last in by_id if 0 in (nodes[last].shape or ())}
    found, filled, joins = set(empty), set[int](), set[int]()
    for last, (kind, _, _, _) in by_id.items():
        sources, users = set(layers.sources[last]), layers.users[last]
        is_inverse = len(sources) == 1 and nodes[last].dtype == nodes[min(sources)].dtype == "bool"
        if is_inverse or (kind == "Cat" and len(sources - empty) == 1 < len(sources)):
            found.add(last)
        elif kind in _WRITES and (earlier := sources & filled):
            filled.add(last)
            joins |= {last} if earlier - found else set()
            found |= earlier
        elif last in constants and users and found.issuperset(sources):
            is_module = layers.graph.classes.get(nodes[last].module or "") == kind
            is_count = kind != "Mask" and constants.issuperset(users) and not is_module
            if is_count or "Empty" in kind or all(by_id[each].type in _WRITES for each in users):
                found.add(last)
                filled |= {last} if "Empty" in kind else set()
    return Bookkeeping({op for last in found for op in layers.layer(last).ops}, joins)
