"""Arranges a view's panels and legend so that the picture's longer side is short.

    spine  | body A | body B
    legend |        | body C

A body goes under the spine only to save a page. Where data flows sideways, the columns are rows.
"""

from __future__ import annotations

from operator import itemgetter
from typing import NamedTuple

from dotgrad.view.parts import Panel
from dotgrad.writers.geometry import PANEL_GAP, Size, Sizes, flows_vertically
from dotgrad.writers.labels import sizes_in
from dotgrad.writers.ranks import expected_size

# Each height that is tried for the columns is this much more than the last.
_STEP = 1.04
# A page's side is 1,500 points, less a margin for the forecast's error.
_PAGE = 1420
# Widths are harder to forecast than heights, so they count for more.
_SPARE_WIDTH = 1.15
_USUAL_LEGEND = Size(350, 170)


class Arrangement(NamedTuple):
    """`legend_host` is the column that has the legend under it; None if it is under them all."""

    columns: list[list[Panel]]
    legend_host: int | None


def page_share(panels: list[Panel], rankdir: str) -> float:
    """How much of a page's side a picture of these panels is expected to take."""
    return _best(panels, _USUAL_LEGEND, sizes_in(panels), rankdir)[0] / _PAGE


def arranged(panels: list[Panel], legend: Size, sizes: Sizes, rankdir: str) -> Arrangement:
    return _best(panels, legend, sizes, rankdir)[1]


def _best(
    panels: list[Panel], legend: Size, sizes: Sizes, rankdir: str
) -> tuple[float, Arrangement]:
    """The arrangement with the shortest longer side, and that side."""
    spine, *bodies = panels
    room = {panel: expected_size(panel, sizes, rankdir).turned(rankdir) for panel in panels}

    def column_size(column: list[Panel]) -> Size:
        width = max(room[panel].width for panel in column) + PANEL_GAP
        return Size(width, sum(room[panel].height + PANEL_GAP for panel in column))

    def sides(arrangement: Arrangement) -> list[float]:
        """The longer first."""
        columns, host = list(map(column_size, arrangement.columns)), arrangement.legend_host
        if host is not None:
            columns[host] = _above(columns[host], legend)
        widths, heights = zip(*columns, strict=True)
        whole = Size(_SPARE_WIDTH * sum(widths), max(heights)).turned(rankdir)
        return sorted(_above(whole, legend) if host is None else whole, reverse=True)

    def best_of(stacked: list[Panel], first: list[list[Panel]]) -> tuple[list[float], Arrangement]:
        heights = {panel: room[panel].height + PANEL_GAP for panel in stacked}
        candidates = []
        limit = max(size.height for size in room.values()) + PANEL_GAP
        while True:
            columns = first + _filled(stacked, heights, limit)
            hosts = range(len(columns)) if flows_vertically(rankdir) else ()
            candidates += [Arrangement(columns, host) for host in (None, *hosts)]
            if limit > sum(heights.values()):
                best = min(candidates, key=sides)
                return sides(best), best
            limit *= _STEP

    lengths, best = best_of(bodies, [[spine]])
    if lengths[0] > _PAGE:
        lengths, best = min((lengths, best), best_of(panels, []), key=itemgetter(0))
    return lengths[0], best


def _above(upper: Size, lower: Size) -> Size:
    return Size(max(upper.width, lower.width), upper.height + lower.height)


def _filled(panels: list[Panel], heights: dict[Panel, float], limit: float) -> list[list[Panel]]:
    """Each panel goes into the first column that has room. An empty one cannot be stacked."""
    columns: list[list[Panel]] = []
    free: list[float] = []
    for panel in panels:
        needed = heights[panel] if panel.path else limit
        at = next((at for at, room in enumerate(free) if needed <= room), len(free))
        if at == len(free):
            columns.append([])
            free.append(limit)
        columns[at].append(panel)
        free[at] -= needed
    return columns
