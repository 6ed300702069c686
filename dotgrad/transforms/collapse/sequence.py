"""A graph's ops as a string, one character each, so that blocks are substrings.

Equal substrings only suggest equal blocks. `OpSequence.pattern` decides, from the wiring. Each
instance may have its own parameters, shapes and users outside the block.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Hashable, Mapping
from itertools import accumulate
from typing import NamedTuple
from zlib import crc32

from dotgrad import ops
from dotgrad.errors import DotgradError
from dotgrad.model.graph import Graph
from dotgrad.structure.nesting import Interval, Nesting
from dotgrad.structure.order import linearise

ABSENT = -1


class Pattern(NamedTuple):
    """What makes two stretches the same block."""

    tokens: str
    wiring: tuple[Hashable, ...]


class Boundary(NamedTuple):
    """The positions that feed a stretch. A concat's outside inputs are one bundle."""

    ports: list[int]
    bundles: list[list[int]]


class OpSequence:
    """
    Attributes:
        position: Of each node. Tensors and literals are `ABSENT`.
        forks: The nodes that several ops consume.
        units: Fork-to-join stretches that occur more than once, such as residual blocks.
        scopes: The stretches that the source nests, each ending in its owner.
        uncut: Both of those. No block may cross one.
    """

    def __init__(self, graph: Graph, marks: Mapping[int, Hashable]) -> None:
        line = linearise(graph)
        self.graph = graph
        self.forks = line.forks
        names = [node.op for node in graph.nodes]
        self._concats = {name for name in set(names) if name and ops.is_concat(name)}
        literals = ops.literals(names, graph.inputs)
        self.ops = [op for op in line.ops if op not in literals] if literals else line.ops
        self.position = [ABSENT] * len(graph.nodes)
        for at, op in enumerate(self.ops):
            self.position[op] = at
        # An input tensor feeds a block as an op would, so it gets a position, a negative one.
        self._inputs = {
            index: ABSENT - 1 - index
            for index, node in enumerate(graph.nodes)
            if node.op is None and not node.is_parameter
        }
        self.text = self._spell(marks)
        self.units = self._repeated_units(line.joins)
        self.scopes = self._scopes()
        self.uncut = Nesting(len(self.ops), self.units + self.scopes)
        self._results = {edge: at.result for edge, at in graph.details.items() if at.result}

    def __len__(self) -> int:
        return len(self.ops)

    def name(self, at: int) -> str:
        return self.graph.nodes[self.ops[at]].op or ""

    def sources(self, at: int) -> list[int]:
        """The positions of the ops that feed the op at `at`."""
        positions = map(self.position.__getitem__, self.graph.inputs[self.ops[at]])
        return [source for source in positions if source != ABSENT]

    def follows(self, at: int) -> bool:
        """Whether the op at `at` is the one user of the op before it, and uses no other."""
        return (
            0 < at < len(self)
            and self.sources(at) == [at - 1]
            and self.ops[at - 1] not in self.forks
        )

    def category(self, at: int) -> ops.Category:
        return ops.category(self.name(at))

    def splits_a_layer(self, cut: int) -> bool:
        """Whether a cut parts an op from its activation, or a weighted op from its norm."""
        if not self.follows(cut):
            return False
        after = self.category(cut)
        return after == "activation" or (after == "norm" and self.category(cut - 1) == "linear")

    def pattern(self, start: int, stop: int) -> tuple[Pattern, Boundary]:
        position, inputs, nodes = self.position, self.graph.inputs, self.graph.nodes
        concats, results = self._concats, self._results
        wiring: list[Hashable] = []
        ports: dict[int, int] = {}
        bundles = []
        for op in self.ops[start:stop]:
            if nodes[op].op in concats:
                sources = [self._inputs.get(source, position[source]) for source in inputs[op]]
                wiring.append(_concat_wiring(sources, start, stop))
                bundles.append([at for at in sources if not start <= at < stop])
                continue
            for source in inputs[op]:
                at = position[source]
                if start <= at < stop:
                    wiring.append(at - start)
                elif at != ABSENT or (at := self._inputs.get(source, at)) != ABSENT:
                    wiring.append(~ports.setdefault(at, len(ports)))
            if results:
                inside = (start <= position[source] < stop for source in inputs[op])
                wiring.append(
                    tuple(own and results.get((op, i), 0) for i, own in enumerate(inside))
                )
        return Pattern(self.text[start:stop], tuple(wiring)), Boundary(list(ports), bundles)

    def rearrange(self, start: int, order: list[int]) -> None:
        """Put the ops now at the positions in `order` at `start` and onward."""
        stop = start + len(order)
        self.text = self.text[:start] + "".join(self.text[at] for at in order) + self.text[stop:]
        self.ops[start:stop] = [self.ops[at] for at in order]
        for at in range(start, stop):
            self.position[self.ops[at]] = at

    def _spell(self, marks: Mapping[int, Hashable]) -> str:
        graph = self.graph
        # A leaf's rank tells a frozen weight from a frozen bias.
        operand = [
            0 if at != ABSENT or index in self._inputs else 1 + (len(node.shape or ()) > 1)
            for index, (at, node) in enumerate(zip(self.position, graph.nodes, strict=True))
        ].__getitem__
        extras: dict[int, list[Hashable]] = {node: [mark] for node, mark in marks.items()}
        for (node, at), detail in sorted(graph.details.items()):
            if detail.slot is not None and graph.nodes[node].op not in self._concats:
                extras.setdefault(node, []).append((at, detail.slot))
        for node, (owner, branch) in graph.scopes.items():
            extras.setdefault(node, []).append((self.position[owner] - self.position[node], branch))

        alphabet: dict[Hashable, int] = {}
        codes = []
        nodes, inputs, concats = graph.nodes, graph.inputs, self._concats
        for op in self.ops:
            name = nodes[op].op
            if name in concats:
                token: tuple[Hashable, ...] = (name, *filter(None, map(operand, inputs[op])))
            else:
                token = (name, *map(operand, inputs[op]))
            if op in extras:
                token += (tuple(extras[op]),)
            codes.append(alphabet.setdefault(token, len(alphabet)))
        if len(alphabet) > sys.maxunicode:
            raise DotgradError(f"{len(alphabet):,} different ops are too many to fold")
        return "".join(map(chr, codes))

    def _repeated_units(self, joins: list[tuple[int, int]]) -> list[Interval]:
        position, text = self.position, self.text
        units = [
            (position[fork] + 1, position[join] + 1)
            for fork, join in joins
            if ABSENT != position[fork] < position[join]
        ]
        # Nested units can be long, so a checksum tells them apart. It goes by category, so that
        # a frozen block, or one with another activation, is still a unit like its neighbours.
        weights = {
            token: crc32(self.category(at).encode())
            for token, at in dict(zip(text, range(len(text)), strict=True)).items()
        }
        sums = [0, *accumulate(map(weights.__getitem__, text))]
        keys = [sums[stop] - sums[start] for start, stop in units]
        uses = Counter(keys)
        return [unit for unit, key in zip(units, keys, strict=True) if uses[key] > 1]

    def _scopes(self) -> list[Interval]:
        first: dict[int, int] = {}
        for node, (owner, _) in sorted(self.graph.scopes.items()):
            if ABSENT not in (self.position[node], self.position[owner]):
                first.setdefault(owner, first.get(node, self.position[node]))
        return [(start, self.position[owner] + 1) for owner, start in first.items()]


def _concat_wiring(sources: list[int], start: int, stop: int) -> tuple[int, ...]:
    """Inside inputs by offset, and -1 for each unbroken series of outside ones."""
    wiring: list[int] = []
    for at in sources:
        if start <= at < stop:
            wiring.append(at - start)
        elif not wiring or wiring[-1] != -1:
            wiring.append(-1)
    return tuple(wiring)
