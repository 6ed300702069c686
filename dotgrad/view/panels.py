"""Makes the panels of a figure: its spine, and the body of each block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import groupby

from dotgrad.model.hierarchy import Block, Figure, Instance, Item, name_of, ops_in
from dotgrad.model.names import common_module, relative
from dotgrad.view.boxes import BoxMaker
from dotgrad.view.drawing import Drawing
from dotgrad.view.nesting import in_modules
from dotgrad.view.opening import Opening, Opens
from dotgrad.view.pairs import Counterparts, side_by_side
from dotgrad.view.parts import ColorBy, Frame, Panel
from dotgrad.view.visible import Visible

_SMALL_SCOPE = 8


class PanelMaker:
    """`opens` overrides which sub-modules are drawn in place. `--open` applies `with_globs`."""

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

    def spine(
        self, items: Sequence[Item], opens: Opens | None = None, with_globs: bool = True
    ) -> Panel:
        """The top level, with the graph's inputs and outputs; or the module in focus."""
        opens = opens or partial(self.opening.reads_better_open, on_spine=True)
        if self.figure.controls.focus and isinstance(items[0], Block):
            return replace(self.body(items[0], 0, opens, with_globs), body=None)
        drawing = Drawing(self.boxes, Panel())
        framed = items if self.figure.groups is not None else self._framed(items, is_spine=True)
        self._place(drawing, framed, drawing.panel, self._prefix, 0, (opens, with_globs))
        drawing.add_tensors()
        if self._before is None or items is not self.figure.items:
            return drawing.finish()
        old = self._before.spine(self._before.figure.items)
        return side_by_side(old, drawing.finish(), self.figure.partners)

    def body(
        self, block: Block, index: int = 0, opens: Opens | None = None, with_globs: bool = False
    ) -> Panel:
        """One instance of a block, with ports for its inputs and outputs."""
        instance, stated = block.instances[index], self.visible.layers.stated
        within = instance.name
        if len(instance.modules) != 1:
            paths = {stated[op] for op in ops_in(instance.items) if op in stated}
            within = common_module(paths) if len(paths) > 1 or not within else within
        panel = Panel(self.bodies.title(block), self.bodies.subtitle(block), body=block.body)
        drawing = Drawing(self.boxes, panel, within)
        items = instance.items if block.template is None else self._framed(instance.items)
        choice = opens or self.opening.reads_better_open, with_globs
        self._place(drawing, items, panel, within, 1, choice)
        drawing.add_ports(block, instance)
        if self._before is not None:
            nodes = self.visible.closed(replace(block, instances=[instance])).nodes
            if self.visible.change(nodes) == "changed":
                old = self._before.body(*self._counterparts.of(instance))
                return side_by_side(old, drawing.finish(), self.figure.partners)
        return drawing.finish()

    def apart(self) -> Panel | None:
        """The parameters that have no edges, with a box for each reason."""
        visible, by_status = self.visible, dict[str, list[int]]()
        for index in () if self.figure.controls.focus else visible.layers.wiring.tensors:
            if (status := visible.graph.nodes[index].status) and not visible.uses[index]:
                by_status.setdefault(status, []).append(index)
        boxes = [self.boxes.parameters(by_status[each], None, each) for each in sorted(by_status)]
        return Panel("Not in the graph", contents=[*boxes], path=boxes[:1]) if boxes else None

    def _place(
        self,
        drawing: Drawing,
        items: Sequence[Item],
        frame: Frame,
        within: str | None,
        level: int,
        choice: tuple[Opens, bool],
    ) -> None:
        """Put a box for each item in `frame`, or a frame for each instance that is open."""
        for item in filter(self.visible.has_box, items):
            if isinstance(item, int):
                drawing.add_layer(item, frame, within)
                continue
            opens = partial(self._is_open, item, drawing.panel, level, *choice)
            for is_open, indexes in groupby(range(len(item.instances)), opens):
                instances = {index: item.instances[index] for index in indexes}
                if not is_open:
                    drawing.add_block(_cut_to(item, [*instances.values()]), frame, within)
                for index, (name, inside, *_) in instances.items() if is_open else ():
                    if self.opening.is_frameless(item):
                        self._place(drawing, inside, frame, within, level + 1, choice)
                        continue
                    frame.contents.append(inner := self._frame(item, index, within))
                    inside = inside if item.template is None else self._framed(inside)
                    self._place(drawing, inside, inner, name or within, level + 1, choice)

    def _is_open(
        self, block: Block, panel: Panel, level: int, opens: Opens, with_globs: bool, index: int
    ) -> bool:
        figure = self.figure
        if block.kind == "module" and figure.groups is not None and block.template is None:
            is_layer = not self.bodies.has_panel(replace(block, title=""))
            return figure.depth is None or (level < figure.depth and not is_layer)
        if block.is_closed or (block.kind == "module" and opens(block)):
            return not block.is_closed
        if block.kind == "scope" and panel.body is not None and not self.visible.is_diff:
            return len(ops_in(block.instances[index].items)) <= _SMALL_SCOPE
        return with_globs and self.opening.is_asked_for(block, index)

    def _frame(self, block: Block, index: int, within: str | None) -> Frame:
        instance, title = block.instances[index], block.title or ""
        name = relative(instance.name, within)
        if block.kind == "module" and self.figure.groups is not None:
            contents = self.boxes.blocks.contents(block, ops_in(instance.items))
            return Frame(" · ".join(filter(None, [name, title])), contents[0])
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
        """What a picture leaves out of all names: wrappers inside wrappers, as PEFT has them."""
        if not self.visible.is_picture or not self.visible.layers.has_modules or self.figure.groups:
            return None
        prefix = common_module(node.module or "" for node in self.visible.graph.nodes if node.op)
        return prefix if "." in prefix else None


def _cut_to(block: Block, instances: list[Instance]) -> Block:
    is_whole = len(instances) == len(block.instances)
    return block if is_whole else replace(block, name=name_of(instances), instances=instances)
