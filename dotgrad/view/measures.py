"""The scale that turns a box's measure into a colour."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from dotgrad.base.errors import DotgradError
from dotgrad.model.graph import Graph
from dotgrad.model.measures import MEASURES, Measure, MeasureName, Range

SHADES = 12
# The smallest values, up to this share of a total, get one shade and do not stretch the scale.
_NEGLIGIBLE = 0.005


class Shading(NamedTuple):
    """The fills for a box's least and greatest value, and those values as text."""

    low: str
    high: str
    text: str


class Scale(NamedTuple):
    """A log scale of a few shades. It depends on the graph alone, so a value has the same colour
    in every picture and report of that graph, whatever is open."""

    measure: Measure
    low: float
    high: float
    graph: Graph
    values: Mapping[int, float]

    def of(self, nodes: Sequence[int], is_op: bool) -> Range | None:
        """The value of a box. If the measure has no total, a layer shows that of its result."""
        own = nodes[:1] if is_op and not self.measure.adds_up else set(nodes)
        return self.measure.over(self.graph, self.values, own)

    def shade(self, value: float) -> str:
        """The name of a theme's fill. Zero and infinity have fills of their own."""
        if value in (0, math.inf):
            return "error" if value else "idle"
        span = math.log(self.high) - math.log(self.low)
        share = (math.log(value) - math.log(self.low)) / span if span else 0.5
        return f"shade{round(min(max(share, 0), 1) * (SHADES - 1))}"

    def shading(self, ends: Range | None) -> Shading | None:
        return ends and Shading(self.shade(ends[0]), self.shade(ends[1]), self.measure.text(ends))

    @property
    def ends(self) -> list[str]:
        return [self.measure.number_text(value) for value in (self.low, self.high)]


def scale_of(graph: Graph, name: MeasureName) -> Scale | None:
    """A scale that holds the value of any box. None if the graph does not record the measure."""
    measure = MEASURES[name]
    values = measure.of_graph(graph)
    if not values:
        return None
    ordinary = [value for value in values.values() if 0 < value < math.inf] or [1.0]
    high = sum(ordinary) if measure.adds_up else max(ordinary)
    low = min(ordinary)
    if measure.adds_up:
        ordinary.sort()
        low = ordinary[bisect_left(list(accumulate(ordinary)), _NEGLIGIBLE * high)]
    return Scale(measure, min(low, high / measure.least_span or high), high, graph, values)


def not_recorded(name: MeasureName) -> DotgradError:
    return DotgradError(f"cannot colour by {MEASURES[name].noun}: {MEASURES[name].missing}")
