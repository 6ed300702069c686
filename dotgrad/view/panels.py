"""Turns a level of the hierarchy into boxes and arrows. Every edge between two boxes is kept."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import chain, count

from dotgrad.model.graph import PLAIN_EDGE, EdgeDetail
from dotgrad.model.hierarchy import Block, Change, Figure, Instance, Item, ops_in
from dotgrad.view.boxes import BoxMaker, relative
from dotgrad.view.opening import Globs, split
from dotgrad.view.parts import Arrow, Box, ColorBy, Frame, Panel
from dotgrad.view.trunk import longest_path
from dotgrad.wording import counted

_MOST_PORTS = 4
_SMALL_SCOPE = 8


class PanelMaker:
    """Makes the panels of one figure, with box ids that are unique among them all."""

    def __init__(self, figure: Figure, color_by: ColorBy = "op") -> None:
        self.figure, self.graph = figure, figure.graph
        self.boxes = BoxMaker(figure, color_by)
        self.globs = Globs(figure.open)
        self._ids = map("n{}".format, count())

    def new_id(self) -> str:
        return next(self._ids)

    @cached_property
    def uses(self) -> Counter[int]:
        return Counter(chain.from_iterable(self.graph.inputs))

    def spine(self, items: Sequence[Item]) -> Panel:
        """The top level, with the graph's inputs and outputs."""
        drawing = _Drawing(self, Panel(), is_body=False)
        drawing.place(items, drawing.panel, None, level=0)
        drawing.add_tensors()
        return drawing.finish()

    def body(self, block: Block, index: int = 0) -> Panel:
        """One instance of a block, with ports where it meets the outside."""
        instance = block.instances[index]
        title = " · ".join(filter(None, [block.letter and f"Block {block.letter}", block.title]))
        panel = Panel(title or block.name or "", template=block.template)
        drawing = _Drawing(self, panel, is_body=True, within=instance.name)
        drawing.place(instance.items, panel, instance.name, level=1)
        drawing.add_ports(block, index)
        return drawing.finish()

    def apart(self) -> Panel | None:
        """The parameters that have no edges, by the reason."""
        by_status: dict[str, list[int]] = {}
        for index, node in enumerate(self.graph.nodes):
            if node.status is not None and not self.uses[index]:
                by_status.setdefault(node.status, []).append(index)
        boxes = [self.boxes.idle(self.new_id(), *each) for each in sorted(by_status.items())]
        return Panel("Not in the graph", contents=[*boxes], path=boxes[:1]) if boxes else None


