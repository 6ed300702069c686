"""Arranges a view's panels and legend so that the picture's longer side is short.

    spine  | body A | body B
    legend | body C

Bodies go under the spine only to make a page.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from dotgrad.view.parts import Panel
from dotgrad.writers.geometry import PANEL_GAP, Rectangle, Size
from dotgrad.writers.labels import sizes_in
from dotgrad.writers.ranks import expected_size

# A page's side is 1,200 points, less its margins.
PAGE = 1176
MOST_CROSSINGS = 3
LEGEND, _USUAL_LEGEND = "legend", Size(400, 100)
_MOST_TRIES = 24


class Measured(NamedTuple):
    """What the layout of a panel turned out to be."""

    size: Size
    crossings: int = 0


def key_of(panel: Panel) -> Hashable:
    """The same for a panel and its like in a later view of the same figure."""
    return tuple((box.title, *box.details) for box in panel.boxes())


def page_share(panels: list[Panel], rankdir: str, known: Mapping[Hashable, Measured]) -> float:
    """How much of a page's side some panels take. Too many crossings count as too large."""
    each = [
        known.get(key_of(panel)) or Measured(expected_size(panel, sizes_in([panel]), rankdir))
        for panel in panels
    ]
    legend = known[LEGEND].size if LEGEND in known else _USUAL_LEGEND
    # In an order that `packed` also tries, whichever order the panels end up in.
    spine, *bodies = (size for size, _ in each)
    share = max(extent(packed([spine, *sorted(bodies, reverse=True), legend]))) / PAGE
    excess = sum(crossings for _, crossings in each) - MOST_CROSSINGS
    return max(share, 1) + excess * 1e-6 if excess > 0 else share


def extent(areas: Sequence[Rectangle]) -> Size:
    return Size(max(area.right for area in areas), max(area.bottom for area in areas))


def packed(sizes: Sequence[Size]) -> list[Rectangle]:
    """A place for each size. The first is the spine's, top left, and the last the legend's."""
    *panels, legend = range(len(sizes))
    by_width = [0, *sorted(panels[1:], key=sizes.__getitem__, reverse=True)]
    by_height = [0, *sorted(by_width[1:], key=lambda at: -sizes[at].height)]
    found = []
    for order in (panels, by_height, by_width):
        sums = list(accumulate(sizes[at].width + PANEL_GAP for at in order))
        for limit in (PAGE, *sums[:: math.ceil(len(sums) / _MOST_TRIES)], sums[-1]):
            placed = _filled([sizes[at] for at in (*order, legend)], limit)
            areas = [area for _, area in sorted(zip((*order, legend), placed, strict=True))]
            width, height = extent(areas)
            is_under_spine = any(area.left < areas[0].right for area in areas[1:-1])
            tidiness = is_under_spine, order != panels, max(width, height) ** 2 + width * height
            found.append((max(width, height, PAGE), tidiness, areas))
    return min(found)[-1]


def _filled(sizes: list[Size], width: float) -> list[Rectangle]:
    """Each size as high up as there is room within `width`, and then as far left."""
    areas: list[Rectangle] = []
    for at, size in enumerate(sizes, 1):
        # A legend belongs at the bottom.
        highest = max(extent(areas).height - size.height, 0) if at == len(sizes) else 0
        places, downward = [], sorted(areas, key=lambda area: area.top)
        for left in {0, *[area.right + PANEL_GAP for area in areas]}:
            top, right = highest, left + size.width
            for area in downward:
                is_above = top + size.height + PANEL_GAP <= area.top
                # Each has a margin, so two may touch.
                if left <= area.right and area.left < right - 1 and not is_above:
                    top = max(top, area.bottom + PANEL_GAP)
            if not left or right <= width:
                places.append((top, left))
        top, left = min(places)
        areas.append(Rectangle(left, top, *size))
    return areas


def columns_of(panels: Sequence[Panel], rankdir: str) -> list[list[Panel]]:
    """For a DOT file, which holds no places: the spine, and the bodies in columns beside it."""
    sizes = sizes_in(panels)
    room = {panel: expected_size(panel, sizes, rankdir).turned(rankdir) for panel in panels}

    def filled(limit: float, under_spine: bool) -> list[list[Panel]]:
        columns, free = [[panels[0]]], [(limit - room[panels[0]].height) * under_spine]
        for panel in panels[1:]:
            needed = room[panel].height if panel.path else limit  # No edge stacks an empty one.
            at = next((at for at, left in enumerate(free) if needed <= left), len(free))
            if at == len(free):
                columns.append([])
                free.append(limit)
            columns[at].append(panel)
            free[at] -= needed
        return columns

    def longer_side(columns: list[list[Panel]]) -> float:
        width = sum(max(room[panel].width for panel in column) for column in columns)
        return max(width, *[sum(room[panel].height for panel in column) for column in columns])

    tallest = max(size.height for size in room.values())
    limits = [tallest * 1.15**step for step in range(_MOST_TRIES)]
    beside, anywhere = (
        min((filled(limit, under_spine) for limit in limits), key=longer_side)
        for under_spine in (False, True)
    )
    return beside if longer_side(beside) <= PAGE else min(beside, anywhere, key=longer_side)
