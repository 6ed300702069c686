"""A graph's ops and edges, indexed for the passes that find layers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence, Set
from functools import cached_property
from itertools import chain, compress
from operator import not_

from dotgrad.model import ops
from dotgrad.model.flow import forward_graph, without_edges
from dotgrad.model.graph import Graph


class Wiring:
    """
    Attributes:
        graph: With all that the forward pass computed, as `flow.forward_graph` gives it.
        forward: Its ops that need no gradient.
        constants: Its buffers, integers and booleans, and what is made of those alone.
        core: The graph less the edges of those. `inputs` are its.
        labels: Each op's short name; "" for a tensor.
        literals: The ops that only name a constant, as in TorchScript.
        moves: The ops that only move data, in forward order, each with the node that it moves.
        uses: How many edges leave each node. An edge into a constant counts only from another.
        is_of_ops: Not so for a diagram, a printed model or a hook log, which need no grouping.
    """

    def __init__(self, stored: Graph) -> None:
        self.graph = self.core = graph = forward_graph(stored)
        self.forward: set[int] = set()
        self.constants: set[int] = set()
        self._used = graph.inputs
        if graph is not stored or any(node.role == "input" for node in graph.nodes):
            self._set_constants_apart(stored)
        self.nodes, self.inputs = graph.nodes, self.core.inputs
        facts = graph.facts
        self.is_of_ops = not (facts.verbatim_labels or facts.printed_settings or facts.records)
        self.names = [node.op for node in graph.nodes]
        self.tensors = [index for index, node in enumerate(graph.nodes) if node.kind != "op"]
        self.vocabulary = {name for name in set(self.names) if name is not None}
        labels: dict[str | None, str] = {
            name: name if facts.verbatim_labels else ops.label(name) for name in self.vocabulary
        }
        labels[None] = ""
        self.labels = list(map(labels.__getitem__, self.names))
        self.literals = ops.literals(self.names, graph.inputs)
        self.uses = Counter(chain.from_iterable(self._used))
        self.moves: dict[int, int] = {}
        for op in self.named(set(filter(ops.is_move, self.vocabulary))) if self.is_of_ops else ():
            sources = graph.inputs[op]
            if len(sources) > 1 and self.literals.issuperset(sources[1:]):
                sources = sources[:1]
            if len(sources) == 1 and sources[0] < op and sources[0] not in self.literals:
                self.moves[op] = sources[0]

    def _set_constants_apart(self, stored: Graph) -> None:
        constants, inputs = self.constants, self.graph.inputs
        self._used = list(inputs)
        for index, node in enumerate(stored.nodes):
            if node.kind == "forward":
                self.forward.add(index)
            # A traced graph does not say which of its ops need a gradient.
            if node.kind == "forward" or (node.op or "").startswith("aten::"):
                if node.is_discrete or constants.issuperset(inputs[index]):
                    constants.add(index)
                    self._used[index] = tuple(filter(constants.__contains__, inputs[index]))
            elif node.role == "buffer" or (node.role == "input" and node.is_discrete):
                constants.add(index)
        self.core = without_edges(self.graph, constants)

    @cached_property
    def is_compared_by_type(self) -> bool:
        """Whether like layers may have unlike ops: if calls say the rest, or some are frozen."""
        return bool(self.graph.calls) or any(
            detail.forward for detail in self.core.details.values()
        )

    def named(self, names: set[str]) -> list[int]:
        """The ops that are spelled in one of these ways."""
        everything = range(len(self.names) if names else 0)
        return list(compress(everything, map(names.__contains__, self.names)))

    def labelled(self, labels: frozenset[str]) -> list[int]:
        return self.named({name for name in self.vocabulary if ops.label(name) in labels})

    def is_call(self, node: int) -> bool:
        """Whether the node is a recorded torch call, which has all its arguments."""
        return self.nodes[node].defaults is not None and "::" in (self.names[node] or "")

    def is_reshape(self, node: int) -> bool:
        """Whether the node is a move that keeps all of its input."""
        return node in self.moves and self.labels[node] in ops.RESHAPES

    def before_reshapes(self, node: int) -> int:
        """The node that made the values which this one only reshapes, or else the node itself."""
        while self.is_reshape(node):
            node = self.moves[node]
        return node

    @cached_property
    def ranks(self) -> list[int]:
        """Each node's `ops.rank`. The op with the lowest is the most typical of its layer."""
        ranks = {name: ops.rank(name or "") for name in (None, *self.vocabulary)}
        return list(map(ranks.__getitem__, self.names))

    @cached_property
    def last_user(self) -> dict[int, int]:
        return {source: node for node, sources in enumerate(self._used) for source in sources}

    def only_user(self, node: int) -> int | None:
        return self.last_user[node] if self.uses[node] == 1 else None


def users_of(
    sources: Set[int], inputs: Sequence[Sequence[int]], among: Sequence[int] | None = None
) -> list[int]:
    """The nodes, or those `among` some, that take any of `sources`. It runs no Python loop."""
    rows = inputs if among is None else map(inputs.__getitem__, among)
    nodes = range(len(inputs)) if among is None else among
    return list(compress(nodes, map(not_, map(sources.isdisjoint, rows)))) if sources else []
