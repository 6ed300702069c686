"""Gradient by depth, saved memory by module, and the saliency maps of image inputs."""

from __future__ import annotations

import base64
import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

from dotgrad.layers.totals import rows_of
from dotgrad.model.graph import Graph
from dotgrad.model.measures import MEASURES
from dotgrad.model.paths import longest_paths
from dotgrad.page.nodes import NodeTable
from dotgrad.progress import log

_MOST_COLUMNS = 100
_MOST_TICKS = 6
_MOST_BARS = 10
_PNG_START = b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR"
_LARGEST_MAP = 2048


class Column(NamedTuple):
    """The ops at some depths. Places are percentages, from the left and from the top.

    Attributes:
        node: The one with the median gradient, or else one whose gradient is off the scale.
        heights: Of the greatest, median and least gradient; empty if none is on the scale.
    """

    x: float
    depths: tuple[int, int]
    node: int
    size: float
    heights: list[float]
    has_zero: bool
    has_infinite: bool


class GradientPlot(NamedTuple):
    columns: list[Column]
    ticks: list[tuple[str, float]]
    deepest: int


class Bar(NamedTuple):
    """`module` is the one that saves most among those of the bar, or "" if there is none."""

    module: str
    label: str
    kind: str | None
    size: int


class Saliency(NamedTuple):
    name: str
    png: str


def gradient_plot(table: NodeTable) -> GradientPlot | None:
    graph = table.graph
    sizes = {op: grad.size for op in table.ops if (grad := graph.nodes[op].grad)}
    known = {op: size for op, size in sizes.items() if size is not None}
    if len(known) < 2:
        return None
    depths = _depths(table)
    deepest = max(map(depths.__getitem__, table.ops))
    buckets: dict[int, list[int]] = {}
    for op in sorted(known, key=known.__getitem__):
        buckets.setdefault((depths[op] - 1) * _MOST_COLUMNS // deepest, []).append(op)
    exponents = [math.log10(size) for size in known.values() if 0 < size < math.inf] or [0]
    low, high = math.floor(min(exponents)), math.floor(max(exponents)) + 1
    step = math.ceil((high - low) / _MOST_TICKS)
    high += -(high - low) % step

    def height(exponent: float) -> float:
        return round(100 * (high - exponent) / (high - low), 1)

    columns = []
    for _, ops in sorted(buckets.items()):
        span = min(map(depths.__getitem__, ops)), max(map(depths.__getitem__, ops))
        ordinary = [op for op in ops if 0 < known[op] < math.inf]
        picks = [ordinary[at] for at in (-1, len(ordinary) // 2, 0)] if ordinary else []
        node = picks[1] if picks else ops[-1]
        columns.append(
            Column(
                x=round(100 * (sum(span) - 1) / (2 * deepest), 2),
                depths=span,
                node=table.number[node],
                size=known[node],
                heights=[height(math.log10(known[op])) for op in picks],
                has_zero=known[ops[0]] == 0,
                has_infinite=known[ops[-1]] == math.inf,
            )
        )
    ticks = [(f"1e{each}" if each else "1", height(each)) for each in range(low, high + 1, step)]
    return GradientPlot(columns, ticks, deepest)


def _depths(table: NodeTable) -> list[int]:
    """Counted back from the output, so that a side branch stands where it joins the rest."""
    behind = longest_paths(reversed(table.ops), table.graph.consumers())
    longest = max(map(behind.__getitem__, table.ops))
    return [longest + 1 - steps for steps in behind]


def memory_bars(graph: Graph) -> list[Bar]:
    """What modules' own ops save, as `top` has it."""
    bars = [
        Bar(row.module, row.label, row.types[0] if row.module else None, round(row.value))
        for row in rows_of(graph, MEASURES["saved"], "module")
    ]
    if rest := bars[_MOST_BARS:]:
        bars[_MOST_BARS:] = [Bar("", "all others", None, sum(bar.size for bar in rest))]
    return bars


def saliency_maps(graph: Graph) -> Iterator[Saliency]:
    """The graph may come from anyone, so only what is a PNG of modest size gets through."""
    for name, text in graph.facts.saliency.items():
        try:
            png = base64.b64decode(text, validate=True)
            sides = struct.unpack_from(">II", png, len(_PNG_START))
        except (ValueError, struct.error):
            png, sides = b"", ()
        if png.startswith(_PNG_START) and max(sides) <= _LARGEST_MAP:
            yield Saliency(name, base64.b64encode(png).decode())
        else:
            log.warning(f"the saliency map of {name} is left out: it is not a small PNG")
