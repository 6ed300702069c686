"""Lays out a report's panels, once for all that have the same boxes and arrows.

Each box gets room for its longest text among those panels, so nothing moves as the reader steps
from one instance to the next. Graphviz sees only sizes, never a user's text.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from dotgrad.base import limits
from dotgrad.base.errors import DotgradError
from dotgrad.view.parts import Panel
from dotgrad.writers import labels
from dotgrad.writers.dot_emitter import Emitter
from dotgrad.writers.geometry import Layout, Size
from dotgrad.writers.layout import laid_out
from dotgrad.writers.ranks import expected_size

# A report has many panels, so each gets less of Graphviz's time than a picture.
_SHARE = 0.5
# The points that a laptop's screen shows, at the smallest scale that can be read.
_SCREEN = Size(1180, 800)


def layouts_of(panels: Sequence[Panel], rankdir: str) -> dict[Panel, Layout]:
    """A layout names the parts of one of its panels. Those of the others are in the same order."""
    groups: dict[Hashable, list[Panel]] = {}
    for panel in panels:
        groups.setdefault(_structure(panel), []).append(panel)
    emitters = [_emitter(group, rankdir) for group in groups.values()]
    found = laid_out(emitters, _SHARE, "write JSON or text")
    return {
        panel: each for group, each in zip(groups.values(), found, strict=True) for panel in group
    }


def screen_share(panel: Panel, rankdir: str) -> float:
    """How much of a screen a panel is expected to take, in width or in height."""
    size = expected_size(panel, labels.sizes_in([panel]), rankdir)
    return max(size.width / _SCREEN.width, size.height / _SCREEN.height)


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


def _emitter(group: list[Panel], rankdir: str) -> Emitter:
    # The page draws a panel's own frame and title.
    untitled = [replace(panel, title="") for panel in group]
    sizes = [labels.sizes_in([panel]) for panel in untitled]
    alike = zip(*[each.values() for each in sizes], strict=True)
    largest = [Size(*map(max, zip(*each, strict=True))) for each in alike]
    return Emitter([untitled[:1]], dict(zip(sizes[0], largest, strict=True)), rankdir)
