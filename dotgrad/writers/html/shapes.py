"""The shapes of one panel in pixels, ready for `parts/picture.svg`.

A shape's `lines` are its texts, each with its baseline.
"""

from __future__ import annotations

from types import SimpleNamespace

from dotgrad.page.bodies import Body
from dotgrad.view.parts import Arrow, Box, Frame
from dotgrad.writers import labels
from dotgrad.writers.geometry import Layout, Rectangle, Route
from dotgrad.writers.theme import family_paint

# css/picture.css sets details in 11 pixels.
_PIXELS_PER_POINT = 11 / labels.DETAIL_SIZE
_HEAD_HALF_WIDTH = 2.4


def shapes_of(body: Body, layout: Layout, directed: bool) -> SimpleNamespace:
    panel, index = body.panel, {box: at for at, box in enumerate(body.panel.boxes())}
    opens = [box in body.layers or box.block is not None for box in index]
    arrows = zip(panel.arrows, layout.routes, strict=True)
    return SimpleNamespace(
        boxes=list(map(_box, index, layout.boxes, opens)),
        frames=list(map(_frame, panel.frames(), layout.frames, layout.titles)),
        arrows=[_arrow(arrow, route, index, directed) for arrow, route in arrows],
    )


def pixels(points: float) -> int:
    return round(points * _PIXELS_PER_POINT)


def _baselines(lines: list[str], first: float) -> list[tuple[str, int]]:
    return [(text, pixels(first + row * labels.DETAIL_LINE)) for row, text in enumerate(lines)]


def _box(box: Box, area: Rectangle, opens: bool) -> SimpleNamespace:
    """`stack` is how far the cards behind a repeated block stick out below it."""
    stack, lines = labels.STACK_DEPTH * (box.repeats > 1), labels.box_lines(box)
    top = (area.height - stack - labels.text_size(lines).height) / 2
    classes = [box.role, box.change, box.severity, "inferred" * box.inferred]
    shape = SimpleNamespace(
        role=box.role, opens=opens, stack=pixels(stack), is_flagged=bool(box.severity)
    )
    shape.x, shape.y, shape.width, shape.height = map(pixels, (*area[:3], area.height - stack))
    shape.classes, shape.paint = " ".join(filter(None, classes)), family_paint(box)
    shape.lines = _baselines(lines, top + labels.TITLE_SIZE - 1)
    shape.tooltip = labels.line(box.tooltip.partition("\n")[0]) if box.role == "op" else ""
    return shape


def _frame(frame: Frame, area: Rectangle, title: Rectangle) -> SimpleNamespace:
    x, y, width, height = map(pixels, area)
    lines = _baselines(labels.frame_lines(frame), title.top - area.top + labels.TITLE_SIZE - 1)
    return SimpleNamespace(
        x=x, y=y, width=width, height=height, lines=lines, text_x=pixels(title.left) - x
    )


def _arrow(arrow: Arrow, route: Route, index: dict[Box, int], directed: bool) -> SimpleNamespace:
    has_head, end = directed and arrow.kind == "data", route.curves[-1][-1]
    across = (route.tip - end) * -1j * _HEAD_HALF_WIDTH / (abs(route.tip - end) or 1)
    lines, centre = labels.arrow_lines(arrow), route.text or end
    first = centre.imag - len(lines) * labels.DETAIL_LINE / 2 + labels.DETAIL_SIZE
    kind = "link" if arrow.kind != "data" else None if arrow.has_gradient else "forward"
    return SimpleNamespace(
        source=index[arrow.source],
        target=index[arrow.target],
        classes=" ".join(filter(None, [kind, arrow.change, "inferred" * arrow.inferred])),
        curve="".join(f"M{_xy(start)}C{_xy(*rest)}" for start, *rest in route.strokes(has_head)),
        head=f"M{_xy(route.tip, end + across, end - across)}z" if has_head else "",
        lines=_baselines(lines, first),
        text_x=pixels(centre.real),
    )


def _xy(*points: complex) -> str:
    scaled = (point * _PIXELS_PER_POINT for point in points)
    return " ".join([f"{round(each.real, 1):g} {round(each.imag, 1):g}" for each in scaled])
