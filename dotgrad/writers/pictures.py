"""SVG, PNG and PDF, all drawn by Graphviz. Each panel is laid out alone, and then placed."""

from __future__ import annotations

from collections.abc import Hashable

from dotgrad.base import limits
from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import log, working_on
from dotgrad.model.drawable import Drawable
from dotgrad.model.graph import Graph
from dotgrad.view.parts import Box, View
from dotgrad.writers.curves import crossings
from dotgrad.writers.dot import StyledEmitter, paged_view
from dotgrad.writers.dot_emitter import Emitter
from dotgrad.writers.geometry import Layout, Size
from dotgrad.writers.graphviz import Job, draw
from dotgrad.writers.labels import sizes_in
from dotgrad.writers.layout import laid_out
from dotgrad.writers.packing import LEGEND, Measured, extent, key_of, packed, page_share
from dotgrad.writers.plain_layout import PLAIN_NOTE, needs_plain_layout
from dotgrad.writers.style import Style

# `size` scales a larger picture down, to so many inches. A PNG can be drawn at up to 32,767 pixels
# a side. A PDF page may have 14,400 points, of which Graphviz's margins take 72.
_SETTINGS = {"png": 'graph [dpi=144, size="200,200"];', "pdf": 'graph [size="198,198"];'}
_MOST_PLANS = 5


def write_svg(result: Drawable, style: Style) -> bytes:
    return _picture(result, style, "svg")


def write_png(result: Drawable, style: Style) -> bytes:
    return _picture(result, style, "png")


def write_pdf(result: Drawable, style: Style) -> bytes:
    return _picture(result, style, "pdf")


def _picture(result: Drawable, style: Style, format: str) -> bytes:
    if isinstance(result, Graph):
        _check_size(len(result.nodes), "fold it with `dotgrad collapse`")
    known: dict[Hashable, Measured] = {}
    for _ in range(_MOST_PLANS):
        view = paged_view(result, style, known)
        advice, (spine, *bodies) = _ways_to_draw_less(view), view.panels
        _check_size(len(view.boxes()), advice)
        working_on(f"laying out {len(view.boxes()):,} boxes")
        is_simple = not (bodies or spine.second_path or any(spine.frames()) or view.is_fitted)
        if is_simple and not needs_plain_layout([spine]):
            return _painted(StyledEmitter(view, style).dot(), format, advice)
        sizes = sizes_in(view.panels)
        emitters = [
            Emitter([[panel]], sizes, style.rankdir, view.directed) for panel in view.panels
        ]
        layouts = list(laid_out(emitters, 1, advice))
        keys = list(map(key_of, view.panels))
        if not view.is_fitted or known.keys() >= set(keys):
            break
        # What fits was only a forecast. Where that was wrong, the page is planned again.
        for key, each in zip(keys, layouts, strict=True):
            known[key] = Measured(each.size, crossings(each.routes.values()))
        known[LEGEND] = Measured(StyledEmitter(view, style, is_placed=True).legend.size)
        if page_share(view.panels, style.rankdir, known) <= 1:
            break
    if any(each.is_plain for each in layouts):
        log.warning(f"{PLAIN_NOTE} To wait for the usual one, raise {limits.LAYOUT_WORK.variable}.")
        view.caption.append(PLAIN_NOTE)
    emitter = StyledEmitter(view, style, is_placed=True)
    return _painted(emitter.dot(_page(layouts, emitter.legend.size)), format, advice)


def _page(layouts: list[Layout], legend: Size) -> Layout:
    *areas, below = every = packed([*[each.size for each in layouts], legend])
    page = Layout(extent(every), {}, {}, {}, {}, legend=below.centre)
    for layout, area in zip(layouts, areas, strict=True):
        moved = layout.moved(area.left, area.top)
        page.boxes.update(moved.boxes)
        page.frames.update(moved.frames)
        page.titles.update(moved.titles)
        page.routes.update(moved.routes)
    return page


def _painted(text: str, format: str, advice: str) -> bytes:
    text = f"{text.rstrip().removesuffix('}')}{_SETTINGS.get(format, '')}}}"
    return draw([Job(text, (format,))], advice)[0][0]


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
