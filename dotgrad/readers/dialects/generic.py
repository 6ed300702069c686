"""Any other diagram: every node is an op, named by its label, and clusters are modules."""

from __future__ import annotations

import re

from dotgrad.model.builder import GraphBuilder
from dotgrad.model.graph import EdgeDetail, Graph
from dotgrad.model.node import Node
from dotgrad.readers.diagram import Diagram
from dotgrad.readers.dialects.labels import label_lines, node_lines

# Counters and memory addresses say nothing about a node that has a label.
_MEANINGLESS_ID = re.compile(r"[A-Za-z_]{0,4}\d+|.*(?:\d{8}|0x[0-9a-fA-F]{6}).*", re.DOTALL)


def interpret(diagram: Diagram) -> Graph:
    builder = GraphBuilder()
    for index, (node_id, attributes) in enumerate(zip(diagram.ids, diagram.nodes, strict=True)):
        text = "\n".join(node_lines(attributes, node_id))
        nameless = text == node_id or _MEANINGLESS_ID.fullmatch(node_id)
        clusters = diagram.clusters.get(index, ())
        module = ".".join(" ".join(label_lines(label)) or name for name, label in clusters)
        builder.add(Node("op", text, None if nameless else str(node_id), module=module or None))
    for edge, (tail, head) in enumerate(zip(diagram.tails, diagram.heads, strict=True)):
        lines = label_lines(diagram.edge_attributes.get(edge, {}).get("label", ""))
        builder.connect(tail, head, EdgeDetail(label="\n".join(lines) or None))
    graph = builder.graph
    graph.title = " ".join(label_lines(diagram.attributes.get("label", ""))) or None
    graph.directed = diagram.directed
    graph.facts.verbatim_labels = True
    return builder.build()
