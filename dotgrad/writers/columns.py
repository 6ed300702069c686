"""Arranges a view's panels and legend so that the picture's longer side is short.

    spine  | body A | body B
    legend |        | body C

Bodies go under the spine only to make a page. Where data flows sideways, the columns are rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from dotgrad.view.parts import Panel
from dotgrad.writers.geometry import PANEL_GAP, Size, flows_vertically
from dotgrad.writers.labels import sizes_in
from dotgrad.writers.ranks import expected_size

# A page's side is 1,500 points, less a margin for the forecast's error.
PAGE = 1420
_USUAL_LEGEND = Size(350, 170)
# Each height that is tried for the columns is this much more than the last.
_STEP = 1.04


class Arrangement(NamedTuple):
    """
    Attributes:
        legend_host: The column that has the legend under it; None if it is under them all.
        sides: Those of the picture, the longer first.
    """

    columns: list[list[Panel]]
    legend_host: int | None
    sides: list[float]


def page_share(panels: list[Panel], rankdir: str) -> float:
    """How much of a page's side a picture of these panels is expected to take."""
    sizes = sizes_in(panels)
    expected = {panel: expected_size(panel, sizes, rankdir) for panel in panels}
    return arranged(expected, _USUAL_LEGEND, rankdir).sides[0] / PAGE


def arranged(sizes: dict[Panel, Size], legend: Size, rankdir: str) -> Arrangement:
    """The spine comes first in `sizes`."""
    spine, *bodies = panels = list(sizes)
    room = {}
    for panel in panels:
        width, height = sizes[panel].turned(rankdir)
        room[panel] = Size(width + PANEL_GAP, height + PANEL_GAP)

    def sides(columns: list[list[Panel]], legend_host: int | None) -> list[float]:
        stacks = [[room[panel] for panel in column] for column in columns]
        if legend_host is not None:
            stacks[legend_host].append(legend)
        widths, heights = zip(*map(_stacked, stacks), strict=True)
        whole = Size(sum(widths), max(heights)).turned(rankdir)
        return sorted(_stacked([whole, legend]) if legend_host is None else whole, reverse=True)

    def best(choices: list[list[list[Panel]]]) -> Arrangement:
        found = []
        for columns in choices:
            heights = [sum(room[panel].height for panel in column) for column in columns]
            hosts = [0, heights.index(min(heights))] if flows_vertically(rankdir) else []
            found += [Arrangement(columns, host, sides(columns, host)) for host in (None, *hosts)]
        return min(found, key=lambda arrangement: arrangement.sides)

    in_order = best([[[spine], *columns] for columns in _fillings(bodies, room)])
    if in_order.sides[0] <= PAGE:
        return in_order
    # Panels of like width waste least room in one column.
    by_width = sorted(panels, key=lambda panel: -room[panel].width)
    by_height = sorted(panels, key=lambda panel: -room[panel].height)
    place = {panel: at for at, panel in enumerate(panels)}.__getitem__
    choices = [
        sorted((sorted(column, key=place) for column in columns), key=lambda it: place(it[0]))
        for order in (by_width, by_height, panels)
        for columns in _fillings(order, room)
    ]
    return best([in_order.columns, *choices])


def _stacked(sizes: list[Size]) -> Size:
    return Size(max(each.width for each in sizes), sum(each.height for each in sizes))


def _fillings(panels: list[Panel], room: dict[Panel, Size]) -> Iterator[list[list[Panel]]]:
    """For ever taller columns: each panel in the first column that has room for it."""
    limit, total = max(size.height for size in room.values()), _stacked([*room.values()]).height
    while limit < total * _STEP:
        columns: list[list[Panel]] = []
        free: list[float] = []
        for panel in panels:
            needed = room[panel].height if panel.path else limit  # No edge can stack an empty one.
            at = next((at for at, left in enumerate(free) if needed <= left), len(free))
            if at == len(free):
                columns.append([])
                free.append(limit)
            columns[at].append(panel)
            free[at] -= needed
        yield columns
        limit *= _STEP
