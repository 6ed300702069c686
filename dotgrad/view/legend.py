"""The words under a picture: what it holds, and what is left out or guessed."""

from __future__ import annotations

from collections import Counter

from dotgrad.base.wording import counted, listed
from dotgrad.model.graph import Graph
from dotgrad.view.panels import PanelMaker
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
            trained = sum(node.elements for node in parameters if node.is_trained)
            parts.append(f"{trained:,} trained, {frozen:,} frozen")
    elif kinds["leaf"]:
        parts.append(counted(kinds["leaf"], "leaf", "leaves"))
    return " · ".join(parts)


def closed(maker: PanelMaker, panels: list[Panel]) -> list[str]:
    """The classes with weights that a full page leaves closed."""
    drawn = {panel.title for panel in panels}
    titles = [
        title
        for panel in panels
        for box in panel.boxes()
        if (block := box.block) and block.kind != "routing" and maker.has_body(block)
        if (title := maker.bodies.title(block)) not in drawn and block.kind != "function"
    ]
    return [f"Closed, to fit a page: {listed([*dict.fromkeys(titles)], most=2)}."] if titles else []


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
    hidden = {steps.layer(op).main: steps.layer(op).type for op in steps.controls.hidden}
    if counts := Counter(hidden.values()):
        kinds = [f"{count:,} {name}" for name, count in counts.most_common()]
        notes.append(f"Hidden: {listed(kinds)}.")
    if idle := graph.facts.idle_ops:
        notes.append(f"Left out: {counted(idle, 'op')} that reached no output.")
    if saved := sum(link.kind == "saved" for link in graph.links):
        notes.append(f"Not drawn: {counted(saved, 'saved tensor')}.")
    return notes


def conventions(view: View) -> list[str]:
    """What the marks in use mean."""
    arrows, boxes = view.arrows(), view.boxes()
    marks = {
        "×n on an edge: n values.": (arrow.count > 1 for arrow in arrows),
        "Dashed edge: inferred.": (arrow.inferred for arrow in arrows),
        "Hollow head: no gradient.": (not arrow.has_gradient for arrow in arrows),
        "Dotted edge: a saved tensor, or a view's base.": (each.kind != "data" for each in arrows),
        "Grey box: frozen.": (box.frozen for box in boxes),
        "Dashed box: inferred from the wiring.": (box.inferred for box in boxes),
        "Heavy border and !: a finding of dotgrad check.": (box.severity for box in boxes),
    }
    return [note for note, uses in marks.items() if any(uses)]
