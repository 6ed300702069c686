"""The size that each gradient is compared with, and how it changes on its way from the output.

    node             RMS     reference
    loss             1                     a scalar carries only the scale of the loss
    scores           2e-3    2e-3          the first tensor sets the reference
    x + scale * y    1e-3    2e-3
    y                1e-9    2e-9          a learned scale is small on purpose, so it follows

A gradient has vanished or exploded when it is far from its reference, whatever the loss's scale.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from dotgrad.transforms.check.checked_graph import CheckedGraph

# A log may begin after the gradient has vanished, so a reference is never taken to be less.
_LEAST_REFERENCE = 1e-4
# Untrained attention weighs similar values evenly, so its scores' gradient falls by up to this.
_ATTENTION_FALL = 1e-3


class Reference(NamedTuple):
    """
    Attributes:
        size: The RMS that the node's own is compared with.
        previous: The measured node that the gradient comes from; None where a path starts.
        change: The factor by which it changed since there, beyond what is normal for that op.
    """

    size: float
    previous: int | None
    change: float


def find_references(checked: CheckedGraph) -> dict[int, Reference]:
    """The reference of each node whose gradient is finite and not zero, in backward order."""
    found: dict[int, Reference] = {}
    nearest: dict[int | None, int | None] = {}  # The nearest measured node, towards the output.
    scales: dict[int | None, float] = {None: 1.0}  # For nodes with only scalars after them.
    for node in checked.backward_order:
        previous = nearest[node] = nearest.get(checked.main_consumer.get(node))
        if not 0 < (size := checked.sizes.get(node, 0)) < math.inf:
            continue
        nearest[node] = node
        if previous is not None and previous not in scales:
            found[node] = _passed_on(checked, found[previous], previous, node)
            continue
        if checked.nodes[node].elements == 1 or checked.nodes[node].kind == "output":
            scales[node] = max(scales[previous], size)
        elif previous is not None and _squares_error(checked, previous):
            scales[previous] = max(scales[previous], size)
        reference = min(max(size, _LEAST_REFERENCE), scales.get(node, scales[previous]))
        found[node] = Reference(reference, None, size / reference)
    return found


def _passed_on(checked: CheckedGraph, reference: Reference, op: int, node: int) -> Reference:
    change, normal = change_between(checked, op, node), 1.0
    if change > 1 and reference.previous is None and _squares_error(checked, op):
        normal = change
    elif change < 1 and checked.labels[op] == "Mul" and op in checked.layers.weights.of:
        normal = change  # A learned scale.
    elif change < 1 and _is_attention(checked, op):
        normal = max(change, _ATTENTION_FALL)
    return Reference(reference.size * normal, op, change / normal)


def change_between(checked: CheckedGraph, previous: int, node: int) -> float:
    """The change in RMS or in norm, whichever is less. Pooling lowers the RMS, harmlessly."""
    change = ratio(checked.sizes[node], checked.sizes[previous])
    before, after = checked.nodes[previous].grad, checked.nodes[node].grad
    if before and after and before.norm and after.norm:
        return min(change, ratio(after.norm, before.norm), key=lambda one: abs(math.log(one)))
    return change


def ratio(size: float, other: float) -> float:
    """`size / other`, but never zero or infinite."""
    return min(max(abs(size / other), 1e-300), 1e300)


def _is_attention(checked: CheckedGraph, op: int) -> bool:
    """Whether the op is fused attention, or a Softmax whose result weighs other activations."""
    if checked.labels[op] != "Softmax":
        return checked.labels[op] == "Attention" and not checked.is_log
    user = checked.main_consumer.get(op, op)
    while len(checked.inputs[user]) == 1 and checked.main_consumer.get(user, user) > user:
        user = checked.main_consumer[user]
    return checked.labels[user] == "MatMul" and user not in checked.layers.weights.of


def _squares_error(checked: CheckedGraph, op: int) -> bool:
    """Whether the op is a squared error, whose gradient has the scale of the targets."""
    label, sources = checked.labels[op], checked.inputs[op]
    is_square = label == "Pow" or (label == "Mul" and len(sources) > len(set(sources)))
    return label == "MSELoss" or (is_square and checked.labels[sources[0]] in ("Sub", "Rsub"))
