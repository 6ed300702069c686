"""Finds the constant masks that really hide positions from an attention layer.

    scores.masked_fill(~(causal & padding), -inf)       hides what `causal` hides
    scores.masked_fill(~causal, 0)                      hides nothing, and nor does scores + causal

The walk goes back from the softmax. It knows for each tensor which of its values hide a position,
which is called its meaning, and it stops at any op after which that is not certain.
"""

from __future__ import annotations

from collections.abc import Iterator

from dotgrad.layers.wiring import Wiring
from dotgrad.model.node import ADDED, ADDS, HIDES, KEEPS, MASKED
from dotgrad.model.paths import reached

_OPPOSITE = {KEEPS: HIDES, HIDES: KEEPS}
# Through these ops, a position that any one operand hides stays hidden.
_KEEP_MEANING = {
    KEEPS: ("BitwiseAnd", "LogicalAnd", "Mul", "Minimum"),
    HIDES: ("BitwiseOr", "LogicalOr", "Add", "Maximum"),
    ADDS: ("Add", "Minimum", "Maximum", "Clamp", "Cat", "Baddbmm"),
}
_OPERAND_NAMES = {"Where": ("condition", "self", "other"), "MaskedFill": ("input", "mask")}


def masks_of(wiring: Wiring, core: int) -> Iterator[str]:
    """The words for the positions that each mask keeps. `core` is a softmax or a kernel."""
    nodes, graph = wiring.nodes, wiring.graph

    def onward(step: tuple[int, str]) -> Iterator[tuple[int, str]]:
        op, names = step[0], _OPERAND_NAMES.get(wiring.labels[step[0]], ("input", "other"))
        for at, source in enumerate(graph.inputs[op]):
            slot = graph.slot(op, at)
            name = names[slot] if slot < len(names) else "attn_mask" if slot > 2 else ""
            if meaning := operand(*step, name, nodes[source].dtype):
                yield source, meaning

    def operand(op: int, meaning: str, name: str, dtype: str | None) -> str | None:
        if op != core:
            return _operand_meaning(wiring, op, meaning, name)
        if wiring.labels[op] == "Softmax":  # Along another axis, the mask would be transposed.
            return ADDS if wiring.axes(op) == {-1} else None
        boolean = KEEPS if wiring.labels[op] == "Attention" else HIDES  # Else MultiheadAttention.
        return None if name != "attn_mask" else boolean if dtype == "bool" else ADDS

    for op, meaning in reached([(core, ADDS)], onward):
        for name, constant in nodes[op].constants:
            words = constant.mask or ""
            own = ADDS if words.endswith(ADDED) else HIDES if words.startswith("not ") else KEEPS
            if own == operand(op, meaning, name, constant.dtype):
                yield words.removeprefix("not ") if own == HIDES else words


def _operand_meaning(wiring: Wiring, op: int, meaning: str, name: str) -> str | None:
    """The meaning of the operand `name`, if the op's result has `meaning`."""
    node, label = wiring.nodes[op], wiring.labels[op]
    other = node.number("other")

    def hides(argument: str) -> bool:
        fill = node.number(argument)
        return {ADDS: fill <= MASKED, KEEPS: fill == 0, HIDES: abs(fill) >= 1}[meaning]

    if label in _KEEP_MEANING[meaning] or op in wiring.moves:
        return None if label in ("Transpose", "Permute") else meaning
    if label == "MaskedFill":
        return None if not hides("value") else HIDES if name == "mask" else meaning
    if label == "Where":
        condition = KEEPS if hides("other") else HIDES if hides("self") else None
        return condition if name == "condition" else condition and meaning
    if meaning != ADDS:
        is_inverse = (label, other) == ("Eq", 0) or (label, node.number("input")) == ("Sub", 1)
        return _OPPOSITE[meaning] if is_inverse or label in ("BitwiseNot", "LogicalNot") else None
    if label == "Mul" and other <= MASKED:
        return HIDES
    is_scaled = label in ("Mul", "Div") and not (other <= 0 or node.constants)
    return ADDS if is_scaled or (label == "Sub" and name == "input") else None
