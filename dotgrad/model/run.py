"""What `watch` keeps of a training run. Its size does not depend on the run's length."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dotgrad.model.findings import Finding, Skip

_MOST_BUCKETS = 128


class Point(NamedTuple):
    """`value` is infinity wherever it was not finite."""

    step: int
    value: float


class Series:
    """Values over steps. Neighbouring steps share a bucket, which keeps its least and greatest.

    >>> series = Series((step, 9 if step == 70_001 else 1) for step in range(1, 100_001))
    >>> len(series.points) < 260, max(series.points, key=lambda point: point.value)
    (True, Point(step=70001, value=9))
    """

    def __init__(self, points: Iterable[tuple[int, float]] = ()) -> None:
        self._buckets: dict[int, tuple[Point, Point]] = {}
        self._width = 1
        for step, value in points:
            self.add(step, value)

    def add(self, step: int, value: float) -> None:
        self._put(Point(step, value if math.isfinite(value) else math.inf))
        while len(self._buckets) > _MOST_BUCKETS:
            points, self._buckets = self.points, {}
            self._width *= 2
            for point in points:
                self._put(point)

    @property
    def points(self) -> list[Point]:
        return sorted({point for pair in self._buckets.values() for point in pair})

    def _put(self, point: Point) -> None:
        key = (point.step - 1) // self._width
        least, most = self._buckets.get(key, (point, point))
        self._buckets[key] = (
            point if point.value < least.value else least,
            point if point.value > most.value else most,
        )


@dataclass
class Run:
    """The history that belongs to a graph, which is that of one of the run's steps.

    Attributes:
        steps: How many backward calls were seen.
        shown_step: The one that the graph shows.
        ending: How the run ended, to follow "The run"; None if it reached its end.
        losses: By the line that calls backward.
        gradients: The RMS of `.grad` after each step, by layer.
        ignored: How many findings were left out on request.
    """

    steps: int = 0
    shown_step: int = 0
    ending: str | None = None
    losses: dict[str, list[Point]] = field(default_factory=dict)
    gradients: dict[str, list[Point]] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    ignored: int = 0


class Symptom(NamedTuple):
    """What `watch` saw across steps, before `check` has put it into words.

    Attributes:
        cause: A key of the table in `transforms/check/training.py`.
        places: The parameters, modules or variables concerned.
        details: What that table's sentence needs.
    """

    cause: str
    step: int
    places: tuple[str, ...]
    source: str | None = None
    details: Mapping[str, object] = {}
