"""Fills one panel with boxes, ports and arrows. Every edge between two boxes is kept."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

from dotgrad.base.wording import counted, listed
from dotgrad.model.graph import EdgeDetail
from dotgrad.model.hierarchy import Block, Instance, Item, ops_in
from dotgrad.model.names import (
    CONTAINERS,
    ranges,
    relative,
    span_name,
    without_digits,
)
from dotgrad.model.node import Node
from dotgrad.view import tidying
from dotgrad.view.opening import split
from dotgrad.view.parts import Arrow, Box, Frame, Panel
from dotgrad.view.tidying import Value
from dotgrad.view.trunk import longest_path
from dotgrad.view.variation import short_names

if TYPE_CHECKING:
    from dotgrad.view.panels import PanelMaker

_MOST_PORTS = 6
_MOST_LIKE_OUTPUTS = 3
_SMALL_SCOPE = 8

Opens = Callable[[Block], bool]


def is_held(node: Node) -> bool:
    """Whether a tensor is part of the module that uses it."""
    return node.is_parameter or node.role == "buffer"


class Drawing:
    """One panel in the making."""

    def __init__(
        self,
        maker: PanelMaker,
        panel: Panel,
        opens_module: Opens,
        with_globs: bool,
        within: str | None = None,
    ) -> None:
        self.maker, self.panel, self.within = maker, panel, within
        self.opens_module, self.with_globs = opens_module, with_globs
        self.figure, self.graph = maker.figure, maker.graph
        self.boxes, self.steps = maker.boxes, maker.steps
        self.box_of: dict[int, Box] = {}
        # Edges that end in a box and start outside it: source, target, position, the box's frame.
        self.incoming: list[tuple[int, int, int, Frame]] = []
        self.arrows: dict[tuple[object, ...], Arrow] = {}
        # For each arrow, the source of each value that it carries.
        self.carried: dict[Arrow, dict[object, int]] = {}
        self.edges: dict[Arrow, list[tuple[int, int]]] = {}

    def place(self, items: Sequence[Item], frame: Frame, within: str | None, level: int) -> None:
        for item in items:
            if not self.steps.has_box(item):
                continue
            if isinstance(item, int):
                self.place_op(item, frame, within)
                continue
            for part in split(item, partial(self.opens, item, level=level)):
                if isinstance(part, Block):
                    self.place_closed(part, frame, within)
                    continue
                name, inside = part[1].name, part[1].items
                if self.is_frameless(item):
                    self.place(inside, frame, within, level + 1)
                    continue
                frame.contents.append(inner := self.frame(item, *part, within))
                inside = inside if item.template is None else self.maker.framed(inside)
                self.place(inside, inner, name or within, level + 1)

    def is_frameless(self, block: Block) -> bool:
        """A list needs no frame, nor does a wrapper around all of a model but its head."""
        is_recorded = block.kind == "module" and block.template is not None
        if self.maker.is_diff:
            return block.kind == "module"
        return is_recorded and (block.title in CONTAINERS or block in self.maker.wrappers)

    def opens(self, block: Block, index: int, level: int) -> bool:
        figure, items = self.figure, block.instances[index].items
        if block.kind == "module" and figure.groups is not None and block.template is None:
            is_layer = not self.maker.has_body(replace(block, title=""))
            return figure.depth is None or (level < figure.depth and not is_layer)
        if block.is_closed:
            return False
        if block.kind == "module" and self.opens_module(block):
            return True
        if block.kind == "scope" and self.panel.body is not None and not self.maker.is_diff:
            return len(ops_in(items)) <= _SMALL_SCOPE
        return self.with_globs and self.maker.globs.opens(block, index)

    def frame(self, block: Block, index: int, instance: Instance, within: str | None) -> Frame:
        name = relative(instance.name, within)
        if block.kind == "module":
            title = " · ".join(filter(None, [name, block.title]))
            if self.figure.groups is None:
                return Frame(name or block.title or "")
            return Frame(title, self.boxes.contents(block, ops_in(instance.items))[0])
        if block.kind == "scope":
            return Frame(block.title or "")
        if name or block.kind not in ("function", "routing"):
            return Frame(name or f"{block.letter}.{index}", block.title or "")
        return Frame(block.title or "")

    def place_op(self, op: int, frame: Frame, within: str | None) -> None:
        members = self.steps.layer(op).ops
        box = self.boxes.op(self.maker.new_id(), op, within)
        frame.contents.append(box)
        self.box_of.update(dict.fromkeys(members, box))
        self.incoming += [
            (source, member, at, frame)
            for member in members
            for at, source in enumerate(self.steps.inputs[member])
            if len(members) == 1 or source not in members
        ]

    def place_closed(self, block: Block, frame: Frame, within: str | None) -> None:
        inside, nodes, edges = self.maker.closed(block)
        box = self.boxes.block(self.maker.new_id(), block, nodes, within)
        frame.contents.append(box)
        self.box_of.update(dict.fromkeys(inside, box))
        self.incoming += [(*edge, frame) for edge in edges]

    def add_tensors(self) -> None:
        """Outputs, and whatever else no op's edge would bring into view."""
        graph, uses = self.graph, self.steps.uses
        alike: dict[Hashable, list[int]] = {}
        for index in self.steps.layers.wiring.tensors:
            node = graph.nodes[index]
            if node.kind == "saved" or (node.status and index not in uses):
                continue
            if graph.inputs[index] or index not in uses or node.kind == "output":
                box = self.tensor(index, self.panel, last=True)
                if node.kind == "leaf" and graph.inputs[index]:
                    self.move_behind(box, self.box_of.get(self.steps.inputs[index][0]))
                sources = enumerate(self.steps.inputs[index])
                self.incoming += [(source, index, at, self.panel) for at, source in sources]
                if node.kind == "output" and graph.inputs[index]:
                    maker = self.box_of.get(self.steps.inputs[index][0])
                    alike.setdefault((maker, without_digits(node.name or "")), []).append(index)
        for outputs in alike.values():
            if len(outputs) > _MOST_LIKE_OUTPUTS:
                self.join_outputs(outputs)
        for link in graph.links:
            if link.kind == "view" and link.source in self.box_of and link.target in self.box_of:
                ends = self.box_of[link.source], self.box_of[link.target]
                self.arrows[link] = Arrow(*ends, "view", inferred=link.inferred)

    def join_outputs(self, outputs: list[int]) -> None:
        """The results of a stack of heads, or of every layer, are one box."""
        box, *others = boxes = [self.box_of[output] for output in outputs]
        if len({tuple(each.details) for each in boxes}) > 1:
            box.details = []
        box.title = f"{span_name(each.title for each in boxes)} ×{len(boxes):,}"
        box.nodes, gone = outputs, set(others)
        self.panel.contents = [part for part in self.panel.contents if part not in gone]
        self.box_of.update(dict.fromkeys(outputs, box))

    def move_behind(self, box: Box, source: Box | None) -> None:
        """An activation that is made to need a gradient is a leaf in the middle of the flow."""
        for frame in (self.panel, *self.panel.frames()):
            if source is not None and source in frame.contents:
                self.panel.contents.remove(box)
                frame.contents.insert(frame.contents.index(source) + 1, box)

    def tensor(self, index: int, frame: Frame, last: bool = False) -> Box:
        make = self.boxes.op if self.boxes.is_op(index) else self.boxes.tensor
        box = self.box_of[index] = make(self.maker.new_id(), index, self.within)
        frame.contents.insert(len(frame.contents) if last else 0, box)
        return box

    def add_ports(self, block: Block, index: int) -> None:
        graph, inside = self.graph, list(self.box_of)
        entering = self.maker.learned_outside(block)
        outside = [
            source
            for source in dict.fromkeys(source for source, *_ in self.incoming)
            if source not in self.box_of
            and (source in entering or not is_held(graph.nodes[source]))
            and not self.steps.is_inline(source)
        ]
        instance, steps = block.instances[index], self.steps
        ports = self.ports("in", outside, steps.names(instance, of_results=False))
        self.box_of.update(ports)
        first, *others = dict.fromkeys(ports.values()) or [None]
        last = self.outside_count(block.instances[-1]) if first and not others else 0
        if first and last > len(outside):
            first.details = [f"{counted(len(outside), 'value')}, growing to {last:,}"]
        for port in filter(None, [*reversed(others), first]):
            sources = (source for source in outside if ports[source] is port)
            port.is_constant = bool(others) and all(
                each in entering or each in steps.layers.wiring.constants for each in sources
            )
            # A side input goes in the frame that uses it, or else edges run around the frame.
            frames = [frame for each, *_, frame in self.incoming if self.box_of.get(each) is port]
            is_aside = port is not first and all(frame is frames[0] for frame in frames)
            (frames[0] if is_aside else self.panel).contents.insert(0, port)

        inner_uses = Counter(
            chain.from_iterable(map(steps.inputs.__getitem__, ops_in(instance.items)))
        )
        results = [op for op in inside if steps.uses[op] > inner_uses[op]]
        ports = self.ports("out", results, steps.names(instance, of_results=True))
        self.panel.contents += dict.fromkeys(ports.values())
        for result, port in ports.items():
            self.connect(
                result, port, result, EdgeDetail(forward=result in steps.layers.wiring.forward)
            )

    def ports(self, title: str, nodes: list[int], names: dict[Hashable, str]) -> dict[int, Box]:
        """The values of one argument share a port, and so do those of one layer."""
        keys = {node: names.get(self.steps.origin(node), self.steps.origin(node)) for node in nodes}
        distinct = list(dict.fromkeys(keys.values()))
        if len(distinct) > _MOST_PORTS:
            port = Box(self.maker.new_id(), "port", title, [counted(len(distinct), "value")])
            return dict.fromkeys(nodes, port)
        ports = {key: Box(self.maker.new_id(), "port", title) for key in distinct}
        labels = {
            key: self.boxes.label(key).partition("\n")[0] for key in ports if isinstance(key, int)
        }
        for key, port in ports.items():
            if isinstance(key, str):
                port.title = key
            elif key in self.steps.learned:
                port.title = labels[key]
            elif title == "in" and len(ports) > 1:
                module = self.steps.layers.stated.get(key, "").rpartition(".")[2]
                is_unclear = [*labels.values()].count(labels[key]) > 1 and not module.isdigit()
                port.details.append(f"from {module if module and is_unclear else labels[key]}")
        return {node: ports[key] for node, key in keys.items()}

    def outside_count(self, instance: Instance) -> int:
        inside = ops_in(instance.items)
        sources = {source for op in inside for source in self.steps.inputs[op]}.difference(inside)
        return sum(self.boxes.is_op(each) and not self.steps.is_inline(each) for each in sources)

    def finish(self) -> Panel:
        if self.figure.params == "module":
            self.add_parameter_boxes()
        for source, target, at, frame in self.incoming:
            end = self.box_of[target]
            if source not in self.box_of:
                if self.steps.is_inline(source) and end.role in ("op", "block"):
                    continue
                is_local = self.steps.uses[source] == 1 and self.graph.nodes[source].role != "input"
                self.tensor(source, frame if is_local else self.panel)
            detail = self.steps.detail(target, at)
            # An op shows each use of a value, as in `x * x`. Anything larger shows each value once.
            carried: object = source
            if end.role != "block":
                is_one_op = len(self.steps.layer(target).ops) == 1 if end.role == "op" else True
                carried = (target, at) if is_one_op else self.steps.value(target, at)
            start = self.box_of[source]
            is_routed = end.block is not None and end.block.kind == "routing"
            if is_routed or source in self.steps.layers.wiring.constants:
                carried = start  # A table or a router's choice counts once, in however many parts.
            arrow = self.connect(source, end, carried, detail)
            self.edges.setdefault(arrow, []).append((target, at))
        panel = self.panel
        panel.arrows = list(self.arrows.values())
        self.label_early_results()
        left_out = [box for box in panel.boxes() if self.is_left_out(box)]
        hidden = {box for box in left_out if box.nodes[0] in self.figure.controls.hidden}
        tidying.leave_out(panel, left_out + tidying.cut_off_constants(panel, hidden))
        panel.path = longest_path(panel, self.elements())
        if self.maker.is_tidied and self.steps.layers.has_modules and self.figure.groups is None:
            tidying.name_shared_values(panel, {each: self.value(each) for each in self.edges})
            if not self.maker.is_diff:
                tidying.bend_into_u(panel)
                tidying.wrap_into_columns(panel)
        tidying.rename(panel, self.figure.controls.names)
        return panel

    def elements(self) -> Counter[Box]:
        """The size of the largest tensor that leaves each box."""
        sizes: Counter[Box] = Counter()
        for arrow, carried in self.carried.items():
            largest = max(self.graph.nodes[source].elements for source in carried.values())
            sizes[arrow.source] = max(sizes[arrow.source], largest)
        return sizes

    def value(self, arrow: Arrow) -> Value:
        """It is called as the block that takes it does, or else as the one that returns it does."""
        steps, source, target, edges = self.steps, arrow.source, arrow.target, self.edges[arrow]
        key = frozenset(() if source.is_constant else [steps.value(*edge) for edge in edges])
        for block, of_results in ((target.block, False), (source.block, True)):
            names = steps.names(block.instances[-of_results], of_results) if block else {}
            trails = (steps.trail(*edge) for edge in edges if names)
            found = {next((names[at] for at in trail if at in names), None): 0 for trail in trails}
            if name := ", ".join(filter(None, found)):
                # The gates and shifts that one module returns are one case, like one value.
                return Value(None if of_results and target.role == "op" else key, name)
        module = steps.layers.stated.get(min(self.carried[arrow].values()))
        name = ((source.block.name if source.block else module) or "").rpartition(".")[2]
        return Value(key, name if name[:1].isalpha() else source.title)

    def is_left_out(self, box: Box) -> bool:
        if box.role not in ("op", "block") or box.change or not self.steps.left_out:
            return False
        return self.steps.left_out.issuperset(box.block.ops() if box.block else box.nodes[:1])

    def connect(self, source: int, end: Box, carried: object, detail: EdgeDetail) -> Arrow:
        start = self.box_of[source]
        label = detail.label if detail.forward or end.role != "block" else None
        label = None if end.block and end.block.kind == "routing" else label
        key = (start, end, detail.inferred, label)
        if key not in self.arrows:
            self.arrows[key] = Arrow(start, end, "data", 0, label, detail.inferred)
            self.arrows[key].has_gradient = False
        self.arrows[key].has_gradient |= not detail.forward
        self.carried.setdefault(self.arrows[key], {})[carried] = source
        self.arrows[key].count = len(self.carried[self.arrows[key]])
        return self.arrows[key]

    def label_early_results(self) -> None:
        """An edge out of a run comes from its last instance, or from all, unless it says which."""
        places: dict[Box, dict[int, int]] = {}
        for arrow, carried in self.carried.items():
            block = arrow.source.block
            if block is None or block.kind != "run" or len(block.instances) == 1 or arrow.label:
                continue
            if set(ops_in(block.instances[-1].items)).issuperset(carried.values()):
                continue
            if arrow.source not in places:
                instances = enumerate(ops_in(each.items) for each in block.instances)
                places[arrow.source] = {op: index for index, ops in instances for op in ops}
            place, repeats = places[arrow.source], len(block.instances)
            indexes = sorted({place[op] for op in carried.values()})
            if len(indexes) < repeats:
                names = short_names(block.instances)
                arrow.label = f"from {listed(ranges(names[index] for index in indexes))}"

    def add_parameter_boxes(self) -> None:
        users: dict[str | int, list[Box]] = {}
        leaves: dict[str | int, dict[int, None]] = {}
        for box in list(self.panel.boxes()):
            for node in box.nodes[1:] if box.role == "op" else ():
                if not self.boxes.is_op(node) and self.graph.nodes[node].role != "buffer":
                    key = self.graph.nodes[node].owner or box.nodes[0]
                    users.setdefault(key, []).append(box)
                    leaves.setdefault(key, {})[node] = None
        for key, targets in users.items():
            source = self.boxes.parameters(self.maker.new_id(), list(leaves[key]), self.within)
            self.panel.contents.append(source)
            for target in dict.fromkeys(targets):
                self.arrows[source, target] = Arrow(source, target)
