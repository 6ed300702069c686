"""Chooses what stays closed, where a model's layers do not all fit on a page.

Starting with everything closed, it opens whatever hides the most ops, if the page has room: a
module in place, or else as a panel of its own, and a repeated block by drawing its body.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from dotgrad.model.hierarchy import Block, Item
from dotgrad.model.names import CONTAINERS
from dotgrad.view.panels import PanelMaker
from dotgrad.view.parts import Box, Frame, Panel

MOST_BOXES = 80
# In points. With a title and a legend, that is a page of 1,500.
_TALLEST = 1280
_LINE, _BOX, _BLOCK, _FRAME = 11, 39, 53, 48


class Plan(NamedTuple):
    """
    Attributes:
        closed: The modules and stretches that are boxes instead of frames.
        undrawn: The bodies that get no panel, by `Block.body`.
    """

    closed: frozenset[Block] = frozenset()
    undrawn: frozenset[Hashable] = frozenset()


def fits(panels: Iterable[Panel]) -> bool:
    sizes = [(len(list(panel.boxes())), _height(panel)) for panel in panels]
    return sum(boxes for boxes, _ in sizes) <= MOST_BOXES and max(sizes, key=_second)[1] <= _TALLEST


def _second(pair: tuple[int, int]) -> int:
    return pair[1]


def _height(panel: Panel) -> int:
    on_path = set(panel.path)
    height = sum((_BLOCK if box.block else _BOX) + _LINE * len(box.details) for box in on_path)
    frames: list[Frame] = [panel]
    for frame in frames:
        frames += [part for part in frame.contents if isinstance(part, Frame)]
    return height + _FRAME * sum(not on_path.isdisjoint(each.boxes()) for each in frames[1:])


def fitting_plan(maker: PanelMaker, items: Sequence[Item], others: list[Panel]) -> Plan:
    """`others` are panels that are drawn in any case."""
    opened: set[Block] = set()

    def draw(body: Block | None) -> Panel:
        if body is None:
            return maker.spine(items, opened.__contains__, with_globs=False)
        return maker.body(body, 0, opened.__contains__)

    panels: dict[Block | None, Panel] = {None: draw(None)}
    if len(list(panels[None].boxes())) > MOST_BOXES:
        return Plan()
    tried: set[Hashable] = set()
    while boxes := _closed_boxes(panels, tried):
        shown = {each.title for each in [*opened, *panels] if each} - {None, *CONTAINERS}
        owner, block = _largest(boxes, shown)
        tried.add(block.body)
        if block.template is None:
            opened.add(block)
            trial = panels | {owner: draw(owner)}
            if _is_no_worse(trial, panels, others):
                panels = trial
                continue
            opened.remove(block)
        if maker.has_body(block):
            trial = panels | {(drawn := maker.bodies.drawn(block)): draw(drawn)}
            if _is_no_worse(trial, panels, others):
                panels = trial
    left = [box.block for _, box in _closed_boxes(panels, set()) if box.block]
    drawn_bodies = {block.body for block in panels if block is not None}
    return Plan(
        frozenset(block for block in left if block.template is None),
        frozenset(block.body for block in left if maker.has_body(block)) - drawn_bodies,
    )


def _is_no_worse(
    trial: dict[Block | None, Panel], before: dict[Block | None, Panel], others: list[Panel]
) -> bool:
    """A panel that is too tall however much is closed does not keep the others closed."""
    changed = [panel for key, panel in trial.items() if panel is not before.get(key)]
    boxes = sum(len(list(panel.boxes())) for panel in [*trial.values(), *others])
    return boxes <= MOST_BOXES and fits(changed)


def _closed_boxes(
    panels: dict[Block | None, Panel], tried: set[Hashable]
) -> list[tuple[Block | None, Box]]:
    return [
        (owner, box)
        for owner, panel in panels.items()
        for box in panel.boxes()
        if box.block is not None and box.block.body not in tried
    ]


def _largest(
    boxes: list[tuple[Block | None, Box]], shown: set[str | None]
) -> tuple[Block | None, Block]:
    """The block that hides most, but every class once before another variant of one."""
    sizes: Counter[Hashable] = Counter()
    first: dict[Hashable, tuple[Block | None, Block]] = {}
    for owner, box in boxes:
        if box.block is not None:
            sizes[box.block.body] += len(box.nodes)
            first.setdefault(box.block.body, (owner, box.block))
    return first[max(sizes, key=lambda body: (first[body][1].title not in shown, sizes[body]))]
