"""Chooses what a page shows, where a model's layers do not all fit on it.

Starting with everything closed, it opens whatever hides the most, if the page has room: in place
where a module only occurs there, and otherwise as a panel, each class before a variant of one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from dotgrad.model.hierarchy import Block, blocks_in
from dotgrad.view.bodies import class_of
from dotgrad.view.opening import Opens
from dotgrad.view.panels import PanelMaker
from dotgrad.view.parts import Box, Panel
from dotgrad.view.visible import Visible

# Without modules there is less that can be closed, so such a picture gets more room.
_MOST_BOXES, _MOST_BOXES_WITHOUT_MODULES, _PAGES_WITHOUT_MODULES = 50, 80, 1.25
# A spine with more boxes would leave no room for the blocks beside it.
_LONGEST_SPINE = 26
# A module without weights is mostly bookkeeping if it takes more boxes than this.
_LARGEST_PLAIN_MODULE = 12
_PORTS = 3
# Of the ops and the weights together, each of which counts as 1.
_MAIN_SHARE = 0.25

# How much of a page's side some panels would take, by a writer's own sizes.
PageShare = Callable[[list[Panel]], float]


def box_count(panels: Iterable[Panel]) -> int:
    return sum(1 for panel in panels for _ in panel.boxes())


def fitted(
    maker: PanelMaker, first: Callable[[Opens], Panel], others: list[Panel], page: PageShare
) -> tuple[Opens, list[Panel]] | None:
    """Which modules to draw in place, and the panels that fit; None if closing blocks is no use.

    `first` draws the panel to start from, such as the spine. `others` are drawn in any case.
    """
    has_modules, opened = maker.visible.layers.has_modules, set[Block]()
    most_boxes = _MOST_BOXES if has_modules else _MOST_BOXES_WITHOUT_MODULES

    def opens(block: Block, index: int) -> bool:
        return block in opened

    def draw(body: Block | None) -> Panel:
        return maker.body(body, 0, opens) if body else first(opens)

    def fits(trial: dict[Block | None, Panel]) -> bool:
        every = [*trial.values(), *others]
        return box_count(every) <= most_boxes and page(every) <= most_share

    def is_in_place(owner: Block | None, block: Block) -> bool:
        return block not in tried and maker.opening.by_default(block, on_spine=owner is None)

    panels: dict[Block | None, Panel] = {None: draw(None)}
    if box_count(panels.values()) > _MOST_BOXES_WITHOUT_MODULES:
        return None if any(box.block for box in panels[None].boxes()) else (opens, [panels[None]])
    # A spine that is too long however much is closed leaves room beside it.
    most_share = max(1 if has_modules else _PAGES_WITHOUT_MODULES, page([panels[None], *others]))
    shares, tried = _shares(maker.visible), set[Hashable]()
    while ranks := {
        (owner, block): (in_place, *_rank(maker, shares, box, block, owner, panels))
        for owner, panel in panels.items()
        for box in panel.boxes()
        if (block := box.block) and not block.is_closed
        if (in_place := is_in_place(owner, block)) or block.body not in tried
    }:
        owner, block = max(ranks, key=ranks.__getitem__)
        if is_in_place(owner, block):
            tried.add(block)
            opened.add(block)
            panel = draw(owner)
            is_short = not has_modules or box_count([panel]) <= _LONGEST_SPINE
            if is_short and fits(panels | {owner: panel}):
                panels[owner] = panel
            else:
                opened.remove(block)
            continue
        tried.add(block.body)
        if maker.bodies.has_panel(block):
            panel = draw(drawn := maker.bodies.drawn(block))
            is_wanted = not has_modules or _is_worthwhile(maker.visible, drawn, panel, panels)
            if is_wanted and fits(panels | {drawn: panel}):
                panels[drawn] = panel
    return opens, [*panels.values()]


def fitted_diff(maker: PanelMaker, spine: Panel, others: list[Panel]) -> list[Panel]:
    """The panels of changed blocks that fit. Those down to the first change are always drawn."""
    most = _MOST_BOXES if maker.visible.layers.has_modules else _MOST_BOXES_WITHOUT_MODULES
    panels, waiting, shows_change = {spine.body: spine}, maker.closed_blocks(spine)[::-1], False
    while waiting:
        if (block := waiting.pop()).template is not None and block.body not in panels:
            panel = maker.body(block)
            if not shows_change or box_count([*panels.values(), *others, panel]) <= most:
                panels[panel.body] = panel
                waiting += maker.closed_blocks(panel)[::-1]
                shows_change |= bool(panel.second_path)  # It has a side before and one after.
    return [*panels.values()]


def _shares(visible: Visible) -> dict[Hashable, float]:
    """How much of the model each template and each class is: of its ops plus of its weights."""
    nodes, weights = visible.graph.nodes, visible.layers.weights.of
    sizes = {op: sum(nodes[leaf].elements for leaf in own) for op, own in weights.items()}
    total, shares = sum(sizes.values()) or 1, defaultdict[Hashable, float](float)
    for block in blocks_in(visible.figure.items):
        ops = block.ops()
        share = len(ops) / len(nodes) + sum(sizes[op] for op in sizes.keys() & ops) / total
        for key in {block.template, class_of(block)} - {None}:
            shares[key] += share
    return shares


def _rank(
    maker: PanelMaker,
    shares: dict[Hashable, float],
    box: Box,
    block: Block,
    owner: Block | None,
    drawn: Iterable[Block | None],
) -> tuple[float, ...]:
    """The block with the highest rank is opened next. `owner` is the body that has its box."""
    visible, shown = maker.visible, {each for body in drawn if body for each in _classes(body)}
    # Prefer a class that makes up much of the model and needs few boxes.
    own = shares.get(block.body) or len(box.nodes) / len(visible.graph.nodes)
    cost = sum(map(visible.has_box, block.instances[0].items)) + _PORTS
    is_main = box.repeats > 1 or (maker.opening.uses[block.title] == 1 and own > _MAIN_SHARE)
    return (
        not (class_of(block) and shown.issuperset(_classes(block))),
        block.kind != "function",
        not visible.learned.isdisjoint(box.nodes) or (owner is None and is_main),
        not visible.layers.weights.carried.keys().isdisjoint(box.nodes),
        shares.get(class_of(block), own) / cost**2 if visible.layers.has_modules else own,
        own,
    )


def _classes(block: Block) -> set[Hashable]:
    """A block's class and its children's. The children tell an encoder from a decoder."""
    inner = (item for item in block.instances[0].items if isinstance(item, Block) and item.name)
    return {block.title, *[(block.title, class_of(each)) for each in inner if class_of(each)]}


def _is_worthwhile(
    visible: Visible, block: Block, panel: Panel, panels: dict[Block | None, Panel]
) -> bool:
    """Whether a panel is worth drawing. One that is only arithmetic, or like another, is not."""
    layers = visible.layers
    weighted = layers.weights.of.keys() & block.ops()
    if block.kind == "routing" or (not weighted and box_count([panel]) > _LARGEST_PLAIN_MODULE):
        return False
    if block.kind == "function":
        helpers = sum(box.block is not None for box in panel.boxes())
        if helpers < 2 and "linear" not in (layers.category(layers.layer(op)) for op in weighted):
            return False

    def outline(each: Panel) -> list[str | None]:
        boxes = (box for box in each.boxes() if box.role != "port")
        return [each.title, *[None if box.block else box.title for box in boxes]]

    return outline(panel) not in map(outline, panels.values())
