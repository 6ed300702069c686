"""Brings the masks of attention kernels to one form.

`masked_fill(~keep, -inf)` is `attn_mask=keep`, and a lower triangle of ones is `is_causal=True`.
The values of a mask that is a buffer or an input are not recorded, so that stays a tensor.
"""

from __future__ import annotations

from dotgrad.model import ops
from dotgrad.transforms.diff.side import Side

KEEPS, HIDES, ADDS = "keeps where true", "hides where true", "is added"

_OPPOSITE = {KEEPS: HIDES, HIDES: KEEPS}
_BROADCASTS = ("Unsqueeze", "View", "Expand", "Cast")


def simplify_masks(side: Side) -> None:
    passed: dict[int, int] = {}
    for op in side.spelled(lambda op: ops.label(op) == "Attention"):
        if len(side.inputs[op]) == 4:
            passed |= dict.fromkeys(_simplify(side, op), op)
    for node in sorted(passed, reverse=True):
        if not any(node in side.inputs[user] for user in {*side.users_of([node]), passed[node]}):
            side.absorb(passed[node], [node], side.ports(passed[node]))


def _simplify(side: Side, op: int) -> list[int]:
    """Returns the ops that this one no longer needs."""
    *operands, port = side.ports(op)
    attrs, passed = dict(side.nodes[op].attrs), []
    meaning = attrs.get("mask") or (
        KEEPS if side.nodes[side.source(port)].dtype == "bool" else ADDS
    )
    while meaning != ADDS and len(side.inputs[node := side.source(port)]) == 1:
        label, settings = _label_and_settings(side, node)
        if label in ("BitwiseNot", "LogicalNot") or (label, settings.get("other")) == ("Eq", "0"):
            meaning = _OPPOSITE[meaning]
        elif (label, side.nodes[node].dtype) != ("Cast", "bool"):
            break
        passed.append(node)
        port = (node, 0)
    attrs["mask"] = meaning
    if triangle := _causal(side, side.source(port), meaning):
        del attrs["mask"]
        attrs["is_causal"] = "True"
    side.nodes[op] = side.nodes[op]._replace(attrs=tuple(attrs.items()))
    side.absorb(op, [], operands if triangle else [*operands, port])
    return passed + triangle


def _causal(side: Side, mask: int, meaning: str) -> list[int]:
    """The ops that make the mask, if it lets each position see itself and those before it."""
    chain = [mask]
    while len(side.inputs[chain[-1]]) == 1 and side.inputs[chain[-1]][0] < chain[-1]:
        chain += side.inputs[chain[-1]]
    steps = [_label_and_settings(side, node) for node in chain]
    steps = [step for step in steps if step[0] not in _BROADCASTS]
    sizes = {(side.nodes[node].shape or ())[-2:] for node in chain}
    if len(steps) != 2 or len(sizes) != 1 or side.inputs[chain[-1]]:
        return []
    (cut, settings), (filling, values) = steps
    is_filled = values.get("fill_value") == "-inf" if meaning == ADDS else filling == "Ones"
    wanted = ("Tril", "0") if meaning == KEEPS else ("Triu", "1")
    return chain if is_filled and (cut, settings.get("diagonal", "0")) == wanted else []


def _label_and_settings(side: Side, node: int) -> tuple[str, dict[str, str]]:
    return ops.label(side.nodes[node].op or ""), dict(side.nodes[node].attrs)
