"""Styled DOT. A whole graph carries its records along; anything folded is only a picture."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from functools import lru_cache, partial

from dotgrad.model.drawable import Drawable
from dotgrad.model.packing import ATTRIBUTE, packed
from dotgrad.model.records import FORMAT, Record
from dotgrad.view.build import view_of
from dotgrad.view.parts import Arrow, Box, Frame, View
from dotgrad.writers import labels
from dotgrad.writers.dot_emitter import Emitter
from dotgrad.writers.dot_legend import legend_of
from dotgrad.writers.dot_text import font, markup, quoted, table, tooltip
from dotgrad.writers.labels import DETAIL_SIZE, TITLE_SIZE
from dotgrad.writers.packing import Measured, columns_of, page_share
from dotgrad.writers.style import Style
from dotgrad.writers.theme import THEMES, Palette

# One name: a Graphviz without fonts, such as viz.js, would measure a list of names as Times.
# pygraphviz's own would replace Helvetica with a much wider font.
_FONT = "Arial"
_PICTURE_NOTICE = (
    "// Only a picture: folded blocks hide detail, so it does not read back as the whole graph.\n"
    "// For that, use `dotgrad convert`, or JSON from any command."
)


def write(result: Drawable, style: Style) -> str:
    return StyledEmitter(paged_view(result, style), style).dot()


def paged_view(result: Drawable, style: Style, known: Mapping[Hashable, Measured] = {}) -> View:
    return view_of(result, style.color_by, partial(page_share, rankdir=style.rankdir, known=known))


class StyledEmitter(Emitter):
    """One that `is_placed` is only written with a layout, so its panels need no columns."""

    def __init__(self, view: View, style: Style, is_placed: bool = False) -> None:
        self.view, self.theme = view, THEMES[style.theme]
        self.palette = Palette(view, self.theme)
        self.legend = legend_of(view, self.palette)
        is_alone = is_placed or len(view.panels) == 1
        columns = [view.panels] if is_alone else columns_of(view.panels, style.rankdir)
        super().__init__(columns, labels.sizes_in(view.panels), style.rankdir, view.directed)

    def opening(self) -> Iterator[str]:
        view, theme = self.view, self.theme
        header: Record = {"format": FORMAT, "version": view.version}
        if view.record is None:
            yield _PICTURE_NOTICE
        header |= {"picture": True} if view.record is None else {"graph": view.record}
        yield "digraph dotgrad {"
        # Not in `graph [...]`, which networkx would skip.
        yield f"  {ATTRIBUTE}={quoted(packed(header))};"
        yield f'  graph [bgcolor="{theme.background}", pad=0.15, fontname={_FONT}, tooltip=" "];'
        # A box grows past its size only where a font is wider than Helvetica.
        yield (
            f'  node [style="filled,rounded", margin="0.05,0", fontname={_FONT}, '
            f'fontsize={TITLE_SIZE}, fontcolor="{theme.text}"];'
        )
        yield (
            f'  edge [color="{theme.edge}", fontname={_FONT}, fontsize={DETAIL_SIZE}, '
            f'fontcolor="{theme.faint}"{"" if view.directed else ", dir=none"}];'
        )

    def closing(self) -> Iterator[str]:
        if self.view.has_legend:  # Last, so that clusters do not inherit it.
            yield f"  graph [labelloc=b, labeljust=l, label=<{self.legend.markup}>];"

    def frame_look(self, frame: Frame, padding: float) -> Iterator[str]:
        # Packed clusters are turned over with the picture, labels and all.
        is_flipped = self.rankdir == "BT" and len(self.columns) > 1
        theme, top = self.theme, "b" if is_flipped else "t"
        if frame.title:
            title, *details = map(markup, labels.frame_lines(frame))
            rows = [font(f"<b>{title}</b>", TITLE_SIZE, theme.text), *self._details(details)]
            width = f' width="{self.sizes[frame].width + padding:.0f}"'
            # Inner clusters inherit whatever is not set, the place of the legend included.
            yield f"peripheries=1, labelloc={top}, label=<{table(rows, 'left', width)}>"
            yield f'style="filled,rounded", color="{theme.rule}", fillcolor="{theme.panel}"'
        else:
            yield 'peripheries=0, label=""'

    def box_look(self, box: Box) -> Iterator[str]:
        title, *details = map(markup, labels.box_lines(box))
        if box.role in ("port", "idle"):
            title = font(f"<i>{title}</i>", TITLE_SIZE, self.theme.faint)
        elif labels.is_bold(box):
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
        if labels.is_stack(box):
            yield "shape=box3d, style=filled"
        elif box.role in ("leaf", "output", "saved", "value", "idle"):
            yield "style=filled"
        elif box.inferred:
            yield 'style="filled,rounded,dashed"'
        if box.tooltip:
            yield f"tooltip={tooltip(box.tooltip)}"
        if box.record is not None:
            yield f"{ATTRIBUTE}={quoted(packed(box.record, label))}"

    def arrow_look(self, arrow: Arrow) -> Iterator[str]:
        if arrow.kind != "data":
            yield "style=dotted, arrowhead=none"
        elif arrow.inferred:
            yield "style=dashed"
        if not arrow.has_gradient:
            yield f'color="{self.theme.paints["idle"][1]}", arrowhead=onormal'
        if arrow.change is not None:
            yield f'color="{self.theme.paints[arrow.change][1]}", penwidth=1.8'
        if arrow.change == "removed":
            yield "arrowhead=onormal"
        if arrow.record is not None:
            label = self.arrow_label(arrow) if arrow in self.sizes else ""
            yield _edge_attribute(tuple(arrow.record.items()), label)

    def arrow_label(self, arrow: Arrow) -> str:
        return "<br/>".join(f" {markup(line)} " for line in labels.arrow_lines(arrow))

    def _details(self, lines: list[str]) -> list[str]:
        return [font(line, DETAIL_SIZE, self.theme.faint) for line in lines]


@lru_cache(maxsize=256)
def _edge_attribute(record: tuple[tuple[str, object], ...], label: str) -> str:
    return f"{ATTRIBUTE}={quoted(packed(dict(record), label))}"
