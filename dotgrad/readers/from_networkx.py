"""A networkx graph: one that `to_networkx` made, or any other, read by its labels."""

from __future__ import annotations

import re
from typing import Any

from dotgrad.model.graph import Graph
from dotgrad.model.packing import ATTRIBUTE, packed
from dotgrad.model.records import FORMAT, VERSION, graph_from_data
from dotgrad.readers.diagram import Diagram, Html
from dotgrad.readers.dialects import interpret
from dotgrad.readers.dot.scanner import STRING_BODY, Scanner

_STRINGS = re.compile(rf'"{STRING_BODY}"(?: \+ "{STRING_BODY}")*', re.DOTALL)
_HTML = re.compile(r"<[^<>]*(?:<[^<>]*>[^<>]*)*>")
_NO_HEADER = "networkx dropped the graph's title, classes and other facts; read the DOT file itself"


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
    # `edges` goes by source, as a reprint does. `in_edges` may still have the order of operands.
    by_target = list(source.in_edges(data=True)) if source.is_directed() else edges
    if by_target != sorted(edges, key=lambda edge: index[edge[1]]):
        edges = by_target
    defaults, attributes = source.graph.get("node", {}), source.graph.get("graph", {})
    # `nx_pydot` skips `graph [...]`, where the files of release 0.1 describe their graph.
    if ATTRIBUTE not in attributes and any(ATTRIBUTE in data for _, data in nodes):
        attributes = {ATTRIBUTE: packed({"version": VERSION, "graph": {"caveats": [_NO_HEADER]}})}
    return interpret(
        Diagram(
            directed=source.is_directed(),
            attributes=_attributes(attributes),
            ids=[str(node) for node, _ in nodes],
            nodes=[_attributes(defaults | data) for _, data in nodes],
            tails=[index[tail] for tail, _, _ in edges],
            heads=[index[head] for _, head, _ in edges],
            edge_attributes={at: _attributes(data) for at, (*_, data) in enumerate(edges) if data},
        )
    )


def _attributes(data: dict[Any, Any]) -> dict[str, str]:
    return {str(key): _value(str(value), ATTRIBUTE in data) for key, value in data.items()}


def _value(text: str, is_dot: bool) -> str:
    """Graphs that came through pydot keep DOT's quotes and angle brackets."""
    if _STRINGS.fullmatch(text):
        return Scanner(text).take_id("a string")
    is_html = _HTML.fullmatch(text) and (is_dot or text[1] == "<")
    return Html(text[1:-1]) if is_html else text
