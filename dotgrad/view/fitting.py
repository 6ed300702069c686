"""Chooses what stays closed, where a model's layers do not all fit on a page.

Starting with everything closed, it opens whatever hides the most ops, if the page has room: a
module in place, or else as a panel of its own, and a repeated block by drawing its body.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

from dotgrad.model.hierarchy import Block
from dotgrad.model.names import CONTAINERS
from dotgrad.view.panels import Opens, PanelMaker
from dotgrad.view.parts import Box, Panel

MOST_BOXES = 80

# How much of a page's side some panels would take, by a writer's own sizes.
PageShare = Callable[[list[Panel]], float]


class Plan(NamedTuple):
    """
    Attributes:
        closed: The modules and stretches that are boxes instead of frames.
        undrawn: The bodies that get no panel, by `Block.body`.
    """

    closed: frozenset[Block] = frozenset()
    undrawn: frozenset[Hashable] = frozenset()


def fits(panels: list[Panel], page: PageShare, most: float = 1) -> bool:
    return sum(len(list(panel.boxes())) for panel in panels) <= MOST_BOXES and page(panels) <= most


def fitting_plan(
    maker: PanelMaker, first: Callable[[Opens], Panel], others: list[Panel], page: PageShare
) -> Plan:
    """`first` draws the panel to start from, such as the spine. `others` are drawn in any case."""
    opened: set[Block] = set()

    def draw(body: Block | None) -> Panel:
        if body is None:
            return first(opened.__contains__)
        return maker.body(body, 0, opened.__contains__)

    panels: dict[Block | None, Panel] = {None: draw(None)}
    if len(list(panels[None].boxes())) > MOST_BOXES:
        return Plan()
    # A spine that is too long however much is closed leaves room beside it.
    most = max(1, page([panels[None], *others]))
    tried: set[Hashable] = set()
    while boxes := _closed_boxes(panels, tried):
        shown = {each.title for each in [*opened, *panels] if each} - {None, *CONTAINERS}
        owner, block = _largest(boxes, shown)
        tried.add(block.body)
        if block.template is None:
            opened.add(block)
            trial = panels | {owner: draw(owner)}
            if fits([*trial.values(), *others], page, most):
                panels = trial
                continue
            opened.remove(block)
        if maker.has_body(block):
            trial = panels | {(drawn := maker.bodies.drawn(block)): draw(drawn)}
            if fits([*trial.values(), *others], page, most):
                panels = trial
    left = [box.block for _, box in _closed_boxes(panels, set()) if box.block]
    drawn_bodies = {block.body for block in panels if block is not None}
    return Plan(
        frozenset(block for block in left if block.template is None),
        frozenset(block.body for block in left if maker.has_body(block)) - drawn_bodies,
    )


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
    """The block that hides most. But every class comes once before another variant of one, and a
    row of nameless ops comes last."""

    def rank(block: Block) -> tuple[bool, bool]:
        return block.kind != "stretch" or block.name is not None, block.title not in shown

    sizes: Counter[Hashable] = Counter()
    first: dict[Hashable, tuple[Block | None, Block]] = {}
    for owner, box in boxes:
        if box.block is not None:
            sizes[box.block.body] += len(box.nodes)
            first.setdefault(box.block.body, (owner, box.block))
    return first[max(sizes, key=lambda body: (*rank(first[body][1]), sizes[body]))]
