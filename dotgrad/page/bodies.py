"""Finds the distinct bodies that a report can show.

A body is the inside of one block instance, or the top level, with its own names and shapes. The
32 layers of a transformer are 32 bodies, since their names differ; 7,000 steps of one cell share
one. A body refers to its ops by offset from its first op, so that equal instances can share it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from dotgrad.base.wording import counted
from dotgrad.model.hierarchy import Block, Item, blocks_in, ops_in
from dotgrad.page.layer_bodies import LayerBodies, LayerBody
from dotgrad.page.nodes import NodeTable, Numbering, display_text
from dotgrad.view.drawing import Opens
from dotgrad.view.fitting import fitting_plan
from dotgrad.view.opening import sectioned
from dotgrad.view.panels import PanelMaker
from dotgrad.view.parts import Box, Panel
from dotgrad.view.tidying import renamed

# Layout slows down, and a reader gets lost, in a level with more items than this.
_MOST_ITEMS = 160
_SECTION_ITEMS = 60
# To scroll a little is better than to have a layer's sub-modules closed.
_MOST_SCREENS = 1.15
_MOST_OPS_IN_OPEN_MODULES = 300


@dataclass(eq=False)
class Body:
    """
    Attributes:
        start: The number of the first op, in the instance that the panel was made from.
        size: How many ops it holds, at any depth.
        module: Its place in the model, where that is known.
        inside: For each box of a block, the body of each of its instances.
        layers: For each box of a layer that has several ops, those.
    """

    panel: Panel
    name: str
    about: str
    start: int
    size: int
    module: str | None = None
    inside: dict[Box, list[Body]] = field(default_factory=dict)
    layers: dict[Box, LayerBody] = field(default_factory=dict)


class BodyTable:
    """The bodies of one figure. The first is the top level.

    Given the share of a `screen` that a panel takes, a large one has its sub-modules closed.
    """

    def __init__(self, table: NodeTable, screen: Callable[[Panel], float] | None = None) -> None:
        self.table, self.graph, figure = table, table.graph, table.figure
        # `group` and `diff` have their own rules for what is open.
        is_fitted = figure.level == "layer" and figure.groups is None and not figure.before
        self._screen = screen if is_fitted else None
        if len(table.ops) > _MOST_OPS_IN_OPEN_MODULES and figure.groups and figure.depth is None:
            figure = replace(figure, depth=0)
        self.maker = PanelMaker(figure)
        self._keys = self._node_keys()
        self._known: dict[Hashable, Body] = {}
        self.bodies: list[Body] = []
        self._layers = LayerBodies(figure) if figure.level == "layer" else None
        spine = self._fitted(partial(self.maker.spine, self._with_sections(figure.items)))
        self._add(Body(spine, "Overview", "", 0, len(table.ops)))
        if apart := self.maker.apart():
            self._add(Body(apart, apart.title, "parameters with no edges", 0, 0))
        self.apart = self.bodies[-1] if apart else None

    @property
    def with_layers(self) -> list[Body | LayerBody]:
        return [*self.bodies, *(self._layers.distinct.values() if self._layers else ())]

    def data(self, body: Body | LayerBody, numbers: dict[Body | LayerBody, int]) -> dict[str, Any]:
        data: dict[str, Any] = {"name": display_text(body.name)}
        if isinstance(body, LayerBody):
            pairs = zip(body.panel.boxes(), body.positions, strict=True)
            boxes = [{"title": display_text(box.title), "nodes": nodes} for box, nodes in pairs]
            return data | {"boxes": boxes}
        return data | {
            "module": body.module and display_text(body.module),
            "size": body.size,
            "boxes": [self._box_data(body, box, numbers) for box in body.panel.boxes()],
        }

    def _box_data(
        self, body: Body, box: Box, numbers: dict[Body | LayerBody, int]
    ) -> dict[str, Any]:
        data: dict[str, Any] = {"title": display_text(box.title)}
        if box in body.layers:
            last = self.graph.nodes[self.table.layers.layer(box.nodes[0]).ops[-1]]
            data["shape"] = last.shape and self.maker.steps.shape_text(last.shape)
            data["layer"] = numbers[body.layers[box]]
        if box.block is not None:
            inside = body.inside[box]
            return data | {
                "about": list(map(display_text, box.details)),
                "offset": self.table.number[box.nodes[0]] - body.start if box.nodes else 0,
                "size": sum(each.size for each in inside),
                "bodies": [numbers[each] for each in inside],
            }
        if not box.nodes:  # A port, or in a diff a box of the first graph.
            is_fed = any(arrow.target is box for arrow in body.panel.arrows)
            data["port"] = box.role == "port" and ("out" if is_fed else "in")
            data["about"] = [*filter(None, [box.change]), *map(display_text, box.details)]
        own = range(body.start, body.start + body.size)
        nodes = self.table.numbers(box.nodes)
        # An offset for the instance's own ops; `~number` for other nodes, such as a shared weight.
        return data | {"nodes": [node - own.start if node in own else ~node for node in nodes]}

    def _add(self, body: Body) -> Body:
        self.bodies.append(body)
        own, number = range(body.start, body.start + body.size), self.table.number
        for box in body.panel.boxes():
            if box.role == "op" and self._layers:
                # A move that is outside the instance is another one in each that shares the body.
                ops = sorted(node for node in box.nodes if number[node] in own)
                if layer := self._layers.of(box, ops):
                    body.layers[box] = layer
            if box.block is not None:
                last = ops_in(box.block.instances[-1].items)
                fan_in = sum(len(self.graph.inputs[op]) for op in last)
                indexes = range(len(box.block.instances))
                body.inside[box] = [self._body(box.block, index, fan_in) for index in indexes]
        return body

    def _body(self, block: Block, index: int, last_fan_in: int) -> Body:
        instance = block.instances[index]
        ops = ops_in(instance.items)
        start = self.table.number[ops[0]] if ops else 0
        inner = tuple((each.template, each.name, each.title) for each in blocks_in(instance.items))
        names = (block.template, block.title, instance.name, inner)
        key = (names, last_fan_in, self._wiring(ops, start))
        if key not in self._known:
            instances = list(block.instances)
            instances[index] = instance._replace(items=self._with_sections(instance.items))
            alone = replace(block, instances=instances)
            panel = self._fitted(partial(self.maker.body, alone, index))
            is_named = instance.name or self.table.layers.has_modules
            kind = None if is_named else block.letter and f"Block {block.letter}"
            name, *facts = filter(None, [instance.name, block.title, kind, counted(len(ops), "op")])
            module = None if block.kind == "section" else instance.name
            name, about = (
                renamed(each, self.table.figure.controls.names)
                for each in (name, " · ".join(facts))
            )
            body = Body(panel, name, about, start, len(ops), module)
            self._known[key] = self._add(body)
        return self._known[key]

    def _fitted(self, draw: Callable[[Opens | None], Panel]) -> Panel:
        panel, screen = draw(None), self._screen
        if screen is None or not any(panel.frames()) or screen(panel) <= _MOST_SCREENS:
            return panel

        def share(panels: list[Panel]) -> float:
            """No body needs room beside the panel, since a click opens it."""
            return screen(panels[0]) if len(panels) == 1 else math.inf

        return draw(fitting_plan(self.maker, draw, [], share).opens)

    def _with_sections(self, items: Sequence[Item]) -> Sequence[Item]:
        return sectioned(self.maker.steps, items, _MOST_ITEMS, _SECTION_ITEMS)

    def _wiring(self, ops: list[int], start: int) -> Hashable:
        """Equal for instances that would be drawn alike, wherever they are in the graph."""
        number, keys, inputs = self.table.number, self._keys, self.graph.inputs
        stop = start + len(ops)
        outside: Numbering[int] = Numbering()
        wiring = [
            number[source] - start if start <= number[source] < stop else ~outside[source]
            for op in ops
            for source in inputs[op]
        ]
        boxes = self.maker.boxes
        sources = [
            ~keys[each] if boxes.is_op(each) and not boxes.steps.is_inline(each) else each
            for each in outside
        ]
        return tuple(map(keys.__getitem__, ops)), tuple(wiring), tuple(sources)

    def _node_keys(self) -> list[int]:
        """Equal for nodes that would be drawn alike."""
        figure, graph, uses = self.table.figure, self.graph, self.maker.steps.uses
        marks: defaultdict[int, list[Hashable]] = defaultdict(list)
        for by_node in (figure.changes, figure.remarks):
            for node, mark in by_node.items():
                marks[node].append(mark)
        for (node, at), detail in graph.details.items():
            marks[node].append((at, detail))
        for index, finding in enumerate(figure.findings):
            for node in finding.nodes:
                marks[node].append((index, node == finding.nodes[0]))
        keys: Numbering[Hashable] = Numbering()
        return [
            keys[fact, len(graph.inputs[node]), uses[node], tuple(marks.get(node, ()))]
            for node, fact in enumerate(self.table.fact_of)
        ]
