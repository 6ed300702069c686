"""A graph together with what several rules need to know about it, and names for its parts."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

from dotgrad.base.wording import counted, rounded
from dotgrad.layers import Layers, layers_of
from dotgrad.model import ops
from dotgrad.model.builder import walk_order
from dotgrad.model.findings import Finding, Severity
from dotgrad.model.graph import Edge, Graph
from dotgrad.model.names import count_by_module, lineage, sorted_span_name, without_digits
from dotgrad.model.paths import reached
from dotgrad.transforms.check.references import Reference, find_references

VANISHING = 1e-6
EXPLODING = 1e4


class CheckedGraph:
    """
    Attributes:
        labels: What each node computes, for rules to test. A person reads `layers.label` instead.
        excused: The names of the parameters not to report, since other steps of a run train them.
    """

    def __init__(self, graph: Graph, vanishing: float = VANISHING, exploding: float = EXPLODING):
        self.graph, self.vanishing, self.exploding = graph, vanishing, exploding
        self.nodes, self.inputs, self.facts = graph.nodes, graph.inputs, graph.facts
        self.labels = [ops.label(node.op or "") for node in graph.nodes]
        self.is_log = self.facts.records is not None
        self.ran_backward = self.facts.cotangent is not None and self.facts.error is None
        self.excused: Collection[str] = ()

    def with_label(self, labels: Collection[str]) -> list[int]:
        return [node for node, label in enumerate(self.labels) if label in labels]

    def category(self, node: int) -> str:
        return ops.category(self.nodes[node].op or "")

    def passes_values_on(self, node: int) -> bool:
        """Whether the node only moves, picks, joins or drops the values of its inputs."""
        if (op := self.nodes[node].op) is None or ops.keeps_values(op):
            return True
        may_drop = self.labels[node] in ("Mul", "Dropout") or self.category(node) == "other"
        return may_drop and self.layers.label(node) == "Dropout"  # Finding layers is slow.

    @cached_property
    def layers(self) -> Layers:
        return layers_of(self.graph)

    @cached_property
    def consumers(self) -> list[list[int]]:
        return self.graph.consumers()

    @cached_property
    def forward_links(self) -> dict[int, list[Edge]]:
        """For each node, the incoming edges along which data flows without a gradient."""
        links = defaultdict(list)
        for link in self.graph.links:
            if link.kind == "forward":
                links[link.target].append(link)
        return links

    @cached_property
    def backward_order(self) -> list[int]:
        return walk_order(self.graph)[::-1]

    @cached_property
    def from_parameters(self) -> set[int]:
        """The parameters, and all nodes that are computed from one."""
        parameters = [index for index, node in enumerate(self.nodes) if node.is_parameter]
        return set(reached(parameters, self.consumers.__getitem__))

    @cached_property
    def probabilities(self) -> dict[int, int]:
        """The nodes that hold only results of Softmax, or only of Sigmoid, each with one such op.

        The results may since have been rearranged, joined or dropped out.
        """
        origins = {node: node for node in self.with_label(("Softmax", "Sigmoid"))}
        for node, sources in enumerate(self.inputs if origins else ()):
            if sources and sources[0] in origins and all(each in origins for each in sources):
                kinds = {self.labels[origins[each]] for each in sources}
                if len(kinds) == 1 and self.passes_values_on(node):
                    origins[node] = origins[sources[0]]
        return origins

    @cached_property
    def sizes(self) -> dict[int, float]:
        """The RMS of each measured gradient; infinity for one that is not finite."""
        sizes = ((index, node.grad.size) for index, node in enumerate(self.nodes) if node.grad)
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
        for node in self.backward_order if 0 in self.sizes.values() else ():
            consumer = self.main_consumer.get(node, node)
            if self.sizes.get(node) == 0 or (node not in self.sizes and consumer in sources):
                sources[node] = sources.get(consumer, consumer)
        return sources

    @cached_property
    def references(self) -> dict[int, Reference]:
        return find_references(self)

    def has_vanished(self, node: int) -> bool:
        reference = self.references.get(node)
        return reference is not None and self.sizes[node] < reference.size * self.vanishing

    def users(self) -> dict[int, list[int]]:
        """Each measured parameter that is not excused, with the ops that use it.

        Where there are no parameters, as in a log, each measured node stands for one.
        """
        users = defaultdict(list)
        for op, parameters in self.layers.weights.of.items():
            for parameter in parameters:
                if op in self.sizes and not self.nodes[parameter].status:
                    users[parameter].append(op)
        pairs = sorted(users.items()) or [(node, [node]) for node in self.sizes]
        return {node: each for node, each in pairs if self.nodes[node].name not in self.excused}

    def finding(
        self,
        nodes: Sequence[int],
        text: str,
        severity: Severity = "warning",
        places: Iterable[str] = (),
    ) -> Finding:
        """A finding at `places`, or else at the first node. `GraphRule.findings` adds the rule."""
        names = tuple(dict.fromkeys(places)) or (self.where(nodes[0]),)
        where = sorted_span_name(names) if len(names) > 1 else names[0]
        return Finding("", severity, where, text, tuple(dict.fromkeys(nodes)), names)

    def where(self, index: int) -> str:
        """The shortest name that finds a node: its module, or else its op."""
        node = self.nodes[index]
        return node.name or self.module(index) or self.layers.label(index) or f"the {node.kind}"

    def module(self, index: int) -> str:
        node = self.nodes[index]
        return self.layers.module(index) if node.kind == "op" else node.module or ""

    def module_class(self, index: int) -> str:
        module = self.nodes[index].module
        return "" if module is None else self.graph.classes.get(module, "")

    def described(self, index: int) -> str:
        """Such as `Sqrt in head (model.py:12)`, or `Rsqrt in RMSNorm norm`."""
        node = self.nodes[index]
        if node.kind != "op":
            return f"the input of {node.module}" if node.kind == "value" else self.where(index)
        module = self.module(index)
        if module and (node.op == "Module" or f".{module}".endswith(f".{node.op}")):
            return in_text(module)  # Its class is not known.
        place = f" in {self.layers.enclosing(index)}{in_text(module)}" if module else ""
        return self.layers.label(index) + place + (f" ({node.source})" if node.source else "")

    def kind_of_place(self, index: int) -> tuple[str, str | None, str]:
        """A key that is the same for an op in every repeat of a block."""
        node = self.nodes[index]
        return self.labels[index], node.source, without_digits(node.module or "")

    def amount(self, nodes: Iterable[int]) -> str:
        """Such as `4 parameters (1.2K values)`, or the count of records in a log."""
        found = [self.nodes[node] for node in nodes]
        if not all(node.is_parameter for node in found):
            return counted(len(found), "measured gradient")
        elements = sum(node.elements for node in found)
        values = f" ({rounded(elements)} value{'s' * (elements > 1)})" if elements else ""
        return counted(len(found), "parameter") + values

    def outermost_modules(self, nodes: Collection[int]) -> list[str]:
        """For each of these tensors, the outermost module that has no other parameters."""
        totals, given = self._parameter_counts, self._count_by_module(set(nodes))
        paths = (lineage(self.where(node)) for node in nodes)
        return [next((x for x in path if totals[x] == given[x]), path[-1]) for path in paths]

    @cached_property
    def _parameter_counts(self) -> Counter[str]:
        return self._count_by_module(range(len(self.nodes)))

    def _count_by_module(self, nodes: Iterable[int]) -> Counter[str]:
        named = (one.name for one in map(self.nodes.__getitem__, nodes) if one.is_parameter)
        return count_by_module(named)


def in_text(name: str) -> str:
    """A bare number in a sentence would not be read as the name of a module."""
    noun = "layers" if "–" in name or " and " in name else "layer"
    return f"{noun} {name}" if name[:1].isdigit() else name
