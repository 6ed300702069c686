"""Keeps edges out of the titles of frames. Graphviz routes edges around boxes only.

      |                         |
    +-|-------------+         +-|-------------+
    | attention     |         | |   attention |
    | [box]         |         | [box]         |

A title that an edge crosses moves to the right. If no place in its frame is free, the edges that
cross it get a gap, as if they ran behind it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from dotgrad.writers.geometry import FRAME_MARGIN, Curve, Layout, Rectangle, part_of, point_at

# The least distance from a title to an edge, and the greatest between two samples of an edge.
_CLEARANCE = 3


def clear_titles(layout: Layout, texts: Sequence[Rectangle]) -> list[int]:
    """Move the titles of `layout` clear of its routes and of some `texts`, or else cut the routes.

    Returns the numbers of the titles that found no free place.
    """
    routes, crowded = layout.routes, []
    bounds = [route.bounds() for route in routes]
    for number, (frame, title) in enumerate(zip(layout.frames, layout.titles, strict=True)):
        band = title._replace(left=frame.left, width=frame.width).grown(_CLEARANCE)
        near = {
            at: [point for curve in routes[at].curves for _, point in _samples(curve, band)]
            for at, area in enumerate(bounds)
            if area.meets(band)
        }
        shifts = range(0, max(int(frame.right - FRAME_MARGIN - title.right), 0) + 1, _CLEARANCE)
        near_texts, obstacles = [*filter(band.meets, texts)], {}
        for place in (title._replace(left=title.left + shift) for shift in shifts):
            area = place.grown(_CLEARANCE)
            crossing = [at for at, points in near.items() if any(map(area.holds, points))]
            obstacles[place] = len(crossing) + sum(map(area.meets, near_texts)), crossing
            if not obstacles[place][0]:
                break
        title = layout.titles[number] = min(obstacles, key=lambda place: obstacles[place][0])
        crowded += [number] if obstacles[title][0] else []
        for at in obstacles[title][1]:
            area, curves = title.grown(_CLEARANCE), routes[at].curves
            kept = [part for curve in curves for part in _parts_outside(curve, area)]
            # The last point stays in any case, since the arrow's head starts there.
            routes[at] = routes[at]._replace(curves=[*kept, [curves[-1][-1]] * 4])
    return crowded


def _samples(curve: Curve, area: Rectangle) -> list[tuple[float, complex]]:
    """Times and points along a curve; none if it stays away from `area`."""
    if not area.meets(Rectangle.enclosing(curve)):
        return []
    # A cubic curve moves at most three times as fast as the longest side of its control polygon.
    steps = 2 + int(3 * max(abs(b - a) for a, b in pairwise(curve)) / _CLEARANCE)
    return [(step / steps, point_at(curve, step / steps)) for step in range(steps + 1)]


def _parts_outside(curve: Curve, area: Rectangle) -> Iterator[Curve]:
    samples = _samples(curve, area)
    if not samples:
        yield curve
    for is_inside, stretch in groupby(samples, lambda sample: area.holds(sample[1])):
        start, *later = (time for time, _ in stretch)
        if later and not is_inside:
            yield part_of(curve, start, later[-1])
