"""What a diagram's labels and colours mean, by the tool that wrote it."""

from __future__ import annotations

import re

from dotgrad.model.graph import Graph
from dotgrad.model.node import Node
from dotgrad.readers.diagram import Diagram, label_lines, node_lines
from dotgrad.readers.dialects import torchviz


def interpret(diagram: Diagram) -> Graph:
    """The graph that a diagram shows. Most files are torchviz's, so the others load on demand."""
    diagram = diagram.visible()
    if "dotgrad" in diagram.attributes:
        from dotgrad.readers.dialects import stored

        return stored.interpret(diagram) or _folded_picture(diagram)
    if graph := torchviz.interpret(diagram):
        return graph
    from dotgrad.readers.dialects import other_tools

    return other_tools.interpret(diagram) or _by_labels(diagram)


def _folded_picture(diagram: Diagram) -> Graph:
    graph = _by_labels(diagram)
    graph.title = None
    graph.caveats.append(
        "read from a folded picture, so detail is missing; "
        "use the original file, or the JSON of the same command"
    )
    return graph


def _by_labels(diagram: Diagram) -> Graph:
    """Any diagram: every node is an op, named by its label, and clusters are modules."""
    # Counters and memory addresses say nothing about a node that has a label.
    meaningless = re.compile(r"[A-Za-z_]{0,4}\d+|.*(?:\d{8}|0x[0-9a-fA-F]{6}).*", re.DOTALL)
    nodes = []
    for index, (node_id, attributes) in enumerate(zip(diagram.ids, diagram.nodes, strict=True)):
        text = "\n".join(node_lines(attributes, node_id))
        name = None if text == node_id or meaningless.fullmatch(node_id) else str(node_id)
        clusters = diagram.clusters.get(index, ())
        module = ".".join(" ".join(label_lines(label)) or cluster for cluster, label in clusters)
        nodes.append(Node("op", text, name, module=module or None))
    graph = diagram.builder(nodes, with_labels=True).build()
    graph.title = " ".join(label_lines(diagram.attributes.get("label", ""))) or None
    graph.directed, graph.facts.verbatim_labels = diagram.directed, True
    return graph
