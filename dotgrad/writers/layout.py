"""Reads the positions that Graphviz gave to the parts of an emitter's DOT."""

from __future__ import annotations

import json
from collections import defaultdict, deque
from typing import Any

from dotgrad.writers.dot_emitter import POINTS_PER_INCH, Emitter
from dotgrad.writers.geometry import Layout, Point, Rectangle, Route, Size

FORMAT = "json0"


def layout_from(output: bytes, emitter: Emitter) -> Layout:
    """`output` is Graphviz's, in `FORMAT`, for `emitter.dot()`."""
    drawn = json.loads(output, strict=False)
    left, bottom, right, top = _numbers(drawn.get("bb", "0,0,0,0"))
    layout = Layout(Size(right - left, top - bottom), {}, {}, {}, {})

    def point(text: str) -> Point:
        *_, x, y = text.split(",")
        return Point(float(x) - left, top - float(y))

    def route(edge: dict[str, Any], ends: list[Point]) -> Route:
        words = edge.get("pos", "").partition(";")[0].split()
        tip = next((point(word) for word in words if word.startswith("e,")), None)
        # Where Graphviz fails to route an edge it leaves it out. A straight line keeps it.
        at = [point(word) for word in words if word[0] not in "es"] or sorted(
            ends * 2, key=ends.index
        )
        curves = [(at[n], at[n + 1], at[n + 2], at[n + 3]) for n in range(0, len(at) - 3, 3)]
        text = edge.get("lp") or edge.get("head_lp")
        return Route(curves, tip, point(text) if text else None)

    parts = {part["name"]: part for part in drawn.get("objects", ())}
    for frame, name in emitter.clusters.items():
        x, y, far_x, far_y = _numbers(parts[name].get("bb", "0,0,0,0"))
        layout.frames[frame] = Rectangle(x - left, top - far_y, far_x - x, far_y - y)
        if parts[name].get("lp"):
            x, y = point(parts[name]["lp"])
            centre = Point(x - emitter.title_padding(frame) / 2, y)
            layout.titles[frame] = Rectangle.around(centre, emitter.sizes[frame])
    # Edges between the same two nodes keep their order.
    edges: defaultdict[tuple[int, int], deque[dict[str, Any]]] = defaultdict(deque)
    for edge in drawn.get("edges", ()):
        edges[edge["tail"], edge["head"]].append(edge)
    for panel in emitter.panels:
        for box in panel.boxes():
            part = parts[box.id]
            size = Size(*[float(part[side]) * POINTS_PER_INCH for side in Size._fields])
            layout.boxes[box] = Rectangle.around(point(part["pos"]), size)
        for arrow in panel.arrows:
            edge = edges[parts[arrow.source.id]["_gvid"], parts[arrow.target.id]["_gvid"]].popleft()
            ends = [layout.boxes[box].centre for box in (arrow.source, arrow.target)]
            layout.routes[arrow] = route(edge, ends)
    return layout


def _numbers(text: str) -> list[float]:
    return [float(each) for each in text.split(",")]
