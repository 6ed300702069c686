"""Lays out the bodies of a report, and draws them as SVG.

Panels with the same boxes and arrows share one layout. Each box gets room for its longest text
among them, so nothing moves as the reader steps from one instance to the next.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from markupsafe import Markup

from dotgrad.base import limits
from dotgrad.base.errors import DotgradError
from dotgrad.base.groups import grouped
from dotgrad.base.progress import working_on
from dotgrad.page.bodies import Body, BodyTable
from dotgrad.page.nodes import Numbering
from dotgrad.view.measures import Scale
from dotgrad.view.parts import Box, Panel
from dotgrad.writers import labels
from dotgrad.writers.estimates import expected_size
from dotgrad.writers.geometry import Layout, Size, flows_vertically
from dotgrad.writers.graphviz import Graphviz
from dotgrad.writers.html.shapes import pixels, shapes_of
from dotgrad.writers.layout import laid_out

# A report has many panels, so each gets less of Graphviz's time than a picture.
_WORK_SHARE = 0.5
# The points that a laptop's screen shows, at the smallest scale that can be read.
_SCREEN = Size(1180, 800)
# In pixels.
_GAP, _PADDING, _HEADING, _ROOM_FOR_COUNT, _PREVIEW_WIDTH = 36, 16, 44, 72, 1400
_MOST_PREVIEWS = 3


class Card(NamedTuple):
    """The frame around a body, and where the drawing starts in it."""

    width: int
    height: int
    left: int
    top: int
    title: str
    subtitle: str
    layout: Layout


def screen_share(panel: Panel, rankdir: str) -> float:
    """How much of a screen a panel is expected to take, in width or in height."""
    size = expected_size(panel, rankdir)
    return max(size.width / _SCREEN.width, size.height / _SCREEN.height)


def cards_of(tables: Sequence[BodyTable], rankdir: str) -> dict[Body, Card]:
    bodies = (body for table in tables for body in table.bodies)
    groups = grouped(bodies, lambda body: _structure(body.panel))
    cards, spines = {}, [table.bodies[0] for table in tables]
    with Graphviz("write JSON or text") as graphviz:
        for number, group in enumerate(groups.values(), 1):
            working_on(f"laying out piece {number:,} of {len(groups):,}")
            panels = [replace(body.panel, title="") for body in group]  # The card has the title.
            sizes = [labels.sizes_in([panel]) for panel in panels]
            alike = zip(sizes[0], *[each.values() for each in sizes], strict=True)
            largest = {part: Size(*map(max, zip(*each, strict=True))) for part, *each in alike}
            layout = laid_out(panels[0], largest, rankdir, graphviz, _WORK_SHARE)
            headings = {body: [labels.line(body.name), labels.line(body.about)] for body in group}
            widest = max(pixels(labels.text_size(each).width) for each in headings.values())
            for body, (title, subtitle) in headings.items():
                least, top = (0, 8) if body in spines else (widest + _ROOM_FOR_COUNT, _HEADING)
                width = max(pixels(layout.size.width), least) + 2 * _PADDING
                height = top + pixels(layout.size.height) + _PADDING
                left = (width - pixels(layout.size.width)) // 2
                cards[body] = Card(width, height, left, top, title, subtitle, layout)
    return cards


def _structure(panel: Panel) -> Hashable:
    index = {box: at for at, box in enumerate(panel.boxes())}
    if len(index) > limits.DRAWN_NODES.value:
        raise DotgradError(f"one level has {len(index):,} boxes, {limits.DRAWN_NODES.refusal()}")
    return (
        tuple(box.role for box in index),
        tuple(tuple(map(index.get, frame.boxes())) for frame in panel.frames()),
        tuple(
            (index[it.source], index[it.target], it.span, not it.label, not labels.arrow_lines(it))
            for it in panel.arrows
        ),
    )


class Picture:
    """`macros` are those of `parts/picture.svg`. With a sideways flow, bodies go below."""

    def __init__(
        self, table: BodyTable, cards: dict[Body, Card], macros: Any, rankdir: str
    ) -> None:
        self.body_table, self.cards, self.macros, self.rankdir = table, cards, macros, rankdir
        self.spine = table.bodies[0]
        self.previews = self._previews()

    def data(self) -> dict[str, Any]:
        drawings, bodies = Numbering[str](), []
        for number, body in enumerate(self.body_table.bodies, 1):
            working_on(f"drawing piece {number:,} of {len(self.body_table.bodies):,}")
            card, drawing = self.cards[body], drawings[self._drawing(body)]
            look = {"width": card.width, "height": card.height, "card": self._frame(body)}
            bodies.append(self.body_table.data(body) | look | {"drawing": drawing})
        return {
            "bodies": bodies,
            "drawings": list(drawings),
            "previews": list(map([*self.spine.panel.boxes()].index, self.previews)),
            "apart": self.body_table.unconnected
            and self.body_table.numbers[self.body_table.unconnected],
            "gap": _GAP,
            "rankdir": self.rankdir,
        }

    def still(self, scale: Scale | None) -> dict[str, Any]:
        """What shows without the script: the top level beside the bodies of its main blocks."""
        shown = [self.spine, *[self.spine.inside[box][0] for box in self.previews]]
        shown += filter(None, [self.body_table.unconnected])
        bodies, start = [], 0
        for body in shown:
            place = str(start) if flows_vertically(self.rankdir) else f"0 {start}"
            bodies.append((place, self._frame(body) + self._drawing(body, scale)))
            start += round(self._size(body).width) + _GAP
        size = Size(start - _GAP, max(self._size(body).height for body in shown))
        return size.turned(self.rankdir)._asdict() | {"bodies": bodies}

    def _size(self, body: Body) -> Size:
        """As if data flowed downward."""
        return Size(*self.cards[body][:2]).turned(self.rankdir)

    def _frame(self, body: Body) -> Markup:
        return Markup("" if body is self.spine else self.macros.card(self.cards[body]))

    def _drawing(self, body: Body, scale: Scale | None = None) -> Markup:
        card, boxes = self.cards[body], body.panel.boxes()
        shadings = [scale and scale.shading(scale.of(it.nodes, it.role == "op")) for it in boxes]
        shapes = shapes_of(body, card.layout, self.body_table.graph.directed)
        return Markup(self.macros.drawing(shapes, card, shadings))

    def _previews(self) -> list[Box]:
        """The boxes whose bodies the overview shows: the largest, or in a diff the changed ones."""
        first: dict[Hashable, Box] = {}
        weights: Counter[Box] = Counter()
        is_diff = bool(self.body_table.maker.figure.changes)
        for box, bodies in self.spine.inside.items():
            is_candidate = box.change if is_diff else box.block and box.block.kind != "function"
            if box.block and bodies[0].size > 1 and is_candidate:
                weights[first.setdefault(box.block.body, box)] += sum(each.size for each in bodies)
        largest = [box for box, _ in weights.most_common(_MOST_PREVIEWS)]
        chosen, room = [], _PREVIEW_WIDTH - self._size(self.spine).width
        for box in largest:
            if (width := _GAP + self._size(self.spine.inside[box][0]).width) <= room:
                chosen.append(box)
                room -= width
        return [box for box in weights if box in (chosen or largest[:1])]
