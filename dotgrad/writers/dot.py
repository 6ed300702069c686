"""Styled DOT. A whole graph carries its records along; anything folded is only a picture."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, lru_cache, partial

from dotgrad.model.drawable import Drawable
from dotgrad.model.packing import ATTRIBUTE, packed
from dotgrad.model.records import FORMAT, Record
from dotgrad.view.build import view_of
from dotgrad.view.parts import Arrow, Box, Frame, Panel, View
from dotgrad.writers import labels
from dotgrad.writers.dot_graph import DotGraph
from dotgrad.writers.dot_legend import legend_of
from dotgrad.writers.dot_text import font, markup, quoted, table, tooltip
from dotgrad.writers.estimates import expected_size
from dotgrad.writers.geometry import Size
from dotgrad.writers.labels import DETAIL_SIZE, TITLE_SIZE
from dotgrad.writers.packing import columns_of, page_share
from dotgrad.writers.style import Style
from dotgrad.writers.theme import THEMES, Palette

# One name: a Graphviz without fonts, such as viz.js, would measure a list of names as Times.
# pygraphviz's own would replace Helvetica with a much wider font.
_FONT = "fontname=Arial"
_PICTURE_NOTICE = (
    "// Only a picture: folded blocks hide detail, so it does not read back as the whole graph.\n"
    "// For that, use `dotgrad convert`, or JSON from any command.\n"
)


def write_dot(result: Drawable, style: Style) -> str:
    size = cache(partial(expected_size, rankdir=style.rankdir))
    view = view_of(result, style.color_by, lambda panels: page_share([*map(size, panels)]))
    return _PICTURE_NOTICE * (view.record is None) + unplaced_dot(view, style)


def unplaced_dot(view: View, style: Style) -> str:
    """DOT without positions, for `dot` to lay out."""
    columns = [view.panels]
    if len(view.panels) > 1:
        sizes = {it: expected_size(it, style.rankdir).turned(style.rankdir) for it in view.panels}
        columns = columns_of(sizes)
    dot = StyledGraph(view, style, columns)
    dot.guide_layout(dot.label)
    return dot.text(dot.legend.statements)


class StyledGraph(DotGraph):
    """A view's graph with its text, colours and records."""

    def __init__(self, view: View, style: Style, columns: list[list[Panel]]) -> None:
        super().__init__(columns, labels.sizes_in(view.panels), style.rankdir)
        self.theme = theme = THEMES[style.theme]
        self.palette = Palette(view, theme)
        self.legend = legend_of(view, self.palette)
        header: Record = {"format": FORMAT, "version": view.version}
        header |= {"picture": True} if view.record is None else {"graph": view.record}
        self.settings[:0] = [
            # Not in `graph [...]`, which networkx would skip.
            f"{ATTRIBUTE}={quoted(packed(header))}",
            f'graph [bgcolor="{theme.background}", pad=0.15, {_FONT}, tooltip=" "]',
            # A box grows past its size only where a font is wider than Helvetica.
            f'node [style="filled,rounded", margin="0.05,0", {_FONT}, '
            f'fontsize={TITLE_SIZE}, fontcolor="{theme.text}"]',
            f'edge [color="{theme.edge}", {_FONT}, fontsize={DETAIL_SIZE}, '
            f'fontcolor="{theme.faint}"{"" if view.directed else ", dir=none"}]',
        ]
        # Packed clusters are turned over with the picture, labels and all.
        top = "b" if style.rankdir == "BT" and len(columns) > 1 else "t"
        colours = f'style="filled,rounded", color="{theme.rule}", fillcolor="{theme.panel}"'
        for frame in self.frames:  # An inner cluster inherits whatever it does not set.
            outline = f"peripheries=1, labelloc={top}, {colours}"
            self.attributes[frame].append(outline if frame.title else "peripheries=0")
        box_look = cache(lambda box: ", ".join(self._box_look(box)))
        for box in self.boxes:
            self.attributes[box].insert(0, box_look(box.like or box))
        for arrow in self.edges:
            if look := list(self._arrow_look(arrow)):
                self.attributes[arrow] = look

    def label(self, part: Frame | Arrow, room: Size) -> str:
        if isinstance(part, Arrow):
            return "<br/>".join(f" {markup(line)} " for line in labels.arrow_lines(part))
        title, *details = map(markup, labels.frame_lines(part) or [""])
        rows = [font(f"<b>{title}</b>", TITLE_SIZE, self.theme.text), *self._details(details)]
        return table(rows, "left", f' width="{room.width:.0f}"')

    def _box_look(self, box: Box) -> Iterator[str]:
        title, *details = map(markup, labels.box_lines(box))
        if box.role in ("port", "idle"):
            title = font(f"<i>{title}</i>", TITLE_SIZE, self.theme.faint)
        elif box.role in labels.BOLD_ROLES:
            title = f"<b>{title}</b>"
        label = table([title, *self._details(details)]) if details else title
        yield f"label=<{label}>"
        if box.role == "port":
            yield 'shape=plaintext, style=""'
        else:
            fills, line = self.palette.of_box(box)
            yield f'fillcolor="{":".join(fills)}", color="{line}"'
        if box.role == "block" or box.severity is not None or box.change is not None:
            yield f"penwidth={2.4 if box.severity else 1.3}"
        if box.repeats > 1:
            yield "shape=box3d, style=filled"
        elif box.role not in ("op", "block", "port"):
            yield "style=filled"
        elif box.inferred:
            yield 'style="filled,rounded,dashed"'
        if box.tooltip:
            yield f"tooltip={tooltip(box.tooltip)}"
        if box.record is not None:
            yield f"{ATTRIBUTE}={quoted(packed(box.record, label))}"

    def _arrow_look(self, arrow: Arrow) -> Iterator[str]:
        if arrow.kind != "data":
            yield "style=dotted, arrowhead=none"
        elif arrow.inferred:
            yield "style=dashed"
        if not arrow.has_gradient:
            yield f'color="{self.theme.paints["idle"][1]}", arrowhead=onormal'
        if arrow.change is not None:
            yield f'color="{self.theme.paints[arrow.change][1]}", penwidth=1.8'
        if arrow.record is not None:
            label = self.label(arrow, self.sizes[arrow]) if arrow in self.sizes else ""
            yield _edge_attribute(tuple(arrow.record.items()), label)

    def _details(self, lines: list[str]) -> list[str]:
        return [font(line, DETAIL_SIZE, self.theme.faint) for line in lines]


@lru_cache(maxsize=256)
def _edge_attribute(record: tuple[tuple[str, object], ...], label: str) -> str:
    return f"{ATTRIBUTE}={quoted(packed(dict(record), label))}"
