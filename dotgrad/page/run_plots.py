"""The loss and each layer's gradient over the steps of a run."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from dotgrad.model.findings import Finding
from dotgrad.model.run import Point, Run

_MOST_TICKS = 6
_LOG_SPAN = 100  # Positive values that differ by more than this get a log scale.


class Line(NamedTuple):
    """Places are percentages, from the left and from the top.

    Attributes:
        path: For SVG. It breaks where a value is off the scale.
        share: Its place among the plot's lines, from 0 to 100, which sets its colour.
    """

    name: str
    path: str
    share: int


class Mark(NamedTuple):
    x: float
    finding: Finding


class RunPlot(NamedTuple):
    """`zeros` and `infinite` are the places of the steps at which some line is off the scale."""

    title: str
    is_log: bool
    lines: list[Line]
    ticks: list[tuple[str, float]]
    steps: list[tuple[int, float]]
    zeros: list[float]
    infinite: list[float]
    marks: list[Mark]


def run_plots(run: Run | None, findings: Sequence[Finding]) -> Iterator[RunPlot]:
    if run is not None:
        if any(run.losses.values()):
            yield _plot("Loss", run.losses, run.steps, findings, is_size=False)
        if any(run.gradients.values()):
            yield _plot("Gradient RMS of each layer", run.gradients, run.steps, findings)


def _plot(
    title: str,
    series: Mapping[str, list[Point]],
    steps: int,
    findings: Sequence[Finding],
    *,
    is_size: bool = True,
) -> RunPlot:
    points = [point for each in series.values() for point in each]
    values = [value for _, value in points if value < math.inf] or [0]
    is_log = is_size or 0 < min(values) * _LOG_SPAN < max(values)

    def is_drawn(point: Point) -> bool:
        return point.value < math.inf and (point.value > 0 or not is_log)

    def scaled(point: Point) -> float:
        return math.log10(point.value) if is_log else min(max(point.value, -1e300), 1e300)

    def x(step: float) -> float:
        return round(100 * (step - 1) / max(steps - 1, 1), 2)

    def y(height: float) -> float:
        return round(100 * (ticks[-1] - height) / (ticks[-1] - ticks[0]), 1)

    heights = [scaled(point) for point in points if is_drawn(point)] or [0]
    ticks = _ticks(min(heights), max(heights), whole=is_log)
    lines = []
    for at, (name, each) in enumerate(series.items()):
        parts = (part for drawn, part in groupby(each, is_drawn) if drawn)
        # `h0` makes a dot of a lone point.
        path = "".join(
            "M" + " ".join(f"{x(point.step):g},{y(scaled(point)):g}" for point in part) + "h0"
            for part in parts
        )
        lines.append(Line(name, path, 100 * at // max(len(series) - 1, 1)))
    numbers = [int(step) for step in _ticks(1, steps, whole=True) if 1 < step <= steps]
    return RunPlot(
        title,
        is_log,
        lines,
        [(f"1e{each:g}" if is_log else f"{each:.4g}", y(each)) for each in ticks],
        [(step, x(step)) for step in (1, *numbers)],
        sorted({round(x(step)) for step, value in points if is_log and value <= 0}),
        sorted({round(x(step)) for step, value in points if value == math.inf}),
        [Mark(x(each.step), each) for each in findings if each.step],
    )


def _ticks(low: float, high: float, *, whole: bool) -> list[float]:
    """Round numbers that enclose the range.

    >>> _ticks(1, 137, whole=True), _ticks(-3.2, -3.1, whole=True)
    ([0, 50, 100, 150], [-4, -3])
    """
    least_gap = max((high - low) / (_MOST_TICKS - 1), 1 if whole else abs(high) * 1e-3, 1e-300)
    power = 10 ** math.floor(math.log10(least_gap))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least_gap)
    first = math.floor(low / gap)
    return [gap * each for each in range(first, max(math.ceil(high / gap), first + 1) + 1)]
