"""The words under a picture: what it holds, and what is left out or guessed."""

from __future__ import annotations

from collections import Counter

from dotgrad import ops
from dotgrad.model.graph import Graph
from dotgrad.view.parts import View
from dotgrad.wording import counted, listed


def summary(graph: Graph) -> str:
    kinds = graph.kind_counts()
    if graph.facts.verbatim_labels:
        return f"{counted(len(graph.nodes), 'node')} · {counted(graph.edge_count(), 'edge')}"
    parameters = [node for node in graph.nodes if node.kind != "op" and node.is_parameter]
    parts = [counted(kinds["op"], "op")]
    if elements := sum(node.elements for node in parameters):
        parts.append(f"{counted(elements, 'parameter')} in {counted(len(parameters), 'tensor')}")
    elif kinds["leaf"]:
        parts.append(counted(kinds["leaf"], "leaf", "leaves"))
    return " · ".join(parts)


def omissions(graph: Graph, view: View) -> list[str]:
    """What a folded picture does not show as a box of its own."""
    notes = []
    inlined = Counter(
        ops.label(graph.nodes[op].op or "") for panel in view.panels for op in panel.inlined
    )
    if inlined:
        kinds = listed([f"{count:,} {name}" for name, count in sorted(inlined.items())], most=6)
        notes.append(f"Written inside the boxes that use them: {kinds}.")
    if saved := sum(link.kind == "saved" for link in graph.links):
        notes.append(f"Not drawn: {counted(saved, 'saved tensor')}.")
    return notes


def conventions(view: View) -> list[str]:
    """What the marks in use mean."""
    notes = []
    arrows = view.arrows()
    if any(arrow.count > 1 for arrow in arrows):
        notes.append("×n on an edge: it carries n values.")
    if any(arrow.inferred for arrow in arrows):
        notes.append("A dashed edge is inferred: the input did not state it.")
    if any(arrow.kind != "data" for arrow in arrows):
        notes.append("A dotted edge is not data flow: it marks a saved tensor or a view's base.")
    if any(box.severity for box in view.boxes()):
        notes.append("A heavy border and a ! mark a finding of dotgrad check.")
    if any(box.inferred for box in view.boxes()):
        notes.append("A dashed op has no parameters; its module is inferred from the structure.")
    return notes
