"""SVG, PNG and PDF. Graphviz lays out each panel alone, and then paints them all on one page."""

from __future__ import annotations

from functools import cache, partial

from dotgrad.base import limits
from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import log, working_on
from dotgrad.model.drawable import Drawable
from dotgrad.model.graph import Graph
from dotgrad.view.build import view_of
from dotgrad.view.parts import Box, Panel, View
from dotgrad.writers.dot import StyledGraph, unplaced_dot
from dotgrad.writers.dot_text import quoted
from dotgrad.writers.estimates import needs_plain_layout
from dotgrad.writers.geometry import Layout, crossings
from dotgrad.writers.graphviz import Graphviz
from dotgrad.writers.labels import sizes_in
from dotgrad.writers.layout import laid_out
from dotgrad.writers.packing import arranged, extent, page_share
from dotgrad.writers.plain_layout import PLAIN_NOTE
from dotgrad.writers.style import Style

# `size` scales a larger picture down, to so many inches. A PNG can be drawn at up to 32,767 pixels
# a side. A PDF page may have 14,400 points, of which Graphviz's margins take 72.
_SETTINGS = {"png": 'graph [dpi=144, size="200,200"];', "pdf": 'graph [size="198,198"];'}
_FOLD = "fold it with `dotgrad collapse`"
_REPORT = "write a report (-o NAME.html), which opens one block at a time"


def _write(result: Drawable, style: Style, format: str) -> bytes:
    if isinstance(result, Graph):
        _check_size(len(result.nodes), _FOLD)
    with Graphviz(_REPORT) as graphviz:

        @cache
        def layout(panel: Panel) -> Layout:
            working_on(f"laying out {len([*panel.boxes()]):,} boxes")
            return laid_out(panel, sizes_in([panel]), style.rankdir, graphviz)

        def share(panels: list[Panel]) -> float:
            graphviz.advice = _ways_to_draw_less(View(panels))
            return page_share([layout(each).size for each in panels], sum(map(crossed, panels)))

        crossed = cache(lambda panel: crossings(layout(panel).routes))
        view = view_of(result, style.color_by, share)
        graphviz.advice, (spine, *bodies) = _ways_to_draw_less(view), view.panels
        _check_size(len(view.boxes()), graphviz.advice)
        working_on(f"laying out {len(view.boxes()):,} boxes")
        is_simple = not (layout.cache_info().currsize or bodies or any(spine.frames()))
        if not is_simple or spine.second_path or needs_plain_layout(spine):
            text = _placed_dot(view, style, list(map(layout, view.panels)))
        else:
            text = unplaced_dot(view, style)  # Nothing is placed yet or needs arranging.
        text = f"{text.rstrip().removesuffix('}')}{_SETTINGS.get(format, '')}}}"
        return graphviz.draw(text, format)


write_svg, write_png, write_pdf = (partial(_write, format=each) for each in ("svg", "png", "pdf"))


def _placed_dot(view: View, style: Style, layouts: list[Layout]) -> str:
    """DOT with a position for every part, so that Graphviz only paints it."""
    if any(each.is_plain for each in layouts):
        log.warning(f"{PLAIN_NOTE} To wait for the usual one, raise {limits.LAYOUT_WORK.variable}.")
        view.caption.append(PLAIN_NOTE)
    dot = StyledGraph(view, style, [view.panels])
    dot.settings.append("graph [layout=nop2]")
    *areas, legend = every = arranged([*[each.size for each in layouts], dot.legend.size])
    height, attributes = extent(every).height, dot.attributes

    def spelled(origin: complex, *points: complex) -> str:
        """Graphviz counts upward from the bottom."""
        moved = (origin + point for point in points)
        return " ".join([f"{each.real:.1f},{height - each.imag:.1f}" for each in moved])

    for panel, layout, place in zip(view.panels, layouts, areas, strict=True):
        at = partial(spelled, complex(place.left, place.top))
        for box, area in zip(panel.boxes(), layout.boxes, strict=True):
            attributes[box].append(f'pos="{at(area.centre)}"')
        for frame, area, title in zip(panel.outlined(), layout.frames, layout.titles, strict=True):
            corners = f"{at(complex(area.left, area.bottom))},{at(complex(area.right, area.top))}"
            label = dot.label(frame, dot.sizes[frame])
            attributes[frame].append(f'bb="{corners}", label=<{label}>, lp="{at(title.centre)}"')
        for arrow, route in zip(panel.arrows, layout.routes, strict=True):
            has_head = view.directed and arrow.kind == "data"
            strokes = [at(*each) for each in route.strokes(has_head)]
            strokes[-1] = f"e,{at(route.tip)} " * has_head + strokes[-1]
            attributes[arrow].append(f"pos={quoted(';'.join(strokes))}")
            if route.text is not None:
                label = dot.label(arrow, dot.sizes[arrow])
                attributes[arrow].append(f'label=<{label}>, lp="{at(route.text)}"')
    return dot.text([*dot.legend.statements, f'graph [lp="{spelled(0, legend.centre)}"]'])


def _ways_to_draw_less(view: View) -> str:
    """What would make this picture smaller, to follow "or" in a message."""
    if view.record is not None:
        return f"{_FOLD}, or {_REPORT}"
    always_drawn = sum(isinstance(part, Box) for part in view.panels[0].contents)
    is_mostly_open = 2 * always_drawn < len(view.boxes())
    return "open fewer blocks (--depth, --open), or " * is_mostly_open + _REPORT


def _check_size(boxes: int, advice: str) -> None:
    if boxes > limits.DRAWN_NODES.value:
        raise DotgradError(f"{boxes:,} is {limits.DRAWN_NODES.refusal()}, or {advice}")
