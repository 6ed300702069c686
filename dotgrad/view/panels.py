"""Turns a level of the hierarchy into boxes and arrows. Every edge between two boxes is kept."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, count
from typing import NamedTuple

from dotgrad.base.wording import counted, listed
from dotgrad.layers.wiring import users_of
from dotgrad.model.graph import EdgeDetail
from dotgrad.model.hierarchy import Block, Figure, Instance, Item, blocks_in, ops_in
from dotgrad.model.names import (
    CONTAINERS,
    common_module,
    lineage,
    ranges,
    relative,
    span_name,
    without_digits,
)
from dotgrad.model.node import Node
from dotgrad.view import tidying
from dotgrad.view.bodies import class_of
from dotgrad.view.boxes import BoxMaker
from dotgrad.view.frames import framed
from dotgrad.view.opening import Globs, split
from dotgrad.view.pairs import Counterparts, side_by_side
from dotgrad.view.parts import Arrow, Box, ColorBy, Frame, Panel
from dotgrad.view.tidying import Value
from dotgrad.view.trunk import longest_path
from dotgrad.view.variation import short_names

_MOST_PORTS = 6
_MOST_LIKE_OUTPUTS = 3
_NEARLY_ALL = 0.85
_SMALL_SCOPE = 8


class _Closed(NamedTuple):
    """A closed block: its ops, those with its parameters, and each edge into it."""

    ops: list[int]
    nodes: list[int]
    edges: list[tuple[int, int, int]]


Opens = Callable[[Block], bool]


def _is_held(node: Node) -> bool:
    """Whether a tensor is part of the module that uses it."""
    return node.is_parameter or node.role == "buffer"


class PanelMaker:
    """Makes the panels of one figure, with box ids that are unique among them all.

    `opens` says whether a sub-module is drawn in place, or else as a box. Only a picture
    `is_tidied`; text keeps every edge.
    """

    def __init__(self, figure: Figure, color_by: ColorBy = "op", is_tidied: bool = True) -> None:
        self.is_tidied = is_tidied
        self.boxes = BoxMaker(figure, color_by, is_tidied)
        self.figure, self.graph = figure, self.boxes.graph
        self.steps, self.bodies = self.boxes.steps, self.boxes.bodies
        self.globs = Globs(figure.open)
        self._ids = map("n{}".format, count())
        self._framed: dict[int, tuple[Sequence[Item], Sequence[Item]]] = {}
        self._closed: dict[Block, _Closed] = {}
        self.is_diff, self._before = bool(figure.changes or figure.before), None
        if figure.before is not None:
            before = PanelMaker(
                replace(figure.before, controls=figure.controls), color_by, is_tidied
            )
            before.is_diff, before._ids = True, self._ids
            self._before = before, Counterparts(figure, figure.before)

    def new_id(self) -> str:
        return next(self._ids)

    def spine(
        self, items: Sequence[Item], opens: Opens | None = None, with_globs: bool = True
    ) -> Panel:
        """The top level, with the graph's inputs and outputs; or the module in focus."""
        opens = opens or partial(self.opens_in_place, on_spine=True)
        if self.figure.controls.focus and isinstance(items[0], Block):
            return replace(self.body(items[0], 0, opens, with_globs), body=None)
        drawing = _Drawing(self, Panel(), opens, with_globs)
        drawing.place(self.framed(items, is_spine=True), drawing.panel, self._prefix, level=0)
        drawing.add_tensors()
        if self._before is None or items is not self.figure.items:
            return drawing.finish()
        before = self._before[0]
        return side_by_side(
            before.spine(before.figure.items), drawing.finish(), self.figure.partners
        )

    def body(
        self, block: Block, index: int = 0, opens: Opens | None = None, with_globs: bool = False
    ) -> Panel:
        """One instance of a block, with ports where it meets the outside."""
        instance, bodies = block.instances[index], self.bodies
        panel = Panel(bodies.title(block), bodies.subtitle(block), body=block.body)
        within = instance.name if len(instance.modules) == 1 else self._around(instance)
        drawing = _Drawing(self, panel, opens or self.opens_in_place, with_globs, within)
        items = instance.items if block.template is None else self.framed(instance.items)
        drawing.place(items, panel, within, level=1)
        drawing.add_ports(block, index)
        alone = replace(block, instances=[instance])
        if self._before is None or self.boxes.change(self.closed(alone).nodes) != "changed":
            return drawing.finish()
        before, counterparts = self._before
        old = before.body(*counterparts.of(instance))
        return side_by_side(old, drawing.finish(), self.figure.partners)

    def opens_in_place(self, block: Block, on_spine: bool = False) -> bool:
        """Whether a module reads better spelled out than as a box with a panel of its own.

        That is so for a list of blocks, for a Sequential that has no like, and on the spine for a
        part that only occurs there and holds a stack of blocks, such as an encoder.
        """
        if block.kind != "module" or block.is_closed or block.template is None:
            return block.kind == "module" and not block.is_closed
        items = block.instances[0].items
        if class_of(block) is None:
            is_list = all(isinstance(item, Block) for item in items if self.steps.has_box(item))
            return is_list or self.uses[block.template] == 1 or not on_spine
        return on_spine and block in self._main_parts

    @cached_property
    def _prefix(self) -> str | None:
        """What a picture leaves out of all names: wrappers inside wrappers, as PEFT has them."""
        modules = {node.module or "" for node in self.graph.nodes if node.op}
        is_wanted = self.is_tidied and self.steps.layers.has_modules and not self.figure.groups
        return common_module(modules) if is_wanted and "." in common_module(modules) else None

    @cached_property
    def wrappers(self) -> list[Block]:
        """The modules that hold nearly all of the model, outermost first."""
        found, level = [], self.figure.items
        least = _NEARLY_ALL * len(ops_in(level))
        while inner := [
            item
            for item in level
            if isinstance(item, Block) and item.kind == "module" and len(item.ops()) >= least
        ]:
            found += inner
            level = inner[0].instances[0].items
        return found

    @cached_property
    def _main_parts(self) -> set[Block]:
        """Those, and the modules of the first level that are the only ones to stack some blocks."""
        levels = [self.figure.items, *[block.instances[0].items for block in self.wrappers]]
        weights = self.steps.layers.weights.of.keys()
        return {*self.wrappers} | {
            item
            for level in levels
            for item in level
            if isinstance(item, Block) and self.uses[item.title] <= 2
            if not (item.name or "").rpartition(".")[2].isdigit()
            if any(
                inner.kind == "run" and inner.name and not weights.isdisjoint(inner.ops())
                for inner in blocks_in([item])
            )
        }

    @cached_property
    def shares(self) -> dict[Hashable, float]:
        """How much of the model each template and each class is: of its ops plus of its weights."""
        nodes, weights = self.graph.nodes, self.steps.layers.weights.of
        sizes = {op: sum(nodes[leaf].elements for leaf in own) for op, own in weights.items()}
        total, shares = sum(sizes.values()) or 1, defaultdict[Hashable, float](float)
        for block in blocks_in(self.figure.items):
            ops = block.ops()
            share = len(ops) / len(nodes) + sum(sizes[op] for op in sizes.keys() & ops) / total
            for key in {block.template, class_of(block)} - {None}:
                shares[key] += share
        return shares

    @cached_property
    def uses(self) -> Counter[int | str | None]:
        """How often each template and each class occurs."""
        blocks = [each for each in blocks_in(self.figure.items) for _ in each.instances]
        return Counter(key for each in blocks for key in (each.template, each.title))

    def _around(self, instance: Instance) -> str | None:
        stated = self.steps.layers.stated
        paths = [stated[op] for op in ops_in(instance.items) if op in stated]
        return common_module(paths) if len(set(paths)) > 1 or not instance.name else instance.name

    def has_body(self, block: Block) -> bool:
        """A run of one layer has that layer as its title."""
        items = block.instances[0].items
        is_single = (
            all(isinstance(item, int) for item in items) and len(self.steps.split(items)) == 1
        )
        is_told = is_single and block.title is not None
        return block.kind != "section" and not is_told and not block.is_closed

    def framed(self, items: Sequence[Item], is_spine: bool = False) -> Sequence[Item]:
        """The same blocks each time, so that a plan can name them. `group` frames its own spine."""
        is_grouped = is_spine and self.figure.groups is not None
        if not self.steps.by_layer or self.steps.layers.has_modules or is_grouped or self.is_diff:
            return items
        if id(items) not in self._framed:
            self._framed[id(items)] = items, framed(self.steps, items, is_spine)
        return self._framed[id(items)][1]

    def closed(self, block: Block) -> _Closed:
        if block not in self._closed:
            graph, inside, inputs = self.graph, block.ops(), self.steps.inputs
            held = set(inside)
            outside = set(chain.from_iterable(map(inputs.__getitem__, inside))) - held
            # Parameters, and a loop's own values, have no box outside the block.
            carried = self.steps.layers.weights.carried
            own = {
                node
                for node in outside | {carried[each] for each in outside if each in carried}
                if _is_held(graph.nodes[node])
                or (node in graph.scopes and graph.scopes[node].owner in held)
            }
            own -= self.learned_outside(block)
            outside -= own
            edges = [
                (source, op, at)
                for op in users_of(outside, inputs, inside)
                for at, source in enumerate(inputs[op])
                if source in outside
            ]
            self._closed[block] = _Closed(inside, inside + sorted(own), edges)
        return self._closed[block]

    def learned_outside(self, block: Block) -> set[int]:
        """The learned tensors that belong to no module of a block, and so enter it as data."""
        nodes, own = self.graph.nodes, {name for each in block.instances for name in each.modules}
        return {
            leaf for leaf in self.steps.learned if own.isdisjoint(lineage(nodes[leaf].name or ""))
        }

    def apart(self) -> Panel | None:
        """The parameters that have no edges, by the reason."""
        by_status: dict[str, list[int]] = {}
        for index in () if self.figure.controls.focus else self.steps.layers.wiring.tensors:
            if (status := self.graph.nodes[index].status) and not self.steps.uses[index]:
                by_status.setdefault(status, []).append(index)
        boxes = [self.boxes.idle(self.new_id(), *each) for each in sorted(by_status.items())]
        return Panel("Not in the graph", contents=[*boxes], path=boxes[:1]) if boxes else None


class _Drawing:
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
            and (source in entering or not _is_held(graph.nodes[source]))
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
        tidying.leave_out(panel, [box for box in panel.boxes() if self.is_left_out(box)])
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
        own = box.block.ops() if box.block else box.nodes[:1]
        return box.role in ("op", "block") and self.steps.left_out.issuperset(own)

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
