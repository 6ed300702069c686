"""Finds where a tensor without a gradient enters the autograd nodes of one call.

    F.linear(x, frozen)      View(x), Mm(view, _), UnsafeView(mm)      `frozen` fills the gap in Mm

A node has an empty slot for each such tensor that could have had a gradient. Indices and masks have
none, and come after the slots of the last node that computes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dotgrad.model import ops
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.tensors import TensorMeta

# Their first input is added to the product of the others.
_WITH_ADDEND = ("Addmm", "Baddbmm", "Addbmm", "Addmv")
# Their weights and states enter at many ops. Which is not known, so the last product takes them.
_RECURRENT = ("aten::lstm", "aten::gru", "aten::rnn")


def main_node(nodes: Sequence[LiveNode]) -> LiveNode:
    """Return the last one that does more than move data, or else the last."""
    return next((one for one in reversed(nodes) if not ops.is_move(type(one).__name__)), nodes[-1])


class Slots:
    """Hands out each slot once."""

    def __init__(self, inputs: Mapping[LiveNode, Sequence[tuple[LiveNode, int]]]) -> None:
        self._inputs = inputs
        self._filled: set[tuple[LiveNode, int]] = set()
        self._added: dict[LiveNode, int] = {}

    def fill(
        self, op: str, nodes: Sequence[LiveNode], operands: Mapping[int, TensorMeta]
    ) -> dict[int, tuple[LiveNode, int]]:
        """Choose a node and a slot for each operand of the call `op`, given by its position."""
        empty = {
            (node, slot): _is_factor(node, slot)
            for node in nodes
            for slot, (source, _) in enumerate(self._inputs[node])
            if source is None and (node, slot) not in self._filled
        }
        found = {}
        if len(nodes) > 1 and op.startswith(_RECURRENT):
            products = [node for node in nodes if _is_factor(node, 1)]
            found = {at: self.append((products or nodes)[-1]) for at in operands if at > 0}
        rest = sorted(operands.keys() - found, key=lambda at: (operands[at].is_discrete, at))
        for position in rest:
            meta = operands[position]
            if ops.stem(op) in _WITH_ADDEND:
                is_factor = position > 0
            else:
                is_factor = not meta.is_discrete and (position == 0 or len(meta.shape or ()) > 1)
            fitting = (place for place in empty if empty[place] == is_factor)
            if place := next(fitting, None) or next(iter(empty), None):
                del empty[place]
                self._filled.add(place)
            found[position] = place or self.append(main_node(nodes))
        return found

    def append(self, node: LiveNode) -> tuple[LiveNode, int]:
        slot = self._added.get(node, len(self._inputs[node]))
        self._added[node] = slot + 1
        return node, slot


def _is_factor(node: LiveNode, slot: int) -> bool:
    """Whether the slot is for one of the two sides of a matrix product or a convolution."""
    name = type(node).__name__
    return ops.category(name) == "linear" and (slot > 0 or ops.stem(name) not in _WITH_ADDEND)
