"""Where the parts of a picture are. Lengths are in points, and the origin is top left."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from dotgrad.view.parts import Arrow, Box, Frame

# Between neighbours in a rank, between ranks, and from a frame to what it holds.
BOX_GAP, RANK_GAP, FRAME_MARGIN = 14, 15, 8
PANEL_GAP = 12

Part = TypeVar("Part", Box, Frame)


class Point(NamedTuple):
    x: float
    y: float


class Size(NamedTuple):
    width: float
    height: float

    def turned(self, rankdir: str) -> Size:
        """As if data flowed downward, or back from that: `height` is along the flow."""
        return self if flows_vertically(rankdir) else Size(self.height, self.width)


class Rectangle(NamedTuple):
    left: float
    top: float
    width: float
    height: float

    @classmethod
    def around(cls, centre: Point, size: Size) -> Rectangle:
        return cls(centre.x - size.width / 2, centre.y - size.height / 2, *size)

    @property
    def right(self) -> float:
        return self.left + self.width

    @property
    def bottom(self) -> float:
        return self.top + self.height

    @property
    def centre(self) -> Point:
        return Point(self.left + self.width / 2, self.top + self.height / 2)

    def holds(self, point: Point) -> bool:
        return self.top < point.y < self.bottom and self.left < point.x < self.right

    def grown(self, by: float) -> Rectangle:
        return Rectangle(self.left - by, self.top - by, self.width + 2 * by, self.height + 2 * by)

    def shifted(self, rightward: float) -> Rectangle:
        return self._replace(left=self.left + rightward)


# The four control points of a cubic Bézier curve.
Curve = tuple[Point, Point, Point, Point]


class Route(NamedTuple):
    """An arrow's line, the tip of its head, and the centre of its text.

    Each curve starts where the one before it ends, unless the line has a gap there.
    """

    curves: list[Curve]
    tip: Point | None
    text: Point | None

    def strokes(self) -> list[list[Point]]:
        """The control points of each unbroken part."""
        strokes: list[list[Point]] = []
        for start, *rest in self.curves:
            if not strokes or strokes[-1][-1] != start:
                strokes.append([start])
            strokes[-1] += rest
        return strokes

    def bounds(self) -> Rectangle:
        """Of the control points, which the line keeps within."""
        xs, ys = zip(*[point for curve in self.curves for point in curve], strict=True)
        return Rectangle(min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys))

    def mapped(self, move: Callable[[Point], Point]) -> Route:
        curves = [(move(a), move(b), move(c), move(d)) for a, b, c, d in self.curves]
        return Route(curves, self.tip and move(self.tip), self.text and move(self.text))


class Layout(NamedTuple):
    """The parts come in the order of their panels. `titles` are those of the frames.

    `legend` is the centre of the picture's legend.
    """

    size: Size
    boxes: dict[Box, Rectangle]
    frames: dict[Frame, Rectangle]
    titles: dict[Frame, Rectangle]
    routes: dict[Arrow, Route]
    is_plain: bool = False
    legend: Point | None = None

    def moved(self, right: float, down: float) -> Layout:
        def move(areas: dict[Part, Rectangle]) -> dict[Part, Rectangle]:
            return {
                part: area._replace(left=area.left + right, top=area.top + down)
                for part, area in areas.items()
            }

        routes = {
            arrow: route.mapped(lambda at: Point(at.x + right, at.y + down))
            for arrow, route in self.routes.items()
        }
        return self._replace(
            boxes=move(self.boxes),
            frames=move(self.frames),
            titles=move(self.titles),
            routes=routes,
        )


# The room that each box needs, and the title of each frame, and the text of each arrow with any.
Sizes = dict[Box | Frame | Arrow, Size]


def flows_vertically(rankdir: str) -> bool:
    return rankdir in ("TB", "BT")
