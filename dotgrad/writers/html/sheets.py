"""Finds every distinct thing that the reader can open.

A sheet is the top level or one instance of a block, with its own names and shapes. The 32 layers
of a transformer are 32 sheets, since their names differ; 7,000 steps of one cell are one sheet.
A sheet refers to its ops by their offsets, so it serves wherever its instance starts.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dotgrad.model.hierarchy import Block, Instance, Item, blocks_in, ops_in
from dotgrad.view.opening import sectioned
from dotgrad.view.panels import PanelMaker
from dotgrad.view.parts import Box, Panel
from dotgrad.wording import counted
from dotgrad.writers.html.nodes import NodeTable, Numbering, shown

# Layout slows down, and a reader gets lost, in a level with more items than this.
_MOST_ITEMS = 160
_SECTION_ITEMS = 60
_MOST_OPS_IN_OPEN_MODULES = 300


@dataclass(eq=False)
class Sheet:
    """
    Attributes:
        start: The number of the first op, in the instance that the panel was made from.
        size: How many ops it holds, at any depth.
        module: Its place in the model, where that is known.
        inside: For each box of a block, the sheet of each of its instances.
    """

    panel: Panel
    name: str
    about: str
    start: int
    size: int
    module: str | None = None
    inside: dict[Box, list[Sheet]] = field(default_factory=dict)


class Binder:
    """The sheets of one figure. The first is the top level."""

    def __init__(self, table: NodeTable) -> None:
        self.table, self.graph = table, table.graph
        figure = table.figure
        if len(table.ops) > _MOST_OPS_IN_OPEN_MODULES and figure.depth is None:
            figure = replace(figure, depth=0)
        self.maker = PanelMaker(figure)
        self._tokens = self._node_tokens()
        self._known: dict[Hashable, Sheet] = {}
        self.sheets: list[Sheet] = []
        spine = self.maker.spine(_in_pieces(figure.items))
        self._add(Sheet(spine, "Overview", "", 0, len(table.ops)))
        if apart := self.maker.apart():
            self._add(Sheet(apart, apart.title, "parameters with no edges", 0, 0))
        self.apart = self.sheets[-1] if apart else None

    def data(self, sheet: Sheet, numbers: dict[Sheet, int]) -> dict[str, Any]:
        boxes = [self._box_data(sheet, box, numbers) for box in sheet.panel.boxes()]
        module = sheet.module and shown(sheet.module)
        return {"name": shown(sheet.name), "module": module, "size": sheet.size, "boxes": boxes}

    def _box_data(self, sheet: Sheet, box: Box, numbers: dict[Sheet, int]) -> dict[str, Any]:
        data: dict[str, Any] = {"title": shown(box.title)}
        if box.block is not None:
            inside = sheet.inside[box]
            return data | {
                "about": list(map(shown, box.details)),
                "offset": self.table.number[box.nodes[0]] - sheet.start if box.nodes else 0,
                "size": sum(each.size for each in inside),
                "sheets": [numbers[each] for each in inside],
            }
        own = range(sheet.start, sheet.start + sheet.size)
        nodes = self.table.numbers(box.nodes)
        # A node of the instance moves with it. Any other, such as a shared weight, stays.
        return data | {"nodes": [node - own.start if node in own else ~node for node in nodes]}

    def _add(self, sheet: Sheet) -> Sheet:
        self.sheets.append(sheet)
        for box in sheet.panel.boxes():
            if box.block is not None:
                last = ops_in(box.block.instances[-1].items)
                fan_in = sum(len(self.graph.inputs[op]) for op in last)
                indexes = range(len(box.block.instances))
                sheet.inside[box] = [self._sheet(box.block, index, fan_in) for index in indexes]
        return sheet

    def _sheet(self, block: Block, index: int, last_fan_in: int) -> Sheet:
        instance = block.instances[index]
        ops = ops_in(instance.items)
        start = self.table.number[ops[0]] if ops else 0
        inner = tuple((each.template, each.name, each.title) for each in blocks_in(instance.items))
        names = (block.template, block.title, instance.name, inner)
        key = (names, last_fan_in, self._wiring(ops, start))
        if key not in self._known:
            instances = list(block.instances)
            instances[index] = Instance(instance.name, _in_pieces(instance.items))
            panel = self.maker.body(replace(block, instances=instances), index)
            kind = block.letter and f"Block {block.letter}"
            name, *facts = filter(None, [instance.name, block.title, kind, counted(len(ops), "op")])
            module = None if block.kind == "section" else instance.name
            sheet = Sheet(panel, name, " · ".join(facts), start, len(ops), module)
            self._known[key] = self._add(sheet)
        return self._known[key]

    def _wiring(self, ops: list[int], start: int) -> Hashable:
        """All that a panel's boxes and arrows depend on, wherever the instance starts."""
        number, tokens, inputs = self.table.number, self._tokens, self.graph.inputs
        stop = start + len(ops)
        outside: Numbering[int] = Numbering()
        wiring = [
            number[source] - start if start <= number[source] < stop else ~outside[source]
            for op in ops
            for source in inputs[op]
        ]
        boxes = self.maker.boxes
        sources = [
            ~tokens[each] if boxes.is_op(each) and not boxes.is_inline(each) else each
            for each in outside
        ]
        return tuple(map(tokens.__getitem__, ops)), tuple(wiring), tuple(sources)

    def _node_tokens(self) -> list[int]:
        """Equal for nodes that would be drawn alike."""
        figure, graph, uses = self.table.figure, self.graph, self.maker.uses
        marks: defaultdict[int, list[Hashable]] = defaultdict(list)
        for by_node in (figure.changes, figure.remarks, dict.fromkeys(figure.inferred, "inferred")):
            for node, mark in by_node.items():
                marks[node].append(mark)
        for by_edge in (figure.edge_changes, graph.details):
            for (node, at), detail in by_edge.items():
                marks[node].append((at, detail))
        for index, finding in enumerate(figure.findings):
            for node in finding.nodes:
                marks[node].append((index, node == finding.nodes[0]))
        tokens: Numbering[Hashable] = Numbering()
        return [
            tokens[fact, len(graph.inputs[node]), uses[node], tuple(marks.get(node, ()))]
            for node, fact in enumerate(self.table.fact_of)
        ]


def _in_pieces(items: Sequence[Item]) -> Sequence[Item]:
    return sectioned(items, _SECTION_ITEMS) if len(items) > _MOST_ITEMS else items
