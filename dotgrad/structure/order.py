"""Puts a graph's ops in a line on which every natural block is one unbroken stretch.

Plain post-order would put a value that all layers share inside the first layer to use it. Here
it goes before them all: at each op come first the forks that end there, then the heaviest
input, which is the trunk, and then the lighter branches.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

from dotgrad.model.builder import walk_order
from dotgrad.model.graph import Graph
from dotgrad.model.node import Node
from dotgrad.structure.dominators import post_dominators

# An op with more branches than this gathers a series of results; it closes no block.
_MANY = 4


class Line(NamedTuple):
    """
    Attributes:
        ops: The nodes on the line, in order.
        joins: Pairs of nodes: a fork, and the op at which its branches meet again.
        forks: The nodes that several ops consume.
    """

    ops: list[int]
    joins: list[tuple[int, int]]
    forks: set[int]


def linear_order(graph: Graph) -> list[int]:
    """The ops, each after its inputs unless they lie on a cycle."""
    return linearise(graph).ops


def linearise(graph: Graph) -> Line:
    nodes = graph.nodes
    if graph.scopes:
        # Nested programs state their own order, in which each block is unbroken.
        return Line([index for index, node in enumerate(nodes) if node.kind == "op"], [], set())
    if all(source < node for node, sources in enumerate(graph.inputs) for source in sources):
        return _post_order(graph.inputs, nodes)
    order = walk_order(graph)
    line = _post_order(_forward_inputs(graph, order), [nodes[node] for node in order])
    return Line(
        [order[at] for at in line.ops],
        [(order[fork], order[join]) for fork, join in line.joins],
        {order[fork] for fork in line.forks},
    )


def own_order(
    nodes: Collection[int],
    inputs: Sequence[Sequence[int]] | Mapping[int, Sequence[int]],
    names: Sequence[str],
) -> list[int]:
    """Some nodes, each after its inputs, in an order that only their own wiring decides."""
    waiting = set(nodes)
    used = {source for node in nodes for source in inputs[node]}
    stack = sorted(nodes, key=lambda node: (node not in used, names[node]))
    order = []
    while stack:
        node = stack.pop()
        if node < 0:
            order.append(~node)
        elif node in waiting:
            waiting.remove(node)
            stack += (~node, *reversed(inputs[node]))
    return order


def _forward_inputs(graph: Graph, order: list[int]) -> list[tuple[int, ...]]:
    """The inputs by position in `order`, less the edges that close a cycle."""
    position = {node: at for at, node in enumerate(order)}
    return [
        tuple(position[source] for source in graph.inputs[node] if position[source] < at)
        for at, node in enumerate(order)
    ]


def _post_order(inputs: list[tuple[int, ...]], nodes: list[Node]) -> Line:
    on_line = [node.kind == "op" for node in nodes]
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
            if 0 < len(shared) <= _MANY:
                joins.append((max(shared, key=weight.__getitem__), node))
            if len(below) - len(shared) > 1:
                own = [child for child in dict.fromkeys(inputs[node]) if not forks[child]]
                if len(own) > _MANY:  # Put like branches together, so that they fold.
                    own.sort(key=lambda child: nodes[child].op or "")
                own.sort(key=weight.__getitem__, reverse=True)
            else:
                own = [child for child in below if not forks[child]]
            below = shared + own
        for child in reversed(below):
            end[child] = stop
            stop -= weight[child]
    return Line(line, joins, set(compress(range(sink), forks)))
