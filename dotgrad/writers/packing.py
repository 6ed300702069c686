"""Arranges a view's panels and legend so that the picture's longer side is short.

    spine  | body A | body B
    legend | body C

A body only goes under the spine if the picture would not fit a page otherwise.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, product
from operator import itemgetter

from dotgrad.view.parts import Panel
from dotgrad.writers.geometry import PANEL_GAP, Rectangle, Size

# A page's side is 1,200 points, less its margins.
_PAGE = 1176
_MOST_CROSSINGS = 3
# The legend is written after the panels are chosen, so a large one is assumed.
_LEGEND_ROOM = Size(440, 125)
_MOST_TRIES = 24


def page_share(sizes: Sequence[Size], crossings: int = 0) -> float:
    """How much of a page's side some panels take. Too many crossings count as too large."""
    # In an order that `arranged` also tries, whichever order the panels end up in.
    spine, *bodies = sizes
    share = max(extent(arranged([spine, *sorted(bodies, reverse=True), _LEGEND_ROOM]))) / _PAGE
    excess = crossings - _MOST_CROSSINGS
    return max(share, 1) + excess * 1e-6 if excess > 0 else share


def extent(areas: Sequence[Rectangle]) -> Size:
    return Size(max(area.right for area in areas), max(area.bottom for area in areas))


def arranged(sizes: Sequence[Size]) -> list[Rectangle]:
    """A place for each size. The first is the spine's, top left, and the last the legend's."""
    given, legend = tuple(range(len(sizes) - 1)), len(sizes) - 1
    by_width = 0, *sorted(given[1:], key=sizes.__getitem__, reverse=True)
    by_height = 0, *sorted(by_width[1:], key=lambda at: -sizes[at].height)
    # A wider body only fits under the spine if the spine leaves room for it.
    spines = {sizes[0], Size(max(size.width for size in sizes[:-1]), sizes[0].height)}
    found = []
    for order, spine in product({given, by_height, by_width}, spines):
        ordered = [spine, *[sizes[at] for at in (*order[1:], legend)]]
        sums = list(accumulate(size.width + PANEL_GAP for size in ordered[:-1]))
        for limit in {_PAGE, *sums[:: math.ceil(len(sums) / _MOST_TRIES)], sums[-1]}:
            placed = _filled(ordered, limit)
            areas = [area for _, area in sorted(zip((*order, legend), placed, strict=True))]
            width, height = extent(areas)
            is_under_spine = any(area.left < areas[0].right for area in areas[1:-1])
            tidiness = is_under_spine, order != given, max(width, height) ** 2 + width * height
            found.append((max(width, height, _PAGE), tidiness, areas))
    return min(found)[-1]


def _filled(sizes: list[Size], width: float) -> list[Rectangle]:
    """Put each size as high up as there is room within `width`, and then as far left."""
    areas: list[Rectangle] = []
    for at, size in enumerate(sizes, 1):
        # The legend belongs at the bottom.
        highest = max(extent(areas).height - size.height, 0) if at == len(sizes) else 0
        places = []
        taken = sorted((area.top, area.bottom, area.left, area.right) for area in areas)
        for left in {0, *[area.right + PANEL_GAP for area in areas]}:
            top, right = highest, left + size.width
            if left and right > width:
                continue
            for upper, lower, start, stop in taken:
                # Each has a margin, so two may touch.
                if left <= stop and start < right - 1 and upper < top + size.height + PANEL_GAP:
                    top = max(top, lower + PANEL_GAP)
            places.append((top, left))
        top, left = min(places)
        areas.append(Rectangle(left, top, *size))
    return areas


def columns_of(sizes: dict[Panel, Size]) -> list[list[Panel]]:
    """For a DOT file, which holds no places: the spine, and the bodies in columns beside it."""
    spine, *bodies = sizes

    def filled(height: float, under_spine: bool) -> tuple[float, list[list[Panel]]]:
        """The longer side, and the columns, if each body goes in the first that has room."""
        columns, used = [[spine]], [sizes[spine].height]
        for panel in bodies:
            # Only an edge can stack two panels, and an empty one has no box for that.
            room = height - sizes[panel].height if panel.path else -1
            at = next((at for at in range(not under_spine, len(used)) if used[at] <= room), -1)
            if at < 0:
                columns, used = [*columns, []], [*used, 0]
            columns[at].append(panel)
            used[at] += sizes[panel].height if panel.path else height
        return max(*used, sum(max(sizes[it].width for it in each) for each in columns)), columns

    tallest = max(size.height for size in sizes.values())
    heights = [tallest * 1.15**step for step in range(_MOST_TRIES)]
    beside = min((filled(height, False) for height in heights), key=itemgetter(0))
    under = min((filled(height, True) for height in heights), key=itemgetter(0))
    return (beside if beside[0] <= max(_PAGE, under[0]) else under)[1]
