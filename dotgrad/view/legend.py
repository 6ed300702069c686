"""The legend of a picture: what it holds, what is left out, and what its marks mean."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from dotgrad.base.wording import counted, listed
from dotgrad.model.flops import unknown_costs
from dotgrad.model.graph import Graph
from dotgrad.view.measures import not_recorded, scale_of
from dotgrad.view.parts import ColorBy, Panel, View
from dotgrad.view.visible import Visible


def with_legend(graph: Graph, panels: list[Panel], color_by: ColorBy) -> View:
    view = View(panels, graph.title, _summary(graph), directed=graph.directed)
    if color_by != "op":
        view.scale = scale_of(graph, color_by)
        if view.scale is None:
            raise not_recorded(color_by)
    if color_by == "flops" and (unknown := unknown_costs(graph)):
        view.notes.append(unknown)
    arrows, boxes = view.arrows(), view.boxes()
    marks = {
        "grey: frozen": (box.frozen for box in boxes),
        "dashed: inferred": (part.inferred for parts in (boxes, arrows) for part in parts),
        "hollow arrow: no gradient": (not arrow.has_gradient for arrow in arrows),
        "dotted: saved tensor or view": (arrow.kind != "data" for arrow in arrows),
        "×n on an edge: n values": (arrow.count > 1 for arrow in arrows),
        "! marks a finding": (box.severity for box in boxes),
    }
    view.marks = [mark for mark, uses in marks.items() if any(uses)]
    view.caveats = [caveat[:1].upper() + caveat[1:] for caveat in graph.caveats]
    return view


def _summary(graph: Graph) -> str:
    kinds = graph.kind_counts()
    if graph.facts.verbatim_labels:
        return f"{counted(len(graph.nodes), 'node')} · {counted(graph.edge_count(), 'edge')}"
    parameters = [node for node in graph.nodes if node.kind != "op" and node.is_parameter]
    parts = [counted(kinds["op"], "op")]
    if kinds["forward"]:
        parts[0] += f", and {kinds['forward']:,} without a gradient"
    if elements := sum(node.elements for node in parameters):
        size = f"{counted(elements, 'parameter')} in {counted(len(parameters), 'tensor')}"
        parts.append(", ".join(filter(None, [size, graph.facts.stand_in_note()])))
        if frozen := sum(node.elements for node in parameters if node.status == "frozen"):
            trained = sum(node.elements for node in parameters if node.is_trained)
            parts.append(f"{trained:,} trained, {frozen:,} frozen")
    elif kinds["leaf"]:
        parts.append(counted(kinds["leaf"], "leaf", "leaves"))
    return " · ".join(parts)


def omissions(visible: Visible, closed: Sequence[str] = ()) -> list[str]:
    """Sentences on what has no box of its own. `closed` names the blocks that did not fit."""
    graph, layers, wiring = visible.graph, visible.layers, visible.layers.wiring
    drawn = layers.origins.keys() - visible.hidden.keys() if visible.by_layer else wiring.moves
    hidden = {each.main: each.type for each in map(visible.layer, visible.figure.controls.hidden)}
    inline = filter(visible.is_inline, [*wiring.literals, *(() if visible.by_layer else drawn)])
    counts = {
        "shape op": len(wiring.moves.keys() - drawn),
        "unused op": (graph.facts.idle_ops or 0) + len(visible.batch_counters) * visible.by_layer,
        "saved tensor": sum(link.kind == "saved" for link in graph.links),
    }
    parts = [f"{count:,} {kind}" for kind, count in Counter(hidden.values()).most_common()]
    parts = [f"{listed(parts)} (hidden)"] if parts else []
    parts += [counted(count, noun) for noun, count in counts.items() if count]
    parts += [f"the inside of {listed(closed, most=1)}"] * bool(closed)
    notes = [f"Not drawn: {'; '.join(parts)}."] * bool(parts)
    if kinds := sorted(Counter(wiring.labels[op] for op in inline).items()):
        texts = [f"{count:,} {kind}" for kind, count in kinds]
        notes.append(f"Written inside the boxes that use them: {listed(texts, most=6)}.")
    return notes
