"""Asks Graphviz where things go, once for all the panels that have the same boxes and arrows.

Each box gets room for its longest text among those panels, so nothing moves as the reader steps
from one instance to the next. Graphviz sees only sizes, never a user's text.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import Any, NamedTuple

from dotgrad import limits
from dotgrad.errors import DotgradError
from dotgrad.progress import working_on
from dotgrad.view.parts import Box, Frame, Panel
from dotgrad.writers import labels
from dotgrad.writers.graphviz import lay_out

_POINTS_PER_INCH = 72
_BATCH = 64
_MOST_CHILDREN = 8
# Beyond this many arrows, a perfect layout takes too long and would be a thicket anyway.
_CROWDED = 400


class Point(NamedTuple):
    x: float
    y: float


class Rectangle(NamedTuple):
    """By its centre."""

    x: float
    y: float
    width: float
    height: float


class Route(NamedTuple):
    """An arrow's cubic Bézier curve, the tip of its head, and the place for its label."""

    points: list[Point]
    tip: Point | None
    label: Point | None


class Layout(NamedTuple):
    """In the order of `Panel.boxes`, `frames_in` and `Panel.arrows`. The origin is top left."""

    width: float
    height: float
    boxes: list[Rectangle]
    frames: list[Rectangle]
    routes: list[Route]


def layouts_of(panels: Sequence[Panel], rankdir: str) -> dict[Panel, Layout]:
    groups: dict[Hashable, list[Panel]] = {}
    for panel in panels:
        groups.setdefault(_skeleton(panel), []).append(panel)
    texts = ["\n".join(_dot(group, rankdir)) for group in groups.values()]
    found = dict(zip(dict.fromkeys(texts), _run(list(dict.fromkeys(texts))), strict=True))
    return {
        panel: found[text]
        for group, text in zip(groups.values(), texts, strict=True)
        for panel in group
    }


def frames_in(frame: Frame) -> Iterator[Frame]:
    """Each before those inside it."""
    for part in frame.contents:
        if isinstance(part, Frame):
            yield part
            yield from frames_in(part)


def _run(texts: list[str]) -> Iterator[Layout]:
    batches = [texts[at : at + _BATCH] for at in range(0, len(texts), _BATCH)]
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_CHILDREN))
    try:
        results = [pool.submit(lay_out, batch, "json0") for batch in batches]
        for done, result in enumerate(results):
            working_on(f"laying out piece {done * _BATCH + 1:,} of {len(texts):,}")
            yield from (_parsed(json.loads(drawn)) for drawn in result.result())
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _skeleton(panel: Panel) -> Hashable:
    index = {box: at for at, box in enumerate(panel.boxes())}
    if len(index) > limits.DRAWN_NODES.value:
        raise DotgradError(f"one level has {len(index):,} boxes, {limits.DRAWN_NODES.refusal()}")
    return (
        tuple(box.role for box in index),
        tuple(tuple(map(index.get, frame.boxes())) for frame in frames_in(panel)),
        tuple((index[each.source], index[each.target], not each.label) for each in panel.arrows),
    )


def _dot(group: list[Panel], rankdir: str) -> Iterator[str]:
    model = group[0]
    index = {box: at for at, box in enumerate(model.boxes())}
    hurry = ", nslimit=1, mclimit=0.1, splines=line" if len(model.arrows) > _CROWDED else ""
    yield f"digraph {{ graph [rankdir={rankdir}, nodesep=0.36, ranksep=0.33{hurry}]"
    yield 'node [shape=box, fixedsize=true, label=""] edge [arrowsize=0.6]'
    on_path = set(model.path)
    for at, alike in enumerate(zip(*[panel.boxes() for panel in group], strict=True)):
        sizes = zip(*map(labels.size_of, alike), strict=True)
        width, height = (2 * math.ceil(max(each) / 2) / _POINTS_PER_INCH for each in sizes)
        trunk = ", group=trunk" if alike[0] in on_path else ""
        yield f"{at} [width={width:.4f}, height={height:.4f}{trunk}]"
    headings = [
        max(labels.heading_width(frame.title, frame.subtitle) for frame in alike)
        for alike in zip(*map(frames_in, group), strict=True)
    ]
    yield from _clusters(model, index, headings, count())
    for at, arrows in enumerate(zip(*[panel.arrows for panel in group], strict=True)):
        options = f"id={at}" + ", weight=12" * arrows[0].trunk
        if arrows[0].label:
            texts = [labels.line(arrow.text.replace("\n", " ")) for arrow in arrows]
            width = max(labels.width_of(text, labels.DETAIL_SIZE) for text in texts)
            options += f", label={_blank(width + 8, labels.DETAIL_LINE)}"
        yield f"{index[arrows[0].source]} -> {index[arrows[0].target]} [{options}]"
    yield "}"


def _clusters(
    frame: Frame, index: dict[Box, int], headings: list[float], numbers: Iterator[int]
) -> Iterator[str]:
    for part in frame.contents:
        if isinstance(part, Frame):
            number = next(numbers)
            height = labels.TITLE_LINE + labels.DETAIL_LINE * bool(part.subtitle)
            label = _blank(headings[number] + 8, height)
            yield f"subgraph cluster_{number} {{ graph [margin=12, labeljust=l, label={label}]"
            yield " ".join(str(index[each]) for each in part.contents if isinstance(each, Box))
            yield from _clusters(part, index, headings, numbers)
            yield "}"


def _blank(width: float, height: float) -> str:
    size = f'fixedsize="true" width="{width:.0f}" height="{height:.0f}"'
    return f'<<table border="0" cellpadding="0" {size}><tr><td></td></tr></table>>'


def _parsed(drawn: dict[str, Any]) -> Layout:
    _, _, width, height = map(float, drawn.get("bb", "0,0,0,0").split(","))

    def point(text: str) -> Point:
        *_, x, y = text.split(",")
        return Point(float(x), height - float(y))

    boxes, frames, routes = {}, {}, {}
    for part in drawn.get("objects", ()):
        if part["name"].startswith("cluster_"):
            left, low, right, high = map(float, part.get("bb", "0,0,0,0").split(","))
            centre = (left + right) / 2, height - (low + high) / 2
            number = int(part["name"].removeprefix("cluster_"))
            frames[number] = Rectangle(*centre, right - left, high - low)
        else:
            size = (float(part[side]) * _POINTS_PER_INCH for side in ("width", "height"))
            boxes[int(part["name"])] = Rectangle(*point(part["pos"]), *size)
    centres = {part["_gvid"]: part.get("pos") for part in drawn.get("objects", ())}
    for edge in drawn.get("edges", ()):
        # Where Graphviz fails to route an edge it leaves it out. A straight line keeps it.
        straight = [centres[edge[end]] for end in ("tail", "tail", "head", "head")]
        words = edge["pos"].partition(";")[0].split() if "pos" in edge else straight
        tip = next((point(word) for word in words if word.startswith("e,")), None)
        curve = [point(word) for word in words if not word.startswith(("e,", "s,"))]
        routes[int(edge["id"])] = Route(curve, tip, point(edge["lp"]) if "lp" in edge else None)
    return Layout(width, height, _in_order(boxes), _in_order(frames), _in_order(routes))


def _in_order(parts: dict[int, Any]) -> list[Any]:
    return [parts[number] for number in sorted(parts)]
