"""What `watch` keeps of a training run. Its size does not depend on the run's length."""

from __future__ import annotations

import math
from collections.abc import Iterable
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
    (True, Point(step=70001, value=9.0))
    """

    def __init__(self, points: Iterable[tuple[int, float]] = ()) -> None:
        self._buckets: dict[int, list[float]] = {}  # The step and the value of each of the two.
        self._width = 1
        for step, value in points:
            self.add(step, value)

    def add(self, step: int, value: float) -> None:
        """This runs for each layer in each step."""
        value = value if math.isfinite(value) else math.inf
        bucket = self._buckets.get(key := (step - 1) // self._width)
        if bucket is None:
            self._buckets[key] = [step, value, step, value]
            if len(self._buckets) > _MOST_BUCKETS:
                points, self._buckets = self.points, {}
                self._width *= 2
                for point in points:
                    self.add(*point)
        elif value < bucket[1]:
            bucket[:2] = step, value
        elif value > bucket[3]:
            bucket[2:] = step, value

    @property
    def points(self) -> list[Point]:
        ends = (end for bucket in self._buckets.values() for end in (bucket[:2], bucket[2:]))
        return sorted({Point(int(step), float(f"{value:.4g}")) for step, value in ends})


@dataclass
class Run:
    """The history that belongs to a graph, which is that of one of the run's steps.

    Attributes:
        steps: How many backward calls were seen.
        shown_step: The one that the graph shows.
        ending: How the run ended, to follow "The run"; None if it reached its end.
        losses: By the line that calls backward.
        gradients: The RMS of `.grad` after each step, by layer.
        ignored: How many findings were left out on request, by the patterns `ignoring`.
        script: The name of the file or module that was run.
        error: The exception that ended it, which `error_source` raised.
        updates: By layer, the size of an update relative to that of the weights.
        rates: The learning rate, by parameter group.
        checked: The rules that did run, each group with the steps that it saw as its reason.
    """

    steps: int = 0
    shown_step: int = 0
    ending: str | None = None
    losses: dict[str, list[Point]] = field(default_factory=dict)
    gradients: dict[str, list[Point]] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    ignored: int = 0
    ignoring: tuple[str, ...] = ()
    script: str | None = None
    error: str | None = None
    error_source: str | None = None
    updates: dict[str, list[Point]] = field(default_factory=dict)
    rates: dict[str, list[Point]] = field(default_factory=dict)
    checked: list[Skip] = field(default_factory=list)

    @property
    def is_thinned(self) -> bool:
        """Whether it has more steps than a `Series` keeps."""
        return self.steps > 2 * _MOST_BUCKETS
