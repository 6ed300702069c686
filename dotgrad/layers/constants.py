"""What a model computes on the side: masks, position tables, a router's indices.

No gradient could ever pass through these, so they are no part of a layer's spelling or of a block's
identity. Each becomes one small layer, however many ops build it.
"""

from __future__ import annotations

from collections.abc import Mapping

from dotgrad.layers.layer import Layer
from dotgrad.layers.wiring import Wiring
from dotgrad.model.node import Node

_TAKE_MASKS = ("Attention", "MaskedFill", "Where")
_KEPT_AT_EACH_END = 32


def consumers_of(wiring: Wiring, layers: Mapping[int, Layer]) -> dict[int, frozenset[int]]:
    """For each constant, the other layers and outputs that it ends up in, by their last nodes.

    Of very many, only the first and the last ones are listed.
    """
    direct: dict[int, list[int]] = {constant: [] for constant in wiring.constants}
    for user, sources in enumerate(wiring.graph.inputs if direct else ()):
        for source in filter(direct.__contains__, sources):
            direct[source].append(user)
    found: dict[int, frozenset[int]] = {}
    for constant in sorted(direct, reverse=True):
        sets = [
            found.get(user, frozenset())
            if user in direct and user not in layers
            else frozenset([layers[user].ops[-1] if user in layers else user])
            for user in direct[constant]
        ]
        found[constant] = sets[0] if len(sets) == 1 else _first_and_last(frozenset().union(*sets))
    return found


def _first_and_last(consumers: frozenset[int]) -> frozenset[int]:
    """A constant that a loop updates reaches every later step, so whole sets grow quadratically."""
    ordered = sorted(consumers)
    return frozenset(ordered[:_KEPT_AT_EACH_END] + ordered[-_KEPT_AT_EACH_END:])


def constant_layers(wiring: Wiring, layers: Mapping[int, Layer]) -> list[Layer]:
    """A layer for the ops of one module call that serve the same consumers."""
    groups: dict[tuple[str | None, int | None, frozenset[int]], list[int]] = {}
    for op, consumers in reversed(consumers_of(wiring, layers).items()):
        node = wiring.nodes[op]
        if node.kind == "op" and op not in layers:
            groups.setdefault((node.module, node.call, consumers), []).append(op)
    found = []
    for (_, _, consumers), members in groups.items():
        working = [op for op in members if op not in wiring.moves]
        if len(working) == 1:
            found.append(Layer(wiring.labels[working[0]], members, working[0]))
        elif working:
            users = {layers[op].type if op in layers else wiring.labels[op] for op in consumers}
            found.append(Layer(_type(wiring.nodes[members[-1]], users), members, working[-1], True))
    return found


def _type(result: Node, users: set[str]) -> str:
    if result.dtype == "bool" or users.issubset(_TAKE_MASKS):
        return "Mask"
    return "Indices" if result.is_discrete else "Table"