class _Drawing:
    """One panel in the making."""

    def __init__(
        self, maker: PanelMaker, panel: Panel, is_body: bool, within: str | None = None
    ) -> None:
        self.maker, self.panel, self.is_body, self.within = maker, panel, is_body, within
        self.figure, self.graph, self.boxes = maker.figure, maker.graph, maker.boxes
        self.box_of: dict[int, Box] = {}
        # Edges that end in a box and start outside it: source, target, position, the box's frame.
        self.incoming: list[tuple[int, int, int, Frame]] = []
        self.arrows: dict[tuple[object, ...], Arrow] = {}
        self.carried: set[tuple[object, object]] = set()

    def place(self, items: Sequence[Item], frame: Frame, within: str | None, level: int) -> None:
        for item in items:
            if isinstance(item, int):
                self.place_op(item, frame, within)
                continue
            for part in split(item, partial(self.opens, item, level=level)):
                if isinstance(part, Block):
                    self.place_closed(part, frame, within)
                else:
                    inner = self.frame(item, *part, within)
                    frame.contents.append(inner)
                    self.place(part[1].items, inner, part[1].name or within, level + 1)

    def opens(self, block: Block, index: int, level: int) -> bool:
        figure, items = self.figure, block.instances[index].items
        if block.kind == "module":
            is_layer = len(items) <= 2 and all(isinstance(item, int) for item in items)
            return figure.depth is None or (level < figure.depth and not is_layer)
        if block.kind == "scope" and self.is_body:
            return len(ops_in(items)) <= _SMALL_SCOPE
        if figure.changes and len(block.instances) == 1 and block.kind != "section":
            inside = ops_in(items)
            if self.boxes.change(inside + self.parameters_of(inside)) == "changed":
                return True
        return not self.is_body and self.maker.globs.opens(block, index)

    def frame(self, block: Block, index: int, instance: Instance, within: str | None) -> Frame:
        name = relative(instance.name, within)
        if block.kind == "module":
            return Frame(
                " · ".join(filter(None, [name, block.title])),
                self.boxes.contents(block, ops_in(instance.items))[0],
            )
        if block.kind == "scope":
            return Frame(block.title or "")
        return Frame(name or f"{block.letter}.{index}", block.title or "")

    def place_op(self, op: int, frame: Frame, within: str | None) -> None:
        if self.boxes.is_inline(op, used=op in self.maker.uses) and op not in self.graph.outputs:
            self.panel.inlined.add(op)
            return
        box = self.box_of[op] = self.boxes.op(self.maker.new_id(), op, within)
        frame.contents.append(box)
        self.incoming += [
            (source, op, at, frame) for at, source in enumerate(self.graph.inputs[op])
        ]

    def place_closed(self, block: Block, frame: Frame, within: str | None) -> None:
        inside = block.ops()
        nodes = inside + self.parameters_of(inside)
        box = self.boxes.block(self.maker.new_id(), block, nodes, within)
        frame.contents.append(box)
        self.box_of.update(dict.fromkeys(inside, box))
        held, inputs = set(nodes), self.graph.inputs
        self.incoming += [
            (source, op, at, frame)
            for op in inside
            if not held.issuperset(inputs[op])
            for at, source in enumerate(inputs[op])
            if source not in held
        ]

    def parameters_of(self, inside: list[int]) -> list[int]:
        """What some ops use that has no box outside them: parameters, and a loop's own values."""
        graph = self.graph
        used = set(chain.from_iterable(map(graph.inputs.__getitem__, inside)))
        outside = used.difference(inside)
        outside.update(*[graph.inputs[each] for each in outside if self.boxes.is_inline(each)])
        owners = set(inside) if graph.scopes else set()
        return sorted(
            node
            for node in outside
            if graph.nodes[node].is_parameter
            or (node in graph.scopes and graph.scopes[node].owner in owners)
        )

    def add_tensors(self) -> None:
        """Outputs, and whatever else no op's edge would bring into view."""
        graph, uses = self.graph, self.maker.uses
        for index, node in enumerate(graph.nodes):
            if node.kind in ("op", "saved") or (node.status and index not in uses):
                continue
            if graph.inputs[index] or index not in uses or node.kind == "output":
                self.tensor(index, self.panel, last=True)
                sources = enumerate(graph.inputs[index])
                self.incoming += [(source, index, at, self.panel) for at, source in sources]
        for link in graph.links:
            if link.kind == "view" and link.source in self.box_of and link.target in self.box_of:
                ends = self.box_of[link.source], self.box_of[link.target]
                self.arrows[link] = Arrow(*ends, "view", inferred=link.inferred)

    def tensor(self, index: int, frame: Frame, last: bool = False) -> Box:
        make = self.boxes.op if self.boxes.is_op(index) else self.boxes.tensor
        box = self.box_of[index] = make(self.maker.new_id(), index, self.within)
        frame.contents.insert(len(frame.contents) if last else 0, box)
        return box

    def add_ports(self, block: Block, index: int) -> None:
        graph, inside = self.graph, list(self.box_of)
        outside = [
            source
            for source in dict.fromkeys(source for source, *_ in self.incoming)
            if source not in self.box_of
            and not graph.nodes[source].is_parameter
            and not self.boxes.is_inline(source)
        ]
        ports = self.ports("in", outside)
        if len(ports) == 1 and (last := self.outside_count(block.instances[-1])) > len(outside):
            ports[0].details = [f"{counted(len(outside), 'value')}, growing to {last:,}"]
        self.panel.contents[:0] = ports
        self.box_of.update(zip(outside, ports * len(outside), strict=False))

        everything = ops_in(block.instances[index].items)
        inner_uses = Counter(chain.from_iterable(map(graph.inputs.__getitem__, everything)))
        results = [op for op in inside if self.maker.uses[op] > inner_uses[op]]
        ports = self.ports("out", results)
        self.panel.contents += ports
        for result, port in zip(results, ports * len(results), strict=False):
            self.connect(self.box_of[result], port, result)

    def ports(self, title: str, nodes: list[int]) -> list[Box]:
        if len(nodes) > _MOST_PORTS:
            return [Box(self.maker.new_id(), "port", title, [counted(len(nodes), "value")])]
        ports = [Box(self.maker.new_id(), "port", title) for _ in nodes]
        for port, node in zip(ports, nodes, strict=True):
            if title == "in" and len(nodes) > 1:
                source = self.boxes.label(self.graph.nodes[node]).partition("\n")[0]
                port.details.append(f"from {source}")
        return ports

    def outside_count(self, instance: Instance) -> int:
        inside = ops_in(instance.items)
        sources = {source for op in inside for source in self.graph.inputs[op]}.difference(inside)
        return sum(self.boxes.is_op(each) and not self.boxes.is_inline(each) for each in sources)

    def finish(self) -> Panel:
        if self.figure.params == "module":
            self.add_parameter_boxes()
        for source, target, at, frame in self.incoming:
            end = self.box_of[target]
            start = self.box_of.get(source)
            if start is None:
                if self.boxes.is_inline(source) and end.role in ("op", "block"):
                    continue
                start = self.tensor(source, self.panel if self.maker.uses[source] > 1 else frame)
            # An op shows each use of a value, as in `x * x`. A block shows each value once.
            carried = source if end.role == "block" else (target, at)
            detail = self.graph.details.get((target, at), PLAIN_EDGE)
            self.connect(start, end, carried, detail, self.figure.edge_changes.get((target, at)))
        self.panel.arrows = list(self.arrows.values())
        self.panel.path = longest_path(self.panel)
        return self.panel

    def connect(
        self,
        start: Box,
        end: Box,
        carried: object,
        detail: EdgeDetail = PLAIN_EDGE,
        change: Change | None = None,
    ) -> None:
        label = None if end.role == "block" else detail.label
        key = (start, end, detail.inferred, label, change)
        if key not in self.arrows:
            self.arrows[key] = Arrow(start, end, "data", 0, label, detail.inferred, change)
        if (key, carried) not in self.carried:
            self.carried.add((key, carried))
            self.arrows[key].count += 1

    def add_parameter_boxes(self) -> None:
        users: dict[str | int, list[Box]] = {}
        leaves: dict[str | int, dict[int, None]] = {}
        for box in list(self.panel.boxes()):
            for node in box.nodes[1:] if box.role == "op" else ():
                if not self.boxes.is_op(node):
                    key = self.graph.nodes[node].owner or box.nodes[0]
                    users.setdefault(key, []).append(box)
                    leaves.setdefault(key, {})[node] = None
        for key, targets in users.items():
            source = self.boxes.parameters(self.maker.new_id(), list(leaves[key]), self.within)
            self.panel.contents.append(source)
            for target in dict.fromkeys(targets):
                self.arrows[source, target] = Arrow(source, target)
