"""SVG, PNG and PDF, all drawn by Graphviz from the same DOT."""

from __future__ import annotations

from dotgrad import limits
from dotgrad.errors import DotgradError
from dotgrad.model.drawable import Drawable
from dotgrad.model.graph import Graph
from dotgrad.progress import working_on
from dotgrad.view.build import view_of
from dotgrad.writers.dot import dot_of
from dotgrad.writers.graphviz import lay_out
from dotgrad.writers.style import Style

# Sharp on a dense screen, and never past the 32,767 pixels that a PNG can be drawn at.
_PNG_SETTINGS = 'graph [dpi=144, size="200,200"];'


def write_svg(result: Drawable, style: Style) -> bytes:
    return lay_out([_dot(result, style)], "svg")[0]


def write_png(result: Drawable, style: Style) -> bytes:
    text = _dot(result, style).rstrip().removesuffix("}")
    return lay_out([f"{text}{_PNG_SETTINGS}}}"], "png")[0]


def write_pdf(result: Drawable, style: Style) -> bytes:
    return lay_out([_dot(result, style)], "pdf")[0]


def _dot(result: Drawable, style: Style) -> str:
    if isinstance(result, Graph):
        _check_size(len(result.nodes), "fold it with `dotgrad collapse`")
    view = view_of(result, style.color_by)
    boxes = len(view.boxes())
    _check_size(boxes, "open less, or lower --depth")
    working_on(f"laying out {boxes:,} boxes")
    return dot_of(view, style)


def _check_size(boxes: int, advice: str) -> None:
    if boxes > limits.DRAWN_NODES.value:
        raise DotgradError(f"{boxes:,} is {limits.DRAWN_NODES.refusal()}, or {advice}")
