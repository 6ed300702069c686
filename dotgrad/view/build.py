"""Makes the view of a result: a whole graph node by node, or a figure's spine and bodies."""

from __future__ import annotations

from typing import Any

from dotgrad import limits
from dotgrad.model.graph import Edge, Graph
from dotgrad.model.hierarchy import Block, Figure, ops_in
from dotgrad.model.records import graph_record, node_record
from dotgrad.progress import log
from dotgrad.view import legend
from dotgrad.view.boxes import BoxMaker
from dotgrad.view.measures import not_recorded, scale_of
from dotgrad.view.opening import sectioned
from dotgrad.view.panels import PanelMaker
from dotgrad.view.parts import Arrow, ColorBy, Frame, Panel, View
from dotgrad.view.trunk import longest_path
from dotgrad.wording import counted, listed

_SECTIONS_ON_A_PAGE = 40


def view_of(result: Any, color_by: ColorBy = "op") -> View:
    """`result` is a graph, a figure, or anything else that has a `figure`."""
    if isinstance(result, Graph):
        return _whole(result, color_by)
    return _folded(result if isinstance(result, Figure) else result.figure, color_by)


def finished(graph: Graph, panels: list[Panel], color_by: ColorBy) -> View:
    """A view of `panels`, with its legend."""
    view = View(panels, graph.title, legend.summary(graph), directed=graph.directed)
    if color_by != "op":
        view.scale = scale_of(graph, color_by)
        if view.scale is None:
            raise not_recorded(color_by)
    view.notes = legend.conventions(view) + [
        caveat[:1].upper() + caveat[1:] for caveat in graph.caveats
    ]
    return view


def _whole(graph: Graph, color_by: ColorBy) -> View:
    maker = BoxMaker(Figure(graph, [], params="nodes"), color_by)
    boxes = [
        (maker.op if node.kind == "op" else maker.tensor)(str(index), index, None)
        for index, node in enumerate(graph.nodes)
    ]
    panel = Panel()
    frames: dict[str | None, Frame] = {None: panel}
    for index, box in enumerate(boxes):
        box.record = node_record(graph, index)
        del box.record["id"]
        cluster = graph.nodes[index].module if maker.verbatim else None
        if cluster not in frames:
            frames[cluster] = Frame(cluster or "")
            panel.contents.append(frames[cluster])
        frames[cluster].contents.append(box)
    for edge in graph.edges():
        arrow = Arrow(
            boxes[edge.source], boxes[edge.target], edge.kind, 1, edge.label, edge.inferred
        )
        arrow.record = {
            key: value
            for key, value in edge._asdict().items()
            if key == "slot" or value != Edge._field_defaults.get(key, value)
        }
        panel.arrows.append(arrow)
    if not maker.verbatim:
        panel.path = longest_path(panel)
    view = finished(graph, [panel], color_by)
    view.record = graph_record(graph)
    return view


def _folded(figure: Figure, color_by: ColorBy) -> View:
    maker = PanelMaker(figure, color_by)
    most = limits.DRAWN_NODES.value
    notes = []
    items = figure.items
    if len(items) > most:
        items = sectioned(items, _SECTIONS_ON_A_PAGE)
        notes.append("Too little repeats to draw every op, so stretches of ops are single boxes.")
    spine = maker.spine(items)
    if maker.globs.unmatched:
        log.warning(f"no block is named like {listed(sorted(maker.globs.unmatched))}")
    bodies, undrawn = _bodies(maker, spine, most - len(list(spine.boxes())))
    if undrawn:
        notes.append(f"Too many to draw: the bodies of {counted(undrawn, 'block')}.")
    for note in notes:
        log.warning(f"{note} `dotgrad report` opens them all.")
    apart = maker.apart()
    view = finished(figure.graph, [spine, *bodies, *filter(None, [apart])], color_by)
    caption = iter(figure.caption)
    view.summary = next(caption, view.summary)
    view.notes = [*caption, *notes, *legend.omissions(figure.graph, view), *view.notes]
    return view


def _bodies(maker: PanelMaker, spine: Panel, room: int) -> tuple[list[Panel], int]:
    """Each distinct body once, level by level while there is room, and how many did not fit."""
    figure = maker.figure
    bodies: dict[int, Panel] = {}
    level, depth = [spine], 0
    while level:
        wanted: dict[int, Block] = {}
        for box in [box for panel in level for box in panel.boxes()]:
            if box.block is None or box.block.template is None or box.block.template in bodies:
                continue
            in_depth = figure.depth is None or depth < figure.depth
            is_wanted = box.change == "changed" if figure.changes else in_depth
            if is_wanted:
                wanted.setdefault(box.block.template, box.block)
        room -= sum(len(block.instances[0].items) for block in wanted.values())
        if wanted and room < 0:
            return list(bodies.values()), len(wanted)
        level, depth = [], depth + 1
        for template, block in wanted.items():
            if not _speaks_for_itself(block):
                bodies[template] = body = maker.body(block)
                body.subtitle = _provenance(block)
                level.append(body)
    return [bodies[template] for template in sorted(bodies)], 0


def _speaks_for_itself(block: Block) -> bool:
    """A run of one op has that op as its title."""
    return block.title is not None and len(ops_in(block.instances[0].items)) == 1


def _provenance(block: Block) -> str:
    """A body shows the names and shapes of one instance, so it says which."""
    size = counted(len(ops_in(block.instances[0].items)), "op")
    return f"{size}, as in {block.instances[0].name or 'its first use'}"
