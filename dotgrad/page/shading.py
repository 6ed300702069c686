"""The colour and value of every box by one measure, so that the script only looks them up.

Instances that share a body may differ in their gradients, so shadings form a tree of their own
beside the bodies. Equal subtrees are stored once.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from dotgrad.model.measures import Range
from dotgrad.page.bodies import Body, BodyTable
from dotgrad.page.layer_bodies import LayerBody
from dotgrad.page.nodes import Numbering
from dotgrad.view.measures import Scale
from dotgrad.view.parts import Box


class Shading(NamedTuple):
    """The fills for a box's least and greatest value, and those values as text."""

    low: str
    high: str
    text: str


class _Instance(NamedTuple):
    """`whole` and `boxes` hold numbers of shadings; `inside`, for each box, of instances."""

    whole: int
    boxes: tuple[int, ...]
    inside: tuple[tuple[int, ...], ...]


class ShadingTable:
    def __init__(self, bodies: BodyTable, scale: Scale) -> None:
        self.bodies, self.table, self.scale = bodies, bodies.table, scale
        self._values = list(map(scale.values.get, self.table.ops))
        self._shadings: Numbering[Shading | None] = Numbering()
        self._instances: Numbering[_Instance] = Numbering()
        self._known: dict[Hashable, int] = {}

    def data(self) -> dict[str, Any]:
        tops = filter(None, [self.bodies.bodies[0], self.bodies.apart])
        return {
            "title": self.scale.measure.title,
            "tops": [self._instance(body, 0) for body in tops],
            "instances": [each._asdict() for each in self._instances],
            "shadings": list(self._shadings),
        }

    def of_box(self, box: Box) -> Shading | None:
        """In the instance that its body was made from."""
        return self._shading(self.scale.of(list(box.nodes), box.role == "op"))

    def _instance(self, body: Body, start: int) -> int:
        key = (body, *self._values[start : start + body.size])
        if key not in self._known:
            boxes, inside, everything = [], [], []
            for box in body.panel.boxes():
                nodes = self._moved(box, body, start)
                everything += nodes
                boxes.append(self._number(nodes, box.role == "op"))
                inner, at = [], self.table.number[nodes[0]] if nodes else start
                for each in body.inside.get(box, ()):
                    inner.append(self._instance(each, at))
                    at += each.size
                if box in body.layers:
                    inner.append(self._layer(body.layers[box], nodes))
                inside.append(tuple(inner))
            instance = _Instance(self._number(everything, False), tuple(boxes), tuple(inside))
            self._known[key] = self._instances[instance]
        return self._known[key]

    def _layer(self, body: LayerBody, nodes: list[int]) -> int:
        boxes = [self._number([nodes[at] for at in each], True) for each in body.positions]
        return self._instances[_Instance(self._number(nodes, True), tuple(boxes), ())]

    def _moved(self, box: Box, body: Body, start: int) -> list[int]:
        """The nodes of a box in the instance of `body` whose first op is `start`."""
        own, shift = range(body.start, body.start + body.size), start - body.start
        numbers = self.table.numbers(box.nodes)
        return [self.table.order[each + shift if each in own else each] for each in numbers]

    def _number(self, nodes: list[int], is_op: bool) -> int:
        return self._shadings[self._shading(self.scale.of(nodes, is_op))]

    def _shading(self, ends: Range | None) -> Shading | None:
        shade = self.scale.shade
        return ends and Shading(shade(ends.low), shade(ends.high), self.scale.measure.text(ends))
