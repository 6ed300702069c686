"""The bodies of one page as SVG: all of them for the script, and the overview as a still."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

from markupsafe import Markup

from dotgrad.base.progress import working_on
from dotgrad.page.bodies import Body, BodyTable
from dotgrad.page.layer_bodies import LayerBody
from dotgrad.page.nodes import Numbering
from dotgrad.page.shading import ShadingTable
from dotgrad.view.parts import Box, Panel
from dotgrad.writers import labels
from dotgrad.writers.geometry import Layout, Size, flows_vertically
from dotgrad.writers.html.drawing import drawing_of, pixels

GAP = 36

_PADDING = 16
_HEADING = 44
_ROOM_FOR_COUNT = 72
_MOST_PREVIEWS = 3
_PREVIEW_WIDTH = 1400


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
    bodies: list[tuple[str, Markup]]


class Picture:
    """`macros` are those of `parts/picture.svg`. Where data flows sideways, bodies go below."""

    def __init__(
        self, body_table: BodyTable, layouts: dict[Panel, Layout], macros: Any, rankdir: str
    ) -> None:
        self.body_table, self.macros, self.rankdir = body_table, macros, rankdir
        self.layouts = {body: layouts[body.panel] for body in body_table.with_layers}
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
        numbers = {body: number for number, body in enumerate(self.cards)}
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
            "rankdir": self.rankdir,
        }

    def still(self, shading: ShadingTable | None) -> Still:
        """The top level beside the bodies of its main blocks."""
        shown = [self.spine, *[self.spine.inside[box][0] for box in self.previews]]
        shown += filter(None, [self.body_table.apart])
        bodies, start = [], 0
        for body in shown:
            place = str(start) if flows_vertically(self.rankdir) else f"0 {start}"
            bodies.append((place, self._frame(body) + self._drawing(body, shading)))
            start += round(self._size(body).width) + GAP
        longest = max(self._size(body).height for body in shown)
        width, height = Size(start - GAP, longest).turned(self.rankdir)
        return Still(round(width), round(height), bodies)

    def _size(self, body: Body) -> Size:
        """As if data flowed downward."""
        return Size(*self.cards[body][:2]).turned(self.rankdir)

    def _card(self, body: Body | LayerBody, heading_width: int) -> Card:
        layout, is_spine = self.layouts[body], body is self.spine
        inner_width, inner_height = map(pixels, layout.size)
        width = max(inner_width, 0 if is_spine else heading_width) + 2 * _PADDING
        top = 8 if is_spine else _HEADING
        height = top + inner_height + _PADDING
        left = (width - inner_width) // 2
        return Card(width, height, left, top, *_heading(body))

    def _frame(self, body: Body | LayerBody) -> Markup:
        return Markup("" if body is self.spine else self.macros.card(self.cards[body]))

    def _drawing(self, body: Body | LayerBody, shading: ShadingTable | None = None) -> Markup:
        layers = body.layers if isinstance(body, Body) else {}
        drawing = drawing_of(body.panel, self.layouts[body], self.body_table.graph.directed, layers)
        shadings = [shading and shading.of_box(box) for box in body.panel.boxes()]
        return Markup(self.macros.drawing(drawing, self.cards[body], shadings))

    def _previews(self) -> list[Box]:
        """Whose bodies the overview shows: the largest blocks, or in a diff those that changed."""
        first: dict[Hashable, Box] = {}
        weights: Counter[Hashable] = Counter()
        is_diff = bool(self.body_table.table.figure.changes)
        for box, bodies in self.spine.inside.items():
            is_telling = box.change if is_diff else box.block and box.block.kind != "function"
            if box.block and bodies[0].size > 1 and is_telling:
                first.setdefault(box.block.body, box)
                weights[box.block.body] += sum(each.size for each in bodies)
        largest = [body for body, _ in weights.most_common(_MOST_PREVIEWS)]
        chosen, room = [], _PREVIEW_WIDTH - self._size(self.spine).width
        for body in largest:
            width = GAP + self._size(self.spine.inside[first[body]][0]).width
            if width <= room:
                chosen.append(body)
                room -= width
        return [box for body, box in first.items() if body in (chosen or largest[:1])]


def _heading(body: Body | LayerBody) -> list[str]:
    return [labels.line(body.name), labels.line(body.about)]
