"""Every node's facts and wiring, for search and for the details of a selection.

The page numbers the ops in forward order, so that any block is a range of numbers, and the
tensors after them. Equal facts are stored once and edges as distances, so the steps of an
unrolled loop read alike and compress to almost nothing.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator
from functools import lru_cache
from itertools import chain
from typing import Any, TypeVar

from dotgrad.base.wording import byte_size, clipped, printable, shape_text
from dotgrad.layers import layers_of
from dotgrad.model.hierarchy import Figure, ops_in
from dotgrad.model.node import Gradient, Node, Shape

_LONGEST_FACT = 2000
# An input farther back is probably read by every step, so its number repeats and its distance not.
_NEAR = 1000
# A search for a shape would match the numbers in these rows.
_CALL, _GRAD, _TIME = map(Node._fields.index, ("call", "grad", "time"))
_NOT_SEARCHED = ("Elements", "Saves", "Gradient")

Key = TypeVar("Key", bound=Hashable)


class Numbering(dict[Key, int]):
    """Gives each new key the next number."""

    def __missing__(self, key: Key) -> int:
        self[key] = number = len(self)
        return number


class NodeTable:
    """
    Attributes:
        order: The graph's nodes, by the page's numbers.
        number: The page's number for each node of the graph.
        fact_of: For each node of the graph, the number of its facts but `call`, `grad`, `time`.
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
        facts: Numbering[Hashable] = Numbering()
        self.fact_of = [
            facts[
                node[:_CALL],
                node[_CALL + 1 : _GRAD],
                node[_GRAD + 1 : _TIME],
                node.grad and node.grad.shape,
                self._in_layer(index),
                self._shown_shape(index),
                index in self.layers.wiring.forward,
            ]
            for index, node in enumerate(self.graph.nodes)
        ]

    def numbers(self, nodes: Iterable[int]) -> list[int]:
        return [self.number[node] for node in nodes]

    def data(self) -> dict[str, Any]:
        graph, number = self.graph, self.number
        nodes = [graph.nodes[node] for node in self.order]
        examples = dict(zip(self.fact_of, range(len(graph.nodes)), strict=True))
        return {
            "opCount": len(self.ops),
            "facts": list(map(self._fact, examples.values())),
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

    def _in_layer(self, index: int) -> tuple[str | None, str | None, bool]:
        """A node's title, the layer that it is only a part of, and whether it prepares a weight."""
        layers, layer = self.layers, self.layers.grouped.get(index)
        if layer is None:
            return None, None, layers.weights.prepares(index)
        has_box = self.figure.level == "layer" and index == layers.result(layer)
        title = layer.type if has_box else layers.label(index)
        return title, None if title == layer.type else layer.type, layers.weights.prepares(index)

    def _shown_shape(self, index: int) -> Shape | None:
        """The op that stands for a layer has the layer's shape, which a view may have given it."""
        layer = self.layers.grouped.get(index) if self.figure.level == "layer" else None
        is_result = layer and index == self.layers.result(layer)
        return self.graph.nodes[layer.ops[-1] if layer and is_result else index].shape

    def _fact(self, index: int) -> dict[str, Any]:
        node, (title, layer, prepares) = self.graph.nodes[index], self._in_layer(index)
        label = title or self.layers.wiring.labels[index] or node.name or node.kind
        is_parameter = node.kind != "op" and node.is_parameter
        gradient = "none needed" if index in self.layers.wiring.forward else None
        shape = self._shown_shape(index)
        fact = {
            "kind": "parameter" if is_parameter else node.role or node.kind,
            "title": display_text(label.partition("\n")[0]),
            "module": node.owner and display_text(node.owner),
            "shape": None if shape is None else shape_text(shape),
            "params": is_parameter and node.elements,
            "name": node.op and node.name and display_text(node.name),
            "prepares": prepares,
            "frozen": node.status == "frozen",
            "rows": [
                [display_text(key), display_text(text), key not in _NOT_SEARCHED]
                for key, text in [("Part of", layer), *self._rows(node), ("Gradient", gradient)]
                if text
            ],
        }
        return {key: value for key, value in fact.items() if value}

    def _rows(self, node: Node) -> Iterator[tuple[str, str | None]]:
        yield "Op", node.op and " · ".join(node.op.split("\n"))
        yield "Name", node.name if node.op else None
        yield "Also named", ", ".join(node.aliases)
        yield "Module", node.owner
        yield "Class", None if node.owner is None else self.graph.classes.get(node.owner)
        yield "Shape", None if node.shape is None else shape_text(node.shape)
        yield "Elements", f"{node.elements:,}" if node.elements and node.kind != "op" else None
        yield "Type", node.dtype
        yield "Device", node.device
        yield "Status", node.status
        yield "Source", node.source
        yield "Saves", byte_size(node.saved_bytes) if node.saved_bytes else None
        if node.grad and node.grad.shape not in (None, node.shape):
            yield "Gradient shape", shape_text(node.grad.shape or ())
        yield from node.attrs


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
