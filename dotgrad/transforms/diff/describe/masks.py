"""Says when attention loses or gains a mask, whichever ops apply it."""

from __future__ import annotations

from collections.abc import Iterable

from dotgrad.model import ops
from dotgrad.transforms.diff.match.edits import EditRegion, Edits
from dotgrad.transforms.diff.side import Side

_APPLY_MASKS = ("MaskedFill", "Where", "Add")


def _masking(side: Side, nodes: Iterable[int]) -> list[int]:
    """The ops among these that bring a mask into an attention layer."""
    return [node for node in nodes if side.has_flow and side.is_op(node) and _masks(side, node)]


def masks_exchanged(edits: Edits, region: EditRegion) -> tuple[list[int], list[int]]:
    """The ops that apply a mask in only the first graph, and those in only the second."""
    old, new = _masking(edits.first, region.removed), _masking(edits.second, region.added)
    for a, b in (*region.replaced, *region.rewired):
        had, has = _masking(edits.first, [a]), _masking(edits.second, [b])
        if not (had and has):
            old, new = old + had, new + has
    return old, new


def _masks(side: Side, op: int) -> bool:
    label, layers = ops.label(side.nodes[op].op or ""), side.layers
    if label == "Attention":
        return len(side.inputs[op]) > 3 or has_own_mask(side, op)
    if label not in _APPLY_MASKS or layers.layer(op).type != "Attention":
        return False
    members = layers.layer(op).ops
    outside = (each for each in side.inputs[op] if each not in members)
    return bool(side.nodes[op].constants) or not all(map(side.needs_gradient, outside))


def has_own_mask(side: Side, op: int) -> bool:
    """Whether attention has a mask that is no node: a constant, or `is_causal`."""
    return bool(side.nodes[op].constants) or ("is_causal", "True") in side.nodes[op].attrs


def mask_name(side: Side, nodes: list[int]) -> str:
    """A mask is called causal if it is cut from a triangle, or has that word in its name."""
    words = [ops.label(side.nodes[node].op or side.nodes[node].name or "") for node in nodes]
    words += [each.mask or "" for node in nodes for _, each in side.nodes[node].constants]
    is_triangle = any(word in ("Tril", "Triu") or "causal" in word for word in words)
    return "causal mask" if is_triangle else "mask"
