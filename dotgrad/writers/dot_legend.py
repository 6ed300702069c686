"""The legend of a picture, as the graph's label, so that it adds no nodes."""

from __future__ import annotations

from textwrap import wrap
from typing import get_args

from dotgrad.ops import Category
from dotgrad.view.parts import View
from dotgrad.writers.dot_text import font, markup
from dotgrad.writers.theme import Palette

CHANGE_SIGNS = {"added": "+", "removed": "−", "changed": "~"}

_FAMILIES = {"linear": "weights", "pool": "pool, reduce", "shape": "reshape"}
_WIDTH = 84
_MOST_NOTES = 12
_SCALE_SWATCHES = 5


def legend(view: View, palette: Palette) -> str:
    theme, rows = palette.theme, []
    if swatches := _swatches(view, palette):
        cells = "".join(
            f'<td bgcolor="{fill}" color="{line}" border="1" style="rounded">'
            f"{font(f' {markup(text)} ', 9, theme.text)}</td>"
            for text, fill, line in swatches
        )
        # Without a fixed size, the swatches would stretch to the width of the notes.
        width = sum(6 * len(text) + 26 for text, *_ in swatches)
        size = f'fixedsize="true" width="{width}" height="28"'
        rows.append(
            f'<table border="0" cellspacing="3" cellpadding="2" align="left" {size}>'
            f"<tr>{cells}</tr></table>"
        )
    notes = view.notes[:_MOST_NOTES]
    if len(view.notes) > len(notes):
        notes.append(f"{len(view.notes) - len(notes):,} more notes are in the text output.")
    if view.scale is not None:
        notes.insert(0, f"Colour is {view.scale.measure.noun}, on a log scale.")
    if view.title:
        rows.append(font(f"<b>{markup(view.title, _WIDTH)}</b>", 11, theme.text))
    rows += [font(markup(line, 2 * _WIDTH), 10, theme.text) for line in wrap(view.summary, _WIDTH)]
    lines = [line for note in notes for line in wrap(note, _WIDTH, max_lines=4, placeholder=" …")]
    rows += [font(markup(line, 2 * _WIDTH), 9, theme.faint) for line in lines]
    body = "".join(f'<tr><td align="left">{row}</td></tr>' for row in rows)
    gap = '<tr><td height="10"></td></tr>'
    return f'<<table border="0" cellspacing="0" cellpadding="1">{gap}{body}</table>>'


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
    families = {box.category for box in boxes}
    if families <= {None, "other"}:
        return []
    used_families = [family for family in get_args(Category) if family in families]
    return [(_FAMILIES.get(family, family), *theme.paints[family]) for family in used_families]
