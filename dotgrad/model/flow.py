"""A whole-model export holds two graphs: autograd's, and all that the forward pass computed."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from itertools import chain
from operator import attrgetter

from dotgrad.base.groups import grouped
from dotgrad.model.graph import PLAIN_EDGE, EdgeDetail, Graph


def has_forward_flow(graph: Graph) -> bool:
    return "forward" in map(attrgetter("kind"), chain(graph.links, graph.nodes))


def forward_graph(graph: Graph) -> Graph:
    """The graph with `forward` nodes as ops and `forward` edges as inputs. Ids are kept."""
    if not has_forward_flow(graph):
        return graph
    added = grouped([link for link in graph.links if link.kind == "forward"], attrgetter("target"))
    result = replace(
        graph,
        nodes=[
            node._replace(kind="op") if node.kind == "forward" else node for node in graph.nodes
        ],
        inputs=list(graph.inputs),
        details=dict(graph.details),
        links=[link for link in graph.links if link.kind != "forward"],
    )
    for target, links in added.items():
        edges = _edges_into(graph, target)
        edges += [
            (link.source, EdgeDetail(link.slot, link.inferred, link.label, link.result, True))
            for link in links
        ]
        _set_edges(result, target, sorted(edges, key=lambda edge: edge[1].slot or 0))
    return result


def forward_only(graph: Graph) -> set[int]:
    """The nodes that only the forward flow reaches: its ops, inputs and buffers."""
    return {
        index
        for index, node in enumerate(graph.nodes)
        if node.kind == "forward" or (node.kind == "value" and node.role in ("input", "buffer"))
    }


def without_edges(graph: Graph, nodes: Container[int]) -> Graph:
    """The graph without the edges that start or end in `nodes`."""
    result = replace(graph, inputs=list(graph.inputs), details=dict(graph.details))
    for target, sources in enumerate(graph.inputs):
        if target in nodes:
            _set_edges(result, target, [])
        elif any(source in nodes for source in sources):
            edges = [edge for edge in _edges_into(graph, target) if edge[0] not in nodes]
            _set_edges(result, target, edges)
    return result


def _edges_into(graph: Graph, target: int) -> list[tuple[int, EdgeDetail]]:
    """Each source, with a detail that states its slot."""
    return [
        (source, EdgeDetail(graph.slot(target, at), *graph.detail(target, at)[1:]))
        for at, source in enumerate(graph.inputs[target])
    ]


def _set_edges(graph: Graph, target: int, edges: list[tuple[int, EdgeDetail]]) -> None:
    for at in range(len(graph.inputs[target])):
        graph.details.pop((target, at), None)
    graph.inputs[target] = tuple(source for source, _ in edges)
    for at, (_, detail) in enumerate(edges):
        if (detail := detail._replace(slot=None) if detail.slot == at else detail) != PLAIN_EDGE:
            graph.details[target, at] = detail
