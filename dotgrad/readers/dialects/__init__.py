"""What a diagram's labels and colours mean, by the tool that wrote it."""

from __future__ import annotations

from dotgrad.base.progress import log
from dotgrad.base.wording import counted
from dotgrad.model.graph import Graph
from dotgrad.readers.diagram import Diagram
from dotgrad.readers.dialects import generic, torchviz


def interpret(diagram: Diagram) -> Graph:
    """The graph that a diagram shows. Most files are torchviz's, so the others load on demand."""
    diagram = _without_invisible(diagram)
    if "dotgrad" in diagram.attributes:
        from dotgrad.readers.dialects import stored

        return stored.interpret(diagram)
    graph = torchviz.interpret(diagram)
    if graph is None:
        from dotgrad.readers.dialects import other_tools

        graph = other_tools.interpret(diagram)
    return graph or generic.interpret(diagram)


def _without_invisible(diagram: Diagram) -> Diagram:
    """Invisible edges only steer the layout, and so do invisible nodes that have no others."""
    styled = diagram.edge_attributes
    hidden = {edge for edge, attributes in styled.items() if "invis" in attributes.get("style", "")}
    if not hidden:
        return diagram
    edges = [edge for edge in range(len(diagram.tails)) if edge not in hidden]
    ends = {node for edge in edges for node in (diagram.tails[edge], diagram.heads[edge])}
    nodes = [
        node
        for node, attributes in enumerate(diagram.nodes)
        if node in ends or "invis" not in attributes.get("style", "")
    ]
    log.info(f"left out {counted(len(hidden), 'invisible edge')}")
    return diagram.part(nodes, edges)
