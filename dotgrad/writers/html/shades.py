"""The measures that a page can colour its boxes by, each on a log scale of a few shades."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from dotgrad.model.graph import Graph
from dotgrad.view.measures import measure, spanning, value_text
from dotgrad.view.parts import ColorBy, Panel, Range
from dotgrad.writers.theme import Theme

SHADES = 12

_NAMES: dict[ColorBy, str] = {
    "grad": "Gradient RMS",
    "params": "Parameters",
    "saved": "Saved memory",
}


class Scale(NamedTuple):
    """One scale serves a whole graph, so that colours compare between its blocks."""

    measure: ColorBy
    name: str
    low: float
    high: float

    def shade(self, value: float) -> str:
        """As `shade` in measures.js."""
        if value in (0, math.inf):
            return "error" if value else "idle"
        span = math.log(self.high) - math.log(self.low)
        share = (math.log(value) - math.log(self.low)) / span if span else 0.5
        return f"shade{int(min(max(share, 0), 1) * (SHADES - 1) + 0.5)}"

    @property
    def ends(self) -> list[str]:
        return [value_text(value, self.measure) for value in (self.low, self.high)]


def scales_of(graph: Graph, spine: Panel) -> dict[ColorBy, Scale]:
    """A scale for each measure that the graph records."""
    scales = {}
    for name, words in _NAMES.items():
        values = list(_values(graph, name))
        if not values:
            continue
        if name != "grad":
            values += [
                end for box in spine.boxes() for end in measure(graph, box.nodes, name) or ()
            ]
        scales[name] = Scale(name, words, *spanning(values, name))
    return scales


def ramp(theme: Theme) -> list[str]:
    return [theme.shade(2**step, Range(1, 2 ** (SHADES - 1))) for step in range(SHADES)]


def _values(graph: Graph, name: ColorBy) -> Iterator[float]:
    if name == "grad":
        sizes = (node.grad.size for node in graph.nodes if node.grad)
        return (size for size in sizes if size is not None)
    if name == "saved":
        return filter(None, (node.saved_bytes for node in graph.nodes))
    return filter(None, (n.elements for n in graph.nodes if n.kind != "op" and n.is_parameter))
