"""Styled DOT. A whole graph carries its records along; anything folded is only a picture."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import count, pairwise

from dotgrad.model.drawable import Drawable
from dotgrad.model.packing import ATTRIBUTE, packed
from dotgrad.model.records import FORMAT, VERSION, Record
from dotgrad.view.build import view_of
from dotgrad.view.parts import Arrow, Box, Frame, Panel, View
from dotgrad.writers.dot_legend import CHANGE_SIGNS, legend
from dotgrad.writers.dot_text import font, markup, quoted, tooltip
from dotgrad.writers.style import Style
from dotgrad.writers.theme import THEMES, Palette

_FONT = '"Helvetica,Arial,sans-serif"'
_MOST_DETAILS = 12
_PICTURE_NOTICE = (
    "// Only a picture: folded blocks hide detail, so it does not read back as the whole graph.\n"
    "// For that, use `dotgrad convert`, or JSON from any command."
)


def write(result: Drawable, style: Style) -> str:
    return dot_of(view_of(result, style.color_by), style)


def dot_of(view: View, style: Style, *, with_legend: bool = True) -> str:
    return "\n".join(_Drawing(view, style).lines(with_legend))


class _Drawing:
    def __init__(self, view: View, style: Style) -> None:
        self.view, self.style, self.theme = view, style, THEMES[style.theme]
        self.palette = Palette(view, self.theme)
        self.clusters = count()
        self.trunks = {box: at for at, panel in enumerate(view.panels) for box in panel.path}

    def lines(self, with_legend: bool) -> Iterator[str]:
        view, theme = self.view, self.theme
        header: Record = {"format": FORMAT, "version": VERSION}
        if view.record is None:
            yield _PICTURE_NOTICE
        header |= {"picture": True} if view.record is None else {"graph": view.record}
        yield "digraph dotgrad {"
        yield f"  graph [{ATTRIBUTE}={quoted(packed(header))}];"
        yield (
            f'  graph [rankdir={self.style.rankdir}, bgcolor="{theme.background}", pad=0.2, '
            f'nodesep=0.3, ranksep=0.25, fontname={_FONT}, tooltip=" "];'
        )
        yield (
            f'  node [shape=box, style="filled,rounded", height=0.28, width=0.8, '
            f'margin="0.11,0.045", fontname={_FONT}, fontsize=11, fontcolor="{theme.text}"];'
        )
        yield (
            f'  edge [color="{theme.edge}", arrowsize=0.55, fontname={_FONT}, fontsize=9, '
            f'fontcolor="{theme.faint}"{"" if view.directed else ", dir=none"}];'
        )
        for panel in view.panels:
            yield from self.frame(panel, "  ")
            yield from map(self.arrow, panel.arrows)
        for column in _columns(view.panels):
            for upper, lower in pairwise(column):
                yield f"  {upper.path[-1].id} -> {lower.path[0].id} [style=invis, minlen=2];"
        if with_legend:  # Last, so that clusters do not inherit it.
            yield f"  graph [labelloc=b, labeljust=l, label={legend(view, self.palette)}];"
        yield "}\n"

    def frame(self, frame: Frame, indent: str) -> Iterator[str]:
        theme = self.theme
        is_cluster = bool(frame.title) or len(self.view.panels) > 1
        inner = indent + "  " * is_cluster
        if is_cluster:
            yield f"{indent}subgraph cluster_{next(self.clusters)} {{"
            lines = [font(f"<b>{markup(frame.title)}</b>", 11, theme.text)]
            lines += [font(markup(frame.subtitle), 9, theme.faint)] if frame.subtitle else []
            label = f"<{_stacked(lines, 'left')}>" if frame.title else '""'
            colours = f'color="{theme.rule}", fillcolor="{theme.panel}"'
            look = f'style="filled,rounded", {colours}' if frame.title else "color=transparent"
            yield f"{inner}graph [label={label}, labeljust=l, margin=10, {look}];"
        for part in frame.contents:
            if isinstance(part, Box):
                yield f"{inner}{part.id} [{', '.join(self.box(part))}];"
            else:
                yield from self.frame(part, inner)
        if is_cluster:
            yield f"{indent}}}"

    def box(self, box: Box) -> Iterator[str]:
        fills, line = self.palette.of_box(box)
        fill = ":".join(fills)
        yield f"label=<{self.label(box)}>"
        if box.role == "port":
            yield 'shape=plaintext, style="", width=0.3, height=0.2, margin="0.04,0.02"'
        else:
            yield f'fillcolor="{fill}", color="{line}"'
        if box.role == "block" or box.severity is not None or box.change is not None:
            yield f"penwidth={2.4 if box.severity else 1.3}"
        if box.role == "block" and box.block is not None and len(box.block.instances) > 1:
            yield 'shape=box3d, style=filled, margin="0.15,0.1"'
        elif box.role in ("leaf", "output", "saved", "value", "idle"):
            yield "style=filled"
        elif box.inferred:
            yield 'style="filled,rounded,dashed"'
        if box in self.trunks:
            yield f"group=trunk{self.trunks[box]}"
        if box.tooltip:
            yield f"tooltip={tooltip(box.tooltip)}"
        if box.record is not None:
            yield f"{ATTRIBUTE}={quoted(packed(box.record))}"

    def label(self, box: Box) -> str:
        theme = self.theme
        title = markup(
            box.title if box.change is None else f"{CHANGE_SIGNS[box.change]} {box.title}"
        )
        if box.role in ("port", "idle"):
            title = font(f"<i>{title}</i>", 10, theme.faint)
        elif box.role in ("block", "output"):
            title = f"<b>{title}</b>"
        details = box.details
        if len(details) > _MOST_DETAILS:
            details = [*details[: _MOST_DETAILS - 1], "…"]
        lines = [title, *(font(markup(detail), 9, theme.faint) for detail in details)]
        return _stacked(lines, "center") if details else title

    def arrow(self, arrow: Arrow) -> str:
        parts = []
        if arrow.trunk:
            parts.append("weight=12")
        if arrow.kind != "data":
            parts.append("style=dotted, arrowhead=none")
        elif arrow.inferred:
            parts.append("style=dashed")
        text = arrow.text
        if arrow.change is not None:
            parts.append(f'color="{self.theme.paints[arrow.change][1]}", penwidth=1.8')
            parts += ["arrowhead=onormal"] if arrow.change == "removed" else []
            text = f"{CHANGE_SIGNS[arrow.change]} {text}".strip()
        if text:
            lines = "<br/>".join(f" {markup(line)} " for line in text.split("\n")[:_MOST_DETAILS])
            # A real label takes a rank of its own, which is too much for a count or a sign.
            parts.append(f"{'label' if arrow.label else 'headlabel'}=<{lines}>")
            parts += [] if arrow.label else [f"labelangle=-62, labeldistance={1 + len(text) / 4}"]
        if arrow.record is not None:
            parts.append(f"{ATTRIBUTE}={quoted(packed(arrow.record))}")
        attributes = f" [{', '.join(parts)}]" if parts else ""
        return f"  {arrow.source.id} -> {arrow.target.id}{attributes};"


def _stacked(lines: list[str], align: str) -> str:
    """Lines of different sizes. A table spaces them alike in every Graphviz; `<br/>` does not."""
    side = "" if align == "center" else f' align="{align}"'
    rows = "".join(f"<tr><td{side}>{line}</td></tr>" for line in lines)
    return f'<table border="0" cellspacing="0" cellpadding="0">{rows}</table>'


def _columns(panels: list[Panel]) -> list[list[Panel]]:
    """The bodies, stacked so that they fill the room beside the spine."""
    heights = {panel: len(panel.path) + 1 for panel in panels if panel.path}
    # A column is about as wide as five rows are tall.
    limit = max([*heights.values(), math.sqrt(5 * sum(heights.values()))])
    columns: list[list[Panel]] = []
    for panel in filter(heights.__contains__, panels[1:]):
        for column in columns:
            if sum(map(heights.__getitem__, column)) + heights[panel] <= limit:
                column.append(panel)
                break
        else:
            columns.append([panel])
    return columns
