"""Names and titles for blocks, from the modules and layers inside them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from dotgrad.base.wording import listed
from dotgrad.layers import Layers
from dotgrad.model.names import common_modules, lineage, span_name
from dotgrad.transforms.collapse.sequence import OpSequence

LONGEST_TITLE = 3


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
        self._paths = tuple(map(sequence.modules.get, sequence.ops))
        paths = set(sequence.modules.values())
        self._members = Counter(module for path in paths for module in lineage(path))
        self._known: dict[tuple[str | None, ...], Coverage] = {}

    def coverage(self, start: int, stop: int) -> Coverage:
        paths = self._paths[start:stop]
        if paths not in self._known:
            self._known[paths] = self._covering([each for each in dict.fromkeys(paths) if each])
        return self._known[paths]

    def _covering(self, paths: list[str]) -> Coverage:
        common = common_modules(paths)
        if filled := [module for module in common if self._members[module] == len(paths)]:
            return Coverage((filled[0 if len(paths) > 1 else -1],), True)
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

    def title(self, start: int, stop: int) -> str | None:
        """What all instances are, if a few layers can say it."""
        layers, sequence = self._layers, self._sequence
        members = sequence.members(start, stop)
        labels = _labels(layers, [op for op in members if op not in layers.wiring.moves] or members)
        if layers.graph.facts.verbatim_labels or len(labels) > LONGEST_TITLE:
            return None
        starts = [at for at in range(start, stop) if max(sequence.sources(at), default=-1) < start]
        is_chain = sum(sequence.ops[at] not in layers.weights.carried for at in starts) == 1
        return (" → " if is_chain else ", ").join(labels.values())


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
        if layers.has_modules:  # Its graph also holds what needs no gradient.
            return None
        if operands(odd, "leaf") < operands(usual, "leaf"):
            return "fewer parameters get a gradient"
        if len(odd) <= len(usual) and operands(odd, "op") < operands(usual, "op"):
            return "fewer inputs get a gradient"
    if not 0 < len(extra) + len(missing) <= 2:
        return None
    if extra and missing:
        return f"{extra[0]} instead of {missing[0]}"
    return f"extra {listed(extra)}" if extra else f"lacks {listed(missing)}"
