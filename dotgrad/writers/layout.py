"""Has Graphviz place the parts of a panel. Graphviz sees only their sizes, never a user's text."""

from __future__ import annotations

import json
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from dotgrad.view.parts import Frame, Panel
from dotgrad.writers.dot_graph import DotGraph
from dotgrad.writers.dot_text import table
from dotgrad.writers.estimates import needs_plain_layout
from dotgrad.writers.geometry import (
    FRAME_MARGIN,
    QUARTERS,
    Curve,
    Layout,
    Rectangle,
    Route,
    Size,
    part_of,
    point_at,
)
from dotgrad.writers.graphviz import Graphviz
from dotgrad.writers.labels import Sizes
from dotgrad.writers.plain_layout import in_one_line, with_arcs
from dotgrad.writers.titles import clear_titles

# If a title finds no free place, a panel of up to so many boxes is tried again with a wider frame.
_MOST_RETRIED, _MOST_TRIES = 100, 4


def laid_out(
    panel: Panel, sizes: Sizes, rankdir: str, graphviz: Graphviz, share: float = 1
) -> Layout:
    """The panel gets the plain layout if it needs more than a `share` of a picture's work."""
    if needs_plain_layout(panel, share):
        line = in_one_line(panel)
        placed = _placed(line, sizes | {line: sizes[panel]}, {}, rankdir, graphviz)
        _place_texts(layout := with_arcs(placed, panel, rankdir), panel, sizes)
        return layout
    tried, wider = [], Sizes()
    for attempt in range(_MOST_TRIES if len([*panel.boxes()]) <= _MOST_RETRIED else 1):
        layout = _placed(panel, sizes, wider, rankdir, graphviz)
        crowded = _place_texts(layout, panel, sizes)
        tried.append((len(crowded), attempt, layout))
        if not crowded:
            break
        for frame in crowded:
            wider[frame] = Size(1.4 * wider.get(frame, sizes[frame]).width, sizes[frame].height)
    return min(tried)[-1]


def _place_texts(layout: Layout, panel: Panel, sizes: Sizes) -> list[Frame]:
    """Place the texts of arrows and frames. Returns the frames whose title found no free place."""
    texts = []
    for at, (arrow, route) in enumerate(zip(panel.arrows, layout.routes, strict=True)):
        if arrow in sizes:
            centre = route.text or _beside(route, sizes[arrow], layout.boxes)
            layout.routes[at] = route._replace(text=centre)
            texts.append(Rectangle.around(centre, sizes[arrow]))
    frames = panel.outlined()
    return [frames[at] for at in clear_titles(layout, texts)] if any(panel.frames()) else []


def _placed(panel: Panel, sizes: Sizes, wider: Sizes, rankdir: str, graphviz: Graphviz) -> Layout:
    """`wider` gives some frames more room than their titles need."""
    dot = DotGraph([[panel]], sizes | wider, rankdir)
    dot.settings.append('node [fixedsize=true, label=""]')
    dot.guide_layout(_blank)
    drawn = json.loads(graphviz.draw(dot.text(), "json0"), strict=False)
    left, bottom, right, top = _numbers(drawn.get("bb", "0,0,0,0"))
    layout = Layout(Size(right - left, top - bottom), [], [], [], [])

    def point(text: str) -> complex:
        *_, x, y = text.split(",")
        return complex(float(x) - left, top - float(y))  # Graphviz counts upward.

    by_name = {each["name"]: each for each in drawn.get("objects", ())}
    parts = {part: by_name[name] for part, name in dot.names.items()}
    layout.boxes.extend(Rectangle.around(point(parts[box]["pos"]), sizes[box]) for box in dot.boxes)
    for frame in dot.frames:
        x, y, far_x, far_y = _numbers(parts[frame].get("bb", "0,0,0,0"))
        layout.frames.append(area := Rectangle(x - left, top - far_y, far_x - x, far_y - y))
        title = Rectangle.around(point(parts[frame].get("lp") or "0,0"), sizes[frame])
        layout.titles.append(title._replace(left=area.left + FRAME_MARGIN))
    # Edges between the same two nodes keep their order.
    edges: defaultdict[tuple[int, int], deque[dict[str, Any]]] = defaultdict(deque)
    for edge in drawn.get("edges", ()):
        edges[edge["tail"], edge["head"]].append(edge)
    for arrow in panel.arrows:
        tail, head = dot.edges[arrow]
        edge = edges[parts[tail]["_gvid"], parts[head]["_gvid"]].popleft()
        words = edge.get("pos", "").partition(";")[0].split()[:: 1 if tail is arrow.source else -1]
        # Where Graphviz fails to route an edge it leaves it out. A straight line keeps it.
        words = words or [parts[box]["pos"] for box in [arrow.source] * 2 + [arrow.target] * 2]
        line = [point(word) for word in words if word[0] not in "es"]
        tip = next((point(word) for word in words if word[0] in "es"), line[-1])
        curves = (line[at : at + 4] for at in range(0, len(line) - 3, 3))
        kept = [part for curve in curves for part in _kept_within(curve, layout.size.width)]
        layout.routes.append(Route(kept, tip, point(edge["lp"]) if "lp" in edge else None))
    return layout


def _blank(part: object, size: Size) -> str:
    fixed = f' fixedsize="true" width="{size.width or 1:.0f}" height="{size.height or 1:.0f}"'
    return table([""], attributes=fixed)


def _numbers(text: str) -> list[float]:
    return [float(each) for each in text.split(",")]


def _kept_within(curve: Curve, width: float) -> list[Curve]:
    """Graphviz widens a page for control points. Those of shorter parts lie close to the line."""
    if all(0 <= point.real <= width for point in curve):
        return [curve]
    return [part_of(curve, *times) for times in pairwise(QUARTERS)]


def _beside(route: Route, text: Size, boxes: Sequence[Rectangle]) -> complex:
    """The centre for a text at the middle of an arrow: on its right, or above it if it is level.

    Where a box is in the way, it is on the other side.
    """
    curve, time = route.curves[len(route.curves) // 2], len(route.curves) % 2 / 2
    middle = point_at(curve, time)
    way = point_at(curve, time + 0.1) - middle
    slant = abs(way.real) / (abs(way.imag) or 1e-9)
    shift = -0.7j * text.height if slant > 3 else (text.width + slant * text.height) / 2 + 2
    is_blocked = any(map(Rectangle.around(middle + shift, Size(6, 6)).meets, boxes))
    return middle - shift if is_blocked else middle + shift
