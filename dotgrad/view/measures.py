"""The numbers that `color_by` turns into colour."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from dotgrad.errors import DotgradError
from dotgrad.model.graph import Graph
from dotgrad.view.parts import Box, ColorBy, Range
from dotgrad.wording import byte_size, rounded

_LEAST_GRADIENT_SPAN = 1e4
_MISSING = {
    "grad": "this graph has no gradients to colour by; make one with `dotgrad export --grads`",
    "params": "this graph has no parameter shapes to colour by",
    "saved": "this graph does not record saved memory; make one with `dotgrad export`",
}


def measure(graph: Graph, nodes: Sequence[int], color_by: ColorBy) -> Range | None:
    """The range of the gradients of `nodes`, or their total of parameters or saved bytes."""
    if color_by == "op":
        return None
    facts = [graph.nodes[node] for node in nodes]
    if color_by == "grad":
        results = [node for node in facts if node.kind == "op" and node.grad] or facts
        found = (node.grad.size for node in results if node.grad is not None)
        sizes = [size for size in found if size is not None]
        return Range(min(sizes), max(sizes)) if sizes else None
    if color_by == "params":
        total = graph.parameter_count(nodes)
    else:
        total = sum(node.saved_bytes or 0 for node in facts)
    return Range(total, total) if total else None


def scale_of(boxes: Iterable[Box], color_by: ColorBy) -> Range | None:
    """The range that the colours span."""
    if color_by == "op":
        return None
    values = [value for box in boxes for value in box.measure or ()]
    if not values:
        raise DotgradError(_MISSING[color_by])
    return spanning(values, color_by)


def spanning(values: Iterable[float], color_by: ColorBy) -> Range:
    """A scale for some values. Zero and infinity have colours of their own."""
    ordinary = [value for value in values if 0 < value < math.inf] or [1.0]
    low, high = min(ordinary), max(ordinary)
    # Healthy gradients differ tenfold or so. Spread over every colour, they would look alarming.
    if color_by == "grad":
        low = min(low, high / _LEAST_GRADIENT_SPAN or high)
    return Range(low, high)


def value_text(value: float, color_by: ColorBy) -> str:
    if color_by == "params":
        return rounded(value)
    if color_by == "saved":
        return byte_size(value)
    return "not finite" if value == math.inf else f"{value:.1e}" if value else "0"


def measure_text(measured: Range, color_by: ColorBy) -> str:
    ends = " to ".join(dict.fromkeys(value_text(value, color_by) for value in measured))
    return {"grad": f"grad {ends}", "params": f"{ends} params", "saved": f"{ends} saved"}[color_by]
