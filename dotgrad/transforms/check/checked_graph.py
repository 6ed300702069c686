"""What several rules need to know of a graph, and how they name its parts."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from dotgrad.base.wording import counted, rounded
from dotgrad.layers import Layers, layers_of
from dotgrad.layers.weights import Weights
from dotgrad.model import ops
from dotgrad.model.builder import walk_order
from dotgrad.model.findings import Finding, Severity
from dotgrad.model.graph import Graph, Link
from dotgrad.model.names import lineage, sorted_span_name, without_digits

VANISHING = 1e-6
EXPLODING = 1e4


@dataclass
class CheckedGraph:
    """`excused` names the parameters that other steps of a run show to be well."""

    graph: Graph
    vanishing: float = VANISHING
    exploding: float = EXPLODING
    excused: frozenset[str] = frozenset()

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
    def forward_links(self) -> dict[int, list[Link]]:
        """By target, the edges along which data flows without a gradient."""
        links: dict[int, list[Link]] = {}
        for link in self.graph.links:
            if link.kind == "forward":
                links.setdefault(link.target, []).append(link)
        return links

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
    def zero_sources(self) -> dict[int, int]:
        """For each node whose gradient is zero, the nearest op after it whose gradient is not."""
        sources: dict[int, int] = {}
        for node in self.backward_order:
            consumer = self.main_consumer.get(node, node)
            if self.sizes.get(node) == 0 or (node not in self.sizes and consumer in sources):
                sources[node] = sources.get(consumer, consumer)
        return sources

    @cached_property
    def layers(self) -> Layers:
        return layers_of(self.graph)

    @property
    def weights(self) -> Weights:
        return self.layers.weights

    @cached_property
    def users(self) -> dict[int, list[int]]:
        """What gradients are judged by: each measured parameter, with the ops that apply it.

        Where there are no parameters, as in a log, each measured node stands for itself.
        """
        users: dict[int, list[int]] = {}
        for op, parameters in self.weights.of.items():
            for parameter in parameters if op in self.sizes else ():
                if not self.graph.nodes[parameter].status:
                    users.setdefault(parameter, []).append(op)
        users = dict(sorted(users.items())) or {node: [node] for node in self.sizes}
        nodes = self.graph.nodes
        return {node: each for node, each in users.items() if nodes[node].name not in self.excused}

    def op(self, node: int) -> str:
        """What the node computes, for rules to test. A person reads `layers.label` instead."""
        return ops.label(self.graph.nodes[node].op or "")

    def category(self, node: int) -> str:
        return ops.category(self.graph.nodes[node].op or "")

    def where(self, index: int) -> str:
        """The shortest name that finds a node: its module, or else its op."""
        node = self.graph.nodes[index]
        return node.name or self.module(index) or self.layers.label(index) or f"the {node.kind}"

    def module(self, index: int) -> str:
        node = self.graph.nodes[index]
        return self.layers.module(index) if node.kind == "op" else node.module or ""

    def described(self, index: int) -> str:
        """Such as `Sqrt in head (model.py:12)`, or `Rsqrt in RMSNorm norm`."""
        node = self.graph.nodes[index]
        if node.kind != "op":
            return f"the input of {node.module}" if node.kind == "value" else self.where(index)
        module = self.module(index)
        if module and f".{module}".endswith(f".{node.op}"):  # Its class is not known.
            return module
        place = f" in {self.layers.enclosing(index)}{module}" if module else ""
        return self.layers.label(index) + place + (f" ({node.source})" if node.source else "")

    def kind_of_place(self, index: int) -> tuple[str, str | None, str]:
        """A key that is the same for an op in every repeat of a block."""
        node = self.graph.nodes[index]
        return self.op(index), node.source, without_digits(node.module or "")

    def amount(self, nodes: Iterable[int]) -> str:
        """Such as `4 parameters (1.2K values)`, or the count of records in a log."""
        found = [self.graph.nodes[node] for node in nodes]
        if not all(node.is_parameter for node in found):
            return counted(len(found), "measured gradient")
        elements = sum(node.elements for node in found)
        values = f" ({rounded(elements)} value{'s' * (elements > 1)})" if elements else ""
        return counted(len(found), "parameter") + values

    def outermost_modules(self, nodes: Iterable[int]) -> dict[int, str]:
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


def finding_in(
    rule: str, severity: Severity, places: Iterable[str], text: str, nodes: Iterable[int]
) -> Finding:
    """A finding in any number of places."""
    names = tuple(dict.fromkeys(places))
    return Finding(rule, severity, sorted_span_name(names), text, tuple(nodes), names)
