"""What a diagram's labels and colours mean, by the tool that wrote it."""

from __future__ import annotations

from dotgrad.model.graph import Graph
from dotgrad.readers.diagram import Diagram
from dotgrad.readers.dialects import generic, torchviz


def interpret(diagram: Diagram) -> Graph:
    """The graph that a diagram shows. Most files are torchviz's, so the others load on demand."""
    if "dotgrad" in diagram.attributes:
        from dotgrad.readers.dialects import stored

        return stored.interpret(diagram)
    graph = torchviz.interpret(diagram)
    if graph is None:
        from dotgrad.readers.dialects import other_tools

        graph = other_tools.interpret(diagram)
    return graph or generic.interpret(diagram)
