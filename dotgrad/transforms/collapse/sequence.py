"""A graph's ops as a string, one character each, so that blocks are substrings.

Equal substrings only suggest equal blocks. `OpSequence.pattern` decides, from the wiring. Each
instance may have its own parameters, shapes and users outside the block.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Hashable, Mapping
from functools import cached_property
from itertools import accumulate, repeat
from typing import NamedTuple
from zlib import crc32

from dotgrad.base.errors import DotgradError
from dotgrad.layers import Layers
from dotgrad.layers.contraction import contract
from dotgrad.model import ops
from dotgrad.model.hierarchy import Level
from dotgrad.structure.nesting import Interval, Nesting
from dotgrad.structure.order import linearise
from dotgrad.transforms.collapse.reordering import by_step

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
    """At the level of layers, an "op" here is a whole layer, or a move of data between two.

    Attributes:
        position: Of each node. Tensors and literals are `ABSENT`.
        forks: The nodes that several ops consume.
        modules: The stated module of each op, but for those that serve many modules.
        units: Fork-to-join stretches that occur more than once, such as residual blocks.
        scopes: The stretches that the source nests, each ending in its owner.
        uncut: Both of those. No block may cross one.
    """

    def __init__(self, layers: Layers, level: Level, marks: Mapping[int, Hashable]) -> None:
        self.layers, self.level = layers, level
        if level == "layer":
            (graph, spellings), line = layers.contraction, layers.line
        else:
            graph, spellings = contract(layers.wiring, {})
            line = linearise(graph)
        self.graph, self.forks = graph, line.forks
        self._concats = {"Cat", "Stack", *filter(ops.is_concat, layers.wiring.vocabulary)}
        literals = layers.wiring.literals
        self.ops = [op for op in line.ops if op not in literals] if literals else list(line.ops)
        self._layer_ops = layers.grouped if level == "layer" else {}
        if not graph.scopes:
            self.ops = by_step(self.ops, graph.inputs, self._shared_weights())
        self.position = [ABSENT] * len(graph.nodes)
        self._number(0, len(self.ops))
        stated, serving = layers.stated, self._serving_many()
        self.modules = {op: stated[op] for op in self.ops if op in stated and op not in serving}
        # An input tensor feeds a block as an op would, so it gets a position, a negative one.
        self._inputs = {
            index: ABSENT - 1 - index
            for index in layers.wiring.tensors
            if not graph.nodes[index].is_parameter
        }
        self.text = self._spell(spellings, marks)
        self.units = self._repeated_units(line.joins)
        self.scopes = self._scopes()
        self.uncut = Nesting(len(self.ops), self.units + self.scopes)
        self._results = {edge: at.result for edge, at in graph.details.items() if at.result}
        self.hidden = layers.origins if level == "layer" else {}

    def __len__(self) -> int:
        return len(self.ops)

    def members(self, start: int, stop: int) -> list[int]:
        """The graph's own ops in a stretch."""
        layers, members = self._layer_ops, []
        for op in self.ops[start:stop]:
            if op in layers:
                members += layers[op].ops
            else:
                members.append(op)
        return members

    def boxes(self, start: int, stop: int) -> int:
        """How many boxes a picture draws for a stretch."""
        return stop - start - sum(map(self.hidden.__contains__, self.ops[start:stop]))

    def forks_past(self, start: int, stop: int, limit: int) -> bool:
        """Whether a value of a stretch also starts a branch at `limit` or later."""
        uses = list(map(self._last_uses.get, self.ops[start:stop], repeat(0)))
        if max(uses) < limit:
            return False
        # A skip connection that joins a later value starts none.
        late = ((at, use) for at, use in enumerate(uses, start) if use >= limit)
        return any(use == len(self) or max(self.sources(use)) == at for at, use in late)

    def shared_parameters(self, start: int, stop: int) -> list[int]:
        weights = self.layers.weights.of
        leaves = [leaf for op in self.members(start, stop) for leaf in weights.get(op, ())]
        return [leaf for leaf in leaves if leaf in self.forks]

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
        self._number(start, stop)

    def _number(self, start: int, stop: int) -> None:
        for at, op in enumerate(self.ops[start:stop], start):
            self.position[op] = at

    @cached_property
    def _last_uses(self) -> dict[int, int]:
        """For each fork, the position of its last user. An output comes after all ops."""
        inputs = self.graph.inputs
        last = {source: at for at, op in enumerate(self.ops) for source in inputs[op]}
        last |= {source: len(self) for output in self._inputs for source in inputs[output]}
        return {fork: last[fork] for fork in self.forks if fork in last}

    def _standing_for(self, op: int) -> int:
        return self._layer_ops[op].ops[-1] if op in self._layer_ops else op

    def _shared_weights(self) -> dict[int, int]:
        weights = self.layers.weights.of.items()
        return {self._standing_for(op): own[-1] for op, own in weights if own[-1] in self.forks}

    def _serving_many(self) -> set[int]:
        """The ops of a value that is made from parameters alone, and then used in many places.

        Such a value, like a position bias, may be named after the first block but is no part of it.
        """
        weights, serving = self.layers.weights, set()
        wiring = self.layers.wiring
        nodes, inputs = wiring.nodes, wiring.inputs
        for op, own in weights.of.items():
            if not self.forks.isdisjoint(own) or len(own) < len(inputs[op]):
                continue
            first = last = self.position[self._standing_for(op)]
            if first == ABSENT or self.sources(first):
                continue
            while self.follows(last + 1) and self.category(last + 1) in ("shape", "arithmetic"):
                last += 1
            if (fork := self.ops[last]) in self.forks:
                module = nodes[fork].module
                if module is None or module != nodes[wiring.last_user[fork]].module:
                    serving.update(self.ops[first : last + 1])
        return serving

    def _spell(self, spellings: Mapping[int, int], marks: Mapping[int, Hashable]) -> str:
        graph = self.graph
        # A leaf's rank tells a frozen weight from a frozen bias.
        kinds, wiring = [0] * len(graph.nodes), self.layers.wiring
        for index in {*wiring.tensors, *wiring.literals}.difference(self._inputs):
            kinds[index] = 1 + (len(graph.nodes[index].shape or ()) > 1)
        operand = kinds.__getitem__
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
            name = spellings.get(op, nodes[op].op)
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
