"""Writes panels as DOT clusters, nodes and edges, with the attributes that guide their layout.

`dot.py` adds the text and colours of a file, and `pictures.py` the final positions.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import pairwise

from dotgrad.view.parts import Arrow, Box, Frame, Panel
from dotgrad.writers.geometry import (
    BOX_GAP,
    FRAME_MARGIN,
    PANEL_GAP,
    POINTS_PER_INCH,
    RANK_GAP,
    Size,
    flows_vertically,
)
from dotgrad.writers.labels import Sizes

# Gives the markup of a frame's title or an arrow's text, which is to take so much room.
Labeller = Callable[[Frame | Arrow, Size], str]


class DotGraph:
    """Columns stand side by side, and each stacks some panels along the flow.

    Attributes:
        settings: The statements that come before all nodes.
        attributes: Those of each part, as `name=value`.
        names: The ID of each box, and of each frame that is a cluster.
        edges: Each arrow with its tail and its head.
    """

    def __init__(self, columns: Sequence[Sequence[Panel]], sizes: Sizes, rankdir: str) -> None:
        self.sizes, self.rankdir = sizes, rankdir
        self.columns = {Frame(contents=[*column]): column for column in columns}
        self.panels = panels = [panel for column in columns for panel in column]
        self.boxes = [box for panel in panels for box in panel.boxes()]
        self.frames = [frame for panel in panels for frame in panel.outlined()]
        self.edges = {it: (it.source, it.target) for panel in panels for it in panel.arrows}
        self.settings = ["node [shape=box]", "edge [arrowsize=0.55]"]
        self.attributes: defaultdict[Box | Frame | Arrow, list[str]] = defaultdict(list)
        # A stored graph is read back by the numbers of its nodes.
        self.names: dict[Box | Frame, str] = {
            box: f"n{at}" if box.record is None else str(box.nodes[0])
            for at, box in enumerate(self.boxes)
        }
        clusters = [*self.columns, *self.frames] if len(columns) > 1 else self.frames
        self.names |= {frame: f"cluster_{at}" for at, frame in enumerate(clusters)}
        for box in self.boxes:
            self.attributes[box] = [_size_attributes(sizes[box])]

    def guide_layout(self, label: Labeller) -> None:
        """Add labels, and what makes `dot` keep main paths straight and rows and columns apart."""
        attributes, count = self.attributes, len(self.columns)
        # The two lines of a U need room between them, for the edges across.
        is_bent = len(self.panels) == 1 and any((it.span or 0) < 0 for it in self.edges)
        gaps = f"nodesep={_inches(BOX_GAP * (3 if is_bent else 1))}, ranksep={_inches(RANK_GAP)}"
        self.settings.append(f"graph [rankdir={self.rankdir}, {gaps}]")
        if count > 1:
            # Each column is laid out alone, so a tall box in one stretches no rank of another.
            self.settings.append(f"graph [pack={PANEL_GAP}, packmode=array_it{count}]")
        for arrow in self.edges:
            if arrow.trunk:
                attributes[arrow].append("weight=12")
            if arrow.span is not None or arrow in self.sizes:
                attributes[arrow] += self._row_attributes(arrow, label)
        paths = (path for panel in self.panels for path in (panel.path, panel.second_path) if path)
        for number, path in enumerate(paths):
            for box in path:
                attributes[box].append(f"group=trunk{number}")
        ties = [tie for panel in self.panels for tie in panel.ties]
        for column, panels in self.columns.items():
            attributes[column] += ['margin=0, peripheries=0, label=""']
            for upper, lower in pairwise(panels):
                ties.append(Arrow(upper.path[-1], lower.path[0], span=1 if upper.title else 2))
        for tie in ties:
            self.edges[tie] = tie.source, tie.target
            attributes[tie].append(f"style=invis, weight=0, minlen={tie.span}")
        for panel in self.panels:
            for frame in panel.outlined():
                size, inside = self.sizes[frame], set(frame.boxes())
                entering = (it.target in inside and it.source not in inside for it in panel.arrows)
                if frame.title and flows_vertically(self.rankdir) and any(entering):
                    # Blank room beside the title lets an edge down the middle pass it.
                    size = Size(2 * (size.width + FRAME_MARGIN), size.height)
                text = label(frame, size)
                attributes[frame].append(f"labeljust=l, margin={FRAME_MARGIN}, label=<{text}>")

    def _row_attributes(self, arrow: Arrow, label: Labeller) -> Iterator[str]:
        if arrow.span is not None:
            yield f"minlen={abs(arrow.span)}"
        if (arrow.span or 0) < 0:
            self.edges[arrow] = arrow.downward
            yield f"dir=back, arrowtail={'normal' if arrow.has_gradient else 'onormal'}"
        if arrow not in self.sizes:
            return
        # A `label` takes a rank of its own, which is too much for a count or a sign. Graphviz does
        # not place one at all in a picture of several columns.
        text, wants_rank = label(arrow, self.sizes[arrow]), arrow.label and arrow.span is None
        if wants_rank and len(self.columns) == 1:
            yield f"label=<{text}>"
            return
        distance = 0.7 + self.sizes[arrow].width / 20  # In tens of points.
        yield f"headlabel=<{text}>, labelangle=-62, labeldistance={distance:g}"
        if wants_rank:
            yield "minlen=2"

    def text(self, closing: Sequence[str] = ()) -> str:
        """Clusters do not inherit the `closing` statements, since those come last."""
        lines = ["digraph dotgrad {", *[f"  {each};" for each in self.settings]]
        # Graphviz packs before it turns the picture, which would put the first row at the bottom.
        for column in [*self.columns][:: 1 if flows_vertically(self.rankdir) else -1]:
            lines += self._frame_lines(column, "  ")
        for arrow, (tail, head) in self.edges.items():
            look = f" [{', '.join(self.attributes[arrow])}]" if arrow in self.attributes else ""
            lines.append(f"  {self.names[tail]} -> {self.names[head]}{look};")
        return "\n".join([*lines, *[f"  {each};" for each in closing], "}\n"])

    def _frame_lines(self, frame: Frame, indent: str) -> Iterator[str]:
        inner = indent + "  " * (frame in self.names)
        if frame in self.names:
            yield f"{indent}subgraph {self.names[frame]} {{"
            yield f"{inner}graph [{', '.join(self.attributes[frame])}];"
        for part in frame.contents:
            if isinstance(part, Box):
                yield f"{inner}{self.names[part]} [{', '.join(self.attributes[part])}];"
            else:
                yield from self._frame_lines(part, inner)
        if frame in self.names:
            yield f"{indent}}}"


@cache
def _size_attributes(size: Size) -> str:
    return f"width={_inches(size.width)}, height={_inches(size.height)}"


def _inches(points: float) -> str:
    return f"{points / POINTS_PER_INCH:.3f}"
