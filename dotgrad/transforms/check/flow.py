"""How the size of the gradient changes on its way from the output to each node.

    node             RMS     level
    loss             1                 scalars only carry the loss's own scale
    scores           2e-3    2e-3      the first tensor sets the level
    x + scale * y    1e-3    2e-3
    y                1e-9    2e-9      a learned scale is small on purpose, so the level follows

A gradient has vanished or exploded when it is far from its level, whatever the loss's scale.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from dotgrad.transforms.check.case import Case

# A log may begin after the gradient has collapsed, so a level is never taken to be less.
_LEAST_LEVEL = 1e-4
# Fresh attention is even over its keys, and its values are alike, so its scores hardly matter yet.
_ATTENTION_FALL = 1e-3


class Trail(NamedTuple):
    """The way from an output to a measured node.

    Attributes:
        level: The RMS that the node's own is judged against.
        start: The node that set the level.
        previous: The measured node before this one.
        cliff: The first node at which the gradient fell by half the threshold's decades at once.
        spike: The same for a rise.
    """

    level: float
    start: int
    previous: int | None = None
    cliff: int | None = None
    spike: int | None = None


def trails(case: Case) -> dict[int, Trail]:
    """The trail of each node whose gradient is finite and not zero."""
    found: dict[int, Trail] = {}
    nearest: dict[int, int] = {}
    scale: dict[int | None, float] = {None: 1.0}  # For nodes with only scalars behind them.
    for node in case.backward_order:
        giver, size = case.giver.get(node), case.sizes.get(node)
        previous = None if giver is None else nearest.get(giver)
        if size is None or not 0 < size < math.inf:
            if previous is not None:
                nearest[node] = previous
            continue
        nearest[node] = node
        if previous is not None and previous not in scale:
            found[node] = _continued(case, found[previous], previous, node)
            continue
        is_seed = case.graph.nodes[node].kind == "output"
        if case.graph.nodes[node].elements == 1 or is_seed:
            scale[node] = max(scale[previous], size)
        level = min(max(size, _LEAST_LEVEL), scale.get(node, scale[previous]))
        cliff = node if size < level * case.vanishing**0.5 else None
        spike = node if size > level * case.exploding**0.5 else None
        found[node] = Trail(level, node, None, cliff, spike)
    return found


def has_vanished(case: Case, found: dict[int, Trail], node: int) -> bool:
    return node in found and case.sizes[node] < found[node].level * case.vanishing


def _continued(case: Case, trail: Trail, previous: int, node: int) -> Trail:
    level, start, _, cliff, spike = trail
    change = step(case, previous, node)
    if change < 1 and _attends(case, previous):
        expected = max(change, _ATTENTION_FALL)
        level, change = level * expected, change / expected
    if change < 1 and _is_learned_scale(case, previous):
        level *= change
    elif cliff is None and change < case.vanishing**0.5:
        cliff = node
    elif spike is None and change > case.exploding**0.5:
        spike = node
    return Trail(level, start, previous, cliff, spike)


def step(case: Case, previous: int, node: int) -> float:
    """The change in RMS or in norm, whichever is less. Pooling only spreads a gradient thin."""
    changes = [ratio(case.sizes[node], case.sizes[previous])]
    before, after = (case.graph.nodes[each].grad for each in (previous, node))
    if before and after and before.norm and after.norm:
        changes.append(ratio(after.norm, before.norm))
    return min(changes, key=lambda change: abs(math.log(change)))


def ratio(size: float, other: float) -> float:
    """Never zero or infinite, however far apart the two are."""
    return min(max(abs(size / other), 1e-300), 1e300)


def _attends(case: Case, op: int) -> bool:
    """Whether the op is fused attention, or a Softmax whose result weighs other activations."""
    if case.label(op) != "Softmax":
        return case.label(op) == "Attention" and not case.is_log
    user = case.giver.get(op, op)
    while len(case.graph.inputs[user]) == 1 and case.giver.get(user, user) > user:
        user = case.giver[user]
    return case.label(user) == "MatMul" and case.carriers.keys().isdisjoint(case.graph.inputs[user])


def _is_learned_scale(case: Case, op: int) -> bool:
    return case.label(op) == "Mul" and any(each in case.carriers for each in case.graph.inputs[op])
