"""A networkx graph: one that `to_networkx` made, or any other, read by its labels."""

from __future__ import annotations

from typing import Any

from dotgrad.model.graph import Graph
from dotgrad.model.records import FORMAT, VERSION, graph_from_data
from dotgrad.readers.diagram import Attributes, Diagram, Html
from dotgrad.readers.dialects import interpret


def from_networkx(source: Any) -> Graph:
    nodes, edges = list(source.nodes(data=True)), list(source.edges(data=True))
    if nodes and all("kind" in data and FORMAT not in data for _, data in nodes):
        return graph_from_data(
            {
                "version": VERSION,
                "graph": source.graph,
                "nodes": [data | {"id": node} for node, data in nodes],
                "edges": [data | {"source": tail, "target": head} for tail, head, data in edges],
            }
        )
    index = {node: position for position, (node, _) in enumerate(nodes)}
    if source.is_directed():
        # `edges` goes by source. Only `in_edges` keeps the order of a node's inputs.
        edges = list(source.in_edges(data=True))
    defaults = source.graph.get("node", {})
    return interpret(
        Diagram(
            directed=source.is_directed(),
            attributes=dict(_attributes(source.graph.get("graph", {}))),
            ids=[str(node) for node, _ in nodes],
            nodes=[_attributes(defaults | data) for _, data in nodes],
            tails=[index[tail] for tail, _, _ in edges],
            heads=[index[head] for _, head, _ in edges],
            edge_attributes={at: _attributes(data) for at, (*_, data) in enumerate(edges) if data},
        )
    )


def _attributes(data: dict[Any, Any]) -> Attributes:
    return {str(key): _value(str(value)) for key, value in data.items()}


def _value(text: str) -> str:
    """Graphs that came through pydot keep DOT's quotes and angle brackets."""
    if len(text) > 1 and text[0] == text[-1] == '"':
        return text[1:-1].replace('\\"', '"')
    return Html(text[1:-1]) if text.startswith("<<") and text.endswith(">>") else text
