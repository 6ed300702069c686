"""Decides which part of each graph is compared: what both files can have recorded.

Only a whole-model export holds what needs no gradient. Between two of those that is compared too,
but for the modules that need a gradient in just one of them: autograd spells their ops otherwise,
and the sentence about freezing or cutting tells of them. `--grads` makes inputs need a gradient,
which is no change: such an export also holds the calls that a plain one would.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from dotgrad.layers.wiring import Wiring
from dotgrad.model.flow import forward_only, has_forward_flow, without_edges
from dotgrad.model.graph import Graph
from dotgrad.model.node import Node
from dotgrad.model.unmeasured import before_training, unmeasured_graph
from dotgrad.transforms.diff.side import Side

_BLANK = Node("saved")


def measured_like(graph: Graph, other: Graph) -> tuple[Graph, Sequence[int]]:
    """`graph` as it was exported, or as it would be without `--grads` if `other` is so.

    The second result gives the node of `graph` that each node stands for.
    """
    part = graph.unmeasured
    if part and _is_whole(other) and _probed_inputs(graph, other) == set(part.inputs):
        return unmeasured_graph(graph)
    return graph, range(len(graph.nodes))


def sides_of(before: Graph, after: Graph) -> tuple[Side, Side]:
    graphs = before, after
    inputs = _probed_inputs(before, after) | _probed_inputs(after, before)
    probed = [before_training(graph, inputs) for graph in graphs]
    if all(map(_is_whole, graphs)):
        left_out = map(set.union, probed, _graded_otherwise(*map(_without, graphs, probed)))
        first, second = (
            Side(graph, _without(graph, nodes), nodes, has_flow=True)
            for graph, nodes in zip(graphs, left_out, strict=True)
        )
    else:
        first, second = map(_backward_side, graphs, probed)
    return first, second


def _probed_inputs(graph: Graph, other: Graph) -> set[str | None]:
    """The names of the inputs that need a gradient only because `graph` alone was measured."""
    is_export = any(node.role for node in other.nodes)
    if graph.facts.cotangent is None or other.facts.cotangent is not None or not is_export:
        return set()
    ours, theirs = (
        {node.name for node in each.nodes if node.kind == "leaf" and node.role == "input"}
        for each in (graph, other)
    )
    return ours - theirs - {None}


def _is_whole(graph: Graph) -> bool:
    return graph.facts.idle_ops is not None or has_forward_flow(graph)


def _backward_side(graph: Graph, probed: set[int]) -> Side:
    if not (probed or has_forward_flow(graph)):
        return Side(graph, graph)
    nodes = forward_only(graph) | probed
    links = [link for link in graph.links if link.kind != "forward"]
    return Side(graph, _without(replace(graph, links=links), nodes), nodes)


def _graded_otherwise(*graphs: Graph) -> list[set[int]]:
    """In each graph, the nodes without a gradient whose likes have one in the other."""
    trained = [
        {node.name for node in graph.nodes if node.kind == "leaf" and not node.status}
        for graph in graphs
    ]
    if trained[0] == trained[1]:
        return [set(), set()]
    idle = [
        {at for at, node in enumerate(graph.nodes) if node.status and node.name in names}
        for graph, names in zip(graphs, trained[::-1], strict=True)
    ]
    kinds = [Counter([(node.kind, node.module) for node in graph.nodes]) for graph in graphs]
    surplus = [kinds[0] - kinds[1], kinds[1] - kinds[0]]
    modules = {
        module
        for ours, theirs in (surplus, surplus[::-1])
        for kind, module in ours
        if kind == "forward" and ("op", module) in theirs
    }
    for graph, leaves in zip(graphs, idle, strict=True):
        modules |= {graph.nodes[leaf].module for leaf in leaves}
    for graph, nodes in zip(graphs, idle, strict=True) if modules else ():
        wiring = Wiring(graph)
        for op in sorted(wiring.forward - wiring.constants):
            if graph.nodes[op].module in modules or wiring.moves.get(op) in nodes:
                nodes.add(op)
    return idle


def _without(graph: Graph, nodes: set[int]) -> Graph:
    """Numbers stay, and parameters stay listed."""
    if not nodes:
        return graph
    return replace(
        without_edges(graph, nodes),
        nodes=[
            _BLANK if index in nodes and not node.status else node
            for index, node in enumerate(graph.nodes)
        ],
        links=[link for link in graph.links if nodes.isdisjoint((link.source, link.target))],
    )
