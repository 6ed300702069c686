"""The sheets of one page as SVG: all of them for the script, and the overview as a still."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any, NamedTuple

from markupsafe import Markup

from dotgrad.progress import working_on
from dotgrad.view.measures import measure, value_text
from dotgrad.view.parts import Box, Panel
from dotgrad.writers.html import lettering
from dotgrad.writers.html.drawing import drawing_of
from dotgrad.writers.html.layout import Layout
from dotgrad.writers.html.nodes import Numbering
from dotgrad.writers.html.shades import Scale
from dotgrad.writers.html.sheets import Binder, Sheet

GAP = 44

_PADDING = 22
_HEADING = 54
_ROOM_FOR_COUNT = 72
_MOST_PREVIEWS = 3
_PREVIEW_WIDTH = 1260


class Card(NamedTuple):
    """The frame around a sheet, and where the drawing starts in it."""

    width: int
    height: int
    left: int
    top: int
    title: str
    subtitle: str


class Shading(NamedTuple):
    """A box's least and greatest shade, and the words for them."""

    low: str
    high: str
    text: str


class Still(NamedTuple):
    width: int
    height: int
    sheets: list[tuple[int, Markup]]


class Picture:
    """`macros` are those of `parts/picture.svg`."""

    def __init__(self, binder: Binder, layouts: dict[Panel, Layout], macros: Any) -> None:
        self.binder, self.macros = binder, macros
        self.layouts = {sheet: layouts[sheet.panel] for sheet in binder.sheets}
        self.spine = binder.sheets[0]
        headings: dict[int, float] = {}
        for sheet, layout in self.layouts.items():
            width = lettering.heading_width(sheet.name, sheet.about) + _ROOM_FOR_COUNT
            headings[id(layout)] = max(width, headings.get(id(layout), 0))
        self.cards = {
            sheet: self._card(sheet, headings[id(layout)]) for sheet, layout in self.layouts.items()
        }
        self.previews = self._previews()

    def data(self) -> dict[str, Any]:
        numbers = {sheet: number for number, sheet in enumerate(self.binder.sheets)}
        drawings: Numbering[str] = Numbering()
        sheets: list[dict[str, Any]] = []
        for sheet, card in self.cards.items():
            working_on(f"drawing piece {len(sheets) + 1:,} of {len(numbers):,}")
            sheets.append(
                self.binder.data(sheet, numbers)
                | {"width": card.width, "height": card.height, "card": self._frame(sheet)}
                | {"drawing": drawings[self._drawing(sheet)]}
            )
        boxes = list(self.spine.panel.boxes())
        return {
            "sheets": sheets,
            "drawings": list(drawings),
            "previews": [boxes.index(box) for box in self.previews],
            "apart": self.binder.apart and numbers[self.binder.apart],
            "gap": GAP,
        }

    def still(self, scale: Scale | None) -> Still:
        """The top level beside the bodies of its main blocks."""
        shown = [self.spine, *[self.spine.inside[box][0] for box in self.previews]]
        shown += filter(None, [self.binder.apart])
        sheets, x = [], 0
        for sheet in shown:
            sheets.append((x, self._frame(sheet) + self._drawing(sheet, scale)))
            x += self.cards[sheet].width + GAP
        return Still(x - GAP, max(self.cards[sheet].height for sheet in shown), sheets)

    def _card(self, sheet: Sheet, heading_width: float) -> Card:
        layout, is_spine = self.layouts[sheet], sheet is self.spine
        width = math.ceil(max(layout.width, 0 if is_spine else heading_width)) + 2 * _PADDING
        top = 8 if is_spine else _HEADING
        height = top + math.ceil(layout.height) + _PADDING
        left = round((width - layout.width) / 2)
        return Card(width, height, left, top, *map(lettering.line, (sheet.name, sheet.about)))

    def _frame(self, sheet: Sheet) -> Markup:
        return Markup("" if sheet is self.spine else self.macros.card(self.cards[sheet]))

    def _drawing(self, sheet: Sheet, scale: Scale | None = None) -> Markup:
        drawing = drawing_of(sheet.panel, self.layouts[sheet], self.binder.graph.directed)
        shadings = [scale and self._shading(box, scale) for box in sheet.panel.boxes()]
        return Markup(self.macros.drawing(drawing, self.cards[sheet], shadings))

    def _shading(self, box: Box, scale: Scale) -> Shading | None:
        ends = measure(self.binder.graph, box.nodes, scale.measure)
        if ends is None:
            return None
        text = " to ".join(dict.fromkeys(value_text(end, scale.measure) for end in ends))
        return Shading(scale.shade(ends.low), scale.shade(ends.high), text)

    def _previews(self) -> list[Box]:
        """The first box of each template that holds much of the graph; in a diff, that changed."""
        first: dict[int | None, Box] = {}
        weights: Counter[int | None] = Counter()
        is_diff = bool(self.binder.table.figure.changes)
        for box, sheets in self.spine.inside.items():
            if box.block and sheets[0].size > 1 and (box.change or not is_diff):
                first.setdefault(box.block.template, box)
                weights[box.block.template] += sum(sheet.size for sheet in sheets)
        chosen, width = set(), self.cards[self.spine].width
        for template, _ in weights.most_common(_MOST_PREVIEWS):
            width += GAP + self.cards[self.spine.inside[first[template]][0]].width
            if width <= _PREVIEW_WIDTH:
                chosen.add(template)
        return [box for template, box in first.items() if template in chosen]
