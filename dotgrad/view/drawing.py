"""Fills one panel with boxes, ports and arrows. Every edge between two boxes is kept."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from dotgrad.base.wording import counted, listed
from dotgrad.model.hierarchy import Block, Instance, ops_in
from dotgrad.model.names import ranges, span_name, without_digits
from dotgrad.view import tidying
from dotgrad.view.boxes import BoxMaker
from dotgrad.view.parts import Arrow, Box, Frame, Panel
from dotgrad.view.trunk import longest_path
from dotgrad.view.variation import short_names

_MOST_PORTS = 6
_MOST_LIKE_OUTPUTS = 3


class Drawing:
    """Builds one panel: add its boxes, then its tensors or ports, and `finish` it."""

    def __init__(self, boxes: BoxMaker, panel: Panel, within: str | None = None) -> None:
        self.boxes, self.panel, self.within = boxes, panel, within
        self.visible, self.graph, self.figure = boxes.visible, boxes.graph, boxes.visible.figure
        self.box_of: dict[int, Box] = {}
        # Edges that end in a box and start outside it: source, target, position, the box's frame.
        self.incoming: list[tuple[int, int, int, Frame]] = []
        self.arrows: dict[Hashable, Arrow] = {}
        # For each arrow, the source of each value that it carries, and each edge's end.
        self.carried: dict[Arrow, dict[Hashable, int]] = {}
        self.edges: dict[Arrow, list[tuple[int, int]]] = {}

    def add_layer(self, last: int, frame: Frame, within: str | None) -> None:
        frame.contents.append(box := self.boxes.node(last, within))
        self.box_of.update(members := dict.fromkeys(self.visible.layer(last).ops, box))
        self.incoming += [
            (source, member, at, frame)
            for member in members
            for at, source in enumerate(self.visible.inputs[member])
            if len(members) == 1 or source not in members
        ]

    def add_block(self, block: Block, frame: Frame, within: str | None) -> None:
        ops, _, edges = self.visible.closed(block)
        frame.contents.append(box := self.boxes.block(block, within))
        self.box_of.update(dict.fromkeys(ops, box))
        self.incoming += [(*edge, frame) for edge in edges]

    def add_tensors(self) -> None:
        """Add outputs, and any other tensor that no op's edge would bring into view."""
        graph, panel, uses = self.graph, self.panel, self.visible.uses
        alike: dict[Hashable, list[int]] = {}
        for index in self.visible.layers.wiring.tensors:
            node, sources = graph.nodes[index], self.visible.inputs[index]
            is_needed = sources or node.kind == "output" or index not in uses
            if not is_needed or node.kind == "saved" or (node.status and index not in uses):
                continue
            box = self.box_of[index] = self.boxes.node(index, self.within)
            maker = self.box_of.get(sources[0]) if sources else None
            # An activation that is made to need a gradient is a leaf in the middle of the flow.
            frames = (panel, *panel.frames()) if node.kind == "leaf" and maker else ()
            if maker and (home := next((it for it in frames if maker in it.contents), None)):
                home.contents.insert(home.contents.index(maker) + 1, box)
            else:
                panel.contents.append(box)
            self.incoming += [(source, index, at, panel) for at, source in enumerate(sources)]
            if node.kind == "output" and sources:
                alike.setdefault((maker, without_digits(node.name or "")), []).append(index)
        for outputs in alike.values():
            if len(outputs) > _MOST_LIKE_OUTPUTS:
                self._join_outputs(outputs)
        for link in graph.links:
            if link.kind == "view" and link.source in self.box_of and link.target in self.box_of:
                ends = self.box_of[link.source], self.box_of[link.target]
                self.arrows[link] = Arrow(*ends, "view", inferred=link.inferred)

    def _join_outputs(self, outputs: list[int]) -> None:
        """Make one box of many like outputs, such as one from each head or each layer."""
        box, *others = boxes = [self.box_of[output] for output in outputs]
        if any(each.details != box.details for each in others):
            box.details = []
        box.title = f"{span_name(each.title for each in boxes)} ×{len(boxes):,}"
        box.nodes, gone = outputs, set(others)
        self.panel.contents = [part for part in self.panel.contents if part not in gone]
        self.box_of.update(dict.fromkeys(outputs, box))

    def add_ports(self, block: Block, instance: Instance) -> None:
        visible, inside = self.visible, list(self.box_of)
        frames_using: dict[int, set[Frame]] = {}
        for source, *_, frame in self.incoming:
            if source not in self.box_of and not visible.is_inline(source):
                frames_using.setdefault(source, set()).add(frame)
        held = visible.held(block, frames_using)
        entering = [source for source in frames_using if source not in held]
        ports = self._ports("in", entering, visible.names(instance, of_results=False))
        if len(ports) == 1 and (most := self._input_count(block.instances[-1])) > len(entering):
            next(iter(ports)).details = [f"{counted(len(entering), 'value')}, growing to {most:,}"]
        for number, (port, sources) in reversed(list(enumerate(ports.items()))):
            self.box_of.update(dict.fromkeys(sources, port))
            is_table = all(each in visible.learned or each in visible.constants for each in sources)
            port.is_constant = is_table and len(ports) > 1
            # A side input goes in the frame that uses it, or else edges run around the frame.
            frame, *others = set().union(*map(frames_using.__getitem__, sources))
            (frame if number and not others else self.panel).contents.insert(0, port)

        inner_uses = Counter([it for op in ops_in(instance.items) for it in visible.inputs[op]])
        results = [op for op in inside if visible.uses[op] > inner_uses[op]]
        ports = self._ports("out", results, visible.names(instance, of_results=True))
        self.panel.contents += ports
        for result, port in [(op, port) for op in results for port in ports if op in ports[port]]:
            self._connect(result, port, result, result not in visible.layers.wiring.forward)

    def _ports(
        self, title: str, nodes: list[int], names: dict[Hashable, str]
    ) -> dict[Box, set[int]]:
        """The ports for some values. Those of one argument, or of one layer, share a port."""
        visible, by_key, ports = self.visible, dict[str | int, set[int]](), dict[Box, set[int]]()
        for node in nodes:
            origin = visible.origin(node)
            by_key.setdefault(names.get(origin, origin), set()).add(node)
        if len(by_key) > _MOST_PORTS:
            return {Box("port", title, [counted(len(by_key), "value")]): set(nodes)}
        labels = {it: visible.label(it).partition("\n")[0] for it in by_key if isinstance(it, int)}
        for key, members in by_key.items():
            ports[port := Box("port", title)] = members
            if isinstance(key, str) or key in visible.learned:
                port.title = key if isinstance(key, str) else labels[key]
            elif title == "in" and len(by_key) > 1:
                port.details.append(f"from {visible.source_name(key, [*labels.values()])}")
        return ports

    def _input_count(self, instance: Instance) -> int:
        visible, inside = self.visible, ops_in(instance.items)
        sources = {source for op in inside for source in visible.inputs[op]}.difference(inside)
        return sum(visible.is_op(each) and not visible.is_inline(each) for each in sources)

    def finish(self) -> Panel:
        panel, visible = self.panel, self.visible
        if self.figure.params == "module":
            self._add_parameter_boxes()
        for edge in self.incoming:
            self._add_edge(*edge)
        panel.arrows = list(self.arrows.values())
        self._label_early_results()
        left_out = [box for box in panel.boxes() if self._is_left_out(box)]
        hidden = {box for box in left_out if box.nodes[0] in self.figure.controls.hidden}
        tidying.leave_out(panel, left_out + tidying.cut_off_constants(panel, hidden))
        sizes: Counter[Box] = Counter()  # Of the largest tensor that leaves each box.
        for arrow, carried in self.carried.items():
            largest = max(self.graph.nodes[source].elements for source in carried.values())
            sizes[arrow.source] = max(sizes[arrow.source], largest)
        panel.path = longest_path(panel, sizes)
        if visible.is_picture and visible.layers.has_modules and self.figure.groups is None:
            asides = (arrow for arrow in self.edges if not arrow.trunk)
            tidying.name_shared_values(panel, {arrow: self._value(arrow) for arrow in asides})
            if not visible.is_diff:
                tidying.bend_into_u(panel)
                tidying.wrap_into_columns(panel)
        tidying.rename(panel, self.figure.controls.names)
        return panel

    def _add_edge(self, source: int, target: int, at: int, frame: Frame) -> None:
        visible, end = self.visible, self.box_of[target]
        if source not in self.box_of:
            if visible.is_inline(source) and end.role in ("op", "block"):
                return
            is_local = visible.uses[source] == 1 and self.graph.nodes[source].role != "input"
            self.box_of[source] = self.boxes.node(source, self.within)
            (frame if is_local else self.panel).contents.insert(0, self.box_of[source])
        details = [detail for _, detail in visible.hops(target, at)]
        has_gradient = not any(detail.forward for detail in details)
        label = next(filter(None, (detail.label for detail in details)), None)
        is_routed = end.block is not None and end.block.kind == "routing"
        # An op shows each use of a value, as in `x * x`. Anything larger shows each value once.
        value: Hashable = target, at
        if is_routed or source in visible.constants:
            value = self.box_of[source]  # A table or a router's choice counts once, not by part.
        elif end.block:
            value = source
        elif end.role == "op" and len(visible.layer(target).ops) > 1:
            value = visible.value(target, at)
        label = None if is_routed or (end.block and has_gradient) else label
        inferred = any(detail.inferred for detail in details)
        arrow = self._connect(source, end, value, has_gradient, inferred, label)
        self.edges.setdefault(arrow, []).append((target, at))

    def _connect(
        self,
        source: int,
        end: Box,
        value: Hashable,
        has_gradient: bool,
        inferred: bool = False,
        label: str | None = None,
    ) -> Arrow:
        new = Arrow(self.box_of[source], end, "data", 0, label, inferred, has_gradient)
        arrow = self.arrows.setdefault((new.source, end, inferred, label), new)
        self.carried.setdefault(arrow, {})[value] = source
        arrow.count = len(self.carried[arrow])
        arrow.has_gradient |= has_gradient
        return arrow

    def _value(self, arrow: Arrow) -> tidying.Value:
        """Name an arrow's value as the block that takes it does, or the one that returns it."""
        visible, source, target, edges = self.visible, arrow.source, arrow.target, self.edges[arrow]
        key = frozenset(() if source.is_constant else [visible.value(*edge) for edge in edges])
        for block, of_results in ((target.block, False), (source.block, True)):
            names = visible.names(block.instances[-of_results], of_results) if block else {}
            found: dict[str | None, None] = {}
            for hops in (visible.hops(*edge) for edge in edges if names):
                keys = [*[(op, detail.result) for op, detail in hops], visible.origin(hops[-1][0])]
                found[next(filter(None, map(names.get, keys)), None)] = None
            if name := ", ".join(filter(None, found)):
                # The gates and shifts that one module returns count as one value.
                return tidying.Value(None if of_results and target.role == "op" else key, name)
        module = visible.layers.stated.get(min(self.carried[arrow].values()))
        name = ((source.block.name if source.block else module) or "").rpartition(".")[2]
        return tidying.Value(key, name if name[:1].isalpha() else source.title)

    def _is_left_out(self, box: Box) -> bool:
        ops = self.visible.closed(box.block).ops if box.block else box.nodes[:1]
        is_ordinary = box.role in ("op", "block") and not box.change and bool(ops)
        return is_ordinary and all(map(self.visible.is_left_out, ops))

    def _label_early_results(self) -> None:
        """Labels each edge that leaves a run from only some instances, and not from the last."""
        places: dict[Block, dict[int, int]] = {}
        for arrow, carried in self.carried.items():
            block = arrow.source.block
            if block is None or block.kind != "run" or len(block.instances) == 1 or arrow.label:
                continue
            if set(ops_in(block.instances[-1].items)).issuperset(carried.values()):
                continue
            if block not in places:
                instances = enumerate(ops_in(each.items) for each in block.instances)
                places[block] = {op: index for index, ops in instances for op in ops}
            indexes = sorted({places[block][op] for op in carried.values()})
            if len(indexes) < len(block.instances):
                names = short_names(block.instances)
                arrow.label = f"from {listed(ranges(names[index] for index in indexes))}"

    def _add_parameter_boxes(self) -> None:
        uses: dict[str | int, list[tuple[int, Box]]] = {}
        for box in self.panel.boxes():
            for leaf in box.nodes[1:] if box.role == "op" else ():
                if (node := self.graph.nodes[leaf]).kind != "op" and node.role != "buffer":
                    uses.setdefault(node.owner or box.nodes[0], []).append((leaf, box))
        for pairs in uses.values():
            self.panel.contents.append(source := self.boxes.parameters([*dict(pairs)], self.within))
            self.arrows |= {(source, user): Arrow(source, user) for _, user in pairs}
