"""The bodies of one page as SVG: all of them for the script, and the overview as a still."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

from markupsafe import Markup

from dotgrad.page.bodies import Body, BodyTable
from dotgrad.page.nodes import Numbering
from dotgrad.page.shading import ShadingTable
from dotgrad.progress import working_on
from dotgrad.view.parts import Box, Panel
from dotgrad.writers import labels
from dotgrad.writers.geometry import Layout
from dotgrad.writers.html.drawing import drawing_of, pixels

GAP = 44

_PADDING = 22
_HEADING = 54
_ROOM_FOR_COUNT = 72
_MOST_PREVIEWS = 3
_PREVIEW_WIDTH = 1260


class Card(NamedTuple):
    """The frame around a body, and where the drawing starts in it."""

    width: int
    height: int
    left: int
    top: int
    title: str
    subtitle: str


class Still(NamedTuple):
    width: int
    height: int
    bodies: list[tuple[int, Markup]]


class Picture:
    """`macros` are those of `parts/picture.svg`."""

    def __init__(self, body_table: BodyTable, layouts: dict[Panel, Layout], macros: Any) -> None:
        self.body_table, self.macros = body_table, macros
        self.layouts = {body: layouts[body.panel] for body in body_table.bodies}
        self.spine = body_table.bodies[0]
        headings: dict[int, int] = {}
        for body, layout in self.layouts.items():
            width = pixels(labels.text_size(_heading(body)).width) + _ROOM_FOR_COUNT
            headings[id(layout)] = max(width, headings.get(id(layout), 0))
        self.cards = {
            body: self._card(body, headings[id(layout)]) for body, layout in self.layouts.items()
        }
        self.previews = self._previews()

    def data(self) -> dict[str, Any]:
        numbers = {body: number for number, body in enumerate(self.body_table.bodies)}
        drawings: Numbering[str] = Numbering()
        bodies: list[dict[str, Any]] = []
        for body, card in self.cards.items():
            working_on(f"drawing piece {len(bodies) + 1:,} of {len(numbers):,}")
            bodies.append(
                self.body_table.data(body, numbers)
                | {"width": card.width, "height": card.height, "card": self._frame(body)}
                | {"drawing": drawings[self._drawing(body)]}
            )
        boxes = list(self.spine.panel.boxes())
        return {
            "bodies": bodies,
            "drawings": list(drawings),
            "previews": [boxes.index(box) for box in self.previews],
            "apart": self.body_table.apart and numbers[self.body_table.apart],
            "gap": GAP,
        }

    def still(self, shading: ShadingTable | None) -> Still:
        """The top level beside the bodies of its main blocks."""
        shown = [self.spine, *[self.spine.inside[box][0] for box in self.previews]]
        shown += filter(None, [self.body_table.apart])
        bodies, x = [], 0
        for body in shown:
            bodies.append((x, self._frame(body) + self._drawing(body, shading)))
            x += self.cards[body].width + GAP
        return Still(x - GAP, max(self.cards[body].height for body in shown), bodies)

    def _card(self, body: Body, heading_width: int) -> Card:
        layout, is_spine = self.layouts[body], body is self.spine
        inner_width, inner_height = map(pixels, layout.size)
        width = max(inner_width, 0 if is_spine else heading_width) + 2 * _PADDING
        top = 8 if is_spine else _HEADING
        height = top + inner_height + _PADDING
        left = (width - inner_width) // 2
        return Card(width, height, left, top, *_heading(body))

    def _frame(self, body: Body) -> Markup:
        return Markup("" if body is self.spine else self.macros.card(self.cards[body]))

    def _drawing(self, body: Body, shading: ShadingTable | None = None) -> Markup:
        drawing = drawing_of(body.panel, self.layouts[body], self.body_table.graph.directed)
        shadings = [shading and shading.of_box(box) for box in body.panel.boxes()]
        return Markup(self.macros.drawing(drawing, self.cards[body], shadings))

    def _previews(self) -> list[Box]:
        """Whose bodies the overview shows: the largest blocks, or in a diff those that changed."""
        first: dict[int | None, Box] = {}
        weights: Counter[int | None] = Counter()
        is_diff = bool(self.body_table.table.figure.changes)
        for box, bodies in self.spine.inside.items():
            if box.block and bodies[0].size > 1 and (box.change or not is_diff):
                first.setdefault(box.block.template, box)
                weights[box.block.template] += sum(body.size for body in bodies)
        chosen, width = set(), self.cards[self.spine].width
        for template, _ in weights.most_common(_MOST_PREVIEWS):
            width += GAP + self.cards[self.spine.inside[first[template]][0]].width
            if width <= _PREVIEW_WIDTH:
                chosen.add(template)
        return [box for template, box in first.items() if template in chosen]


def _heading(body: Body) -> list[str]:
    return [labels.line(body.name), labels.line(body.about)]
