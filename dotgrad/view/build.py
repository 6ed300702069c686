"""Makes the view of a result: a whole graph node by node, or a figure's spine and bodies."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

from dotgrad.base import limits
from dotgrad.base.progress import log
from dotgrad.base.wording import counted, listed
from dotgrad.model.graph import Edge, Graph
from dotgrad.model.hierarchy import Block, Figure, Item
from dotgrad.model.node import Node
from dotgrad.model.records import Record, graph_record, node_record, node_records, version_of
from dotgrad.view.boxes import BoxMaker
from dotgrad.view.fitting import PageShare, box_count, fitted, fitted_diff
from dotgrad.view.legend import omissions, with_legend
from dotgrad.view.nesting import in_sections
from dotgrad.view.panels import PanelMaker
from dotgrad.view.parts import Arrow, Box, ColorBy, Frame, Panel, View
from dotgrad.view.tidying import renamed
from dotgrad.view.trunk import longest_path
from dotgrad.view.variants import with_variants
from dotgrad.view.visible import Visible

_SECTIONS_ON_A_PAGE = 40


def view_of(result: Any, color_by: ColorBy = "op", page: PageShare | None = None) -> View:
    """`result` is a graph, a figure, or anything else that has a `figure`.

    With a `page`, a picture of layers leaves closed what would not fit on it.
    """
    if isinstance(result, Graph):
        return _whole(result, color_by)
    figure = result if isinstance(result, Figure) else result.figure
    return _folded(figure, (color_by == "op" and figure.measure) or color_by, page)


def _whole(graph: Graph, color_by: ColorBy) -> View:
    boxes, panel = list(_box_for_each_node(graph, color_by)), Panel()
    is_diagram = graph.facts.verbatim_labels
    frames: dict[str | None, Frame] = {None: panel}
    for node, box in zip(graph.nodes, boxes, strict=True):
        cluster = node.module if is_diagram else None
        if cluster not in frames:
            frames[cluster] = Frame(cluster or "")
            panel.contents.append(frames[cluster])
        frames[cluster].contents.append(box)
    for edge in graph.edges():
        ends, record = (boxes[edge.source], boxes[edge.target]), _edge_record(*edge[2:])
        kind, has_gradient = "data" if edge.kind == "forward" else edge.kind, edge.kind != "forward"
        panel.arrows.append(Arrow(*ends, kind, 1, edge.label, edge.inferred, has_gradient, record))
    panel.path = [] if is_diagram else longest_path(panel)
    view = with_legend(graph, [panel], color_by)
    view.record, view.version = graph_record(graph), version_of(graph)
    return view


def _box_for_each_node(graph: Graph, color_by: ColorBy) -> Iterator[Box]:
    """A box for each node. Ops that have only a name, as in torchviz, copy an earlier box."""
    maker = BoxMaker(Visible(Figure(graph, [], params="nodes")), color_by)
    layers = maker.visible.layers
    is_plain = color_by == "op" and not (graph.calls or graph.scopes or layers.wiring.literals)
    bare = {node for node in set(graph.nodes) if node == Node("op", node.op)} if is_plain else ()
    records = None if is_plain else node_records(graph)
    first: dict[Hashable, Box] = {}
    for index, node in enumerate(graph.nodes):
        look = (node, layers.label(index), index in layers.weights.of) if node in bare else index
        if it := first.get(look):
            yield Box("op", it.title, it.details, it.tooltip, [index], it.category, it.record, it)
            continue
        box = first[look] = maker.node(index, None)
        box.record = records[index] if records else node_record(graph, index)
        del box.record["id"]
        yield box


@lru_cache(maxsize=256)
def _edge_record(*details: Any) -> Record:
    """The fields of an `Edge` after its ends: the slot, and the others unless at their default."""
    pairs, defaults = zip(Edge._fields[2:], details, strict=True), Edge._field_defaults
    return {key: value for key, value in pairs if key == "slot" or value != defaults[key]}


def _folded(figure: Figure, color_by: ColorBy, page: PageShare | None) -> View:
    maker, names = PanelMaker(figure, color_by, is_picture=page is not None), figure.controls.names
    items = in_sections(maker.visible, figure.items, limits.DRAWN_NODES.value, _SECTIONS_ON_A_PAGE)
    notes = ["Few blocks repeat, so a box stands for many ops."] * (items is not figure.items)
    unconnected, closed = [*filter(None, [maker.unconnected()])], []
    if panels := page and _panels_that_fit(maker, items, unconnected, page):
        closed = _left_closed(maker, panels)
    else:
        panels, undrawn = _all_panels(maker, items)
        notes += [f"Too large to draw: the inside of {counted(undrawn, 'block')}."] * bool(undrawn)
    if page and maker.visible.layers.has_modules and not maker.visible.is_diff:
        panels = with_variants(maker, panels)
    if maker.opening.unmatched:
        log.warning(f"no block is named like {listed(sorted(maker.opening.unmatched))}")
    for note in notes:
        log.warning(f"{note} `dotgrad report` opens them all.")
    view = with_legend(figure.graph, panels + unconnected, color_by)
    view.summary, *view.caption = dict.fromkeys(figure.caption or [view.summary])
    notes += omissions(maker.visible, closed) + view.notes
    view.notes = [renamed(note, names) for note in notes]
    view.title, view.has_legend = view.title and renamed(view.title, names), figure.controls.legend
    return view


def _panels_that_fit(
    maker: PanelMaker, items: Sequence[Item], unconnected: list[Panel], page: PageShare
) -> list[Panel] | None:
    """The spine and then the bodies, level by level. None for a figure that is not fitted."""
    figure = maker.figure
    if figure.level != "layer" or figure.depth is not None or figure.groups is not None:
        return None
    if maker.visible.is_diff:
        spine, *chosen = fitted_diff(maker, maker.spine(items), unconnected)
    elif plan := fitted(maker, partial(maker.spine, items), unconnected, page):
        opens, (spine, *chosen) = plan
        spine = maker.spine(items, maker.opening.with_globs(opens)) if figure.open else spine
    else:
        return None
    panels, bodies = [spine], {panel.body: panel for panel in chosen}
    for panel in panels:
        panels += filter(None, (bodies.pop(it.body, None) for it in maker.closed_blocks(panel)))
    return panels


def _left_closed(maker: PanelMaker, panels: list[Panel]) -> list[str]:
    """The names of the classes that have no panel; in a diff, of the changed blocks."""
    drawn, title = {key for it in panels for key in (it.title, it.body)}, maker.bodies.title
    blocks = [it for panel in panels for it in maker.closed_blocks(panel) if it.body not in drawn]
    if maker.visible.is_diff:
        return [block.name or title(block) for block in blocks]
    titles = (title(block) for block in blocks if block.kind not in ("routing", "function"))
    return [each for each in dict.fromkeys(titles) if each not in drawn]


def _all_panels(maker: PanelMaker, items: Sequence[Item]) -> tuple[list[Panel], int]:
    """The spine and each body once, level by level while there is room; and how many had none."""
    level, depth, is_diff = [maker.spine(items)], 0, maker.visible.is_diff
    panels, room = {level[0].body: level[0]}, limits.DRAWN_NODES.value - box_count(level)
    while level and (is_diff or depth != maker.figure.depth):
        wanted: dict[Hashable, Block] = {}
        for block in [block for panel in level for block in maker.closed_blocks(panel)]:
            if block.template is not None and block.body not in panels:
                wanted.setdefault(block.body, block if is_diff else maker.bodies.drawn(block))
        room -= sum(len(maker.visible.split(each.instances[0].items)) for each in wanted.values())
        if wanted and room < 0:
            return list(panels.values()), len(wanted)
        level, depth = list(map(maker.body, wanted.values())), depth + 1
        panels |= {panel.body: panel for panel in level}
    return list(panels.values()), 0
