"""A layout in linear time, for panels that Graphviz would take minutes over.

The boxes stand in one line in forward order. An edge that skips boxes is an arc beside them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from dotgrad.base import limits
from dotgrad.view.parts import Arrow, Box, Frame, Panel
from dotgrad.writers.dot_emitter import Emitter
from dotgrad.writers.geometry import (
    FRAME_MARGIN,
    RANK_GAP,
    Layout,
    Point,
    Rectangle,
    Route,
    Size,
    flows_vertically,
)
from dotgrad.writers.ranks import passing_edges, ranks_in

PLAIN_NOTE = (
    "Too large or tangled for the usual layout, so the boxes stand in one line, "
    "and an edge that skips some is an arc beside them."
)

# Edges through one rank.
_CROWDED = 8
_HEAD_LENGTH = 6
_LANE_GAP = 6


def needs_plain_layout(panels: Sequence[Panel], share: float = 1) -> bool:
    """Whether Graphviz would need more than a `share` of the work that a picture may take.

    Its time grows with the edges and the ranks that they run through, and more where a rank is
    crowded with them.
    """
    work = 0.0
    for panel in panels:
        passing = passing_edges(panel, ranks_in(panel))
        work += len(panel.arrows) + sum(count * max(1, count / _CROWDED) for count in passing)
    return work > share * limits.LAYOUT_WORK.value


def plain_layout(emitter: Emitter) -> Layout:
    """For an emitter of one panel."""
    line = _Line(emitter)
    line.add_panel(emitter.panels[0])
    return line.layout()


class _Line:
    """Works as if data flowed downward, and turns the result at the end."""

    def __init__(self, emitter: Emitter) -> None:
        self.emitter, self.rankdir = emitter, emitter.rankdir
        self.areas: dict[Box | Frame, Rectangle] = {}
        self.routes: dict[Arrow, Route] = {}
        self.width = self.height = 0.0

    def add_panel(self, panel: Panel) -> None:
        middle = half = self._half_width(panel)
        self.height = self._place(panel, middle, 0)
        index = {box: at for at, box in enumerate(panel.boxes())}
        joined: set[tuple[int, int]] = set()
        lanes = [0] * len(index)  # Beside each box, the outermost lane that an arc has taken.
        # Short arcs first, so that they lie inside long ones.
        for arrow in sorted(panel.arrows, key=lambda it: abs(index[it.target] - index[it.source])):
            source, target = ends = index[arrow.source], index[arrow.target]
            if target == source + 1 and ends not in joined:
                joined.add(ends)
                self.routes[arrow] = self._step(arrow)
            else:
                first, stop = min(ends), max(ends) + 1
                lane = max(lanes[first:stop]) + 1
                lanes[first:stop] = [lane] * (stop - first)
                self.routes[arrow] = self._arc(arrow, middle + half + lane * _LANE_GAP)
        self.width = middle + half + max(lanes, default=0) * _LANE_GAP + FRAME_MARGIN
        self.areas[panel] = self.areas[panel]._replace(width=self.width)

    def layout(self) -> Layout:
        emitter = self.emitter
        frames = {frame: self._turned_area(self.areas[frame]) for frame in emitter.clusters}
        boxes = [box for panel in emitter.panels for box in panel.boxes()]
        arrows = [arrow for panel in emitter.panels for arrow in panel.arrows]
        return Layout(
            Size(self.width, self.height).turned(self.rankdir),
            {box: self._turned_area(self.areas[box]) for box in boxes},
            frames,
            {
                frame: Rectangle(area.left + FRAME_MARGIN, area.top + 4, *emitter.sizes[frame])
                for frame, area in frames.items()
            },
            {arrow: self.routes[arrow].mapped(self._turned) for arrow in arrows},
            is_plain=True,
        )

    def _size(self, part: Box | Frame | Arrow) -> Size:
        return self.emitter.sizes[part].turned(self.rankdir)

    def _half_width(self, part: Box | Frame) -> float:
        """A frame has room for its title on one side of the line."""
        if isinstance(part, Box):
            return self._size(part).width / 2
        inner, title = max(map(self._half_width, part.contents), default=0), self._size(part).width
        return FRAME_MARGIN + (
            max(inner, title) if flows_vertically(self.rankdir) else inner + title
        )

    def _place(self, part: Box | Frame, middle: float, top: float) -> float:
        """Returns where the part ends."""
        half, length = self._half_width(part), self._size(part).height
        if isinstance(part, Frame):
            is_vertical = flows_vertically(self.rankdir)
            end = top + FRAME_MARGIN + length * (self.rankdir == "TB")
            for inner in part.contents:
                end = self._place(inner, middle, end) + RANK_GAP
            end += length * (self.rankdir == "BT") - RANK_GAP + FRAME_MARGIN
            length = end - top if is_vertical else max(end - top, length + 2 * FRAME_MARGIN)
        self.areas[part] = Rectangle(middle - half, top, 2 * half, length)
        return top + length

    def _step(self, arrow: Arrow) -> Route:
        source, target = self.areas[arrow.source], self.areas[arrow.target]
        start, tip = Point(source.centre.x, source.bottom), Point(target.centre.x, target.top)
        end = Point(tip.x, tip.y - _HEAD_LENGTH * self._has_head(arrow))
        text = self._text(arrow, Point(tip.x, tip.y - RANK_GAP / 2))
        return Route([(start, start, end, end)], tip if self._has_head(arrow) else None, text)

    def _arc(self, arrow: Arrow, x: float) -> Route:
        """Out of the side of its source, along the lane at `x`, and into the side of its target."""
        source, target = self.areas[arrow.source], self.areas[arrow.target]
        start = Point(source.right, source.centre.y + source.height / 5)
        tip = Point(target.right, target.centre.y - target.height / 5)
        end = Point(tip.x + _HEAD_LENGTH * self._has_head(arrow), tip.y)
        length = tip.y - start.y
        bend = math.copysign(min(abs(length) / 2, RANK_GAP), length)
        out, back = Point(x, start.y + bend), Point(x, tip.y - bend)
        corners = Point(x, start.y), Point(x, tip.y)
        curves = [
            (start, corners[0], corners[0], out),
            (out, out, back, back),
            (back, corners[1], corners[1], end),
        ]
        return Route(curves, tip if self._has_head(arrow) else None, self._text(arrow, back))

    def _has_head(self, arrow: Arrow) -> bool:
        return arrow.kind == "data" and self.emitter.directed

    def _text(self, arrow: Arrow, beside: Point) -> Point | None:
        if arrow not in self.emitter.sizes:
            return None
        return Point(beside.x + self._size(arrow).width / 2 + 2, beside.y)

    def _turned(self, point: Point) -> Point:
        along = self.height - point.y if self.rankdir in ("BT", "RL") else point.y
        return Point(point.x, along) if flows_vertically(self.rankdir) else Point(along, point.x)

    def _turned_area(self, area: Rectangle) -> Rectangle:
        size = Size(area.width, area.height).turned(self.rankdir)
        return Rectangle.around(self._turned(area.centre), size)
