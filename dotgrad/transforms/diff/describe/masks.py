"""Says when attention loses or gains a mask, whichever ops apply it."""

from __future__ import annotations

from collections.abc import Iterable

from dotgrad.model import ops
from dotgrad.model.diff import Pair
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
        return len(side.inputs[op]) > 3
    if label not in _APPLY_MASKS or layers.layer(op).type != "Attention":
        return False
    members = layers.layer(op).ops
    return any(each not in members and not side.needs_gradient(each) for each in side.inputs[op])


def is_causal(side: Side, op: int) -> bool:
    """Whether the op is attention that masks the future by itself."""
    return ("is_causal", "True") in side.nodes[op].attrs


def trades_mask_for_flag(first: Side, second: Side, pair: Pair) -> bool:
    """Whether one op has a mask where the other has `is_causal`."""
    forms = [
        (is_causal(side, op), bool(_masking(side, [op])))
        for side, op in zip((first, second), pair, strict=True)
    ]
    return sorted(forms) == [(False, True), (True, False)]


def mask_name(side: Side, nodes: Iterable[int]) -> str:
    """A mask is called causal if it is cut from a triangle, or has that word in its name."""
    words = [ops.label(side.nodes[node].op or side.nodes[node].name or "") for node in nodes]
    is_triangle = any(word in ("Tril", "Triu") or "causal" in word for word in words)
    return "causal mask" if is_triangle else "mask"
