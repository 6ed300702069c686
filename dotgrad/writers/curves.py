"""Where a cubic Bézier curve meets a rectangle, or another curve."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import combinations, groupby, pairwise, product

from dotgrad.writers.geometry import Curve, Point, Rectangle, Route, Size

# The greatest distance between two samples of a curve.
RESOLUTION = 3
_CHORDS = 4


def points_inside(curve: Curve, area: Rectangle) -> list[Point]:
    if not _may_touch(curve, area):
        return []
    return [point for _, point in _samples(curve) if area.holds(point)]


def parts_outside(curve: Curve, area: Rectangle) -> Iterator[Curve]:
    if not _may_touch(curve, area):
        yield curve
        return
    for is_inside, samples in groupby(_samples(curve), lambda sample: area.holds(sample[1])):
        times = [time for time, _ in samples]
        a, b = times[0], times[-1]
        if not is_inside and a < b:
            yield _part(curve, a, b)


def kept_within(curve: Curve, width: float) -> list[Curve]:
    """Graphviz widens a page for control points. Those of shorter parts lie close to the line."""
    if all(0 <= point.x <= width for point in curve):
        return [curve]
    return [_part(curve, step / _CHORDS, (step + 1) / _CHORDS) for step in range(_CHORDS)]


def beside(route: Route, text: Size, boxes: Iterable[Rectangle]) -> Point:
    """The centre for a text at the middle of an arrow: on its right, or above it if it is level.

    Where a box is in the way, it is on the other side.
    """
    curve = route.curves[len(route.curves) // 2]
    time = len(route.curves) % 2 / 2
    (x, y), ahead = (_at(curve, at, at, at) for at in (time, time + 0.1))
    slant = abs(ahead.x - x) / (abs(ahead.y - y) or 1e-9)
    dx, dy = (
        (0, -0.7 * text.height) if slant > 3 else ((text.width + slant * text.height) / 2 + 2, 0)
    )
    usual = Point(x + dx, y + dy)
    return Point(x - dx, y - dy) if any(box.grown(3).holds(usual) for box in boxes) else usual


def crossings(routes: Iterable[Route]) -> int:
    """How many pairs of arrows cross."""

    def side(a: Point, b: Point, c: Point) -> float:
        return (b.x - a.x) * (c.y - a.y) - (b.y - a.y) * (c.x - a.x)

    times = [step / _CHORDS for step in range(_CHORDS + 1)]
    lines = [
        list(pairwise(_at(curve, time, time, time) for curve in route.curves for time in times))
        for route in routes
    ]
    return sum(
        any(
            side(a, b, c) * side(a, b, d) < 0 > side(c, d, a) * side(c, d, b)
            for (a, b), (c, d) in product(one, other)
        )
        for one, other in combinations(lines, 2)
    )


def _samples(curve: Curve) -> Iterator[tuple[float, Point]]:
    # A cubic curve moves at most three times as fast as the longest side of its control polygon.
    steps = 1 + math.ceil(3 * max(math.dist(*side) for side in pairwise(curve)) / RESOLUTION)
    for step in range(steps + 1):
        time = step / steps
        yield time, _at(curve, time, time, time)


def _part(curve: Curve, a: float, b: float) -> Curve:
    return _at(curve, a, a, a), _at(curve, a, a, b), _at(curve, a, b, b), _at(curve, b, b, b)


def _at(curve: Curve, r: float, s: float, t: float) -> Point:
    """The curve's polar form. Three equal times give a point on it, and mixtures of two times give
    the control points of the part between them."""
    q, u, v = 1 - r, 1 - s, 1 - t
    k, m = q * u * v, r * u * v + q * s * v + q * u * t
    n, o = r * s * v + r * u * t + q * s * t, r * s * t
    a, b, c, d = curve
    return Point(k * a.x + m * b.x + n * c.x + o * d.x, k * a.y + m * b.y + n * c.y + o * d.y)


def _may_touch(curve: Curve, area: Rectangle) -> bool:
    xs, ys = [point.x for point in curve], [point.y for point in curve]
    is_level = min(ys) < area.bottom and max(ys) > area.top
    return is_level and min(xs) < area.right and max(xs) > area.left
