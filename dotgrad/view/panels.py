"""Makes the panels of a figure: its spine, and the body of each block."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import groupby

from dotgrad.model.hierarchy import Block, Figure, Item, name_of, ops_in
from dotgrad.model.names import common_module, relative
from dotgrad.view.boxes import BoxMaker
from dotgrad.view.drawing import Drawing
from dotgrad.view.nesting import in_modules
from dotgrad.view.opening import Opening, Opens
from dotgrad.view.pairs import Counterparts, side_by_side
from dotgrad.view.parts import ColorBy, Frame, Panel, dotted
from dotgrad.view.visible import Visible

_SMALL_SCOPE = 8


class PanelMaker:
    """`opens` overrides which instances are drawn in place."""

    def __init__(
        self,
        figure: Figure,
        color_by: ColorBy = "op",
        is_picture: bool = True,
        is_diff: bool = False,
    ) -> None:
        self.figure, self.visible = figure, Visible(figure, is_picture, is_diff)
        self.boxes, self.opening = BoxMaker(self.visible, color_by), Opening(self.visible)
        self.bodies = self.boxes.bodies
        # The same blocks each time, so that `opens` can name them.
        self._in_modules = cache(partial(in_modules, self.visible))
        self._before = None
        if figure.before is not None:
            before = replace(figure.before, controls=figure.controls)
            self._before = PanelMaker(before, color_by, is_picture, is_diff=True)
            self._counterparts = Counterparts(figure, before)

    def spine(self, items: Sequence[Item], opens: Opens | None = None) -> Panel:
        """The top level, with the graph's inputs and outputs; or the module in focus."""
        opens = opens or self.opening.with_globs(partial(self.opening.by_default, on_spine=True))
        if self.figure.controls.focus and isinstance(items[0], Block):
            return replace(self.body(items[0], 0, opens), body=None)
        drawing = Drawing(self.boxes, Panel())
        framed = items if self.figure.groups is not None else self._framed(items, is_spine=True)
        self._fill(drawing, framed, self._prefix, opens)
        drawing.add_tensors()
        if self._before is None or items is not self.figure.items:
            return drawing.finish()
        old = self._before.spine(self._before.figure.items)
        return side_by_side(old, drawing.finish(), self.figure.partners)

    def body(self, block: Block, index: int = 0, opens: Opens | None = None) -> Panel:
        """One instance of a block, with ports for its inputs and outputs."""
        instance, stated = block.instances[index], self.visible.layers.stated
        within = instance.name
        if len(instance.modules) != 1:
            paths = {stated[op] for op in ops_in(instance.items) if op in stated}
            within = common_module(paths) if len(paths) > 1 or not within else within
        panel = Panel(self.bodies.title(block), self.bodies.subtitle(block), body=block.body)
        drawing = Drawing(self.boxes, panel, within)
        items = instance.items if block.template is None else self._framed(instance.items)
        self._fill(drawing, items, within, opens or self.opening.by_default)
        drawing.add_ports(block, instance)
        if self._before is not None:
            nodes = self.visible.closed(replace(block, instances=[instance])).nodes
            if self.visible.change(nodes) == "changed":
                old = self._before.body(*self._counterparts.of(instance))
                return side_by_side(old, drawing.finish(), self.figure.partners)
        return drawing.finish()

    def unconnected(self) -> Panel | None:
        """The parameters that have no edges, with a box for each reason."""
        visible, by_status = self.visible, dict[str, list[int]]()
        for index in () if self.figure.controls.focus else visible.layers.wiring.tensors:
            if (status := visible.graph.nodes[index].status) and not visible.uses[index]:
                by_status.setdefault(status, []).append(index)
        boxes = [self.boxes.parameters(by_status[each], None, each) for each in sorted(by_status)]
        return Panel("Not in the graph", contents=[*boxes], path=boxes[:1]) if boxes else None

    def closed_blocks(self, panel: Panel) -> list[Block]:
        """The blocks of a panel's boxes whose insides could have panels of their own."""
        boxes = (
            box for box in panel.boxes() if box.block and self.visible.is_worth_opening(box.nodes)
        )
        return [box.block for box in boxes if box.block and self.bodies.has_panel(box.block)]

    def _fill(self, drawing: Drawing, top: Sequence[Item], name: str | None, opens: Opens) -> None:
        """Add a box for each item, or a frame for each instance that is open."""
        figure, in_body = self.figure, drawing.panel.body is not None

        def is_open(block: Block, level: int, index: int) -> bool:
            if block.kind == "module" and figure.groups is not None and block.template is None:
                is_layer = not self.bodies.has_panel(replace(block, title=""))
                return figure.depth is None or (level < figure.depth and not is_layer)
            if block.kind == "scope" and in_body and not self.visible.is_diff:
                return len(ops_in(block.instances[index].items)) <= _SMALL_SCOPE
            return not block.is_closed and opens(block, index)

        def place(items: Sequence[Item], frame: Frame, within: str | None, level: int) -> None:
            for item in filter(self.visible.has_box, items):
                if isinstance(item, int):
                    drawing.add_layer(item, frame, within)
                    continue
                for part in _cut(item, partial(is_open, item, level)):
                    if isinstance(part, Block):
                        drawing.add_block(part, frame, within)
                    elif self.opening.is_frameless(item):
                        place(item.instances[part].items, frame, within, level + 1)
                    else:
                        name, inside, *_ = item.instances[part]
                        frame.contents.append(inner := self._frame(item, part, within))
                        inside = inside if item.template is None else self._framed(inside)
                        place(inside, inner, name or within, level + 1)

        place(top, drawing.panel, name, int(in_body))

    def _frame(self, block: Block, index: int, within: str | None) -> Frame:
        instance, title = block.instances[index], block.title or ""
        name = relative(instance.name, within)
        if block.kind == "module" and self.figure.groups is not None:
            contents = self.boxes.blocks.contents(block, ops_in(instance.items))
            return Frame(dotted(name, title), contents[0])
        if block.kind == "module":
            return Frame(name or title)
        if block.kind == "scope" or (not name and block.kind in ("function", "routing")):
            return Frame(title)
        return Frame(name or f"{block.letter}.{index}", title)

    def _framed(self, items: Sequence[Item], is_spine: bool = False) -> Sequence[Item]:
        is_wanted = self.visible.by_layer and not self.visible.layers.has_modules
        is_wanted = is_wanted and not self.visible.is_diff
        return self._in_modules(tuple(items), is_spine) if is_wanted else items

    @cached_property
    def _prefix(self) -> str | None:
        """The start that a picture drops from all names, such as PEFT's `base_model.model`."""
        if not self.visible.is_picture or not self.visible.layers.has_modules or self.figure.groups:
            return None
        prefix = common_module(node.module or "" for node in self.visible.graph.nodes if node.op)
        return prefix if "." in prefix else None


def _cut(block: Block, is_open: Callable[[int], bool]) -> Iterator[Block | int]:
    """The index of each open instance, and shorter blocks for the closed ones between."""
    for are_open, indexes in groupby(range(len(block.instances)), is_open):
        if are_open:
            yield from indexes
        elif len(kept := [block.instances[at] for at in indexes]) == len(block.instances):
            yield block
        else:
            yield replace(block, name=name_of(kept), instances=kept)
