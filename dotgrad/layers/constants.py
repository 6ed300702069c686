"""Makes one layer of each mask, position table or set of indices, however many ops build it.

No gradient can pass through these, so they never count as a part of another layer.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from dotgrad.layers.layer import Layer
from dotgrad.layers.wiring import Wiring, users_of

_TAKE_MASKS = ("Attention", "MaskedFill", "Where")
# A constant that a loop updates reaches every later step, so whole sets would grow quadratically.
_KEPT_AT_EACH_END = 32


def constant_layers(wiring: Wiring, layers: Mapping[int, Layer]) -> Iterator[Layer]:
    """A layer for the constant ops of one module call that end up in the same `layers`."""
    groups: dict[tuple[str | None, int | None, frozenset[int]], list[int]] = {}
    for op, consumers in reversed(_consumers(wiring, layers).items()):
        node = wiring.nodes[op]
        if node.kind == "op" and op not in layers:
            groups.setdefault((node.module, node.call, consumers), []).append(op)
    for (_, _, consumers), members in groups.items():
        steps = [op for op in members if op not in wiring.moves]
        if len(steps) == 1:
            yield Layer(wiring.labels[steps[0]], members, steps[0])
        elif steps:
            users = {layers[op].type if op in layers else wiring.labels[op] for op in consumers}
            result = wiring.nodes[members[-1]]
            is_mask = result.dtype == "bool" or users.issubset(_TAKE_MASKS)
            kind = "Mask" if is_mask else "Indices" if result.is_discrete else "Table"
            yield Layer(kind, members, steps[-1], inferred=True)


def _consumers(wiring: Wiring, layers: Mapping[int, Layer]) -> dict[int, frozenset[int]]:
    """For each constant, last first, the layers and outputs that it ends up in."""
    users: dict[int, list[int]] = {constant: [] for constant in wiring.constants}
    for user in users_of(wiring.constants, wiring.graph.inputs):
        for source in filter(users.__contains__, wiring.graph.inputs[user]):
            users[source].append(user)
    found: dict[int, frozenset[int]] = {}
    for constant in sorted(users, reverse=True):
        ends: set[int] = set()
        for user in users[constant]:
            if user in layers:
                ends.add(layers[user].ops[-1])
            else:
                ends.update(found.get(user, ()) if user in users else [user])
        ordered = sorted(ends)
        found[constant] = frozenset(ordered[:_KEPT_AT_EACH_END] + ordered[-_KEPT_AT_EACH_END:])
    return found
