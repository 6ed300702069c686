"""The plots of a run: the loss, the learning rates, and each layer's gradients and updates."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from itertools import groupby
from operator import itemgetter
from statistics import median
from typing import Any, NamedTuple

from dotgrad.model.graph import Graph
from dotgrad.model.run import Point
from dotgrad.page.nodes import display_text

_MOST_TICKS = 6
_MOST_LINES = 12  # More layers get a heat map.
_COLUMNS = 128
_LOG_SPAN = 100  # Positive values that differ by more than this get a log scale.


class Line(NamedTuple):
    """Places are percentages, from the left and from the top.

    Attributes:
        number: Its place among all the plot's series.
        path: For SVG. It breaks where a value is off the scale.
        share: Its place among the lines that are drawn, from 0 to 100, which sets its colour.
    """

    number: int
    path: str
    share: int


class RunPlot(NamedTuple):
    """One plot of values over the steps of a run.

    Attributes:
        lines: With a heat map, only the series that reach lowest and highest.
        zeros: The places of the steps at which a series is 0 on a log scale; `infinite` likewise.
        data: What `js/run.js` needs.
    """

    title: str
    names: list[str]
    lines: list[Line]
    ticks: list[tuple[str, float]]
    steps: list[tuple[int, float]]
    zeros: list[float]
    infinite: list[float]
    data: dict[str, Any]


class Axis:
    """A vertical axis that holds some values, or on a log scale their exponents."""

    def __init__(self, values: Collection[float], is_log: bool) -> None:
        self.is_log = is_log
        self.ticks = _ticks(min(values, default=0), max(values, default=0), whole=is_log)

    def place(self, value: float) -> float:
        return round(100 * (self.ticks[-1] - value) / (self.ticks[-1] - self.ticks[0]), 1)

    def labels(self) -> list[tuple[str, float]]:
        texts = (f"1e{each:g}" if self.is_log else f"{each:.4g}" for each in self.ticks)
        return list(zip(texts, map(self.place, self.ticks), strict=True))


def run_plots(graph: Graph) -> Iterator[RunPlot]:
    if (run := graph.run) is None:
        return
    for title, table, is_by_layer in (
        ("Loss", run.losses, False),
        ("Learning rate", run.rates, False),
        ("Gradient RMS of each layer", run.gradients, True),
        ("Update size of each layer, relative to its weights", run.updates, True),
    ):
        classes = graph.classes if is_by_layer else {}
        series = {
            f"{name} ({classes[name]})" if name in classes else name: points
            for name, points in table.items()
            if points
        }
        if series:
            yield _plot(title, series, run.steps, is_by_layer=is_by_layer)


def step_place(step: float, steps: int) -> float:
    return round(100 * (step - 1) / max(steps - 1, 1), 2)


def _plot(
    title: str, series: Mapping[str, list[Point]], steps: int, *, is_by_layer: bool
) -> RunPlot:
    rows = [*series.values()]
    points = [point for row in rows for point in row]
    values = [value for _, value in points if value < math.inf] or [0]
    is_log = is_by_layer or 0 < min(values) * _LOG_SPAN < max(values)

    def is_drawn(point: Point) -> bool:
        return point.value < math.inf and (point.value > 0 or not is_log)

    def scaled(point: Point) -> float:
        return math.log10(point.value) if is_log else min(max(point.value, -1e300), 1e300)

    def spelled(point: Point) -> str:
        return f"{step_place(point.step, steps):g},{axis.place(scaled(point)):g}"

    def path(row: list[Point]) -> str:
        """`h0` makes a dot of a lone point."""
        parts = (" ".join(map(spelled, part)) for drawn, part in groupby(row, is_drawn) if drawn)
        return "".join(f"M{part}h0" for part in parts)

    axis = Axis([scaled(point) for point in points if is_drawn(point)], is_log)
    drawn = [*range(len(rows))]
    if has_map := is_by_layer and len(rows) > _MOST_LINES:
        sizes = [(one.value, at) for at in drawn for one in rows[at] if is_drawn(one)] or [(0, 0)]
        drawn = sorted({pick(sizes, key=itemgetter(0))[1] for pick in (min, max)})
    shares = [100 * place // max(len(drawn) - 1, 1) for place in range(len(drawn))]
    stored = [_columns(row, steps) for row in rows] if has_map else rows
    numbers = [int(step) for step in _ticks(1, steps, whole=True) if 1 < step <= steps]
    return RunPlot(
        title,
        [*series],
        [Line(at, path(rows[at]), share) for at, share in zip(drawn, shares, strict=True)],
        axis.labels() if any(map(is_drawn, points)) else [],
        [(step, step_place(step, steps)) for step in (1, *numbers)],
        sorted({round(step_place(step, steps)) for step, value in points if is_log and value <= 0}),
        sorted({round(step_place(step, steps)) for step, value in points if value == math.inf}),
        {
            "names": [*map(display_text, series)],
            "steps": [[step for step, _ in row] for row in stored],
            "values": [[value if value < math.inf else None for _, value in row] for row in stored],
            "last": steps,
            "range": [axis.ticks[0], axis.ticks[-1]],
            "isLog": is_log,
            "isByLayer": is_by_layer,
            "hasMap": has_map,
        },
    )


def _columns(row: list[Point], steps: int) -> list[Point]:
    """One point for each column of a heat map: the one that is least usual for this layer.

    >>> _columns([Point(1, 1.234), Point(9_000, 1), Point(9_001, 1e-13), Point(9_002, 2)], 12_800)
    [Point(step=51, value=1.2), Point(step=8951, value=1.0), Point(step=9051, value=1e-13)]
    """
    width = -(-steps // _COLUMNS) or 1
    usual = median([math.log(one.value) for one in row if 0 < one.value < math.inf] or [0])
    found = []
    for column, points in groupby(row, lambda point: (point.step - 1) // width):
        values = (value for _, value in points)
        odd = max(values, key=lambda value: abs(math.log(value) - usual) if value > 0 else math.inf)
        found.append(Point(min(column * width + width // 2 + 1, steps), float(f"{odd:.2g}")))
    return found


def _ticks(low: float, high: float, *, whole: bool) -> list[float]:
    """Round numbers that enclose the range.

    >>> _ticks(1, 137, whole=True), _ticks(-3.2, -3.1, whole=True)
    ([0, 50, 100, 150], [-4, -3])
    """
    if low == high and not whole:
        low, high = min(low, 0), max(high, 0) or (0 if low else 1)
    least_gap = max((high - low) / (_MOST_TICKS - 1), 1 if whole else abs(high) * 1e-3, 1e-300)
    power = 10 ** math.floor(math.log10(least_gap))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least_gap)
    first = math.floor(low / gap)
    return [gap * each for each in range(first, max(math.ceil(high / gap), first + 1) + 1)]
