"""The legend of a picture, as the graph's label, so that it adds no nodes."""

from __future__ import annotations

from textwrap import shorten, wrap
from typing import NamedTuple

from dotgrad.base.wording import printable
from dotgrad.view.parts import View
from dotgrad.writers.dot_text import font, markup, table
from dotgrad.writers.geometry import Size
from dotgrad.writers.labels import CHANGE_SIGNS, DETAIL_SIZE, TITLE_SIZE, line, width_of
from dotgrad.writers.theme import FAMILY_NAMES, Palette

# In letters and in points: about as wide as a spine, under which it often stands.
_LINE_LETTERS, _KEY_WIDTH = 96, 430
_MOST_LINES = 8
_SCALE_SWATCHES = 5
_SWATCH = Size(12, 22)


class Legend(NamedTuple):
    statements: list[str]
    size: Size


def legend_of(view: View, palette: Palette) -> Legend:
    if not view.has_legend:
        return Legend([], Size(0, 0))
    theme = palette.theme

    def row(text: str, size: int, colour: str, bold: bool = False) -> tuple[str, Size]:
        inner = f"<b>{markup(text)}</b>" if bold else markup(text)
        return font(inner, size, colour), Size(width_of(text, size, bold), size + 2)

    key = _swatches(view, palette) + [(mark, theme.background, theme.rule) for mark in view.marks]
    lines = [part for text in (*view.caption, *view.notes) for part in _wrapped(text)]
    if view.caveats:  # `read` has spelled them all out on standard error.
        more = f" (+{len(view.caveats) - 1} more)" * (len(view.caveats) > 1)
        first = printable(view.caveats[0]).partition(". ")[0]
        lines.append(shorten(f"Note: {first}", _LINE_LETTERS - len(more), placeholder=" …") + more)
    rows = [row(" ", DETAIL_SIZE, theme.text), *_key_rows(key, theme.text)]
    rows += [row(line(view.title), TITLE_SIZE, theme.text, bold=True)] if view.title else []
    rows += [row(text, DETAIL_SIZE + 1, theme.text) for text in _wrapped(view.summary)]
    rows += [row(text, DETAIL_SIZE, theme.faint) for text in lines]
    label = table([text for text, _ in rows], "left")
    size = Size(max(size.width for _, size in rows), sum(size.height for _, size in rows))
    return Legend([f"graph [labelloc=b, labeljust=l, label=<{label}>]"], size)


def _wrapped(text: str) -> list[str]:
    return wrap(printable(text), _LINE_LETTERS, max_lines=_MOST_LINES, placeholder=" …")


def _key_rows(swatches: list[tuple[str, str, str]], text_colour: str) -> list[tuple[str, Size]]:
    rows: list[tuple[str, int]] = []
    for text, fill, border in swatches:
        width = round(width_of(text, DETAIL_SIZE) * 1.1 + _SWATCH.width)  # Fonts may be wider.
        cells, used = rows.pop() if rows and rows[-1][1] + width <= _KEY_WIDTH else ("", 3)
        look = f'bgcolor="{fill}" color="{border}" border="1" style="rounded"'
        cells += f"<td {look}>{font(markup(text), DETAIL_SIZE, text_colour)}</td>"
        rows.append((cells, used + width))
    # Without a fixed size, the swatches would stretch to the width of the notes.
    start = '<table border="0" cellspacing="3" cellpadding="1" align="left" fixedsize="true"'
    sized = [(cells, Size(width, _SWATCH.height)) for cells, width in rows]
    return [
        (f'{start} width="{size.width}" height="{size.height}"><tr>{cells}</tr></table>', size)
        for cells, size in sized
    ]


def _swatches(view: View, palette: Palette) -> list[tuple[str, str, str]]:
    """The text, fill and border of a sample of each colour in use."""
    theme, scale = palette.theme, view.scale
    changes = [
        (f"{sign} {change}", palette.fills["plain" if scale else change], theme.paints[change][1])
        for change, sign in CHANGE_SIGNS.items()
        if change in palette.changes
    ]
    if scale is None:
        return changes or [(FAMILY_NAMES.get(it, it), *theme.paints[it]) for it in view.families()]
    steps = (step / (_SCALE_SWATCHES - 1) for step in range(_SCALE_SWATCHES))
    values = (scale.low ** (1 - share) * scale.high**share for share in steps)
    fills = {scale.measure.number_text(each): palette.fills[scale.shade(each)] for each in values}
    heading = f"{scale.measure.title}, log scale:", theme.background, theme.background
    return [heading, *[(text, fill, fill) for text, fill in fills.items()], *changes]
