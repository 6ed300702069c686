"""The table of what can be measured on nodes. Options, legends and reports all derive from it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple

from dotgrad.base.wording import byte_size, duration, flop_count, rounded
from dotgrad.model.flops import flops_of
from dotgrad.model.graph import Graph
from dotgrad.model.node import Node

MeasureName = Literal["grad", "params", "saved", "time", "flops", "distance"]


class Range(NamedTuple):
    """The least and greatest of a measure. Infinity stands for a value that is not finite."""

    low: float
    high: float


class Measure(NamedTuple):
    """Something that a picture can be coloured by, or a table sorted by.

    Attributes:
        noun: Its name in a sentence.
        phrase: Its value on a box, with `{}` for the number.
        of_graph: The value of each node that has one.
        missing: The error for a graph without it, which says how to record it.
        unit: Of its numbers in JSON.
        leaves_out: What a reader might expect in its total, but which is not counted.
        adds_up: Several nodes have a total. Otherwise they have a range.
        least_span: Its colour scale covers at least this ratio of values.
    """

    noun: str
    phrase: str
    of_graph: Callable[[Graph], Mapping[int, float]]
    number_text: Callable[[float], str]
    missing: str
    unit: str = ""
    leaves_out: str = ""
    adds_up: bool = True
    least_span: float = 1

    @property
    def title(self) -> str:
        return self.noun[0].upper() + self.noun[1:]

    def over(self, graph: Graph, values: Mapping[int, float], nodes: Iterable[int]) -> Range | None:
        """The total of some nodes, or else the range: that of the ops, if any has a value."""
        known = [node for node in nodes if node in values]
        if self.adds_up:
            total = sum(values[node] for node in known)
            return Range(total, total) if total else None
        found = [values[at] for at in known if graph.nodes[at].op] or [values[at] for at in known]
        return Range(min(found), max(found)) if found else None

    def text(self, measured: Range) -> str:
        """
        >>> MEASURES["saved"].text(Range(2048, 2048)), MEASURES["grad"].text(Range(0, 0.25))
        ('2.0 kB', '0 to 2.5e-01')
        """
        return " to ".join(dict.fromkeys(map(self.number_text, measured)))


def _each(of_node: Callable[[Node], float | None]) -> Callable[[Graph], dict[int, float]]:
    def of_graph(graph: Graph) -> dict[int, float]:
        return {
            at: value for at, value in enumerate(map(of_node, graph.nodes)) if value is not None
        }

    return of_graph


MEASURES: dict[MeasureName, Measure] = {
    "grad": Measure(
        "gradient RMS",
        "grad {}",
        _each(lambda node: node.grad.size if node.grad else None),
        lambda size: "not finite" if size == math.inf else f"{size:.1e}" if size else "0",
        "this graph has no gradients; make one with `dotgrad export --grads`",
        adds_up=False,
        # Healthy gradients differ about tenfold. A narrower scale would make them look wrong.
        least_span=1e4,
    ),
    "params": Measure(
        "parameters",
        "{} params",
        _each(
            lambda node: (
                (node.elements or None) if node.kind != "op" and node.is_parameter else None
            )
        ),
        rounded,
        "this graph has no parameter shapes",
        "parameters",
    ),
    "saved": Measure(
        "saved memory",
        "{} saved",
        _each(lambda node: node.saved_bytes or None),
        byte_size,
        "this graph does not record saved memory; make one with `dotgrad export`, "
        "on torch 2.10 or later",
        "bytes",
        "Not counted: parameters, gradients, optimizer state, and the workspaces of kernels.",
    ),
    "time": Measure(
        "time",
        "{}",
        _each(lambda node: (node.time and sum(node.time)) or None),
        duration,
        "this graph has no times; make one with `dotgrad export --time` or `record --time`",
        "seconds",
        "Forward and backward together. Not counted: Python between the ops, and the optimizer.",
    ),
    "flops": Measure(
        "FLOPs",
        "{}",
        lambda graph: {node: count for node, count in flops_of(graph).by_node.items() if count},
        flop_count,
        "this graph records no call that multiplies matrices; make one with `dotgrad export`",
        "FLOPs",
        "The forward pass: 2 for each multiply-add of matrix products, convolutions and attention.",
    ),
    "distance": Measure(
        "distance",
        "distance {}",
        _each(lambda node: node.distance),
        lambda size: "not finite" if size == math.inf else f"{size:.1e}" if size else "≈ 0",
        "only the diff of two files that were made with --values has distances",
        adds_up=False,
        least_span=100,
    ),
}
