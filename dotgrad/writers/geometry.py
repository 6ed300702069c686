"""Where the parts of a picture are. Lengths are in points, and the origin is top left.

A point is a complex number, `x + y * 1j`, so that points can be added and scaled.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import combinations, pairwise, product
from typing import NamedTuple

# Between neighbours in a rank, between ranks, from a frame to what it holds, and between panels.
BOX_GAP, RANK_GAP, FRAME_MARGIN, PANEL_GAP = 14, 15, 8, 12
POINTS_PER_INCH = 72
# The times that cut a curve into pieces which are nearly straight.
QUARTERS = (0, 0.25, 0.5, 0.75, 1)

# The four control points of a cubic Bézier curve.
Curve = Sequence[complex]


def flows_vertically(rankdir: str) -> bool:
    return rankdir in ("TB", "BT")


class Size(NamedTuple):
    width: float
    height: float

    def turned(self, rankdir: str) -> Size:
        """Swap the sides if data flows sideways, so that `height` is along the flow."""
        return self if flows_vertically(rankdir) else Size(self.height, self.width)


class Rectangle(NamedTuple):
    left: float
    top: float
    width: float
    height: float

    @classmethod
    def around(cls, centre: complex, size: Size) -> Rectangle:
        return cls(centre.real - size.width / 2, centre.imag - size.height / 2, *size)

    @classmethod
    def enclosing(cls, points: Sequence[complex]) -> Rectangle:
        xs, ys = [each.real for each in points], [each.imag for each in points]
        return cls(min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys))

    @property
    def right(self) -> float:
        return self.left + self.width

    @property
    def bottom(self) -> float:
        return self.top + self.height

    @property
    def centre(self) -> complex:
        return complex(self.left + self.width / 2, self.top + self.height / 2)

    def holds(self, point: complex) -> bool:
        return self.top < point.imag < self.bottom and self.left < point.real < self.right

    def meets(self, other: Rectangle) -> bool:
        is_level = self.top < other.bottom and other.top < self.bottom
        return is_level and self.left < other.right and other.left < self.right

    def grown(self, by: float) -> Rectangle:
        return Rectangle(self.left - by, self.top - by, self.width + 2 * by, self.height + 2 * by)


class Route(NamedTuple):
    """An arrow's line, the tip of its head, and the centre of its text.

    Each curve starts where the one before it ends, unless the line has a gap there.
    """

    curves: list[Curve]
    tip: complex
    text: complex | None = None

    def strokes(self, has_head: bool = True) -> list[list[complex]]:
        """The control points of each unbroken part. Without a head, the line goes on to the tip."""
        strokes: list[list[complex]] = []
        for start, *rest in self.curves:
            if not strokes or strokes[-1][-1] != start:
                strokes.append([start])
            strokes[-1] += rest
        strokes[-1] += [] if has_head else [self.tip] * 3
        return strokes

    def bounds(self) -> Rectangle:
        return Rectangle.enclosing([point for curve in self.curves for point in curve])


class Layout(NamedTuple):
    """The places of a panel's parts, in the panel's order, so that like panels can share them.

    `frames` and `titles` start with the panel's own, if it has a title.
    """

    size: Size
    boxes: list[Rectangle]
    frames: list[Rectangle]
    titles: list[Rectangle]
    routes: list[Route]
    is_plain: bool = False


def point_at(curve: Curve, time: float) -> complex:
    (a, b, c, d), rest = curve, 1 - time
    return rest**3 * a + 3 * rest * time * (rest * b + time * c) + time**3 * d


def part_of(curve: Curve, start: float, stop: float) -> Curve:
    """The curve between two times, by de Casteljau's algorithm."""

    def reduced(times: list[float]) -> complex:
        points = curve
        for time in times:
            points = [a + (b - a) * time for a, b in pairwise(points)]
        return points[0]

    return [reduced([start] * (3 - count) + [stop] * count) for count in range(4)]


def crossings(routes: Iterable[Route]) -> int:
    """How many pairs of arrows cross."""

    def straddles(a: complex, b: complex, c: complex, d: complex) -> bool:
        """Whether c and d lie on opposite sides of the line through a and b."""
        direction = (b - a).conjugate()
        return (direction * (c - a)).imag * (direction * (d - a)).imag < 0

    lines = [[point_at(curve, at) for curve in each.curves for at in QUARTERS] for each in routes]
    bounded = [(line, Rectangle.enclosing(line)) for line in lines]
    return sum(
        any(straddles(*a, *b) and straddles(*b, *a) for a, b in product(*map(pairwise, (one, two))))
        for (one, area), (two, other_area) in combinations(bounded, 2)
        if area.meets(other_area)
    )
