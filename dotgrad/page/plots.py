"""Gradient by depth, memory, time and FLOPs by module, and the saliency maps of image inputs."""

from __future__ import annotations

import base64
import math
import struct
from collections.abc import Iterator, Sequence
from statistics import median, median_low
from typing import NamedTuple

from dotgrad.base.groups import grouped
from dotgrad.base.progress import log
from dotgrad.layers.totals import rows_of
from dotgrad.model.graph import Graph
from dotgrad.model.hierarchy import Item, ops_in
from dotgrad.model.measures import Measure
from dotgrad.model.paths import longest_paths
from dotgrad.model.ranking import Row
from dotgrad.page.nodes import NodeTable
from dotgrad.page.run_plots import Axis

_MOST_COLUMNS = 100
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


def gradient_plot(table: NodeTable) -> GradientPlot | None:
    """A layer's gradient is that with respect to its result, as on its box."""
    graph, layers = table.graph, table.layers
    if not any(graph.nodes[op].grad for op in table.ops):
        return None
    results = {layers.result(layer): layer for layer in layers}
    sizes = {op: grad.size for op in results if (grad := graph.nodes[op].grad)}
    known = {op: size for op, size in sizes.items() if size is not None}
    if len(known) < 2:
        return None
    # Depth is counted back from the output, so that a side branch stands where it joins the rest.
    behind = longest_paths(reversed(table.ops), layers.consumers, results.__contains__)
    longest = max(map(behind.__getitem__, table.ops))
    depths = [longest + 1 - steps for steps in behind]
    deepest = max(map(depths.__getitem__, results))
    exponents = {op: math.log10(size) for op, size in known.items() if 0 < size < math.inf}
    axis = Axis(exponents.values(), is_log=True)

    def across(depth: float) -> float:
        return round(100 * (depth - 0.5) / deepest, 2)

    def column_of(depth: int) -> int:
        return (depth - 1) * _MOST_COLUMNS // deepest

    columns = []
    buckets = grouped(sorted(known, key=known.__getitem__), lambda op: column_of(depths[op]))
    for _, ops in sorted(buckets.items()):
        span = min(map(depths.__getitem__, ops)), max(map(depths.__getitem__, ops))
        ordinary = [op for op in ops if op in exponents]
        picks = [ordinary[at] for at in (-1, len(ordinary) // 2, 0)] if ordinary else []
        node = picks[1] if picks else ops[-1]
        columns.append(
            Column(
                x=across(sum(span) / 2),
                depths=span,
                name=f"{results[node].type} {layers.name(results[node])}".strip(),
                node=table.number[node],
                size=known[node],
                heights=[axis.place(exponents[op]) for op in picks],
                has_zero=known[ops[0]] == 0,
                has_infinite=known[ops[-1]] == math.inf,
            )
        )
    # The line goes through the median of each stage. Stages that share a column count as one.
    stages: dict[int, list[int]] = {}
    for stage in _stages(table.figure.items):
        if ops := [op for op in stage if op in exponents]:
            stages.setdefault(column_of(median_low(depths[op] for op in ops)), []).extend(ops)
    line = [
        (across(median(depths[op] for op in ops)), axis.place(median(exponents[op] for op in ops)))
        for _, ops in sorted(stages.items())
    ]
    return GradientPlot(columns, line, axis.labels(), deepest)


def _stages(items: Sequence[Item]) -> Iterator[list[int]]:
    """Each top-level op alone, and each instance as a whole, since its branches differ anyway."""
    for item in items:
        if isinstance(item, int):
            yield [item]
        elif item.template is None:
            yield from _stages(item.instances[0].items)
        else:
            yield from (ops_in(instance.items) for instance in item.instances)


def bars(graph: Graph, measure: Measure) -> list[Row]:
    """The modules with the largest totals of their own ops, as `top` has them."""
    rows = rows_of(graph, measure, "module")
    if rest := rows[_MOST_BARS:]:
        others = rest[0]._replace(where="all others", repeats=1, module="")
        rows[_MOST_BARS:] = [others._replace(value=sum(row.value for row in rest))]
    return rows


def saliency_maps(graph: Graph) -> Iterator[tuple[str, str]]:
    """Names with base64 PNGs. The graph may come from anyone, so only small PNGs get through."""
    for name, text in graph.facts.saliency.items():
        try:
            png = base64.b64decode(text, validate=True)
            sides = struct.unpack_from(">II", png, len(_PNG_START))
        except (ValueError, struct.error):
            png, sides = b"", ()
        if png.startswith(_PNG_START) and max(sides) <= _LARGEST_MAP:
            yield name, base64.b64encode(png).decode()
        else:
            log.warning(f"the saliency map of {name} is left out: it is not a small PNG")
