"""The colour and value of every box by one measure, so that the script only looks them up.

Instances that share a body may differ in their gradients, so shadings form a tree of their own
beside the bodies. Equal subtrees are stored once.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from dotgrad.model.measures import Range
from dotgrad.page.bodies import Body, BodyTable
from dotgrad.page.nodes import Numbering
from dotgrad.view.measures import Scale


class ShadingTable:
    def __init__(self, bodies: BodyTable, scale: Scale) -> None:
        self.bodies, self.table, self.scale = bodies, bodies.table, scale
        self._values = list(map(scale.values.get, self.table.ops))
        self._ranges: Numbering[Range | None] = Numbering()
        # The range of the whole and of each box, and for each box the instances inside it.
        self._instances: Numbering[tuple[Hashable, ...]] = Numbering()
        self._known: dict[Hashable, int] = {}

    def data(self) -> dict[str, Any]:
        tops = filter(None, [self.bodies.bodies[0], self.bodies.unconnected])
        return {
            "title": self.scale.measure.title,
            "tops": [self._instance(body, 0) for body in tops],
            "instances": list(self._instances),
            "shadings": list(map(self.scale.shading, self._ranges)),
        }

    def _instance(self, body: Body, start: int) -> int:
        """The number of the shadings of the instance whose first op is `start`."""
        key = (body, *self._values[start : start + body.size])
        if key not in self._known:
            order, number = self.table.order, self.table.number
            own, shift = range(body.start, body.start + body.size), start - body.start
            boxes, inside, everything = [], [], list[int]()
            for box in body.panel.boxes():
                moved = (order[number[it] + shift] if number[it] in own else it for it in box.nodes)
                everything += (nodes := list(moved) if shift else box.nodes)
                boxes.append(self._range(nodes, box.role == "op"))
                inner, at = [], number[nodes[0]] if nodes else start
                for each in body.inside.get(box, ()):
                    inner.append(self._instance(each, at))
                    at += each.size
                if layer := body.layers.get(box):
                    ops = [self._range([nodes[at] for at in it], True) for it in layer.positions]
                    inner.append(self._instances[boxes[-1], tuple(ops), ()])
                inside.append(tuple(inner))
            whole = self._range(everything, False)
            self._known[key] = self._instances[whole, tuple(boxes), tuple(inside)]
        return self._known[key]

    def _range(self, nodes: Sequence[int], is_op: bool) -> int:
        return self._ranges[self.scale.of(nodes, is_op)]
