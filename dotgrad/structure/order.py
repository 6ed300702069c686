"""Puts a graph's ops in a line on which every natural block is one unbroken stretch.

Plain post-order would put a value that all layers share inside the first layer to use it. Here
it goes before them all: at each op come first the forks that end there, then the heaviest
input, which is the trunk, and then the lighter branches.
"""

from __future__ import annotations

from typing import NamedTuple

from dotgrad.model.builder import walk_order
from dotgrad.model.graph import Graph
from dotgrad.structure.dominators import post_dominators


class Line(NamedTuple):
    """
    Attributes:
        ops: The nodes on the line, in order.
        joins: Pairs of nodes: a fork, and the op at which its branches meet again.
    """

    ops: list[int]
    joins: list[tuple[int, int]]


def linear_order(graph: Graph) -> list[int]:
    """The ops, each after its inputs unless they lie on a cycle."""
    return linearise(graph).ops


def linearise(graph: Graph) -> Line:
    nodes = graph.nodes
    on_line = [node.kind == "op" for node in nodes]
    if graph.scopes:
        # Nested programs state their own order, in which each block is unbroken.
        return Line([node for node, is_op in enumerate(on_line) if is_op], [])
    order = list(range(len(nodes)))
    inputs = graph.inputs
    if any(sources and max(sources) >= node for node, sources in enumerate(inputs)):
        order = walk_order(graph)
        inputs = _forward_inputs(graph, order)
        on_line = [on_line[node] for node in order]
    line, joins = _post_order(inputs, on_line, [nodes[node].op or "" for node in order])
    return Line([order[at] for at in line], [(order[fork], order[join]) for fork, join in joins])


def _forward_inputs(graph: Graph, order: list[int]) -> list[tuple[int, ...]]:
    """The inputs by position in `order`, less the edges that close a cycle."""
    position = {node: at for at, node in enumerate(order)}
    return [
        tuple(position[source] for source in graph.inputs[node] if position[source] < at)
        for at, node in enumerate(order)
    ]


def _post_order(
    inputs: list[tuple[int, ...]], on_line: list[bool], names: list[str]
) -> tuple[list[int], list[tuple[int, int]]]:
    parent, forks = post_dominators(inputs)
    sink = len(inputs)
    weight = [*map(int, on_line), 0]
    children: dict[int, list[int]] = {}
    only_child = [-1] * (sink + 1)
    for node, above in enumerate(parent):
        if weight[node]:
            weight[above] += weight[node]
            if only_child[above] < 0:
                only_child[above] = node
            elif above in children:
                children[above].append(node)
            else:
                children[above] = [only_child[above], node]

    # A subtree fills the stretch that ends at its root, so its weight says where all of it goes.
    end = [0] * (sink + 1)
    end[sink] = weight[sink]
    line = [0] * weight[sink]
    joins = []
    for node in range(sink, -1, -1):
        stop = end[node]
        if node < sink and on_line[node]:
            stop -= 1
            line[stop] = node
        if node not in children:
            if only_child[node] >= 0:
                end[only_child[node]] = stop
            continue
        below = children[node]
        if node < sink:
            shared = [child for child in below if forks[child]]
            if shared:
                joins.append((max(shared, key=weight.__getitem__), node))
            if len(below) - len(shared) > 1:
                own = [child for child in dict.fromkeys(inputs[node]) if not forks[child]]
                own.sort(key=lambda child: (-weight[child], names[child]))
            else:
                own = [child for child in below if not forks[child]]
            below = shared + own
        for child in reversed(below):
            end[child] = stop
            stop -= weight[child]
    return line, joins
