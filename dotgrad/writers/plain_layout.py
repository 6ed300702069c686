"""A layout for panels that Graphviz would take minutes over.

Graphviz only puts the boxes in one line, in forward order. An edge that skips boxes then becomes
an arc beside them.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

from dotgrad.view.parts import Arrow, Panel
from dotgrad.writers.geometry import (
    FRAME_MARGIN,
    RANK_GAP,
    Layout,
    Rectangle,
    Route,
    Size,
    flows_vertically,
)

PLAIN_NOTE = (
    "Too large for the usual layout: the boxes are in one line, and long edges run beside them."
)

_FLOW = {"TB": 1j, "BT": -1j, "LR": 1, "RL": -1}
_HEAD_LENGTH = 6
_LANE_GAP = 6


def in_one_line(panel: Panel) -> Panel:
    boxes = list(panel.boxes())
    steps = [Arrow(*pair, trunk=True) for pair in pairwise(boxes)]
    return replace(panel, arrows=steps, path=boxes, second_path=[], ties=[])


def with_arcs(line: Layout, panel: Panel, rankdir: str) -> Layout:
    """Give the panel's own arrows to the layout of `in_one_line(panel)`."""
    index = {box: at for at, box in enumerate(panel.boxes())}
    steps = {(at, at + 1): route for at, route in enumerate(line.routes)}
    breadth, length = line.size.turned(rankdir)
    lanes = [0] * len(index)  # Beside each box, the outermost lane that an arc has taken.
    routes = {}
    # Short arcs first, so that they lie inside long ones.
    for arrow in sorted(panel.arrows, key=lambda it: abs(index[it.target] - index[it.source])):
        source, target = ends = index[arrow.source], index[arrow.target]
        if ends in steps:
            routes[arrow] = steps.pop(ends)
            continue
        first, stop = min(ends), max(ends) + 1
        lane = max(lanes[first:stop]) + 1
        lanes[first:stop] = [lane] * (stop - first)
        distance = breadth + lane * _LANE_GAP
        routes[arrow] = _arc(line.boxes[source], line.boxes[target], distance, rankdir)
    size = Size(breadth + max(lanes, default=0) * _LANE_GAP + FRAME_MARGIN, length).turned(rankdir)
    frames = [Rectangle(0, 0, *size), *line.frames[1:]] if panel.title else line.frames
    return Layout(size, line.boxes, frames, line.titles, [*map(routes.pop, panel.arrows)], True)


def _arc(source: Rectangle, target: Rectangle, distance: float, rankdir: str) -> Route:
    """Out of the side of `source`, along the lane at `distance`, and into the side of `target`."""
    side = 1 if flows_vertically(rankdir) else 1j

    def on_border(area: Rectangle, forward: float) -> complex:
        way = (side + forward * _FLOW[rankdir]) / 2
        return area.centre + complex(way.real * area.width, way.imag * area.height)

    start, tip = on_border(source, 0.4), on_border(target, -0.4)
    out, back = (each + side * (distance - (each / side).real) for each in (start, tip))
    bend = (back - out) * min(0.5, RANK_GAP / abs(back - out))
    corners = (start, out, out, out + bend), (back - bend, back, back, tip + side * _HEAD_LENGTH)
    return Route([corners[0], (out + bend, out + bend, back - bend, back - bend), corners[1]], tip)
