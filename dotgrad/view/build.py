"""Makes the view of a result: a whole graph node by node, or a figure's spine and bodies."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

from dotgrad.base import limits
from dotgrad.base.progress import log
from dotgrad.base.wording import counted, listed
from dotgrad.model.flops import unknown_costs
from dotgrad.model.graph import Edge, Graph
from dotgrad.model.hierarchy import Block, Figure, Item
from dotgrad.model.node import Node
from dotgrad.model.records import Record, graph_record, node_record, node_records, version_of
from dotgrad.view import legend
from dotgrad.view.boxes import BoxMaker
from dotgrad.view.fitting import PageShare, Plan, fitting_plan
from dotgrad.view.measures import not_recorded, scale_of
from dotgrad.view.opening import sectioned
from dotgrad.view.panels import PanelMaker
from dotgrad.view.parts import Arrow, Box, ColorBy, Frame, Panel, View
from dotgrad.view.tidying import renamed
from dotgrad.view.trunk import longest_path

_SECTIONS_ON_A_PAGE = 40


def view_of(result: Any, color_by: ColorBy = "op", page: PageShare | None = None) -> View:
    """`result` is a graph, a figure, or anything else that has a `figure`.

    With a `page`, a picture of layers leaves closed what would not fit on it.
    """
    if isinstance(result, Graph):
        return _whole(result, color_by)
    figure = result if isinstance(result, Figure) else result.figure
    return _folded(figure, (color_by == "op" and figure.measure) or color_by, page)


def finished(graph: Graph, panels: list[Panel], color_by: ColorBy) -> View:
    """A view of `panels`, with its legend."""
    view = View(panels, graph.title, legend.summary(graph), directed=graph.directed)
    if color_by != "op":
        view.scale = scale_of(graph, color_by)
        if view.scale is None:
            raise not_recorded(color_by)
    view.notes = legend.conventions(view)
    if color_by == "flops" and (unknown := unknown_costs(graph)):
        view.notes.insert(0, unknown)
    view.caveats = [caveat[:1].upper() + caveat[1:] for caveat in graph.caveats]
    return view


def _whole(graph: Graph, color_by: ColorBy) -> View:
    maker = BoxMaker(Figure(graph, [], params="nodes"), color_by)
    boxes = list(_box_for_each_node(graph, maker))
    panel = Panel()
    frames: dict[str | None, Frame] = {None: panel}
    for index, box in enumerate(boxes):
        cluster = graph.nodes[index].module if maker.verbatim else None
        if cluster not in frames:
            frames[cluster] = Frame(cluster or "")
            panel.contents.append(frames[cluster])
        frames[cluster].contents.append(box)
    for edge in graph.edges():
        kind = "data" if edge.kind == "forward" else edge.kind
        arrow = Arrow(boxes[edge.source], boxes[edge.target], kind, 1, edge.label, edge.inferred)
        arrow.has_gradient = edge.kind != "forward"
        arrow.record = _edge_record(*edge[2:])
        panel.arrows.append(arrow)
    if not maker.verbatim:
        panel.path = longest_path(panel)
    view = finished(graph, [panel], color_by)
    view.record, view.version = graph_record(graph), version_of(graph)
    return view


def _box_for_each_node(graph: Graph, maker: BoxMaker) -> Iterator[Box]:
    """torchviz gives only the name of an op, so that most of its ops look like an earlier one."""
    layers, has_context = maker.layers, graph.calls or graph.scopes or maker.layers.wiring.literals
    is_plain = maker.color_by == "op" and not has_context
    bare = {node for node in set(graph.nodes) if is_plain and node == Node("op", node.op)}
    records = None if is_plain else node_records(graph)
    first: dict[Hashable, Box] = {}
    for index, node in enumerate(graph.nodes):
        look = (node, layers.label(index), index in layers.weights.of) if node in bare else index
        if like := first.get(look):
            box = Box(str(index), "op", like.title, like.details, like.tooltip, [index], like=like)
            box.category, box.record = like.category, like.record
            yield box
            continue
        make = maker.op if maker.is_op(index) else maker.tensor
        box = first[look] = make(str(index), index, None)
        box.record = records[index] if records else node_record(graph, index)
        del box.record["id"]
        yield box


@lru_cache(maxsize=256)
def _edge_record(*details: Any) -> Record:
    """The fields of an `Edge` after its ends, without those that have their default."""
    pairs = zip(Edge._fields[2:], details, strict=True)
    return {key: value for key, value in pairs if value != Edge._field_defaults.get(key)}


def _folded(figure: Figure, color_by: ColorBy, page: PageShare | None) -> View:
    maker = PanelMaker(figure, color_by, is_tidied=page is not None)
    most = limits.DRAWN_NODES.value
    notes = []
    items = sectioned(maker.steps, figure.items, most, _SECTIONS_ON_A_PAGE)
    if items is not figure.items:
        notes.append("Too little repeats to draw every op, so stretches of ops are single boxes.")
    apart = list(filter(None, [maker.apart()]))
    plan = Plan()
    if (
        page
        and figure.level == "layer"
        and figure.depth is None
        and figure.groups is None
        and not maker.is_diff
    ):
        plan = fitting_plan(maker, partial(maker.spine, items, with_globs=False), apart, page)
    panels, undrawn = _panels(maker, items, plan, most)
    closed = legend.closed(maker, panels) if plan.bodies is not None else []
    if maker.globs.unmatched:
        log.warning(f"no block is named like {listed(sorted(maker.globs.unmatched))}")
    if undrawn:
        notes.append(f"Too many to draw: the bodies of {counted(undrawn, 'block')}.")
    for note in notes:
        log.warning(f"{note} `dotgrad report` opens them all.")
    view = finished(figure.graph, panels + apart, color_by)
    view.summary, *view.caption = figure.caption or [view.summary]
    view.notes = [*notes, *closed, *legend.omissions(maker.steps), *view.notes]
    view.has_legend, view.is_fitted = figure.controls.legend, plan.bodies is not None
    view.title = view.title and renamed(view.title, figure.controls.names)
    view.notes = [renamed(note, figure.controls.names) for note in view.notes]
    return view


def _panels(
    maker: PanelMaker, items: Sequence[Item], plan: Plan, room: int
) -> tuple[list[Panel], int]:
    """The spine and each body once, level by level while there is room; and how many had none."""
    figure, opens = maker.figure, plan.opens
    allowed = None if plan.bodies is None else {block.body for block in plan.bodies}
    level, depth = [maker.spine(items, opens)], 0
    panels = {level[0].body: level[0]}
    room -= len(list(level[0].boxes()))
    while level:
        wanted: dict[Hashable, Block] = {}
        for box in [box for panel in level for box in panel.boxes()]:
            block = box.block
            if block is None or block.body in panels:
                continue
            in_depth = figure.depth is None or depth < figure.depth
            is_wanted = box.change == "changed" if maker.is_diff else in_depth
            is_planned = block.template is not None if allowed is None else block.body in allowed
            if is_wanted and is_planned:
                drawn = block if maker.is_diff else maker.bodies.drawn(block)
                wanted.setdefault(block.body, drawn)
        room -= sum(len(maker.steps.split(each.instances[0].items)) for each in wanted.values())
        if wanted and room < 0:
            return list(panels.values()), len(wanted)
        level = [maker.body(block, 0, opens) for block in wanted.values() if maker.has_body(block)]
        panels |= {panel.body: panel for panel in level}
        depth += 1
    return list(panels.values()), 0
