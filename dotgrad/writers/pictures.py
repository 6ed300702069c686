"""SVG, PNG and PDF, all drawn by Graphviz from the same DOT."""

from __future__ import annotations

from typing import NamedTuple

from dotgrad.base import limits
from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import log, working_on
from dotgrad.model.drawable import Drawable
from dotgrad.model.graph import Graph
from dotgrad.view.parts import Box, View
from dotgrad.writers import layout
from dotgrad.writers.columns import PAGE
from dotgrad.writers.dot import StyledEmitter, paged_view
from dotgrad.writers.geometry import Layout
from dotgrad.writers.graphviz import Job, draw
from dotgrad.writers.plain_layout import PLAIN_NOTE, needs_plain_layout, plain_layout
from dotgrad.writers.style import Style
from dotgrad.writers.titles import with_clear_titles

# `size` scales a larger picture down, to so many inches. A PNG can be drawn at up to 32,767 pixels
# a side. A PDF page may have 14,400 points, of which Graphviz's margins take 72.
_SETTINGS = {"png": 'graph [dpi=144, size="200,200"];', "pdf": 'graph [size="198,198"];'}


class _Attempt(NamedTuple):
    """`picture` is None if Graphviz's own layout had to be changed, so that it must draw again."""

    emitter: StyledEmitter
    layout: Layout
    picture: bytes | None


def write_svg(result: Drawable, style: Style) -> bytes:
    return _picture(result, style, "svg")


def write_png(result: Drawable, style: Style) -> bytes:
    return _picture(result, style, "png")


def write_pdf(result: Drawable, style: Style) -> bytes:
    return _picture(result, style, "pdf")


def _picture(result: Drawable, style: Style, format: str) -> bytes:
    if isinstance(result, Graph):
        _check_size(len(result.nodes), "fold it with `dotgrad collapse`")
    view = paged_view(result, style)
    advice = _ways_to_draw_less(view)
    boxes = len(view.boxes())
    _check_size(boxes, advice)
    working_on(f"laying out {boxes:,} boxes")

    def drawn(text: str, *also: str) -> list[bytes]:
        if format in _SETTINGS:
            text = f"{text.rstrip().removesuffix('}')}{_SETTINGS[format]}}}"
        return draw([Job(text, (format, *also))], advice)[0]

    if needs_plain_layout(view.panels):
        log.warning(f"{PLAIN_NOTE} To wait for the usual one, raise {limits.LAYOUT_WORK.variable}.")
        view.notes.insert(0, PLAIN_NOTE)
        emitter = StyledEmitter(view, style, in_a_row=True)
        return drawn(emitter.dot(with_clear_titles(plain_layout(emitter), emitter)))[0]
    if len(view.panels) == 1 and not any(view.panels[0].frames()):
        return drawn(StyledEmitter(view, style).dot())[0]

    def attempt(emitter: StyledEmitter) -> _Attempt:
        picture, positions = drawn(emitter.dot(), layout.FORMAT)
        first = layout.layout_from(positions, emitter)
        cleared = with_clear_titles(first, emitter)
        return _Attempt(emitter, cleared, picture if cleared is first else None)

    best = attempt(StyledEmitter(view, style))
    if max(best.layout.size) > PAGE:
        measured = {panel: best.layout.size_of(panel) for panel in view.panels}
        again = StyledEmitter(view, style, measured)
        if list(again.columns.values()) != list(best.emitter.columns.values()):
            best = min(best, attempt(again), key=lambda each: max(each.layout.size))
    return best.picture or drawn(best.emitter.dot(best.layout))[0]


def _ways_to_draw_less(view: View) -> str:
    """What would make this picture smaller, to follow "or" in a message."""
    ways = []
    always_drawn = sum(isinstance(part, Box) for part in view.panels[0].contents)
    if view.record is not None:
        ways.append("fold it with `dotgrad collapse`")
    elif 2 * always_drawn < len(view.boxes()):
        ways.append("draw fewer blocks open (--depth, --open)")
    return ", or ".join([*ways, "write a report (-o NAME.html), which opens piece by piece"])


def _check_size(boxes: int, advice: str) -> None:
    if boxes > limits.DRAWN_NODES.value:
        raise DotgradError(f"{boxes:,} is {limits.DRAWN_NODES.refusal()}, or {advice}")
