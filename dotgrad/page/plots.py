"""Gradient by depth, memory, time and FLOPs by module, and the saliency maps of image inputs."""

from __future__ import annotations

import base64
import math
import struct
from collections.abc import Container, Iterator, Sequence
from statistics import median, median_low
from typing import NamedTuple

from dotgrad.base.progress import log
from dotgrad.layers.totals import rows_of
from dotgrad.model.graph import Graph
from dotgrad.model.hierarchy import Item, ops_in
from dotgrad.model.measures import Measure
from dotgrad.model.paths import longest_paths
from dotgrad.page.nodes import NodeTable

_MOST_COLUMNS = 100
_MOST_TICKS = 6
_MOST_BARS = 10
_PNG_START = b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR"
_LARGEST_MAP = 2048


class Column(NamedTuple):
    """The layers at some depths. Places are percentages, from the left and from the top.

    Attributes:
        name: That of `node`.
        node: The one with the median gradient, or else one whose gradient is off the scale.
        heights: Of the greatest, median and least gradient; empty if none is on the scale.
    """

    x: float
    depths: tuple[int, int]
    name: str
    node: int
    size: float
    heights: list[float]
    has_zero: bool
    has_infinite: bool


class GradientPlot(NamedTuple):
    """`line` has a point for each repeat of a block, and for each layer that is in none."""

    columns: list[Column]
    line: list[tuple[float, float]]
    ticks: list[tuple[str, float]]
    deepest: int


class Bar(NamedTuple):
    """`module` is one among those of the bar, or "" if there is none."""

    module: str
    label: str
    kind: str | None
    size: float


class Saliency(NamedTuple):
    name: str
    png: str


def gradient_plot(table: NodeTable) -> GradientPlot | None:
    """A layer's gradient is that by its result, as on its box."""
    graph, layers = table.graph, table.layers
    if not any(graph.nodes[op].grad for op in table.ops):
        return None
    results = {layers.result(layer): layer for layer in layers}
    sizes = {op: grad.size for op in results if (grad := graph.nodes[op].grad)}
    known = {op: size for op, size in sizes.items() if size is not None}
    if len(known) < 2:
        return None
    depths = _depths(table, results)
    deepest = max(map(depths.__getitem__, results))
    buckets: dict[int, list[int]] = {}
    for op in sorted(known, key=known.__getitem__):
        buckets.setdefault((depths[op] - 1) * _MOST_COLUMNS // deepest, []).append(op)
    exponents = [math.log10(size) for size in known.values() if 0 < size < math.inf] or [0]
    low, high = math.floor(min(exponents)), math.floor(max(exponents)) + 1
    step = math.ceil((high - low) / _MOST_TICKS)
    high += -(high - low) % step

    def height(exponent: float) -> float:
        return round(100 * (high - exponent) / (high - low), 1)

    def across(depth: float) -> float:
        return round(100 * (depth - 0.5) / deepest, 2)

    columns = []
    for _, ops in sorted(buckets.items()):
        span = min(map(depths.__getitem__, ops)), max(map(depths.__getitem__, ops))
        ordinary = [op for op in ops if 0 < known[op] < math.inf]
        picks = [ordinary[at] for at in (-1, len(ordinary) // 2, 0)] if ordinary else []
        node = picks[1] if picks else ops[-1]
        columns.append(
            Column(
                x=across(sum(span) / 2),
                depths=span,
                name=f"{results[node].type} {layers.name(results[node])}".strip(),
                node=table.number[node],
                size=known[node],
                heights=[height(math.log10(known[op])) for op in picks],
                has_zero=known[ops[0]] == 0,
                has_infinite=known[ops[-1]] == math.inf,
            )
        )
    ticks = [(f"1e{each}" if each else "1", height(each)) for each in range(low, high + 1, step)]
    line = [(across(depth), height(exponent)) for depth, exponent in _trend(table, known, depths)]
    return GradientPlot(columns, line, ticks, deepest)


def _trend(
    table: NodeTable, sizes: dict[int, float], depths: list[int]
) -> Iterator[tuple[float, float]]:
    """The median depth and exponent of each stage. Stages that share a column count as one."""
    exponents = {op: math.log10(size) for op, size in sizes.items() if 0 < size < math.inf}
    deepest = max(map(depths.__getitem__, sizes))
    columns: dict[int, list[int]] = {}
    for stage in _stages(table.figure.items):
        if ops := [op for op in stage if op in exponents]:
            column = (median_low(depths[op] for op in ops) - 1) * _MOST_COLUMNS // deepest
            columns.setdefault(column, []).extend(ops)
    for _, ops in sorted(columns.items()):
        yield median(depths[op] for op in ops), median(exponents[op] for op in ops)


def _stages(items: Sequence[Item]) -> Iterator[list[int]]:
    """Each top-level op, and the ops of each instance, whose branches differ by design."""
    for item in items:
        if isinstance(item, int):
            yield [item]
        elif item.template is None:
            yield from _stages(item.instances[0].items)
        else:
            yield from (ops_in(instance.items) for instance in item.instances)


def _depths(table: NodeTable, counted: Container[int]) -> list[int]:
    """Counted back from the output, so that a side branch stands where it joins the rest."""
    behind = longest_paths(reversed(table.ops), table.graph.consumers(), counted.__contains__)
    longest = max(map(behind.__getitem__, table.ops))
    return [longest + 1 - steps for steps in behind]


def bars(graph: Graph, measure: Measure) -> list[Bar]:
    """For modules' own ops, as `top` has it."""
    found = [
        Bar(row.module, row.label, row.types[0] if row.module else None, row.value)
        for row in rows_of(graph, measure, "module")
    ]
    if rest := found[_MOST_BARS:]:
        found[_MOST_BARS:] = [Bar("", "all others", None, sum(bar.size for bar in rest))]
    return found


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
