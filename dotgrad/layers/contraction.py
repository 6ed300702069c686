"""The graph with one node for each layer, so that what works on ops works on layers too."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from dotgrad.layers.layer import TYPES, Layer
from dotgrad.layers.weights import Weights
from dotgrad.layers.wiring import Wiring, users_of
from dotgrad.model.graph import PLAIN_EDGE, EdgeDetail, Graph
from dotgrad.model.node import Node

_UNUSED = Node("saved")


class Contraction(NamedTuple):
    """
    Attributes:
        graph: Nodes keep their numbers. A layer's last op has the inputs of the whole layer, and
            its other ops have no edges. Constants have none either.
        spellings: By its last op, a number that is the same for layers that are alike.
    """

    graph: Graph
    spellings: dict[int, int]


def contract(wiring: Wiring, layers: Mapping[int, Layer]) -> Contraction:
    """Layers are alike if they have the same ops and wiring. With no `layers`, it is of ops."""
    graph, constants = wiring.core, wiring.constants
    nodes, inputs, details = list(graph.nodes), list(graph.inputs), dict(graph.details)
    for constant in constants:
        nodes[constant] = _UNUSED
    numbers: dict[Hashable, int] = {}
    stand_ins: dict[str | None, Node] = {}
    spellings: dict[int, int] = {}
    for last, layer in layers.items():
        if last != layer.ops[-1] or last in constants:
            continue
        kind, members, main = layer[:3]
        spelling, sources = _spelled_out(graph, members)
        spellings[last] = numbers.setdefault((kind, spelling), len(numbers))
        if len(members) > 1:
            for op in members if details else ():
                for at in range(len(inputs[op])):
                    details.pop((op, at), None)
            for op in members:
                nodes[op], inputs[op] = _UNUSED, ()
            inputs[last] = tuple([source for source, _ in sources])
            for at, (_, result) in enumerate(sources if graph.details else ()):
                if result:
                    details[last, at] = EdgeDetail(result=result)
        name = kind if kind in TYPES else graph.nodes[main].op
        nodes[last] = stand_ins.get(name) or stand_ins.setdefault(name, Node("op", name))
    _use_last_ops(inputs, details, layers, spellings)
    outputs = [layers[each].ops[-1] if each in layers else each for each in graph.outputs]
    contracted = replace(graph, nodes=nodes, inputs=inputs, details=details, outputs=outputs)
    return Contraction(contracted, spellings)


def contract_by_type(
    wiring: Wiring, weights: Weights, layers: Mapping[int, Layer], origins: Mapping[int, int]
) -> Contraction:
    """Layers are alike if they have the same type and weights, and moves are left out.

    A layer that needs no gradient is recorded in other ops than autograd would have for it.
    """
    graph = wiring.core
    nodes, inputs = list(graph.nodes), list(graph.inputs)
    numbers: dict[Hashable, int] = {}
    spellings: dict[int, int] = {}

    def last_op(node: int) -> int:
        node = origins.get(node, node)
        return layers[node].ops[-1] if node in layers else node

    for index, node in enumerate(graph.nodes):
        if index in wiring.constants or (node.kind == "op" and last_op(index) != index):
            nodes[index], inputs[index] = _UNUSED, ()
            continue
        kind, members, main, *_ = layers.get(index) or Layer(wiring.labels[index], [index], index)
        taken = list(map(last_op, taken_by(graph, members)))
        data = [each for each in taken if each != index and each not in weights.carried]
        leaves = sorted(set(taken) & weights.carried.keys(), key=weights.sort_key)
        inputs[index] = (*(dict.fromkeys(data) if len(members) > 1 else data), *leaves)
        if node.kind == "op":
            nodes[index] = Node("op", kind if kind in TYPES or graph.calls else wiring.labels[main])
        if leaves or (kind != wiring.labels[index] and not graph.calls):
            spelling = kind, *[graph.nodes[leaf].status == "frozen" for leaf in leaves]
            spellings[index] = numbers.setdefault(spelling, len(numbers))
    return Contraction(replace(graph, nodes=nodes, inputs=inputs, details={}), spellings)


def taken_by(graph: Graph, members: list[int]) -> list[int]:
    """A layer's inputs in the order of its arguments: for attention, query, key and value."""
    inside, unseen, stack, taken = set(members), set(members), list(members), []
    while stack:
        node = stack.pop()
        if node in unseen:
            unseen.remove(node)
            stack += reversed(graph.inputs[node])
        elif node not in inside:
            taken.append(node)
    return taken


def _spelled_out(graph: Graph, members: list[int]) -> tuple[Hashable, list[tuple[int, int]]]:
    """A layer's ops with their wiring, and the (node, result) of each value that it takes."""
    nodes, inputs, details = graph.nodes, graph.inputs, graph.details
    own = dict(zip(members, count()))
    outside: dict[tuple[int, int], int] = {}
    spelling: list[Hashable] = []
    for op in members:
        spelling.append(nodes[op].op)
        for at, source in enumerate(inputs[op]):
            slot, _, _, result, _ = details.get((op, at), PLAIN_EDGE) if details else PLAIN_EDGE
            if source in own:
                spelling += own[source], slot, result
            else:
                spelling += ~outside.setdefault((source, result), len(outside)), slot
    return tuple(spelling), list(outside)


def _use_last_ops(
    inputs: list[tuple[int, ...]],
    details: dict[tuple[int, int], EdgeDetail],
    layers: Mapping[int, Layer],
    last_ops: Mapping[int, int],
) -> None:
    """An edge from an inner op, such as an LSTM's cell state, becomes one more result."""
    inner = layers.keys() - last_ops.keys()
    for node in users_of(inner, inputs):
        sources = inputs[node]
        for at, source in enumerate(sources):
            if source in inner:
                detail = details.get((node, at), PLAIN_EDGE)
                details[node, at] = detail._replace(result=~layers[source].ops.index(source))
        inputs[node] = tuple(layers[each].ops[-1] if each in inner else each for each in sources)
