"""Keeps edges out of the titles of frames. Graphviz routes edges around boxes only.

          |                         |
    +-----|-----+     +-------------|-----+
    | attention |     | attention   |     |
    |   [box]   |     |           [box]   |

A title that an edge crosses moves left, and its frame grows with it. If something is in the way,
it moves right. If no place is free, the edges that cross it get a gap, as if they ran behind it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable

from dotgrad.view.parts import Arrow, Box, Frame, Panel
from dotgrad.writers.curves import RESOLUTION, parts_outside, points_inside
from dotgrad.writers.dot_emitter import Emitter
from dotgrad.writers.geometry import FRAME_MARGIN, Layout, Rectangle

# The least distance from a title to an edge. No curve can slip through between two samples.
_CLEARANCE = RESOLUTION


def with_clear_titles(layout: Layout, emitter: Emitter) -> Layout:
    """For an emitter of one panel. `layout` itself if no edge crosses a title."""
    fitter = _Fitter(layout, emitter)
    framed = [frame for panel in emitter.panels for frame in panel.frames() if frame.title]
    if not any(fitter.crossings(layout.titles[frame]) for frame in framed):
        return layout
    area = fitter.fit(emitter.panels[0], -math.inf)
    return fitter.layout.moved(-area.left, 0)._replace(size=layout.size._replace(width=area.width))


class _Fitter:
    """Changes a copy of a layout, and only from side to side."""

    def __init__(self, layout: Layout, emitter: Emitter) -> None:
        frames, titles, routes = dict(layout.frames), dict(layout.titles), dict(layout.routes)
        self.layout = layout._replace(frames=frames, titles=titles, routes=routes)
        self.bounds = {arrow: route.bounds() for arrow, route in routes.items()}
        self.incoming: defaultdict[Box, list[Arrow]] = defaultdict(list)
        for arrow in routes:
            self.incoming[arrow.target].append(arrow)
        self.sizes = emitter.sizes

    def crossings(self, area: Rectangle) -> dict[Arrow, list[float]]:
        """The arrows that come too near an area, and how far to the right they do."""
        area = area.grown(_CLEARANCE)
        found = {
            arrow: self._inside(arrow, area)
            for arrow in self.bounds
            if self.bounds[arrow].top < area.bottom and self.bounds[arrow].bottom > area.top
        }
        return {arrow: xs for arrow, xs in found.items() if xs}

    def _inside(self, arrow: Arrow, area: Rectangle) -> list[float]:
        """Where its line or its text lies in an area, as distances from the left."""
        route = self.layout.routes[arrow]
        xs = [x for curve in route.curves for x, _ in points_inside(curve, area)]
        text = route.text and Rectangle.around(route.text, self.sizes[arrow])
        if text and text.top < area.bottom and text.bottom > area.top:
            xs += range(int(max(text.left, area.left)), int(min(text.right, area.right)))
        return xs

    def fit(self, frame: Frame, limit: float) -> Rectangle:
        """Make a frame as wide as its contents and title need, but start no farther left than
        `limit`. Returns its area, also where it is not drawn."""
        layout = self.layout
        margin = FRAME_MARGIN if frame in layout.frames else 0
        before = {part: self._area(part) for part in frame.contents}
        areas = [
            self.fit(part, _limit(before[part], before.values(), limit + margin))
            if isinstance(part, Frame)
            else before[part]
            for part in frame.contents
        ]
        areas += self._inner_arrows(frame)
        old = self._area(frame)
        left = min((each.left - margin for each in areas), default=old.left)
        right = max((each.right + margin for each in areas), default=old.left)
        if frame in layout.titles:
            title = layout.titles[frame]._replace(left=max(left, limit) + FRAME_MARGIN)
            title = title._replace(left=min(title.left, old.right - FRAME_MARGIN - title.width))
            if frame.title and not isinstance(frame, Panel):  # No edge enters a panel.
                title = self._cleared(title, limit + FRAME_MARGIN, old.right - FRAME_MARGIN)
            layout.titles[frame] = title
            left, right = (
                min(left, title.left - FRAME_MARGIN),
                max(right, title.right + FRAME_MARGIN),
            )
        area = old._replace(left=left, width=right - left)
        if frame in layout.frames:
            layout.frames[frame] = area
        return area

    def _area(self, part: Box | Frame) -> Rectangle:
        if isinstance(part, Box):
            return self.layout.boxes[part]
        return self.layout.frames.get(part, Rectangle(0, 0, *self.layout.size))

    def _inner_arrows(self, frame: Frame) -> list[Rectangle]:
        """The areas of the arrows that have both ends in a frame, and of their text."""
        inside, areas = set(frame.boxes()), []
        for arrow in [each for box in inside for each in self.incoming[box]]:
            if arrow.source in inside:
                text = self.layout.routes[arrow].text
                areas.append(self.bounds[arrow])
                areas += [Rectangle.around(text, self.sizes[arrow])] if text else []
        return areas

    def _cleared(self, title: Rectangle, least: float, most: float) -> Rectangle:
        least = min(max(least, title.left - title.width), title.left)
        crossings = self.crossings(title._replace(left=least, width=most - least))

        def crossing(place: Rectangle) -> list[Arrow]:
            left, right = place.left - _CLEARANCE, place.right + _CLEARANCE
            return [arrow for arrow, xs in crossings.items() if any(left < x < right for x in xs)]

        leftward = range(0, int(least - title.left) - 1, -_CLEARANCE)
        rightward = range(0, int(most - title.right) + 1, _CLEARANCE)
        title = min(map(title.shifted, [*leftward, *rightward]), key=lambda at: len(crossing(at)))
        for arrow in crossing(title):
            route, area = self.layout.routes[arrow], title.grown(_CLEARANCE)
            curves = [part for curve in route.curves for part in parts_outside(curve, area)]
            self.layout.routes[arrow] = route._replace(curves=curves or route.curves)
        return title


def _limit(area: Rectangle, siblings: Iterable[Rectangle], outer: float) -> float:
    """How far left an area can grow without touching a sibling."""
    beside = [each for each in siblings if each.top < area.bottom and each.bottom > area.top]
    walls = [each.right + FRAME_MARGIN for each in beside if each.centre.x < area.centre.x]
    return min(max([outer, *walls]), area.left)
