"""The legend of a picture, as a label, so that it adds no nodes."""

from __future__ import annotations

from textwrap import shorten, wrap
from typing import NamedTuple, get_args

from dotgrad.base.wording import printable
from dotgrad.model.ops import Category
from dotgrad.view.parts import View
from dotgrad.writers.dot_text import font, markup, table
from dotgrad.writers.geometry import Size
from dotgrad.writers.labels import CHANGE_SIGNS, DETAIL_SIZE, TITLE_SIZE, line, width_of
from dotgrad.writers.theme import FAMILY_NAMES, Palette

# In letters and in points: about as wide as a spine, under which it often stands.
_LINE_LETTERS, _SWATCHES_WIDTH = 84, 400
_MOST_NOTE_LINES = 8
_SCALE_SWATCHES = 5
_SWATCH = Size(14, 22)
_LEADING = 2


class Legend(NamedTuple):
    markup: str
    size: Size


def legend_of(view: View, palette: Palette) -> Legend:
    theme = palette.theme

    def row(text: str, size: int, colour: str, bold: bool = False) -> Legend:
        inner = f"<b>{markup(text)}</b>" if bold else markup(text)
        return Legend(font(inner, size, colour), Size(width_of(text, size, bold), size + _LEADING))

    if not view.has_legend:
        return Legend("", Size(0, 0))
    notes = view.notes
    if view.scale is not None:
        notes = [f"Colour is {view.scale.measure.noun}, on a log scale.", *notes]
    lines = [part for text in (*view.caption, " ".join(notes)) for part in _wrapped(text)]
    rows = [row(" ", DETAIL_SIZE, theme.text), *_swatch_rows(_swatches(view, palette), theme.text)]
    if view.title:
        rows.append(row(line(view.title), TITLE_SIZE, theme.text, bold=True))
    rows += [row(text, DETAIL_SIZE + 1, theme.text) for text in _wrapped(view.summary)]
    rows += [row(text, DETAIL_SIZE, theme.faint) for text in (*lines, *_one_line(view.caveats))]
    size = Size(max(each.size.width for each in rows), sum(each.size.height for each in rows))
    return Legend(table([each.markup for each in rows], "left"), size)


def _wrapped(text: str) -> list[str]:
    return wrap(printable(text), _LINE_LETTERS, max_lines=_MOST_NOTE_LINES, placeholder=" …")


def _one_line(caveats: list[str]) -> list[str]:
    """The start of the first one. `read` has spelled them all out on standard error."""
    more = f" (+{len(caveats) - 1} more)" * (len(caveats) > 1)
    first = (printable(text).partition(". ")[0] for text in caveats[:1])
    return [
        shorten(f"Caveat: {text}", _LINE_LETTERS - len(more), placeholder=" …") + more
        for text in first
    ]


def _swatch_rows(swatches: list[tuple[str, str, str]], text_colour: str) -> list[Legend]:
    rows: list[list[tuple[str, float]]] = []
    for text, fill, border in swatches:
        width = width_of(text, DETAIL_SIZE) * 1.1 + _SWATCH.width  # With room for wider fonts.
        if not rows or sum(used for _, used in rows[-1]) + width > _SWATCHES_WIDTH:
            rows.append([])
        look = f'bgcolor="{fill}" color="{border}" border="1" style="rounded"'
        rows[-1].append((f"<td {look}>{font(markup(text), DETAIL_SIZE, text_colour)}</td>", width))
    legends = []
    for row in rows:
        cells, widths = zip(*row, strict=True)
        size = Size(round(sum(widths)) + 3, _SWATCH.height)
        # Without a fixed size, the swatches would stretch to the width of the notes.
        fixed = f'fixedsize="true" width="{size.width}" height="{size.height}"'
        start = f'<table border="0" cellspacing="3" cellpadding="1" align="left" {fixed}>'
        legends.append(Legend(f"{start}<tr>{''.join(cells)}</tr></table>", size))
    return legends


def _swatches(view: View, palette: Palette) -> list[tuple[str, str, str]]:
    theme, scale, boxes = palette.theme, view.scale, view.boxes()
    if palette.changes:
        used = [
            (change, sign) for change, sign in CHANGE_SIGNS.items() if change in palette.changes
        ]
        return [(f"{sign} {change}", *theme.paints[change]) for change, sign in used]
    if scale is not None:
        steps = (step / (_SCALE_SWATCHES - 1) for step in range(_SCALE_SWATCHES))
        values = (scale.low ** (1 - share) * scale.high**share for share in steps)
        shades = {scale.measure.number_text(each): scale.shade(each) for each in values}
        return [(text, palette.fills[name], palette.fills[name]) for text, name in shades.items()]
    families = {box.category for box in boxes if not box.frozen}
    if families <= {None, "other"}:
        return []
    used_families = [family for family in get_args(Category) if family in families]
    return [(FAMILY_NAMES.get(family, family), *theme.paints[family]) for family in used_families]
