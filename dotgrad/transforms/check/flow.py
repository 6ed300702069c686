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

from dotgrad.transforms.check.checked_graph import CheckedGraph

# A log may begin after the gradient has collapsed, so a level is never taken to be less.
_LEAST_LEVEL = 1e-4
# Untrained attention weighs similar values evenly, so its scores' gradient falls by up to this.
_ATTENTION_FALL = 1e-3


class GradientPath(NamedTuple):
    """The way from an output to a measured node.

    Attributes:
        level: The RMS that the node's own is judged against.
        start: The node that set the level.
        previous: The measured node before this one.
        sudden_fall: The first node at which one op shrank it by the threshold's square root.
        sudden_rise: The same for a rise.
    """

    level: float
    start: int
    previous: int | None = None
    sudden_fall: int | None = None
    sudden_rise: int | None = None


def gradient_paths(checked: CheckedGraph) -> dict[int, GradientPath]:
    """The path of each node whose gradient is finite and not zero."""
    found: dict[int, GradientPath] = {}
    nearest: dict[int, int] = {}
    scale: dict[int | None, float] = {None: 1.0}  # For nodes with only scalars behind them.
    for node in checked.backward_order:
        consumer, size = checked.main_consumer.get(node), checked.sizes.get(node)
        previous = None if consumer is None else nearest.get(consumer)
        if size is None or not 0 < size < math.inf:
            if previous is not None:
                nearest[node] = previous
            continue
        nearest[node] = node
        if previous is not None and previous not in scale:
            found[node] = _continued(checked, found[previous], previous, node)
            continue
        is_seed = checked.graph.nodes[node].kind == "output"
        if checked.graph.nodes[node].elements == 1 or is_seed:
            scale[node] = max(scale[previous], size)
        elif previous is not None and _squares_error(checked, previous):
            scale[previous] = max(scale[previous], size)
        level = min(max(size, _LEAST_LEVEL), scale.get(node, scale[previous]))
        sudden_fall = node if size < level * checked.vanishing**0.5 else None
        sudden_rise = node if size > level * checked.exploding**0.5 else None
        found[node] = GradientPath(level, node, None, sudden_fall, sudden_rise)
    return found


def has_vanished(checked: CheckedGraph, found: dict[int, GradientPath], node: int) -> bool:
    return node in found and checked.sizes[node] < found[node].level * checked.vanishing


def _continued(checked: CheckedGraph, path: GradientPath, previous: int, node: int) -> GradientPath:
    level, start, _, sudden_fall, sudden_rise = path
    change = step(checked, previous, node)
    if change < 1 and _attends(checked, previous):
        expected = max(change, _ATTENTION_FALL)
        level, change = level * expected, change / expected
    if (change > 1 and previous == start and _squares_error(checked, previous)) or (
        change < 1 and _is_learned_scale(checked, previous)
    ):
        level *= change
    elif sudden_fall is None and change < checked.vanishing**0.5:
        sudden_fall = node
    elif sudden_rise is None and change > checked.exploding**0.5:
        sudden_rise = node
    return GradientPath(level, start, previous, sudden_fall, sudden_rise)


def step(checked: CheckedGraph, previous: int, node: int) -> float:
    """The change in RMS or in norm, whichever is less. Pooling lowers the RMS, harmlessly."""
    changes = [ratio(checked.sizes[node], checked.sizes[previous])]
    before, after = (checked.graph.nodes[each].grad for each in (previous, node))
    if before and after and before.norm and after.norm:
        changes.append(ratio(after.norm, before.norm))
    return min(changes, key=lambda change: abs(math.log(change)))


def ratio(size: float, other: float) -> float:
    """Never zero or infinite, however far apart the two are."""
    return min(max(abs(size / other), 1e-300), 1e300)


def _attends(checked: CheckedGraph, op: int) -> bool:
    """Whether the op is fused attention, or a Softmax whose result weighs other activations."""
    if checked.op(op) != "Softmax":
        return checked.op(op) == "Attention" and not checked.is_log
    user = checked.main_consumer.get(op, op)
    while len(checked.graph.inputs[user]) == 1 and checked.main_consumer.get(user, user) > user:
        user = checked.main_consumer[user]
    return checked.op(user) == "MatMul" and user not in checked.weights.of


def _squares_error(checked: CheckedGraph, op: int) -> bool:
    """The gradient of a squared error is the error itself, so it has the scale of the targets."""
    sources = checked.graph.inputs[op]
    is_square = checked.op(op) == "Pow" or (
        checked.op(op) == "Mul" and len(sources) > len(set(sources))
    )
    return checked.op(op) == "MSELoss" or (is_square and checked.op(sources[0]) in ("Sub", "Rsub"))


def _is_learned_scale(checked: CheckedGraph, op: int) -> bool:
    return checked.op(op) == "Mul" and op in checked.weights.of
