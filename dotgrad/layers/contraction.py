"""The graph with one node for each layer, so that algorithms on ops work on layers too."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import filterfalse
from typing import NamedTuple

from dotgrad.layers.layer import TYPES, Layer
from dotgrad.layers.wiring import users_of
from dotgrad.model.graph import PLAIN_EDGE, EdgeDetail, Graph
from dotgrad.model.node import Node

_UNUSED = Node("saved")


class Contraction(NamedTuple):
    """A graph with one node for each layer.

    Attributes:
        graph: Nodes keep their numbers. A layer's last op has the inputs of the whole layer, and
            its other ops have no edges.
        spellings: For each layer, a number that is equal for equal ops and wiring.
    """

    graph: Graph
    spellings: dict[int, int]


def contract(graph: Graph, layers: Mapping[int, Layer]) -> Contraction:
    """`layers` has the layer of each op that is in one."""
    nodes, inputs = list(graph.nodes), list(graph.inputs)
    inner = {op for op, layer in layers.items() if op != layer.ops[-1]}
    for op in inner:
        nodes[op], inputs[op] = _UNUSED, ()
    merged = inner | {layers[op].ops[-1] for op in inner} if graph.details else set()
    details = {edge: detail for edge, detail in graph.details.items() if edge[0] not in merged}
    numbers: dict[Hashable, int] = {}
    spellings: dict[int, int] = {}
    op_named = cache(partial(Node, "op"))
    for last in filterfalse(inner.__contains__, layers):
        kind, members, main, _ = layers[last]
        spelling, taken = _spelled_out(graph, members)
        spellings[last] = numbers.setdefault((kind, *spelling), len(numbers))
        nodes[last] = op_named(kind if kind in TYPES else graph.nodes[main].op)
        if len(members) > 1:
            inputs[last] = tuple([source for source, _ in taken])
            for at, (_, result) in enumerate(taken if graph.details else ()):
                if result:
                    details[last, at] = EdgeDetail(result=result)
    # An edge from an inner op, such as an LSTM's cell state, becomes one more result of the layer.
    for node in users_of(inner, inputs):
        for at, source in enumerate(inputs[node]):
            if source in inner:
                detail = details.get((node, at), PLAIN_EDGE)
                details[node, at] = detail._replace(result=~layers[source].ops.index(source))
        inputs[node] = tuple(layers[x].ops[-1] if x in inner else x for x in inputs[node])
    outputs = [layers[each].ops[-1] if each in layers else each for each in graph.outputs]
    contracted = replace(graph, nodes=nodes, inputs=inputs, details=details, outputs=outputs)
    return Contraction(contracted, spellings)


def _spelled_out(
    graph: Graph, members: list[int]
) -> tuple[list[Hashable], dict[tuple[int, int], int]]:
    """A layer's ops with their wiring, and the (node, result) of each value that it takes."""
    nodes, inputs, details = graph.nodes, graph.inputs, graph.details
    outside: dict[tuple[int, int], int] = {}
    spelling: list[Hashable] = []
    own, result = {}, 0
    for op in members:
        own[op] = len(spelling)
        spelling.append(nodes[op].op)
        for at, source in enumerate(inputs[op]):
            if details:
                slot, _, _, result, _ = details.get((op, at), PLAIN_EDGE)
                spelling += slot, source in own and result
            if source in own:
                spelling.append(own[source])
            else:
                spelling.append(~outside.setdefault((source, result), len(outside)))
    return spelling, outside
