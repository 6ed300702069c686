"""Has Graphviz place the parts of panels, and reads the positions that it gave them."""

from __future__ import annotations

import json
import os
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any

from dotgrad.base.progress import working_on
from dotgrad.writers.curves import beside, kept_within
from dotgrad.writers.dot_emitter import POINTS_PER_INCH, Emitter, is_turned
from dotgrad.writers.geometry import Layout, Point, Rectangle, Route, Size
from dotgrad.writers.graphviz import Job, draw
from dotgrad.writers.plain_layout import needs_plain_layout, plain_layout
from dotgrad.writers.titles import with_clear_titles

_BATCH = 64
_MOST_CHILDREN = 8


def laid_out(emitters: Sequence[Emitter], share: float, advice: str) -> Iterator[Layout]:
    """Each emitter has one panel, which may take a `share` of the work of one picture."""
    plain = {each for each in emitters if needs_plain_layout(each.panels, share)}
    jobs = [Job(each.dot(), ("json0",)) for each in emitters if each not in plain]
    batches = [jobs[at : at + _BATCH] for at in range(0, len(jobs), _BATCH)]
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_CHILDREN))
    try:
        spread = pool.map if len(batches) > 1 else map
        outputs = chain.from_iterable(spread(partial(draw, advice=advice), batches))
        for number, each in enumerate(emitters, 1):
            working_on(f"laying out piece {number:,} of {len(emitters):,}")
            found = plain_layout(each) if each in plain else _layout_from(next(outputs)[0], each)
            yield with_clear_titles(found, each)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _layout_from(output: bytes, emitter: Emitter) -> Layout:
    drawn = json.loads(output, strict=False)
    left, bottom, right, top = _numbers(drawn.get("bb", "0,0,0,0"))
    layout = Layout(Size(right - left, top - bottom), {}, {}, {}, {})

    def point(text: str) -> Point:
        *_, x, y = text.split(",")
        return Point(float(x) - left, top - float(y))

    def route(edge: dict[str, Any], ends: list[Point], step: int) -> Route:
        words = edge.get("pos", "").partition(";")[0].split()[::step]
        tip = next((point(word) for word in words if word[0] in "es"), None)
        # Where Graphviz fails to route an edge it leaves it out. A straight line keeps it.
        at = [point(word) for word in words if word[0] not in "es"] or sorted(
            ends * 2, key=ends.index
        )
        curves = [(at[n], at[n + 1], at[n + 2], at[n + 3]) for n in range(0, len(at) - 3, 3)]
        curves = [part for curve in curves for part in kept_within(curve, layout.size.width)]
        return Route(curves, tip, point(edge["lp"]) if "lp" in edge else None)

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
            step = -1 if is_turned(arrow) else 1
            tail, head = (parts[box.id]["_gvid"] for box in (arrow.source, arrow.target)[::step])
            ends = [layout.boxes[box].centre for box in (arrow.source, arrow.target)]
            found = route(edges[tail, head].popleft(), ends, step)
            if arrow in emitter.sizes and found.text is None:
                found = found._replace(
                    text=beside(found, emitter.sizes[arrow], layout.boxes.values())
                )
            layout.routes[arrow] = found
    return layout


def _numbers(text: str) -> list[float]:
    return [float(each) for each in text.split(",")]
