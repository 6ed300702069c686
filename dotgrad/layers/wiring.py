"""Indexes a graph's ops, edges and parameters for the passes that find layers."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Container, Sequence, Set
from functools import cached_property
from itertools import chain, compress
from operator import not_

from dotgrad.model import ops
from dotgrad.model.flow import forward_graph
from dotgrad.model.graph import Graph


class Wiring:
    """Lookup tables over one graph, by node.

    Attributes:
        graph: The stored graph, with the ops and edges that need no gradient as ordinary ones.
        forward: The ops that need no gradient.
        constants: Buffers, integers and booleans, and whatever is computed from those alone.
        inputs: Each node's inputs without the constants. A constant has none.
        names: Each op's name in the file; None for a tensor.
        labels: Each op's short name; "" for a tensor.
        literals: The ops that only name a constant, as in TorchScript.
        moves: The ops that only move data, in forward order, each with its input.
        reshaped: The moves that keep all of their input, each with the node before their chain.
        uses: How many edges leave each node. An edge from data into a constant does not count.
        has_spellings: Whether a layer may have several ops. Not in a diagram, a printed model
            or a hook log, nor in a nested program, whose order a layer need not follow.
    """

    def __init__(self, stored: Graph) -> None:
        self.graph = graph = forward_graph(stored)
        self.nodes, facts = graph.nodes, graph.facts
        is_of_ops = not (facts.verbatim_labels or facts.printed_settings or facts.records)
        self.has_spellings = is_of_ops and not graph.scopes
        self.names = [node.op for node in graph.nodes]
        self.tensors = [index for index, node in enumerate(graph.nodes) if node.kind != "op"]
        self.vocabulary = {name for name in set(self.names) if name is not None}
        labels: dict[str | None, str] = {None: ""}
        labels.update({x: x if facts.verbatim_labels else ops.label(x) for x in self.vocabulary})
        self.labels = list(map(labels.__getitem__, self.names))
        self.literals = ops.literals(self.names, graph.inputs)
        self.forward: set[int] = set()
        self.constants: set[int] = set()
        self.inputs = self._counted_inputs = graph.inputs
        if graph is not stored or any(self.nodes[at].role == "input" for at in self.tensors):
            self._find_constants(stored)
        self.uses = Counter(chain.from_iterable(self._counted_inputs))
        self.moves: dict[int, int] = {}
        self.reshaped: dict[int, int] = {}
        for op in self.labelled(ops.RESHAPES | ops.SELECTIONS) if is_of_ops else ():
            sources = graph.inputs[op]
            if len(sources) > 1 and self.literals.issuperset(sources[1:]):
                sources = sources[:1]
            if len(sources) == 1 and sources[0] < op and sources[0] not in self.literals:
                self.moves[op] = source = sources[0]
                if self.labels[op] in ops.RESHAPES:
                    self.reshaped[op] = self.reshaped.get(source, source)
        self.weights = Weights(self)

    def _find_constants(self, stored: Graph) -> None:
        constants, inputs = self.constants, self.graph.inputs
        self.inputs, self._counted_inputs = list(inputs), list(inputs)
        self.forward = {index for index, node in enumerate(stored.nodes) if node.kind == "forward"}
        # A traced graph does not say which of its ops need a gradient.
        traced = {name for name in self.vocabulary if name.startswith("aten::")}
        for index, node in enumerate(self.nodes):
            if node.op in traced or index in self.forward:
                is_constant = node.is_discrete or constants.issuperset(inputs[index])
            else:
                is_constant = node.role == "buffer" or (node.role == "input" and node.is_discrete)
            if is_constant:
                constants.add(index)
                self.inputs[index] = ()
                self._counted_inputs[index] = tuple(x for x in inputs[index] if x in constants)
        for user in users_of(constants, self.inputs):
            self.inputs[user] = tuple(x for x in inputs[user] if x not in constants)

    def labelled(self, labels: Container[str]) -> list[int]:
        """The ops that have one of these short names."""
        names = {name for name in self.vocabulary if ops.label(name) in labels}
        everything = range(len(self.names) if names else 0)
        return list(compress(everything, map(names.__contains__, self.names)))

    def is_call(self, node: int) -> bool:
        """Whether the node is a recorded torch call, which has all its arguments."""
        return self.nodes[node].defaults is not None and "::" in (self.names[node] or "")

    def input_rank(self, op: int) -> int:
        """The number of axes of an op's first input; 0 if that is not known."""
        return len(self.nodes[self.inputs[op][0]].shape or ()) if self.inputs[op] else 0

    def axes(self, op: int) -> frozenset[int]:
        """The axes that an op works along, counted from the end. Without a `dim`, all of them."""
        rank = self.input_rank(op)
        given = re.findall("-?[0-9]{1,9}", self.nodes[op].arguments.get("dim", ""))
        return frozenset(axis % (rank or 1) - rank for axis in map(int, given or range(rank)))

    def before_reshapes(self, node: int) -> int:
        return self.reshaped.get(node, node)

    def before_moves(self, node: int) -> int:
        while node in self.moves:
            node = self.moves[node]
        return node

    def most_typical(self, members: Collection[int]) -> int:
        """The op that a group of ops is named after, such as a product and not its reshapes."""
        return min(members, key=self._ranks.__getitem__)

    @cached_property
    def _ranks(self) -> list[int]:
        ranks = {name: ops.rank(name or "") for name in (None, *self.vocabulary)}
        return list(map(ranks.__getitem__, self.names))

    @cached_property
    def last_user(self) -> dict[int, int]:
        rows = enumerate(self._counted_inputs)
        return {source: node for node, sources in rows for source in sources}

    def only_user(self, node: int) -> int | None:
        return self.last_user[node] if self.uses[node] == 1 else None


class Weights:
    """Tells the ops that only prepare a parameter from those that compute with one.

    Under autocast a linear layer is `Addmm(Cast(bias), x, Transpose(Cast(weight)))`. The casts and
    the transpose prepare, and `Addmm` computes.

    Attributes:
        carried: For each parameter, and each op that only moves one, that parameter.
        of: For each op that computes with parameters, those, in the order of its arguments.
    """

    def __init__(self, wiring: Wiring) -> None:
        nodes = wiring.nodes
        self.carried = carried = {
            index: index
            for index in wiring.tensors
            if nodes[index].is_parameter and (nodes[index].kind == "leaf" or nodes[index].status)
        }
        for move, source in wiring.moves.items():
            if source in carried:
                carried[move] = carried[source]
        self.of = {
            op: [carried[source] for source in wiring.inputs[op] if source in carried]
            for op in users_of(set(carried), wiring.inputs)
            if op not in carried and wiring.names[op] is not None
        }

    def prepares(self, node: int) -> bool:
        """Whether the node is an op that only moves a parameter."""
        return self.carried.get(node, node) != node


def users_of(
    sources: Set[int], inputs: Sequence[Sequence[int]], among: Sequence[int] | None = None
) -> list[int]:
    """The nodes, or those `among` some, that take any of `sources`. It runs no Python loop."""
    rows = inputs if among is None else map(inputs.__getitem__, among)
    nodes = range(len(inputs)) if among is None else among
    return list(compress(nodes, map(not_, map(sources.isdisjoint, rows)))) if sources else []
