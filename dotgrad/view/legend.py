"""The words under a picture: what it holds, and what is left out or guessed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Hashable

from dotgrad.base.wording import counted, listed
from dotgrad.model.graph import Graph
from dotgrad.view.parts import Panel, View
from dotgrad.view.steps import Steps


def summary(graph: Graph) -> str:
    kinds = graph.kind_counts()
    if graph.facts.verbatim_labels:
        return f"{counted(len(graph.nodes), 'node')} · {counted(graph.edge_count(), 'edge')}"
    parameters = [node for node in graph.nodes if node.kind != "op" and node.is_parameter]
    parts = [counted(kinds["op"], "op")]
    if kinds["forward"]:
        parts[0] += f", and {kinds['forward']:,} without a gradient"
    if elements := sum(node.elements for node in parameters):
        parts.append(f"{counted(elements, 'parameter')} in {counted(len(parameters), 'tensor')}")
        if note := graph.facts.stand_in_note():
            parts[-1] += f", {note}"
        if frozen := sum(node.elements for node in parameters if node.status == "frozen"):
            parts.append(f"{elements - frozen:,} trained, {frozen:,} frozen")
    elif kinds["leaf"]:
        parts.append(counted(kinds["leaf"], "leaf", "leaves"))
    return " · ".join(parts)


def closed(panels: list[Panel], undrawn: Container[Hashable]) -> list[str]:
    """What a full page leaves closed."""
    blocks = [(box, box.block) for panel in panels for box in panel.boxes() if box.block]
    titles = [block.title or box.title for box, block in blocks if block.body in undrawn]
    if not titles:
        return []
    names = listed(list(dict.fromkeys(titles)))
    return [f"Closed, to fit a page: {names}. See --open and --depth."]


def omissions(steps: Steps) -> list[str]:
    """What a folded picture does not show as a box of its own."""
    graph, wiring, notes = steps.graph, steps.layers.wiring, []
    inlined = [op for op in wiring.literals if steps.is_inline(op)]
    if steps.by_layer:
        drawn = steps.layers.origins.keys() - steps.hidden.keys()
        moves = Counter(map(wiring.labels.__getitem__, wiring.moves.keys() - drawn))
        if kinds := sorted(moves, key=lambda label: (-moves[label], label)):
            notes.append(
                f"Not drawn: {counted(moves.total(), 'move')} of data, such as {listed(kinds[:2])}."
            )
    else:
        inlined += [op for op in wiring.moves if steps.is_inline(op)]
    if counts := Counter(map(wiring.labels.__getitem__, inlined)):
        kinds = [f"{count:,} {name}" for name, count in sorted(counts.items())]
        notes.append(f"Written inside the boxes that use them: {listed(kinds, most=6)}.")
    if idle := graph.facts.idle_ops:
        notes.append(f"Left out: {counted(idle, 'op')} that reached no output.")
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
    if not all(arrow.has_gradient for arrow in arrows):
        notes.append("An edge with a hollow head carries no gradient.")
    if any(box.frozen for box in view.boxes()):
        notes.append("A grey box is frozen.")
    if any(arrow.kind != "data" for arrow in arrows):
        notes.append("A dotted edge is not data flow: it marks a saved tensor or a view's base.")
    if any(box.severity for box in view.boxes()):
        notes.append("A heavy border and a ! mark a finding of dotgrad check.")
    if any(box.inferred for box in view.boxes()):
        notes.append("A dashed box is inferred from the wiring.")
    return notes
