"""Chooses what a page shows, where a model's layers do not all fit on it.

Starting with everything closed, it opens whatever hides the most, if the page has room: in place
where a module only occurs there, and otherwise as a panel, each class before a variant of one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

from dotgrad.model.hierarchy import Block
from dotgrad.view.bodies import class_of
from dotgrad.view.panels import Opens, PanelMaker
from dotgrad.view.parts import Panel

# Without modules there is less that can be closed, so such a picture gets more room.
MOST_BOXES, MOST_BOXES_WITHOUT_MODULES = 50, 80
_PAGES_WITHOUT_MODULES = 1.25
# A spine with more boxes would leave no room for the blocks beside it.
_LONGEST_SPINE = 26
# A module without weights is mostly bookkeeping if it takes more boxes than this.
_LARGEST_PLAIN_MODULE = 10

# How much of a page's side some panels would take, by a writer's own sizes.
PageShare = Callable[[list[Panel]], float]


class Plan(NamedTuple):
    """
    Attributes:
        opens: Whether a module is drawn in place. None leaves that to `opens_in_place`.
        bodies: The blocks that get a panel. None for all.
    """

    opens: Opens | None = None
    bodies: list[Block] | None = None


def box_count(panels: list[Panel]) -> int:
    return sum(1 for panel in panels for _ in panel.boxes())


def fitting_plan(
    maker: PanelMaker, first: Callable[[Opens], Panel], others: list[Panel], page: PageShare
) -> Plan:
    """`first` draws the panel to start from, such as the spine. `others` are drawn in any case."""
    has_modules = maker.steps.layers.has_modules
    most_boxes = MOST_BOXES if has_modules else MOST_BOXES_WITHOUT_MODULES
    opened: set[Block] = set()

    def draw(body: Block | None) -> Panel:
        return maker.body(body, 0, opened.__contains__) if body else first(opened.__contains__)

    def fits(trial: dict[Block | None, Panel]) -> bool:
        every = [*trial.values(), *others]
        return box_count(every) <= most_boxes and page(every) <= most_share

    panels: dict[Block | None, Panel] = {None: draw(None)}
    if box_count([panels[None]]) > MOST_BOXES_WITHOUT_MODULES:
        return Plan()
    # A spine that is too long however much is closed leaves room beside it.
    most_share = max(1 if has_modules else _PAGES_WITHOUT_MODULES, page([panels[None], *others]))
    repeats: dict[Block | None, int] = {None: 1}
    tried: set[Hashable] = set()
    while found := _most_telling(maker, panels, repeats, tried):
        owner, block, uses = found
        if maker.opens_in_place(block, owner is None) and block not in tried:
            tried.add(block)
            opened.add(block)
            trial = panels | {owner: draw(owner)}
            if fits(trial) and (not has_modules or box_count([trial[owner]]) <= _LONGEST_SPINE):
                panels = trial
                continue
            opened.remove(block)
        tried.add(block.body)
        if maker.has_body(block):
            drawn = maker.bodies.drawn(block)
            panel = draw(drawn)
            if _is_worthwhile(maker, drawn, panel, panels) and fits(panels | {drawn: panel}):
                panels[drawn], repeats[drawn] = panel, uses
    return Plan(opened.__contains__, [block for block in panels if block])


def _most_telling(
    maker: PanelMaker,
    panels: dict[Block | None, Panel],
    repeats: dict[Block | None, int],
    tried: set[Hashable],
) -> tuple[Block | None, Block, int] | None:
    """The next block to open, the body that has its box, and how often the model uses it."""
    shown = {class_of(block) for block in panels if block} - {None}
    sizes: Counter[Hashable] = Counter()
    uses: Counter[Hashable] = Counter()
    waiting = []
    for owner, panel in panels.items():
        for box in panel.boxes():
            if (block := box.block) and not block.is_closed:
                is_in_place = block not in tried and maker.opens_in_place(block, owner is None)
                sizes[block.body] += repeats[owner] * len(box.nodes)
                uses[block.body] += repeats[owner] * len(block.instances)
                if is_in_place or block.body not in tried:
                    has_learned = not maker.steps.learned.isdisjoint(box.nodes)
                    has_weights = not maker.steps.layers.weights.carried.keys().isdisjoint(
                        box.nodes
                    )
                    is_new = class_of(block) not in shown
                    waiting.append(((is_in_place, is_new, has_learned, has_weights), owner, block))
    if not waiting:
        return None
    _, owner, block = max(waiting, key=lambda each: (each[0], sizes[each[2].body]))
    return owner, block, uses[block.body]


def _is_worthwhile(
    maker: PanelMaker, block: Block, panel: Panel, panels: dict[Block | None, Panel]
) -> bool:
    """Not so for a helper without weights, or a variant that reads like a panel on the page."""
    if not maker.steps.layers.has_modules:
        return True
    has_weights = not maker.steps.layers.weights.of.keys().isdisjoint(block.ops())
    if block.kind == "routing" or (block.kind == "function" and not has_weights):
        return False
    if not has_weights and box_count([panel]) > _LARGEST_PLAIN_MODULE:
        return False

    def outline(each: Panel) -> list[str | None]:
        return [each.title, *[None if box.block else box.title for box in each.boxes()]]

    return outline(panel) not in map(outline, panels.values())
