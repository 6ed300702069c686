"""The graph with one node for each layer, so that what works on ops works on layers too."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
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
            its other ops have no edges. A move that no layer needs stays an op.
        spellings: By its last op, a number that is the same for layers of the same ops and wiring.
    """

    graph: Graph
    spellings: dict[int, int]


def contract(graph: Graph, layers: Mapping[int, Layer]) -> Contraction:
    nodes, inputs, details = list(graph.nodes), list(graph.inputs), dict(graph.details)
    numbers: dict[Hashable, int] = {}
    stand_ins: dict[str | None, Node] = {}
    spellings: dict[int, int] = {}
    for last, (kind, members, main, _) in layers.items():
        if last != members[-1]:
            continue
        spelling, sources = _spelled_out(graph, members)
        spellings[last] = numbers.setdefault((kind, spelling), len(numbers))
        if len(members) > 1:
            for op in members:
                for at in range(len(inputs[op]) if details else 0):
                    details.pop((op, at), None)
                nodes[op], inputs[op] = _UNUSED, ()
            inputs[last] = tuple([source for source, _ in sources])
            for at, (_, result) in enumerate(sources):
                if result:
                    details[last, at] = EdgeDetail(result=result)
        name = kind if kind in TYPES else graph.nodes[main].op
        nodes[last] = stand_ins.get(name) or stand_ins.setdefault(name, Node("op", name))
    _use_last_ops(inputs, details, layers, spellings)
    outputs = [layers[each].ops[-1] if each in layers else each for each in graph.outputs]
    contracted = replace(graph, nodes=nodes, inputs=inputs, details=details, outputs=outputs)
    return Contraction(contracted, spellings)


def _spelled_out(graph: Graph, members: list[int]) -> tuple[Hashable, list[tuple[int, int]]]:
    """A layer's ops with their wiring, and the (node, result) of each value that it takes."""
    nodes, inputs, details = graph.nodes, graph.inputs, graph.details
    own = dict(zip(members, range(len(members)), strict=True))
    outside: dict[tuple[int, int], int] = {}
    spelling: list[Hashable] = []
    for op in members:
        spelling.append(nodes[op].op)
        for at, source in enumerate(inputs[op]):
            slot, _, _, result = details.get((op, at), PLAIN_EDGE) if details else PLAIN_EDGE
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
