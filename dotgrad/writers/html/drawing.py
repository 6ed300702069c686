"""The shapes of one panel in pixels, ready for `parts/picture.svg`."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import NamedTuple

from dotgrad.view.parts import Arrow, Box, Frame, Panel
from dotgrad.writers import labels
from dotgrad.writers.geometry import Layout, Point, Rectangle, Route
from dotgrad.writers.theme import family_paint

# css/picture.css sets details in 11 pixels.
PIXELS_PER_POINT = 11 / labels.DETAIL_SIZE

_HEAD_HALF_WIDTH = 2.4


class BoxShape(NamedTuple):
    """
    Attributes:
        lines: Each text with its baseline, measured from the top left corner.
        opens: A click shows its body, or its ops.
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
    opens: bool


class ArrowShape(NamedTuple):
    source: int
    target: int
    classes: str
    curve: str
    head: str
    lines: list[tuple[str, int]]
    text_x: int


class FrameShape(NamedTuple):
    x: int
    y: int
    width: int
    height: int
    lines: list[tuple[str, int]]
    text_x: int


class Drawing(NamedTuple):
    boxes: list[BoxShape]
    frames: list[FrameShape]
    arrows: list[ArrowShape]


def drawing_of(panel: Panel, layout: Layout, directed: bool, opening: Container[Box]) -> Drawing:
    index = {box: at for at, box in enumerate(panel.boxes())}
    return Drawing(
        [
            _box(box, area, box in opening or box.block is not None)
            for box, area in zip(index, layout.boxes.values(), strict=True)
        ],
        [
            _frame(frame, area, layout.titles.get(model, area))
            for frame, (model, area) in zip(panel.frames(), layout.frames.items(), strict=True)
        ],
        [
            _arrow(arrow, route, index, directed)
            for arrow, route in zip(panel.arrows, layout.routes.values(), strict=True)
        ],
    )


def pixels(points: float) -> int:
    return round(points * PIXELS_PER_POINT)


def _baselines(lines: list[str], first: float) -> list[tuple[str, int]]:
    return [(text, pixels(first + row * labels.DETAIL_LINE)) for row, text in enumerate(lines)]


def _box(box: Box, area: Rectangle, opens: bool) -> BoxShape:
    stack = labels.STACK_DEPTH * labels.is_stack(box)
    face, lines = area._replace(height=area.height - stack), labels.box_lines(box)
    top = (face.height - labels.text_size(lines).height) / 2
    x, y, width, height = map(pixels, face)
    classes = [box.role, box.change, box.severity, "inferred" if box.inferred else None]
    return BoxShape(
        x,
        y,
        width,
        height,
        " ".join(filter(None, classes)),
        family_paint(box),
        _baselines(lines, top + labels.TITLE_SIZE - 1),
        labels.line(box.tooltip.partition("\n")[0]) if box.role == "op" else "",
        pixels(stack),
        box.severity is not None,
        box.role,
        opens,
    )


def _frame(frame: Frame, area: Rectangle, title: Rectangle) -> FrameShape:
    x, y, width, height = map(pixels, area)
    lines = _baselines(labels.frame_lines(frame), title.top - area.top + labels.TITLE_SIZE - 1)
    return FrameShape(x, y, width, height, lines, pixels(title.left - area.left))


def _arrow(arrow: Arrow, route: Route, index: dict[Box, int], directed: bool) -> ArrowShape:
    curve = "".join(f"M{_spelled(start)}C{_spelled(*rest)}" for start, *rest in route.strokes())
    head, end = "", route.curves[-1][-1]
    if route.tip is not None and directed and arrow.kind == "data":
        head = _head(end, route.tip)
    elif route.tip is not None:
        curve += f"L{_spelled(route.tip)}"
    lines, (x, y) = labels.arrow_lines(arrow), route.text or end
    first = y - len(lines) * labels.DETAIL_LINE / 2 + labels.DETAIL_SIZE
    kind = "link" if arrow.kind != "data" else None if arrow.has_gradient else "forward"
    classes = " ".join(filter(None, [kind, arrow.change, "inferred" if arrow.inferred else None]))
    ends = index[arrow.source], index[arrow.target]
    return ArrowShape(*ends, classes, curve, head, _baselines(lines, first), pixels(x))


def _head(base: Point, tip: Point) -> str:
    scale = _HEAD_HALF_WIDTH / (math.dist(base, tip) or 1)
    dx, dy = (tip.y - base.y) * scale, (base.x - tip.x) * scale
    return f"M{_spelled(tip, Point(base.x + dx, base.y + dy), Point(base.x - dx, base.y - dy))}z"


def _spelled(*points: Point) -> str:
    return " ".join(f"{round(each * PIXELS_PER_POINT, 1):g}" for point in points for each in point)
