"""Makes the panels of a figure: its spine, and the body of each block."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, count
from typing import NamedTuple

from dotgrad.layers.wiring import users_of
from dotgrad.model.hierarchy import Block, Figure, Instance, Item, blocks_in, ops_in
from dotgrad.model.names import (
    common_module,
    lineage,
)
from dotgrad.view.bodies import class_of
from dotgrad.view.boxes import BoxMaker
from dotgrad.view.drawing import Drawing, Opens, is_held
from dotgrad.view.frames import framed
from dotgrad.view.opening import Globs
from dotgrad.view.pairs import Counterparts, side_by_side
from dotgrad.view.parts import ColorBy, Panel

_NEARLY_ALL = 0.85


class _Closed(NamedTuple):
    """A closed block: its ops, those with its parameters, and each edge into it."""

    ops: list[int]
    nodes: list[int]
    edges: list[tuple[int, int, int]]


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
        drawing = Drawing(self, Panel(), opens, with_globs)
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
        drawing = Drawing(self, panel, opens or self.opens_in_place, with_globs, within)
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
                if is_held(graph.nodes[node])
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
