"""Sums up what a file holds."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from dotgrad.model import ops
from dotgrad.model.builder import walk_order
from dotgrad.model.graph import Graph, require_graph
from dotgrad.model.inventory import Entry, Inventory
from dotgrad.model.paths import longest_paths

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
_MOST_RIVALS = 8


def info(graphs: Graph | Sequence[Graph]) -> Inventory:
    """Sum up a graph, or all those that `read_all` gave, and say which pair up or repeat."""
    if isinstance(graphs, str) or not isinstance(graphs, Sequence):
        graphs = [graphs]
    for graph in graphs:
        require_graph(graph, "sum up")
    entries = list(map(_entry, graphs))
    return Inventory(
        [
            entry._replace(backward_of=forward, repeats=original)
            for entry, forward, original in zip(
                entries, _forward_graphs(graphs), _originals(entries), strict=True
            )
        ]
    )


def _entry(graph: Graph) -> Entry:
    kinds = graph.kind_counts()
    verbatim = graph.facts.verbatim_labels
    labels: Counter[str] = Counter()
    for op, count in Counter(node.op or "" for node in graph.nodes if node.kind == "op").items():
        labels[op if verbatim else ops.label(op)] += count
    distinct = set(graph.nodes)
    recorded = [
        words
        for field, words in _FACTS.items()
        if any(_is_stated(field, getattr(node, field)) for node in distinct)
    ]
    return Entry(
        graph,
        ops=kinds["op"],
        leaves=kinds["leaf"],
        parameters=graph.parameter_count(),
        depth=_depth(graph),
        common_ops=sorted(labels.items(), key=lambda item: (-item[1], item[0])),
        recorded=recorded,
    )


def _is_stated(field: str, value: object) -> bool:
    return value is not None and (value != () or field == "shape")


def _depth(graph: Graph) -> int | None:
    if not graph.directed:
        return None
    # Without the links, since an op that saves its own result closes no cycle of data flow.
    order = walk_order(Graph(graph.nodes, graph.inputs))
    seen = bytearray(len(order))
    for index in order:
        if not all(map(seen.__getitem__, graph.inputs[index])):
            return None
        seen[index] = True
    is_op = [node.kind == "op" for node in graph.nodes]
    return max(longest_paths(order, graph.inputs, is_op.__getitem__), default=0)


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
    distinct: dict[Hashable, list[int]] = {}
    for index, entry in enumerate(entries):
        gradients = frozenset(node.grad for node in entry.graph.nodes if node.grad)
        rivals = distinct.setdefault((entry.leaves, gradients, *entry.common_ops), [])
        equal = (rival for rival in rivals if _are_equal(entries[rival].graph, entry.graph))
        original = next(equal, None)
        if original is None and len(rivals) < _MOST_RIVALS:
            rivals.append(index)
        yield None if original is None else original + 1


def _are_equal(first: Graph, second: Graph) -> bool:
    from dotgrad.transforms.diff import diff

    result = diff(first, second)
    pairs = [(a, b) for a, b in enumerate(result.partners) if b >= 0]
    return result.equal and all(first.nodes[a].grad == second.nodes[b].grad for a, b in pairs)
