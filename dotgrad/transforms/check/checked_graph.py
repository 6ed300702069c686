"""A graph under examination: what several rules need to know of it, and how they name its parts."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from dotgrad import ops
from dotgrad.model.builder import walk_order
from dotgrad.model.graph import Graph
from dotgrad.model.names import lineage, span_name
from dotgrad.wording import counted, listed, rounded

VANISHING = 1e-6
EXPLODING = 1e4

_NUMBER = re.compile(r"\d+")


@dataclass
class CheckedGraph:
    graph: Graph
    vanishing: float
    exploding: float

    @property
    def is_log(self) -> bool:
        return self.graph.facts.records is not None

    @property
    def ran_backward(self) -> bool:
        """Whether a backward pass was watched to its end."""
        return self.graph.facts.cotangent is not None and self.graph.facts.error is None

    @cached_property
    def consumers(self) -> list[list[int]]:
        return self.graph.consumers()

    @cached_property
    def backward_order(self) -> list[int]:
        return walk_order(self.graph)[::-1]

    @cached_property
    def sizes(self) -> dict[int, float]:
        """The RMS of each measured gradient; infinity for one that is not finite."""
        nodes = enumerate(self.graph.nodes)
        sizes = ((index, node.grad.size) for index, node in nodes if node.grad is not None)
        return {index: abs(size) for index, size in sizes if size is not None}

    @cached_property
    def main_consumer(self) -> dict[int, int]:
        """For each node, the consumer with the largest gradient. These links lead to an output."""
        consumers: dict[int, int] = {}
        strength: dict[int, float] = {}
        for node in self.backward_order:
            if known := [each for each in self.consumers[node] if each in strength]:
                consumers[node] = max(known, key=strength.__getitem__)
            strength[node] = self.sizes.get(node, strength[consumers[node]] if known else -1.0)
        return consumers

    @cached_property
    def stops(self) -> dict[int, int]:
        """For each node with a zero gradient, the nearest one towards the output with another."""
        stops: dict[int, int] = {}
        for node in self.backward_order:
            consumer = self.main_consumer.get(node, node)
            if self.sizes.get(node) == 0 or (node not in self.sizes and consumer in stops):
                stops[node] = stops.get(consumer, consumer)
        return stops

    @cached_property
    def carriers(self) -> dict[int, int]:
        """The parameters, and the ops that only transpose, cast or reshape one, with that one."""
        graph = self.graph
        carried: dict[int, int] = {}
        for index in reversed(self.backward_order):
            node, sources = graph.nodes[index], graph.inputs[index]
            if node.kind == "leaf" and node.is_parameter:
                carried[index] = index
            elif len(sources) == 1 and sources[0] in carried and self.category(index) == "shape":
                carried[index] = carried[sources[0]]
        return carried

    @cached_property
    def users(self) -> dict[int, list[int]]:
        """What gradients are judged by: each measured parameter, with the ops that apply it.

        Where there are no parameters, as in a log, each measured node stands for itself.
        """
        users: dict[int, list[int]] = {}
        for carrier, parameter in self.carriers.items():
            applying = (each for each in self.consumers[carrier] if each not in self.carriers)
            if measured := [each for each in applying if each in self.sizes]:
                users.setdefault(parameter, []).extend(measured)
        return users or {node: [node] for node in self.sizes}

    def label(self, node: int) -> str:
        return ops.label(self.graph.nodes[node].op or "")

    def category(self, node: int) -> str:
        return ops.category(self.graph.nodes[node].op or "")

    def where(self, index: int) -> str:
        """The shortest name that finds a node: its module, or else its op."""
        node = self.graph.nodes[index]
        return node.name or node.module or self.label(index) or f"the {node.kind}"

    def described(self, index: int) -> str:
        """Such as `Sqrt in head (model.py:12)`."""
        node = self.graph.nodes[index]
        if node.kind != "op":
            return f"the input of {node.module}" if node.kind == "value" else self.where(index)
        module = f" in {node.module}" if node.module else ""
        return self.label(index) + module + (f" ({node.source})" if node.source else "")

    def kind_of_place(self, index: int) -> tuple[str, str | None, str]:
        """A key that is the same for an op in every repeat of a block."""
        node = self.graph.nodes[index]
        return self.label(index), node.source, unnumbered(node.module or "")

    def amount(self, nodes: Iterable[int]) -> str:
        """Such as `4 parameters (1.2K values)`, or the count of records in a log."""
        found = [self.graph.nodes[node] for node in nodes]
        if not all(node.is_parameter for node in found):
            return counted(len(found), "measured gradient")
        elements = sum(node.elements for node in found)
        values = f" ({rounded(elements)} value{'s' * (elements > 1)})" if elements else ""
        return counted(len(found), "parameter") + values

    def holders(self, nodes: Iterable[int]) -> dict[int, str]:
        """For each of these tensors, the outermost module that has no parameter but them."""
        among = dict.fromkeys(nodes)
        mixed = {
            module
            for index, node in enumerate(self.graph.nodes)
            if node.name and node.is_parameter and index not in among
            for module in lineage(node.name)
        }
        paths = {node: lineage(self.where(node)) for node in among}
        return {
            node: next((part for part in path if part not in mixed), path[-1])
            for node, path in paths.items()
        }


def unnumbered(name: str) -> str:
    return _NUMBER.sub("0", name)


def spanned(names: Iterable[str]) -> str:
    """Names in a line. Only an unbroken series becomes a range.

    >>> spanned(["fc.1", "fc.2", "fc.3", "head"]), spanned(["fc.0", "fc.2"])
    ('fc.1–3 and head', 'fc.0 and fc.2')
    """
    series: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        series.setdefault(unnumbered(name), []).append(name)
    parts = []
    for alike in series.values():
        alike.sort(key=lambda name: (len(name), name))
        columns = zip(*map(_NUMBER.findall, alike), strict=True)
        varying = [column for column in columns if len(set(column)) > 1]
        unbroken = len(varying) == 1 and _counts_up(varying[0])
        parts += [span_name(alike)] if unbroken else alike
    return listed(parts)


def _counts_up(numbers: tuple[str, ...]) -> bool:
    return len(numbers[-1]) < 10 and int(numbers[-1]) - int(numbers[0]) == len(numbers) - 1
