"""Builds graphs, and numbers their nodes so that equal graphs come out equal."""

from __future__ import annotations

from dataclasses import replace

from dotgrad.base import limits
from dotgrad.model.graph import PLAIN_EDGE, Edge, EdgeDetail, Graph, Scope
from dotgrad.model.node import Node


class GraphBuilder:
    """Collects nodes and edges in any order. Set anything else on `graph` directly.

    >>> builder = GraphBuilder()
    >>> relu = builder.add(Node("op", "ReluBackward0"))
    >>> builder.connect(builder.add(Node("leaf", name="x")), relu)
    >>> builder.build().inputs
    [(), (0,)]
    """

    def __init__(self) -> None:
        self.graph = Graph()
        self._inputs: list[list[int]] = []
        self._most_nodes = limits.NODES.value

    def add(self, node: Node, *inputs: int) -> int:
        index = len(self._inputs)
        if index >= self._most_nodes:
            raise limits.NODES.refusal()
        self.graph.nodes.append(node)
        self._inputs.append(list(inputs))
        if node.kind == "output":
            self.graph.outputs.append(index)
        return index

    def connect(self, source: int, target: int, detail: EdgeDetail = PLAIN_EDGE) -> None:
        """Make `source` the next input of `target`."""
        position = len(self._inputs[target])
        if detail.slot == position:
            detail = EdgeDetail(None, *detail[1:])
        if detail != PLAIN_EDGE:
            self.graph.details[target, position] = detail
        self._inputs[target].append(source)

    def build(self, *, keep_order: bool = False) -> Graph:
        """Finish the graph. `keep_order` is for sources whose own order of nodes has meaning."""
        graph = self.graph
        graph.inputs = [tuple(sources) for sources in self._inputs]
        limits.EDGES.enforce(sum(map(len, self._inputs)))
        graph.links.sort(key=_place)
        return graph if keep_order else canonical(graph)


def canonical(graph: Graph) -> Graph:
    """The same graph, numbered in post-order from its outputs. Inputs precede their consumers."""
    return renumbered(graph, walk_order(graph))


def renumbered(graph: Graph, order: list[int]) -> Graph:
    """The same graph with node `order[i]` as node `i`. A part of a graph has no calls."""
    new = [0] * len(graph.nodes)
    for index, old in enumerate(order):
        new[old] = index
    renumber = new.__getitem__
    nodes, inputs = graph.nodes, graph.inputs
    return replace(
        graph,
        nodes=[nodes[old] for old in order],
        inputs=[tuple(map(renumber, inputs[old])) for old in order],
        details={(new[target], at): detail for (target, at), detail in graph.details.items()},
        links=sorted([Edge(new[x[0]], new[x[1]], *x[2:]) for x in graph.links], key=_place),
        outputs=[new[output] for output in graph.outputs],
        scopes={new[node]: Scope(new[at.owner], at.branch) for node, at in graph.scopes.items()},
        facts=graph.facts.renumbered(new),
        calls=[call.renumbered(new) for call in graph.calls if len(order) == len(new)],
        invocations=[it.renumbered(renumber) for it in graph.invocations if len(order) == len(new)],
        run=None,  # Its findings name the old numbers.
    )


def _place(link: Edge) -> tuple[int, bool, int]:
    return link.target, link.kind != "forward", link.slot


def walk_order(graph: Graph) -> list[int]:
    """All nodes in post-order: from the outputs first, then from the other sinks."""
    sources = list(graph.inputs)
    linked: dict[int, list[int]] = {}
    for link in graph.links:
        linked.setdefault(link.target, []).append(link.source)
    for target, extra in linked.items():
        sources[target] += tuple(extra)

    order: list[int] = []
    seen = bytearray(len(sources))
    _visit(graph.outputs, sources, seen, order)
    if len(order) < len(sources):
        rest = [node for node, visited in enumerate(seen) if not visited]
        used = {source for node in rest for source in sources[node]}
        # Nodes that no sink reaches are on cycles.
        _visit([node for node in rest if node not in used] + rest, sources, seen, order)
    return order


def _visit(
    roots: list[int], sources: list[tuple[int, ...]], seen: bytearray, order: list[int]
) -> None:
    stack = roots[::-1]
    while stack:
        node = stack.pop()
        if node < 0:
            order.append(~node)
        elif not seen[node]:
            seen[node] = 1
            stack.append(~node)
            stack += sources[node][::-1]
