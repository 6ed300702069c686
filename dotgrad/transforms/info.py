"""Summarizes the graphs of a file."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import repeat
from operator import attrgetter, ne

from dotgrad.model import ops
from dotgrad.model.builder import walk_order
from dotgrad.model.graph import Graph, require_graph
from dotgrad.model.inventory import Entry, Inventory
from dotgrad.model.node import Node
from dotgrad.structure.order import is_sorted

_FACTS = {
    "name": "names",
    "shape": "shapes",
    "dtype": "dtypes",
    "device": "devices",
    "module": "modules",
    "source": "source lines",
    "attrs": "attributes",
    "saved_bytes": "saved memory",
    "grad": "gradients",
}
_DIRECTION = re.compile(r"\b(?:forward|backward)\b", re.IGNORECASE)
# A graph is compared with this many different ones that have the same ops, to stay linear.
_MOST_CANDIDATES = 8


def info(graphs: Graph | Sequence[Graph]) -> Inventory:
    """Sum up a graph, or all those that `read_all` gave, and say which pair up or repeat."""
    if isinstance(graphs, str) or not isinstance(graphs, Sequence):
        graphs = [graphs]
    for graph in graphs:
        require_graph(graph, "sum up")
    entries = list(map(_entry, graphs))
    related = zip(entries, _forward_graphs(graphs), _originals(entries), strict=True)
    return Inventory([each._replace(backward_of=a, repeats=b) for each, a, b in related])


def _entry(graph: Graph) -> Entry:
    kinds, verbatim = graph.kind_counts(), graph.facts.verbatim_labels
    labels: Counter[str] = Counter()
    for op, count in Counter([node.op or "" for node in graph.nodes if node.kind == "op"]).items():
        labels[op if verbatim else ops.label(op)] += count
    common_ops = sorted(labels.items(), key=lambda item: (-item[1], item[0]))
    recorded = [words for field, words in _FACTS.items() if _is_stated(graph, field)]
    parameters = graph.parameter_count()
    return Entry(
        graph, kinds["op"], kinds["leaf"], parameters, depth_of(graph), common_ops, recorded
    )


def _is_stated(graph: Graph, field: str) -> bool:
    return any(map(ne, map(attrgetter(field), graph.nodes), repeat(Node._field_defaults[field])))


def depth_of(graph: Graph) -> int | None:
    """The number of ops on the longest path; None if the graph has a cycle or no direction."""
    nodes, inputs = graph.nodes, graph.inputs
    # Without the links, since an op that saves its own result closes no cycle of data flow.
    order = range(len(nodes)) if is_sorted(inputs) else walk_order(Graph(nodes, inputs))
    lengths: dict[int, int] = {}
    try:
        for at in order:
            lengths[at] = max([0, *map(lengths.__getitem__, inputs[at])]) + (nodes[at].kind == "op")
    except KeyError:  # An input comes later, so it lies on a cycle.
        return None
    return max(lengths.values(), default=0) if graph.directed else None


def _forward_graphs(graphs: Sequence[Graph]) -> Iterator[int | None]:
    """For a "Backward code", the number of the latest "Forward code" that has no partner."""
    unpaired: dict[str, int] = {}
    for number, graph in enumerate(graphs, 1):
        title = (graph.title or "").lower()
        direction = _DIRECTION.search(title)
        rest = _DIRECTION.sub("", title)
        if direction and direction[0] == "forward":
            unpaired[rest] = number
        yield unpaired.pop(rest, None) if direction and direction[0] == "backward" else None


def _originals(entries: list[Entry]) -> Iterator[int | None]:
    """For each graph, the number of an earlier one that is equal to it."""
    distinct: dict[Hashable, list[int]] = {}
    for index, entry in enumerate(entries):
        gradients = frozenset(map(attrgetter("grad"), entry.graph.nodes))
        candidates = distinct.setdefault((entry.leaves, gradients, *entry.common_ops), [])
        equal = (other for other in candidates if _are_equal(entries[other].graph, entry.graph))
        original = next(equal, None)
        if original is None and len(candidates) < _MOST_CANDIDATES:
            candidates.append(index)
        yield None if original is None else original + 1


def _are_equal(first: Graph, second: Graph) -> bool:
    from dotgrad.transforms.diff import diff

    result = diff(first, second)
    pairs = [(a, b) for a, b in enumerate(result.partners) if b >= 0]
    return result.equal and all(first.nodes[a].grad == second.nodes[b].grad for a, b in pairs)
