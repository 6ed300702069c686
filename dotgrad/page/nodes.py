"""Every node's facts and wiring, for search and for the details of a selection.

The page numbers the ops in forward order, so that any block is a range of numbers, and the
tensors after them. Equal facts are stored once and edges as distances, so the steps of an
unrolled loop read alike and compress to almost nothing.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from dotgrad.base.wording import byte_size, clipped, printable, shape_text
from dotgrad.layers import layers_of
from dotgrad.model.hierarchy import Figure, ops_in
from dotgrad.model.node import Gradient, Node, Shape

_LONGEST_FACT = 2000
# An input farther back is probably read by every step, so its number repeats and its distance not.
_NEAR = 1000
# A search for a shape would match the numbers in these rows.
_NOT_SEARCHED = ("Elements", "Saves", "Gradient")

Key = TypeVar("Key", bound=Hashable)


class Numbering(dict[Key, int]):
    """Gives each new key the next number."""

    def __missing__(self, key: Key) -> int:
        self[key] = number = len(self)
        return number


class Fact(NamedTuple):
    """What the page says of a node. It `prepares` a weight if it only reshapes one."""

    node: Node
    title: str
    shape: Shape | None
    part_of: str | None
    prepares: bool
    is_forward: bool


class NodeTable:
    """The nodes of one figure, with the numbers that the page's script uses.

    Attributes:
        order: The graph's nodes, by the page's numbers.
        number: The page's number for each node of the graph.
        fact_of: For each node of the graph, the number of its `Fact`.
    """

    def __init__(self, figure: Figure) -> None:
        self.figure, self.layers = figure, layers_of(figure.graph)
        self.graph = self.layers.graph
        self.ops = ops_in(figure.items)
        sources = chain.from_iterable(map(self.graph.inputs.__getitem__, self.ops))
        self.order = list(dict.fromkeys(chain(self.ops, sources, range(len(self.graph.nodes)))))
        self.number = [0] * len(self.order)
        for number, node in enumerate(self.order):
            self.number[node] = number
        self._facts: Numbering[Fact] = Numbering()
        self.fact_of = [self._facts[self._fact(index)] for index in range(len(self.order))]

    def numbers(self, nodes: Iterable[int]) -> list[int]:
        return [self.number[node] for node in nodes]

    def data(self) -> dict[str, Any]:
        graph, number = self.graph, self.number
        nodes = [graph.nodes[node] for node in self.order]
        return {
            "opCount": len(self.ops),
            "facts": list(map(self._fact_data, self._facts)),
            "factOf": [self.fact_of[node] for node in self.order],
            "inputs": [self._inputs(node) for node in self.order],
            "calls": [node.call for node in nodes],
            "grads": [node.grad and _statistics(node.grad) for node in nodes],
            "inferred": [
                f"{number[graph.inputs[target][at]]}>{number[target]}"
                for (target, at), detail in sorted(graph.details.items())
                if detail.inferred
            ],
            "saves": [self.numbers(link[:2]) for link in graph.links if link.kind == "saved"],
            "changes": {number[node]: kind for node, kind in sorted(self.figure.changes.items())},
            "remarks": {number[node]: text for node, text in sorted(self.figure.remarks.items())},
        }

    def _inputs(self, node: int) -> list[int]:
        """A near op by twice its distance, and any other node by an odd number."""
        here, op_count = self.number[node], len(self.ops)
        return [
            2 * (here - source) if here - _NEAR < source < op_count else 2 * source + 1
            for source in map(self.number.__getitem__, self.graph.inputs[node])
        ]

    def _fact(self, index: int) -> Fact:
        layers, node, layer = self.layers, self.graph.nodes[index], self.layers.grouped.get(index)
        # The op that stands for a layer has the layer's shape, which a view may have given it.
        if layer and self.figure.level == "layer" and index == layers.result(layer):
            title, shape = layer.type, self.graph.nodes[layer.ops[-1]].shape
        else:
            title, shape = layers.label(index) or node.name or node.kind, node.shape
        if node.call is not None or node.grad or node.time or node.values:  # These vary by step.
            gradient = node.grad and Gradient(shape=node.grad.shape)
            node = node._replace(call=None, grad=gradient, time=None, values=None, grad_values=None)
        part_of = layer.type if layer and title != layer.type else None
        is_forward = index in layers.wiring.forward
        return Fact(node, title, shape, part_of, layers.weights.prepares(index), is_forward)

    def _fact_data(self, fact: Fact) -> dict[str, Any]:
        node = fact.node
        is_parameter = node.kind != "op" and node.is_parameter
        gradient_shape = node.grad.shape if node.grad and node.grad.shape != node.shape else None
        rows = {
            "Part of": fact.part_of,
            "Op": node.op and node.op.replace("\n", " · "),
            "Name": node.op and node.name,
            "Also named": ", ".join(node.aliases),
            "Module": node.owner,
            "Class": node.owner is not None and self.graph.classes.get(node.owner),
            "Shape": node.shape is not None and shape_text(node.shape),
            "Elements": node.kind != "op" and node.elements and f"{node.elements:,}",
            "Type": node.dtype,
            "Device": node.device,
            "Status": node.status,
            "Source": node.source,
            "Saves": node.saved_bytes and byte_size(node.saved_bytes),
            "Gradient shape": gradient_shape is not None and shape_text(gradient_shape),
        }
        pairs = [*rows.items(), *node.attrs, ("Gradient", "none needed" * fact.is_forward)]
        data = {
            "kind": "parameter" if is_parameter else node.role or node.kind,
            "title": display_text(fact.title.partition("\n")[0]),
            "module": node.owner and display_text(node.owner),
            "shape": fact.shape is not None and shape_text(fact.shape),
            "params": is_parameter and node.elements,
            "name": node.op and node.name and display_text(node.name),
            "prepares": fact.prepares,
            "frozen": node.status == "frozen",
            "rows": [
                [display_text(key), display_text(text), key not in _NOT_SEARCHED]
                for key, text in pairs
                if text
            ],
        }
        return {key: value for key, value in data.items() if value}


@lru_cache(maxsize=4096)
def display_text(text: str) -> str:
    return printable(clipped(text, _LONGEST_FACT))


def _statistics(gradient: Gradient) -> list[float | None]:
    """RMS, norm, largest magnitude and share of zeros. JSON has no infinity, so that is -1."""
    values = (gradient.size, gradient.norm, gradient.max_abs, gradient.zero_share)
    # The RMS keeps a digit more than is shown, since it is rounded twice.
    return [
        value and (float(f"{value:.{digits}g}") if math.isfinite(value) else -1)
        for value, digits in zip(values, (4, 3, 3, 3), strict=True)
    ]
