"""Names and titles for blocks, from the modules and layers inside them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import dropwhile
from typing import NamedTuple

from dotgrad.base.wording import listed
from dotgrad.layers import Layers
from dotgrad.model.names import CONTAINERS, common_modules, lineage, span_name
from dotgrad.transforms.collapse.sequence import OpSequence

_LONGEST_TITLE = 3


class Coverage(NamedTuple):
    """The modules that a stretch is made of. `whole` means that it is all of just one."""

    modules: tuple[str, ...] = ()
    whole: bool = False

    @property
    def name(self) -> str | None:
        return self.modules[0] if self.whole else span_name(self.modules) or None


class Namer:
    def __init__(self, sequence: OpSequence) -> None:
        self._sequence, self._layers = sequence, sequence.layers
        self._graph = sequence.layers.graph
        self._paths = tuple(map(sequence.modules.get, sequence.ops))
        paths = set(sequence.modules.values())
        self._members = Counter(module for path in paths for module in lineage(path))
        self._known: dict[tuple[str | None, ...], Coverage] = {}
        calls = (self._graph.nodes[op].call for op in sequence.ops if sequence.is_recorded)
        self._calls = list(zip(self._paths, calls, strict=False))
        self._call_sizes = Counter(self._calls)

    def coverage(self, start: int, stop: int) -> Coverage:
        paths = self._paths[start:stop]
        if self._calls:
            # A few of a module's own ops, such as three branches that reshape, are not the module.
            calls = Counter(self._calls[start:stop])
            partial = {call[0] for call, size in calls.items() if size < self._call_sizes[call]}
            weighted = (
                op for op in self._sequence.members(start, stop) if op in self._layers.weights.of
            )
            if partial and not partial.isdisjoint(map(self._layers.stated.get, weighted)):
                return Coverage()
            paths = tuple(path for path, _ in calls if path not in partial)
        if paths not in self._known:
            self._known[paths] = self._covering([each for each in dict.fromkeys(paths) if each])
        return self._known[paths]

    def _covering(self, paths: list[str]) -> Coverage:
        common = common_modules(paths)
        if filled := [module for module in common if self._members[module] == len(paths)]:
            return Coverage((self._best_name(filled) if len(paths) > 1 else filled[-1],), True)
        parts: dict[str, list[str]] = {}
        for path in paths:
            for child in lineage(path)[len(common) :][:1]:
                parts.setdefault(child, []).append(path)
        modules = [
            module
            for child, inside in parts.items()
            for module in (self._covering(inside).modules if inside != [child] else inside)
        ]
        return Coverage(tuple(modules))

    def _best_name(self, nested: list[str]) -> str:
        """Of modules that hold the same ops, the innermost with a class; or else the shortest."""
        classes = self._graph.classes
        telling = [each for each in nested if classes.get(each, CONTAINERS[0]) not in CONTAINERS]
        return telling[-1] if telling else nested[-1 if classes else 0]

    def title(self, start: int, stop: int, coverages: Sequence[Coverage]) -> str | None:
        """What all instances are, if a few classes or layers can say it."""
        graph, layers, sequence = self._graph, self._layers, self._sequence
        if graph.facts.verbatim_labels:
            return None
        kinds = {tuple(map(graph.classes.get, each.modules)) for each in set(coverages)}
        covered = set(coverages[0].modules if len(kinds) == 1 else ())

        def holder(op: int) -> str | None:
            """The outermost covered module around an op that has a class and is more than it."""
            for module in dropwhile(
                lambda each: each not in covered, lineage(layers.stated.get(op, ""))
            ):
                is_all = coverages[0].whole and module in covered
                if graph.classes.get(module) not in (None, *CONTAINERS):
                    return module if is_all or self._members[module] > 1 else None
            return None

        members = sequence.members(start, stop)
        working = [op for op in members if op not in layers.wiring.moves] or members
        labels = _labels(layers, working)
        steps: dict[str | int, str] = {}
        for op, label in labels.items():
            module = holder(op)
            steps[module or op] = graph.classes[module] if module else label
        if len(steps) > _LONGEST_TITLE:
            is_series = len(set(steps.values())) == 1 and all(
                isinstance(each, str) for each in steps
            )
            return f"{len(steps)} × {steps.popitem()[1]}" if is_series else None
        starts = [at for at in range(start, stop) if max(sequence.sources(at), default=-1) < start]
        is_chain = sum(sequence.ops[at] not in layers.weights.carried for at in starts) == 1
        return (" → " if is_chain or len(steps) < len(labels) else ", ").join(steps.values())


def _labels(layers: Layers, members: Sequence[int]) -> dict[int, str]:
    """The types of the layers that are whole among some ops, and the names of the other ops."""
    inside, moves = set(members), layers.wiring.moves
    labels = {}
    for op in members:
        layer = layers.grouped.get(op)
        if layer is not None and all(each in inside or each in moves for each in layer.ops):
            labels[layer.main] = layer.type
        else:
            labels[op] = layers.label(op)
    return labels


def difference(layers: Layers, odd: Sequence[int], usual: Sequence[int]) -> str | None:
    """How an odd block's ops differ from those of the run beside it, if a few words can say."""
    graph, moves = layers.graph, layers.wiring.moves

    def labels(body: Sequence[int]) -> Counter[str]:
        return Counter(_labels(layers, [op for op in body if op not in moves]).values())

    def operands(body: Sequence[int], kind: str) -> int:
        return sum(graph.nodes[each].kind == kind for op in body for each in graph.inputs[op])

    extra, missing = list(labels(odd) - labels(usual)), list(labels(usual) - labels(odd))
    if not extra and not missing:
        if operands(odd, "leaf") < operands(usual, "leaf"):
            return "fewer parameters get a gradient"
        if len(odd) <= len(usual) and operands(odd, "op") < operands(usual, "op"):
            return "fewer inputs get a gradient"
    if not 0 < len(extra) + len(missing) <= 2:
        return None
    if extra and missing:
        return f"{extra[0]} instead of {missing[0]}"
    return f"extra {listed(extra)}" if extra else f"lacks {listed(missing)}"
