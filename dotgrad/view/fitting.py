"""Chooses what a page shows, where a model's layers do not all fit on it.

Starting with everything closed, it opens whatever hides the most, if the page has room: in place
where a module only occurs there, and otherwise as a panel, each class before a variant of one.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

from dotgrad.model.hierarchy import Block
from dotgrad.view.bodies import class_of
from dotgrad.view.drawing import Opens
from dotgrad.view.panels import PanelMaker
from dotgrad.view.parts import Panel

# Without modules there is less that can be closed, so such a picture gets more room.
MOST_BOXES, MOST_BOXES_WITHOUT_MODULES = 50, 80
_PAGES_WITHOUT_MODULES = 1.25
# A spine with more boxes would leave no room for the blocks beside it.
_LONGEST_SPINE = 26
# A module without weights is mostly bookkeeping if it takes more boxes than this.
_LARGEST_PLAIN_MODULE = 12
_PORTS = 3
# Of the ops and the weights together, each of which counts as 1.
_MAIN_SHARE = 0.25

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
    tried: set[Hashable] = set()
    while found := _most_telling(maker, panels, tried):
        owner, block = found
        if maker.opens_in_place(block, owner is None) and block not in tried:
            tried.add(block)
            opened.add(block)
            trial = panels | {owner: draw(owner)}
            if fits(trial) and (not has_modules or box_count([trial[owner]]) <= _LONGEST_SPINE):
                panels = trial
            else:
                opened.remove(block)
            continue
        tried.add(block.body)
        if maker.has_body(block):
            drawn = maker.bodies.drawn(block)
            panel = draw(drawn)
            if _is_worthwhile(maker, drawn, panel, panels) and fits(panels | {drawn: panel}):
                panels[drawn] = panel
    return Plan(opened.__contains__, [block for block in panels if block])


def _most_telling(
    maker: PanelMaker, panels: dict[Block | None, Panel], tried: set[Hashable]
) -> tuple[Block | None, Block] | None:
    """The next block to open, and the body that has its box."""
    steps, shown = maker.steps, {each for block in panels if block for each in _classes(block)}
    ranks: dict[tuple[Block | None, Block], tuple[float, ...]] = {}
    for owner, panel in panels.items():
        for box in panel.boxes():
            if not (block := box.block) or block.is_closed:
                continue
            is_in_place = block not in tried and maker.opens_in_place(block, owner is None)
            if is_in_place or block.body not in tried:
                # A class tells more the more of the model it is, and the fewer boxes that takes.
                own = maker.shares.get(block.body) or len(box.nodes) / len(steps.graph.nodes)
                cost = sum(map(steps.has_box, block.instances[0].items)) + _PORTS
                share = maker.shares.get(class_of(block), own) / cost**2
                is_main = box.repeats > 1 or (maker.uses[block.title] == 1 and own > _MAIN_SHARE)
                ranks[owner, block] = (
                    is_in_place,
                    not (class_of(block) and shown.issuperset(_classes(block))),
                    block.kind != "function",
                    not steps.learned.isdisjoint(box.nodes) or (owner is None and is_main),
                    not steps.layers.weights.carried.keys().isdisjoint(box.nodes),
                    share if steps.layers.has_modules else own,
                    own,
                )
    return max(ranks, key=ranks.__getitem__, default=None)


def _classes(block: Block) -> set[Hashable]:
    """Its class, and those in it. One class may serve an encoder and, with one more, a decoder."""
    inner = (item for item in block.instances[0].items if isinstance(item, Block))
    return {
        block.title,
        *[(block.title, class_of(each)) for each in inner if each.name and class_of(each)],
    }


def _is_worthwhile(
    maker: PanelMaker, block: Block, panel: Panel, panels: dict[Block | None, Panel]
) -> bool:
    """Not so for a helper that is mere arithmetic, or for a variant that reads like its class."""
    if not maker.steps.layers.has_modules:
        return True
    layers = maker.steps.layers
    weighted = layers.weights.of.keys() & block.ops()
    if block.kind == "routing":
        return False
    if block.kind == "function":
        helpers = sum(box.block is not None for box in panel.boxes())
        if helpers < 2 and "linear" not in (layers.category(layers.layer(op)) for op in weighted):
            return False
    if not weighted and box_count([panel]) > _LARGEST_PLAIN_MODULE:
        return False

    def outline(each: Panel) -> list[str | None]:
        boxes = (box for box in each.boxes() if box.role != "port")
        return [each.title, *[None if box.block else box.title for box in boxes]]

    return outline(panel) not in map(outline, panels.values())
