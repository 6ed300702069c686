"""The graph with one node for each layer, so that algorithms on ops work on layers too."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import count
from typing import NamedTuple

from dotgrad.layers.layer import TYPES, Layer
from dotgrad.layers.wiring import users_of
from dotgrad.model.graph import PLAIN_EDGE, EdgeDetail, Graph
from dotgrad.model.node import Node

_UNUSED = Node("saved")


class Contraction(NamedTuple):
    """
    Attributes:
        graph: Nodes keep their numbers. A layer's last op has the inputs of the whole layer, and
            its other ops have no edges.
        spellings: For each layer, a number that is equal for equal ops and wiring.
    """

    graph: Graph
    spellings: dict[int, int]


def contract(graph: Graph, layers: Mapping[int, Layer]) -> Contraction:
    """`layers` has the layer of each op that is in one."""
    nodes, inputs, details = list(graph.nodes), list(graph.inputs), dict(graph.details)
    numbers: dict[Hashable, int] = {}
    spellings: dict[int, int] = {}
    op_named = cache(partial(Node, "op"))
    for last, (kind, members, main, _) in layers.items():
        if last != members[-1]:
            nodes[last], inputs[last] = _UNUSED, ()
            continue
        spelling, taken = _spelled_out(graph, members)
        spellings[last] = numbers.setdefault((kind, spelling), len(numbers))
        nodes[last] = op_named(kind if kind in TYPES else graph.nodes[main].op)
        if len(members) > 1:
            inputs[last] = tuple([source for source, _ in taken])
            for op in members if graph.details else ():
                for at in range(len(graph.inputs[op])):
                    details.pop((op, at), None)
            for at, (_, result) in enumerate(taken if graph.details else ()):
                if result:
                    details[last, at] = EdgeDetail(result=result)
    # An edge from an inner op, such as an LSTM's cell state, becomes one more result of the layer.
    inner = layers.keys() - spellings.keys()
    for node in users_of(inner, inputs):
        for at, source in enumerate(inputs[node]):
            if source in inner:
                detail = details.get((node, at), PLAIN_EDGE)
                details[node, at] = detail._replace(result=~layers[source].ops.index(source))
        inputs[node] = tuple(layers[x].ops[-1] if x in inner else x for x in inputs[node])
    outputs = [layers[each].ops[-1] if each in layers else each for each in graph.outputs]
    contracted = replace(graph, nodes=nodes, inputs=inputs, details=details, outputs=outputs)
    return Contraction(contracted, spellings)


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
