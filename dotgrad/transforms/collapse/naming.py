"""Names for instances and runs, from the modules and parameters inside them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from dotgrad import ops
from dotgrad.model.graph import Graph
from dotgrad.model.names import CONTAINERS, common_modules, lineage, span_name
from dotgrad.transforms.collapse.spans import ModuleSpans
from dotgrad.wording import listed


class Place(NamedTuple):
    """Where some ops are in the model. `whole` means that they are all of that module."""

    name: str | None = None
    whole: bool = False


class _Evidence:
    """One source of module paths for ops. `choose` picks among modules that hold the same ops."""

    def __init__(self, paths: Mapping[int, str], choose: Callable[[list[str]], str]) -> None:
        self.paths = paths
        self._choose = choose
        self._members = Counter(module for path in set(paths.values()) for module in lineage(path))
        self._places: dict[tuple[str | None, ...], Place] = {}

    def place(self, nodes: Iterable[int]) -> Place:
        found = tuple(dict.fromkeys(map(self.paths.get, nodes)))
        if found not in self._places:
            self._places[found] = self._place([path for path in found if path is not None])
        return self._places[found]

    def _place(self, paths: list[str]) -> Place:
        common = common_modules(paths)
        filled = [module for module in common if self._members[module] == len(paths)]
        if filled:
            return Place(self._choose(filled) if len(paths) > 1 else filled[-1], whole=True)
        parts: dict[str, list[str]] = {}
        for path in paths:
            for child in lineage(path)[len(common) :][:1]:
                parts.setdefault(child, []).append(path)
        names = [
            child if self._members[child] == len(inside) else common_modules(inside)[-1]
            for child, inside in parts.items()
        ]
        return Place(span_name(names) if names else next(reversed(common), None))


def _outermost(modules: list[str]) -> str:
    """Parameters cannot tell a module from a wrapper around it, and the shorter name is kinder."""
    return modules[0]


class Namer:
    def __init__(self, graph: Graph, modules: ModuleSpans) -> None:
        self._graph = graph
        recorded = {
            index: node.module
            for index, node in enumerate(graph.nodes)
            if node.module is not None and node.kind == "op"
        }
        sources = (
            _Evidence(recorded, self._innermost_with_a_class),
            _Evidence(modules.private, _outermost),
            _Evidence(modules.shared, _outermost),
        )
        self._sources = [source for source in sources if source.paths]

    def _innermost_with_a_class(self, modules: list[str]) -> str:
        telling = [each for each in modules if self._graph.classes.get(each) not in CONTAINERS]
        return (telling or modules)[-1]

    def place(self, nodes: Sequence[int]) -> Place:
        partial = Place()
        for source in self._sources:
            place = source.place(nodes)
            if place.whole:
                return place
            if partial.name is None:
                partial = place
        return partial

    def title(self, nodes: Sequence[int], places: list[Place]) -> str | None:
        """The class that all instances have, or else the ops of a body that is short enough."""
        classes = {place.whole and self._graph.classes.get(place.name or "") for place in places}
        if len(classes) == 1 and (only := classes.pop()) and only not in CONTAINERS:
            modules = (self._graph.nodes[node].module for node in nodes)
            if all(each is None or places[0].name in lineage(each) for each in modules):
                return only
        if self._graph.facts.verbatim_labels:
            return None
        names = [self._graph.nodes[node].op or "" for node in nodes]
        working = [name for name in names if ops.category(name) != "shape"] or names
        if len(working) > 3:
            return None
        title = " → ".join(map(ops.label, working))
        operands = [self._graph.nodes[each] for op in nodes for each in self._graph.inputs[op]]
        has_matrix = any(each.is_parameter and len(each.shape or ()) == 2 for each in operands)
        return title.replace("MatMul", "Linear") if has_matrix else title


def difference(graph: Graph, odd: Sequence[int], usual: Sequence[int]) -> str | None:
    """How an odd block's ops differ from those of the run beside it, if a few words can say."""

    def labels(body: Sequence[int]) -> Counter[str]:
        return Counter(ops.label(graph.nodes[op].op or "") for op in body)

    def operands(body: Sequence[int], kind: str) -> int:
        return sum(graph.nodes[each].kind == kind for op in body for each in graph.inputs[op])

    extra, missing = list(labels(odd) - labels(usual)), list(labels(usual) - labels(odd))
    if not extra and all(ops.category(name) == "shape" for name in missing):
        if operands(odd, "leaf") < operands(usual, "leaf"):
            return "fewer parameters get a gradient"
        if not missing and operands(odd, "op") < operands(usual, "op"):
            return "fewer inputs get a gradient"
    if not 0 < len(extra) + len(missing) <= 2:
        return None
    if extra and missing:
        return f"{extra[0]} instead of {missing[0]}"
    return f"extra {listed(extra)}" if extra else f"lacks {listed(missing)}"
