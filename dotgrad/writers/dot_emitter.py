"""The one piece of code that writes clusters, boxes, trunks and edges as DOT.

`Emitter` writes what decides a layout, with blank room in the place of text. That is all that a
report needs from Graphviz. The subclass in `dot.py` adds the text and the colours of a file.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise

from dotgrad.view.parts import Arrow, Box, Frame, Panel
from dotgrad.writers.dot_text import quoted, table
from dotgrad.writers.geometry import (
    BOX_GAP,
    FRAME_MARGIN,
    PANEL_GAP,
    RANK_GAP,
    Layout,
    Point,
    Size,
    Sizes,
    flows_vertically,
)

POINTS_PER_INCH = 72
_TRUNK_WEIGHT = 12


class Emitter:
    """
    Attributes:
        columns: Untitled frames that stand side by side. Each stacks some panels along the flow.
        clusters: The name of the cluster of each frame that needs one.
    """

    def __init__(
        self, columns: Sequence[Sequence[Panel]], sizes: Sizes, rankdir: str, directed: bool = True
    ) -> None:
        self.directed = directed
        self.columns = {Frame(contents=[*column]): column for column in columns}
        self.sizes, self.rankdir = sizes | dict.fromkeys(self.columns, Size(0, 0)), rankdir
        self.panels = [panel for column in columns for panel in column]
        frames = [*self.columns] if len(columns) > 1 else []
        frames += [panel for panel in self.panels if panel.title]
        frames += [frame for panel in self.panels for frame in panel.frames()]
        self.clusters = {frame: f"cluster_{number}" for number, frame in enumerate(frames)}
        self._entered = {
            frame
            for panel in self.panels
            for frame in panel.frames()
            if frame.title and (inside := set(frame.boxes()))
            if any(each.target in inside and each.source not in inside for each in panel.arrows)
        }
        paths = [path for panel in self.panels for path in (panel.path, panel.second_path) if path]
        self._trunks = {box: at for at, path in enumerate(paths) for box in path}
        self._looks: dict[Box, str] = {}

    def dot(self, layout: Layout | None = None) -> str:
        """With a `layout`, Graphviz draws every part where that has it, and places none itself."""
        return "\n".join(self._lines(layout))

    def title_padding(self, frame: Frame) -> float:
        """Blank room to the right of a title, so that an edge down the middle misses it."""
        is_entered = frame in self._entered and flows_vertically(self.rankdir)
        return self.sizes[frame].width + 2 * FRAME_MARGIN if is_entered else 0

    def opening(self) -> Iterable[str]:
        yield "digraph {"
        yield '  node [fixedsize=true, label=""];'
        yield f"  edge [dir={'forward' if self.directed else 'none'}];"

    def closing(self) -> Iterable[str]:
        return ()

    def frame_look(self, frame: Frame, padding: float) -> Iterable[str]:
        width, height = self.sizes[frame]
        return [f"label=<{_blank(width + padding, height)}>" if height else 'label=""']

    def box_look(self, box: Box) -> Iterable[str]:
        return ()

    def arrow_look(self, arrow: Arrow) -> Iterable[str]:
        return ()

    def arrow_label(self, arrow: Arrow) -> str:
        return _blank(*self.sizes[arrow])

    def _lines(self, layout: Layout | None) -> Iterator[str]:
        yield from self.opening()
        # The two lines of a U need room between them, for the edges across.
        is_bent = len(self.panels) == 1 and any(map(is_turned, self.panels[0].arrows))
        gaps = f"nodesep={_inches(BOX_GAP * (3 if is_bent else 1))}, ranksep={_inches(RANK_GAP)}"
        yield f"  graph [rankdir={self.rankdir}, {gaps}];"
        yield "  node [shape=box];"
        yield "  edge [arrowsize=0.55];"
        if layout is not None:
            yield "  graph [layout=nop2];"
        elif len(self.columns) > 1:
            # Each column is laid out alone, so a tall box in one stretches no rank of another.
            yield f"  graph [pack={PANEL_GAP}, packmode=array_it{len(self.columns)}];"
        # Graphviz packs before it turns the picture, which would put the first row at the bottom.
        columns = list(self.columns.items())[:: 1 if flows_vertically(self.rankdir) else -1]
        for frame, panels in columns:
            yield from self._frame(frame, "  ", layout)
            for upper, lower in pairwise(panels if layout is None else ()):
                look = f"style=invis, weight=0, minlen={1 if upper.title else 2}"
                yield f"  {upper.path[-1].id} -> {lower.path[0].id} [{look}];"
        for panel in self.panels:
            yield from (self._arrow(arrow, layout) for arrow in panel.arrows)
            for tie in panel.ties if layout is None else ():
                look = f"style=invis, weight=0, minlen={tie.span}"
                yield f"  {tie.source.id} -> {tie.target.id} [{look}];"
        yield from self.closing()
        if layout is not None and layout.legend is not None:
            yield f'  graph [lp="{_spelled(layout.legend, layout)}"];'
        yield "}\n"

    def _frame(self, frame: Frame, indent: str, layout: Layout | None) -> Iterator[str]:
        inner = indent + "  " * (frame in self.clusters)
        if frame in self.clusters:
            parts = ["labeljust=l", f"margin={0 if frame in self.columns else FRAME_MARGIN}"]
            parts += self.frame_look(frame, 0 if layout else self.title_padding(frame))
            if layout is not None:
                area = layout.frames[frame]
                corners = Point(area.left, area.bottom), Point(area.right, area.top)
                parts.append(f'bb="{",".join(_spelled(each, layout) for each in corners)}"')
                if frame in layout.titles:
                    parts.append(f'lp="{_spelled(layout.titles[frame].centre, layout)}"')
            yield f"{indent}subgraph {self.clusters[frame]} {{"
            yield f"{inner}graph [{', '.join(parts)}];"
        for part in frame.contents:
            if isinstance(part, Box):
                yield inner + self._box(part, layout)
            else:
                yield from self._frame(part, inner, layout)
        if frame in self.clusters:
            yield f"{indent}}}"

    def _box(self, box: Box, layout: Layout | None) -> str:
        like = box.like or box
        if like not in self._looks:
            width, height = map(_inches, self.sizes[box])
            self._looks[like] = ", ".join([*self.box_look(box), f"width={width}, height={height}"])
        parts = [self._looks[like]]
        if box in self._trunks:
            parts.append(f"group=trunk{self._trunks[box]}")
        if layout is not None:
            parts.append(f'pos="{_spelled(layout.boxes[box].centre, layout)}"')
        return f"{box.id} [{', '.join(parts)}];"

    def _arrow(self, arrow: Arrow, layout: Layout | None) -> str:
        parts = [f"weight={_TRUNK_WEIGHT}"] if arrow.trunk else []
        parts += self.arrow_look(arrow)
        start, end = arrow.source, arrow.target
        if arrow.span is not None and layout is None:
            parts.append(f"minlen={abs(arrow.span)}")
            if is_turned(arrow):
                start, end = end, start
                parts.append(f"dir=back, arrowtail={'normal' if arrow.has_gradient else 'onormal'}")
        # A real label takes a rank of its own, which is too much for a count or a sign.
        # Graphviz does not place one at all in a picture of several columns.
        is_real = bool(arrow.label) and len(self.columns) == 1 and arrow.span is None
        label, position = ("label", "lp") if is_real else ("headlabel", "head_lp")
        if arrow in self.sizes:
            parts.append(f"{label}=<{self.arrow_label(arrow)}>")
            parts += ["minlen=2"] if arrow.label and not is_real and arrow.span is None else []
            if not is_real:  # Graphviz counts this distance in tens of points.
                parts.append(
                    f"labelangle=-62, labeldistance={0.7 + self.sizes[arrow].width / 20:g}"
                )
        if layout is not None:
            route = layout.routes[arrow]
            strokes = [" ".join(_spelled(at, layout) for at in each) for each in route.strokes()]
            if route.tip is not None:
                strokes[-1] = f"e,{_spelled(route.tip, layout)} {strokes[-1]}"
            parts.append(f"pos={quoted(';'.join(strokes))}")
            if route.text is not None:
                parts.append(f'{position}="{_spelled(route.text, layout)}"')
        attributes = f" [{', '.join(parts)}]" if parts else ""
        return f"  {start.id} -> {end.id}{attributes};"


def is_turned(arrow: Arrow) -> bool:
    """Graphviz only ranks downward, so an arrow that goes up is given to it the other way round."""
    return (arrow.span or 0) < 0


def _blank(width: float, height: float) -> str:
    return table([""], attributes=f' fixedsize="true" width="{width:.0f}" height="{height:.0f}"')


@cache
def _inches(points: float) -> str:
    return f"{points / POINTS_PER_INCH:.3f}"


def _spelled(point: Point, layout: Layout) -> str:
    """Graphviz counts upward from the bottom."""
    return f"{point.x:.1f},{layout.size.height - point.y:.1f}"
