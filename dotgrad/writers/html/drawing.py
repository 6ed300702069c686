"""The shapes of one panel, ready for `parts/picture.svg` to spell."""

from __future__ import annotations

import math
from typing import NamedTuple

from dotgrad.view.parts import Arrow, Box, Panel
from dotgrad.writers import labels
from dotgrad.writers.dot_legend import CHANGE_SIGNS
from dotgrad.writers.html.layout import Layout, Point, Rectangle, Route, frames_in
from dotgrad.writers.theme import family_paint

_HEAD_HALF_WIDTH = 3.2


class BoxShape(NamedTuple):
    """
    Attributes:
        lines: Each text with its baseline, measured from the top left corner.
        stack: How far the cards behind a repeated block stick out below it.
    """

    x: int
    y: int
    width: int
    height: int
    classes: str
    paint: str
    lines: list[tuple[str, int]]
    tooltip: str
    stack: int
    is_flagged: bool
    role: str


class ArrowShape(NamedTuple):
    source: int
    target: int
    classes: str
    curve: str
    head: str
    text: str
    text_at: Point


class FrameShape(NamedTuple):
    x: int
    y: int
    width: int
    height: int
    title: str
    subtitle: str


class Drawing(NamedTuple):
    boxes: list[BoxShape]
    frames: list[FrameShape]
    arrows: list[ArrowShape]


def drawing_of(panel: Panel, layout: Layout, directed: bool) -> Drawing:
    index = {box: at for at, box in enumerate(panel.boxes())}
    return Drawing(
        list(map(_box, index, layout.boxes)),
        [
            FrameShape(*_corner(place), labels.line(frame.title), labels.line(frame.subtitle))
            for frame, place in zip(frames_in(panel), layout.frames, strict=True)
        ],
        [
            _arrow(arrow, route, index, directed)
            for arrow, route in zip(panel.arrows, layout.routes, strict=True)
        ],
    )


def _corner(place: Rectangle) -> tuple[int, int, int, int]:
    x, y, width, height = place
    return round(x - width / 2), round(y - height / 2), round(width), round(height)


def _box(box: Box, place: Rectangle) -> BoxShape:
    x, y, width, height = _corner(place)
    stack = labels.STACK_OFFSET * labels.is_stack(box)
    height -= stack
    texts = labels.lines_of(box)
    top = (height - labels.TITLE_LINE - labels.DETAIL_LINE * (len(texts) - 1)) // 2
    baselines = range(top + labels.TITLE_SIZE - 1, height + 99, labels.DETAIL_LINE)
    classes = [box.role, box.change, box.severity, "inferred" if box.inferred else None]
    return BoxShape(
        x,
        y,
        width,
        height,
        " ".join(filter(None, classes)),
        family_paint(box),
        list(zip(texts, baselines, strict=False)),
        labels.line(box.tooltip.partition("\n")[0]) if box.role == "op" else "",
        stack,
        box.severity is not None,
        box.role,
    )


def _arrow(arrow: Arrow, route: Route, index: dict[Box, int], directed: bool) -> ArrowShape:
    start, *rest = route.points
    curve = f"M{_spelled(start)}C{_spelled(*rest)}"
    head = ""
    if route.tip is not None and directed and arrow.kind == "data":
        head = _head(rest[-1], route.tip)
    elif route.tip is not None:
        curve += f"L{_spelled(route.tip)}"
    text = labels.line(arrow.text.replace("\n", " "))
    if arrow.change is not None and arrow.change not in (arrow.source.change, arrow.target.change):
        text = f"{CHANGE_SIGNS[arrow.change]} {text}".strip()
    half = labels.width_of(text, labels.DETAIL_SIZE) / 2
    middle = _middle(route.points)
    x, y = route.label or (middle.x + half + 5, middle.y + 2)
    kind = None if arrow.kind == "data" else "link"
    classes = " ".join(filter(None, [kind, arrow.change, "inferred" if arrow.inferred else None]))
    ends = index[arrow.source], index[arrow.target]
    return ArrowShape(*ends, classes, curve, head, text, Point(round(x), round(y + 4)))


def _middle(points: list[Point]) -> Point:
    """Halfway along the longest piece of the curve."""
    first = max(range(0, len(points) - 3, 3), key=lambda at: math.dist(points[at], points[at + 3]))
    piece = zip(*points[first : first + 4], strict=True)
    return Point(*[(a + 3 * b + 3 * c + d) / 8 for a, b, c, d in piece])


def _head(base: Point, tip: Point) -> str:
    scale = _HEAD_HALF_WIDTH / (math.dist(base, tip) or 1)
    dx, dy = (tip.y - base.y) * scale, (base.x - tip.x) * scale
    return f"M{_spelled(tip, Point(base.x + dx, base.y + dy), Point(base.x - dx, base.y - dy))}z"


def _spelled(*points: Point) -> str:
    return " ".join(f"{round(x, 1):g} {round(y, 1):g}" for x, y in points)
