"""Titles and notes for blocks, made from the layers inside them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from dotgrad.base.wording import in_place_of
from dotgrad.layers import Layers

# A title lists this many layers at most.
LONGEST_TITLE = 3


def labels_of(layers: Layers, members: Sequence[int]) -> list[str]:
    """The types of the layers that are whole among some ops, and the labels of the other ops."""
    inside, labels = set(members), {}
    for op in members:
        layer = layers.grouped.get(op)
        if layer is not None and inside.issuperset(layers.steps(layer)):
            labels[layer.main] = layer.type
        else:
            labels[op] = layers.label(op)
    return list(labels.values())


def difference(layers: Layers, odd: Sequence[int], usual: Sequence[int]) -> str | None:
    """How a block differs from the run beside it; None if a few words cannot say it."""
    graph, moves = layers.graph, layers.wiring.moves

    def operands(body: Sequence[int], kind: str) -> int:
        return sum(graph.nodes[each].kind == kind for op in body for each in graph.inputs[op])

    ours, theirs = (
        Counter(labels_of(layers, [op for op in body if op not in moves])) for body in (odd, usual)
    )
    extra, missing = list(ours - theirs), list(theirs - ours)
    # Only an export also holds what needs no gradient.
    if not (extra or missing or layers.has_modules):
        if operands(odd, "leaf") < operands(usual, "leaf"):
            return "fewer parameters get a gradient"
        if len(odd) <= len(usual) and operands(odd, "op") < operands(usual, "op"):
            return "fewer inputs get a gradient"
    return in_place_of(extra, missing) if 0 < len(extra) + len(missing) <= 2 else None
