"""Finds the distinct bodies that a report can show.

A body is the top level, the inside of one block instance, or the ops of a layer. The 32 layers of a
transformer are 32 bodies, since their names differ; 7,000 steps of one cell share one. So that
equal instances can share a body, it refers to its ops by their offset from its first op. Names in
a layer's body are relative to its module, so that every RMSNorm of a model can share one too.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from dotgrad.base import limits
from dotgrad.base.wording import counted
from dotgrad.model.hierarchy import Block, Instance, Item, blocks_in, ops_in
from dotgrad.model.names import relative
from dotgrad.page.nodes import NodeTable, Numbering, display_text
from dotgrad.view.fitting import fitted
from dotgrad.view.nesting import in_sections
from dotgrad.view.opening import Opens
from dotgrad.view.panels import PanelMaker
from dotgrad.view.parts import Box, Panel, dotted
from dotgrad.view.tidying import renamed

# Layout slows down, and a reader gets lost, in a level with more items than this.
_MOST_ITEMS = 160
_SECTION_ITEMS = 60
# To scroll a little is better than to have a layer's sub-modules closed.
_MOST_SCREENS = 1.15
_MOST_OPS_IN_OPEN_MODULES = 300


@dataclass(eq=False)
class Body:
    """One panel of a report, with the bodies that its boxes open.

    Attributes:
        start: The number of the first op, in the instance that the panel was made from.
        size: How many ops it holds, at any depth.
        module: Its place in the model, where that is known.
        inside: For each box of a block, the body of each of its instances.
        layers: For each box of a layer that has several ops, the body with those.
        positions: In a layer's body, where each box's nodes are among those of the layer's box.
    """

    panel: Panel
    name: str
    about: str
    start: int = 0
    size: int = 0
    module: str | None = None
    inside: dict[Box, list[Body]] = field(default_factory=dict)
    layers: dict[Box, Body] = field(default_factory=dict)
    positions: Sequence[list[int]] = ()


class BodyTable:
    """The bodies of one figure. The first is the top level, and those of layers come last.

    Given the share of a `screen` that a panel takes, a large one has its sub-modules closed.
    """

    def __init__(self, table: NodeTable, screen: Callable[[Panel], float] | None = None) -> None:
        self.table, self.graph, figure = table, table.graph, table.figure
        # `group`, `diff` and `--open` have their own rules for what is open.
        is_fitted = figure.level == "layer" and figure.groups is None and not figure.before
        self._screen = screen if is_fitted and not figure.open else None
        if len(table.ops) > _MOST_OPS_IN_OPEN_MODULES and figure.groups and figure.depth is None:
            figure = replace(figure, depth=0)
        self.maker = PanelMaker(figure)
        by_op = replace(figure, level="op", groups=None, params="inline", before=None)
        self._op_maker = PanelMaker(by_op) if figure.level == "layer" else None
        self._keys = self._node_keys()
        self._known: dict[Hashable, Body] = {}
        self._layers: dict[Hashable, Body] = {}
        self.bodies: list[Body] = []
        self.has_huge_layers = False
        spine = self._fitted(partial(self.maker.spine, self._with_sections(figure.items)))
        self._add(Body(spine, "Overview", "", 0, len(table.ops)))
        panel, about = self.maker.unconnected(), "parameters with no edges"
        self.unconnected = self._add(Body(panel, panel.title, about)) if panel else None
        self.bodies += self._layers.values()
        self.numbers = {body: number for number, body in enumerate(self.bodies)}

    def data(self, body: Body) -> dict[str, Any]:
        boxes = [
            {"title": display_text(box.title)}
            | ({"nodes": body.positions[at]} if body.positions else self._box_data(body, box))
            for at, box in enumerate(body.panel.boxes())
        ]
        name, module = display_text(body.name), body.module and display_text(body.module)
        return {"name": name, "module": module, "size": body.size, "boxes": boxes}

    def _box_data(self, body: Body, box: Box) -> dict[str, Any]:
        nodes = self.table.numbers(box.nodes[:1] if box.block else box.nodes)
        if box.block is not None:
            return {
                "about": list(map(display_text, box.details)),
                "offset": nodes[0] - body.start if nodes else 0,
                "size": sum(each.size for each in body.inside[box]),
                "bodies": [self.numbers[each] for each in body.inside[box]],
            }
        # An offset for the instance's own ops; `~number` for other nodes, such as a shared weight.
        own = range(body.start, body.start + body.size)
        data: dict[str, Any] = {"nodes": [it - own.start if it in own else ~it for it in nodes]}
        if box in body.layers:
            shape = self.graph.nodes[self.table.layers.layer(box.nodes[0]).ops[-1]].shape
            data["shape"] = shape and self.maker.visible.shape_text(shape)
            data["layer"] = self.numbers[body.layers[box]]
        if not nodes:  # A port, or in a diff a box of the first graph.
            is_fed = any(arrow.target is box for arrow in body.panel.arrows)
            data["port"] = box.role == "port" and ("out" if is_fed else "in")
            data["about"] = [*filter(None, [box.change]), *map(display_text, box.details)]
        return data

    def _add(self, body: Body) -> Body:
        self.bodies.append(body)
        own, number = range(body.start, body.start + body.size), self.table.number
        for box in body.panel.boxes():
            if box.role == "op" and self._op_maker:
                # A hidden op outside the instance is another one in each that shares the body.
                ops = sorted(node for node in box.nodes if number[node] in own)
                count = sum(map(self._op_maker.visible.has_box, ops))
                # One call of an RNN may hold thousands of ops. Ports need some room too.
                if count > 0.9 * limits.DRAWN_NODES.value:
                    self.has_huge_layers = True
                elif count > 1:
                    body.layers[box] = self._layer_body(self._op_maker, box, ops)
            if box.block is not None:
                last = ops_in(box.block.instances[-1].items)
                fan_in = sum(len(self.graph.inputs[op]) for op in last)
                indexes = range(len(box.block.instances))
                body.inside[box] = [self._block_body(box.block, at, fan_in) for at in indexes]
        return body

    def _block_body(self, block: Block, index: int, last_fan_in: int) -> Body:
        instance, visible, fact_of = block.instances[index], self.maker.visible, self.table.fact_of
        ops = ops_in(instance.items)
        wiring, outside = self._wiring(ops, ops)
        # A port stands for any op from outside, but a tensor is drawn by its name.
        ports = {node for node in outside if visible.is_op(node) and not visible.is_inline(node)}
        tensors = tuple(None if node in ports else node for node in outside)
        looks = tuple((self._keys[node], fact_of[node]) for node in (*ops, *outside))
        inner = tuple((each.template, each.name, each.title) for each in blocks_in(instance.items))
        key = block.template, block.title, instance.name, last_fan_in, wiring, tensors, looks, inner
        if key not in self._known:
            instances = list(block.instances)
            instances[index] = instance._replace(items=self._with_sections(instance.items))
            draw = partial(self.maker.body, replace(block, instances=instances), index)
            is_named = instance.name or self.table.layers.has_modules
            kind = None if is_named else block.letter and f"Block {block.letter}"
            texts = filter(None, [instance.name, block.title, kind, counted(len(ops), "op")])
            name, *facts = (renamed(each, self.table.figure.controls.names) for each in texts)
            start = self.table.number[ops[0]] if ops else 0
            module = None if block.kind == "section" else instance.name
            body = Body(self._fitted(draw), name, dotted(*facts), start, len(ops), module)
            self._known[key] = self._add(body)
        return self._known[key]

    def _layer_body(self, maker: PanelMaker, layer: Box, ops: list[int]) -> Body:
        layers, nodes, label = self.table.layers, self.graph.nodes, maker.visible.label
        module = layers.stated.get(layers.layer(layer.nodes[0]).ops[-1], "")
        wiring, outside = self._wiring(ops, layer.nodes)
        paths = (path for at in layer.nodes for path in (nodes[at].name, nodes[at].module))
        names = [relative(path, module) for path in paths]
        looks = [(self._keys[at], nodes[at].op and label(at)) for at in layer.nodes]
        labels = list(map(label, outside))
        ports = [maker.visible.source_name(node, labels) for node in outside]
        key = layer.title, len(ops), wiring, *names, *looks, *ports
        if key not in self._layers:
            block = Block("module", module, [Instance(module, ops, (module,))], layer.title)
            body = self._layers[key] = Body(maker.body(block), layer.title, counted(len(ops), "op"))
            place = {node: at for at, node in enumerate(layer.nodes)}
            boxes = body.panel.boxes()
            body.positions = [[place[node] for node in box.nodes if node in place] for box in boxes]
        return self._layers[key]

    def _fitted(self, draw: Callable[[Opens | None], Panel]) -> Panel:
        panel, screen = draw(None), self._screen
        if screen is None or not any(panel.frames()) or screen(panel) <= _MOST_SCREENS:
            return panel
        # No body needs room beside the panel, since a click opens it.
        plan = fitted(self.maker, draw, [], lambda each: math.inf if each[1:] else screen(*each))
        return plan[1][0] if plan else panel

    def _with_sections(self, items: Sequence[Item]) -> Sequence[Item]:
        return in_sections(self.maker.visible, items, _MOST_ITEMS, _SECTION_ITEMS)

    def _wiring(self, ops: list[int], own: Sequence[int]) -> tuple[tuple[int, ...], list[int]]:
        """The inputs of `ops` as positions among `own` nodes and the others; and those others."""
        position = Numbering(zip(own, range(len(own)), strict=True))
        wiring = tuple([position[source] for op in ops for source in self.graph.inputs[op]])
        return wiring, list(position)[len(own) :]

    def _node_keys(self) -> list[int]:
        """Equal for nodes that would be drawn alike, but for their names."""
        figure, graph, uses = self.table.figure, self.graph, self.maker.visible.uses
        marks: defaultdict[int, list[Hashable]] = defaultdict(list)
        for node, mark in (*figure.changes.items(), *figure.remarks.items()):
            marks[node].append(mark)
        for (node, at), detail in graph.details.items():
            marks[node].append((at, detail))
        for finding in figure.findings:
            for node in finding.nodes:
                marks[node].append((finding.rule, finding.severity))
        keys, constants = Numbering[Hashable](), self.maker.visible.constants
        return [
            keys[
                (node.op, node.shape, node.attrs, node.status, node.aliases, at in constants),
                (len(graph.inputs[at]), uses[at], *marks.get(at, ())),
            ]
            for at, node in enumerate(graph.nodes)
        ]
