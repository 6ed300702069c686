"""Puts a graph's ops in a line on which every natural block is one unbroken stretch.

Plain post-order would put a value that all layers share inside the first layer to use it. Here
it goes before them all: before each op come first the forks that end there, then its largest
input, which is the trunk, and then the smaller branches.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

from dotgrad.model.builder import walk_order
from dotgrad.model.graph import Graph
from dotgrad.model.node import Node

# An op with more branches than this gathers a series of results, and closes no block.
_MANY = 4
_LEAST_STEPS = 3


class OpLine(NamedTuple):
    """The ops of a graph in order, and where its branches start and end.

    Attributes:
        ops: Each after its inputs, unless they lie on a cycle.
        joins: Pairs of nodes: a fork, and the op at which its branches meet again.
        forks: The nodes that several ops consume.
    """

    ops: list[int]
    joins: list[tuple[int, int]]
    forks: set[int]


def is_sorted(inputs: Sequence[Sequence[int]]) -> bool:
    """Whether every node comes after its inputs."""
    return all(source < node for node, sources in enumerate(inputs) for source in sources)


def linearise(graph: Graph) -> OpLine:
    nodes = graph.nodes
    if graph.scopes:  # A nested program states its own order, in which each block is unbroken.
        return OpLine([index for index, node in enumerate(nodes) if node.kind == "op"], [], set())
    if is_sorted(graph.inputs):
        return _post_order(graph.inputs, nodes)
    # Renumber the nodes, and leave out the edges that close a cycle.
    order = walk_order(graph)
    new = {node: at for at, node in enumerate(order)}
    inputs = [[new[x] for x in graph.inputs[node] if new[x] < new[node]] for node in order]
    line, joins, forks = _post_order(inputs, [nodes[node] for node in order])
    joins = [(order[fork], order[join]) for fork, join in joins]
    return OpLine([order[at] for at in line], joins, {order[fork] for fork in forks})


def _post_order(inputs: Sequence[Sequence[int]], nodes: list[Node]) -> OpLine:
    """Walks the tree of post-dominators."""
    parent, forks = post_dominators(inputs)
    sink = len(inputs)
    is_op = [node.kind == "op" for node in nodes]
    size = [*map(int, is_op), 0]
    children: dict[int, list[int]] = {}
    for node, above in enumerate(parent):
        if size[node]:
            size[above] += size[node]
            children.setdefault(above, []).append(node)
    line, joins, stack = [], [], children.get(sink, [])
    while stack:  # From the end of the line to its start.
        node = stack.pop()
        if is_op[node]:
            line.append(node)
        below = children.get(node, ())
        if len(below) > 1:
            shared = [child for child in below if forks[child]]
            if 0 < len(shared) <= _MANY:
                joins.append((max(shared, key=size.__getitem__), node))
            own = [x for x in dict.fromkeys(inputs[node]) if size[x] and not forks[x]]
            if len(own) > _MANY:  # Put like branches together, so that they fold.
                own.sort(key=lambda child: nodes[child].op or "")
            below = shared + sorted(own, key=size.__getitem__, reverse=True)
        stack += below
    return OpLine(line[::-1], joins, set(compress(range(sink), forks)))


def post_dominators(inputs: Sequence[Sequence[int]]) -> tuple[list[int], bytearray]:
    """For each node, the first one that all paths from it pass; and whether it has several users.

    In `y = relu(f(x) + x)` that is the addition for `x`, which is how a skip connection shows.
    Every input must have a lower number than its user. `len(inputs)` stands for a sink behind all
    sinks. Skew-binary jump pointers (Myers, 1983) keep this O(E log V) even when one value feeds
    every layer.
    """
    sink = len(inputs)
    parent, jump, depth = [sink] * (sink + 1), [sink] * (sink + 1), [0] * (sink + 1)
    last_user, forks = [-1] * sink, bytearray(sink)
    for node in range(sink - 1, -1, -1):
        if not inputs[node]:
            continue
        above = parent[node]
        far = jump[above]
        depth[node] = depth[above] + 1
        is_even = depth[above] - depth[far] == depth[far] - depth[jump[far]]
        jump[node] = jump[far] if is_even else above
        for source in inputs[node]:
            if last_user[source] < 0:
                parent[source] = node
            elif last_user[source] != node:
                forks[source] = 1
                # Ancestors have higher numbers, so the lower of the two is the one to climb.
                low, high = node, parent[source]
                while low != high:
                    if low > high:
                        low, high = high, low
                    low = jump[low] if jump[low] <= high else parent[low]
                parent[source] = low
            last_user[source] = node
    return parent[:sink], forks


def by_step(
    line: list[int], inputs: Sequence[Sequence[int]], cells: Mapping[int, Hashable]
) -> list[int]:
    """`line` with stacked recurrent cells in the order of time, not one cell after the other.

    `cells` names the cell of each op that uses shared weights. A cell's nth use is in step n.
    """
    uses: Counter[Hashable] = Counter()
    steps: dict[int, int] = {}
    for op in filter(cells.__contains__, line):
        steps[op] = uses[cells[op]]
        uses[cells[op]] += 1
    if max(uses.values(), default=0) < _LEAST_STEPS or sorted(steps.values()) == [*steps.values()]:
        return line
    for op in line:
        if known := [steps[each] for each in (op, *inputs[op]) if each in steps]:
            steps[op] = max(known)
    # What no cell feeds, such as one step's slice of the input, goes with its first user.
    early = {op: len(line) for op in line if op not in steps}
    for op in reversed(line):
        step = steps.setdefault(op, early.get(op, 0))
        for source in filter(early.__contains__, inputs[op]):
            early[source] = min(early[source], step)
    return sorted(line, key=steps.__getitem__)
