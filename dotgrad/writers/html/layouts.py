"""Lays out a report's panels, once for all that have the same boxes and arrows.

Each box gets room for its longest text among those panels, so nothing moves as the reader steps
from one instance to the next. Graphviz sees only sizes, never a user's text.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain

from dotgrad.base import limits
from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import working_on
from dotgrad.view.parts import Panel
from dotgrad.writers import labels, layout
from dotgrad.writers.dot_emitter import Emitter
from dotgrad.writers.geometry import Layout, Size
from dotgrad.writers.graphviz import Job, draw
from dotgrad.writers.plain_layout import needs_plain_layout, plain_layout
from dotgrad.writers.ranks import expected_size
from dotgrad.writers.titles import with_clear_titles

# A report has many panels, so each gets less of Graphviz's time than a picture.
_SHARE = 0.5
# The points that a laptop's screen shows, at the smallest scale that can be read.
_SCREEN = Size(1180, 800)
_BATCH = 64
_MOST_CHILDREN = 8


def layouts_of(panels: Sequence[Panel], rankdir: str) -> dict[Panel, Layout]:
    """A layout names the parts of one of its panels. Those of the others are in the same order."""
    groups: dict[Hashable, list[Panel]] = {}
    for panel in panels:
        groups.setdefault(_structure(panel), []).append(panel)
    emitters = [_emitter(group, rankdir) for group in groups.values()]
    found = {
        each: plain_layout(each) for each in emitters if needs_plain_layout(each.panels, _SHARE)
    }
    usual = [each for each in emitters if each not in found]
    found.update(zip(usual, _by_graphviz(usual), strict=True))
    layouts: dict[Panel, Layout] = {}
    for group, emitter in zip(groups.values(), emitters, strict=True):
        layouts.update(dict.fromkeys(group, with_clear_titles(found[emitter], emitter)))
    return layouts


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
            (index[each.source], index[each.target], not each.label, not labels.arrow_lines(each))
            for each in panel.arrows
        ),
    )


def _emitter(group: list[Panel], rankdir: str) -> Emitter:
    # The page draws a panel's own frame and title.
    untitled = [replace(panel, title="") for panel in group]
    sizes = [labels.sizes_in([panel]) for panel in untitled]
    alike = zip(*[each.values() for each in sizes], strict=True)
    largest = [Size(*map(max, zip(*each, strict=True))) for each in alike]
    return Emitter([untitled[:1]], dict(zip(sizes[0], largest, strict=True)), rankdir)


def _by_graphviz(emitters: list[Emitter]) -> Iterator[Layout]:
    jobs = [Job(emitter.dot(), (layout.FORMAT,)) for emitter in emitters]
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_CHILDREN))
    try:
        batches = pool.map(draw, [jobs[at : at + _BATCH] for at in range(0, len(jobs), _BATCH)])
        outputs = chain.from_iterable(batches)
        for number, emitter in enumerate(emitters, 1):
            working_on(f"laying out piece {number:,} of {len(emitters):,}")
            yield layout.layout_from(next(outputs)[0], emitter)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
