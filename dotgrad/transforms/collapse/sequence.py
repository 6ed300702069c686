"""A graph as a string with one character for each layer, so that blocks are substrings.

Equal substrings only suggest equal blocks. `OpSequence.pattern` decides, from the wiring. Each
instance may have its own parameters, shapes and users outside the block.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Hashable, Mapping
from functools import cached_property
from itertools import accumulate, groupby, repeat
from typing import NamedTuple
from zlib import crc32

from dotgrad.base.errors import DotgradError
from dotgrad.layers import Layers
from dotgrad.model import ops
from dotgrad.structure.nesting import Interval, Nesting
from dotgrad.structure.order import by_step
from dotgrad.transforms.collapse.spans import ModuleSpans

ABSENT = -1


class Pattern(NamedTuple):
    """Two stretches are the same block if their patterns are equal."""

    tokens: str
    wiring: tuple[Hashable, ...]


class Boundary(NamedTuple):
    """The positions that feed a stretch. The outside inputs of a concatenation are one bundle."""

    ports: list[int]
    bundles: list[list[int]]


class OpSequence:
    """An "op" here is a node of the graph of layers: a whole layer, or a move between two.

    Attributes:
        position: Of each node. Tensors and literals are `ABSENT`.
        forks: The nodes that several ops consume.
        modules: The stated module of each op, except those that serve many modules.
        units: Stretches from a fork to its join that occur twice or more, such as residual blocks.
        scopes: The stretches that the source nests, each ending in its owner.
        uncut: Both of those. No block may cross one.
    """

    def __init__(self, layers: Layers, marks: Mapping[int, Hashable]) -> None:
        self.layers, self.graph, self.forks = layers, layers.contraction.graph, layers.line.forks
        graph, wiring = self.graph, layers.wiring
        self._concats = set(filter(ops.is_concat, wiring.vocabulary))
        self._results = {edge: at.result for edge, at in graph.details.items() if at.result}
        self.ops = [op for op in layers.line.ops if op not in wiring.literals]
        if not graph.scopes:
            weights = layers.weights.of.items()
            shared = {layers.maker(op): own[-1] for op, own in weights if own[-1] in self.forks}
            self.ops = by_step(self.ops, graph.inputs, shared)
        self.position = [ABSENT] * len(graph.nodes)
        self._number(0, len(self.ops))
        stated, serving = layers.stated, self._serving_many()
        self.modules = {op: stated[op] for op in self.ops if op in stated and op not in serving}
        self.spans = ModuleSpans(list(map(self.modules.get, self.ops)))
        # An input tensor feeds a block as an op would, so it gets a position, a negative one.
        inputs = (at for at in wiring.tensors if not graph.nodes[at].is_parameter)
        self._inputs = {at: ABSENT - 1 - at for at in inputs}
        self.text = self._spell(marks)
        self.units, self.scopes = self._repeated_units(), self._scopes()
        self.uncut = Nesting(len(self.ops), self.units + self.scopes)

    def __len__(self) -> int:
        return len(self.ops)

    def members(self, start: int, stop: int) -> list[int]:
        """The ops of the original graph in a stretch."""
        layers = self.layers.grouped
        return [
            x for op in self.ops[start:stop] for x in (layers[op].ops if op in layers else [op])
        ]

    def boxes(self, start: int, stop: int) -> int:
        """How many boxes a picture draws for a stretch. A move has none."""
        return stop - start - sum(map(self.layers.origins.__contains__, self.ops[start:stop]))

    def is_whole(self, start: int, stop: int) -> bool:
        """Whether a stretch may be a block: it crosses no unit, scope or module."""
        return self.uncut.admits(start, stop) and not self.spans.straddles(start, stop)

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

    def category(self, at: int) -> ops.Category:
        return ops.category(self.name(at))

    def sources(self, at: int) -> list[int]:
        """The positions of the ops that feed the op at `at`."""
        positions = map(self.position.__getitem__, self.graph.inputs[self.ops[at]])
        return [source for source in positions if source != ABSENT]

    def follows(self, at: int) -> bool:
        """Whether the op at `at` is the one user of the op before it, and uses no other."""
        is_next = 0 < at < len(self) and self.sources(at) == [at - 1]
        return is_next and self.ops[at - 1] not in self.forks

    def splits_a_layer(self, cut: int) -> bool:
        """Whether a cut separates an op from its activation, or a weighted op from its norm."""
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
            if nodes[op].op in concats:  # Outside inputs in a row count as one, however many.
                sources = [self._inputs.get(source, position[source]) for source in inputs[op]]
                offsets = [at - start if start <= at < stop else ABSENT for at in sources]
                series = groupby(offsets)
                wiring.append(tuple((at, at == ABSENT or len([*same])) for at, same in series))
                bundles.append([at for at in sources if not start <= at < stop])
                continue
            for source in inputs[op]:
                at = position[source]
                if start <= at < stop:
                    wiring.append(at - start)
                elif at != ABSENT or (at := self._inputs.get(source, at)) != ABSENT:
                    wiring.append(~ports.setdefault(at, len(ports)))
            if results:
                inside = enumerate(start <= position[source] < stop for source in inputs[op])
                wiring.append(tuple(is_own and results.get((op, at), 0) for at, is_own in inside))
        return Pattern(self.text[start:stop], tuple(wiring)), Boundary(list(ports), bundles)

    def rearrange(self, start: int, order: list[int]) -> None:
        """Puts the ops now at the positions in `order` at `start` and onward."""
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

    def _serving_many(self) -> set[int]:
        """The ops of a value that is made from parameters alone, and then used in many places.

        Such a value, like a position bias, may be named after the first block but is no part of it.
        """
        layers, serving = self.layers, set()
        for op, own in layers.weights.of.items():
            if len(own) == len(layers.wiring.inputs[op]) and self.forks.isdisjoint(own):
                first = last = self.position[layers.maker(op)]
                while self.follows(last + 1) and self.category(last + 1) in ("shape", "arithmetic"):
                    last += 1
                if first != ABSENT and not self.sources(first) and self.ops[last] in self.forks:
                    serving.update(self.ops[first : last + 1])
        return serving

    def _spell(self, marks: Mapping[int, Hashable]) -> str:
        """One character for each op, by its spelling, the kinds of its inputs, and its mark."""
        graph, wiring, concats = self.graph, self.layers.wiring, self._concats
        nodes, inputs, spellings = graph.nodes, graph.inputs, self.layers.contraction.spellings
        # A leaf's rank tells a frozen weight from a frozen bias.
        kinds = [0] * len(nodes)
        for index in {*wiring.tensors, *wiring.literals}.difference(self._inputs):
            kinds[index] = 1 + (len(nodes[index].shape or ()) > 1)
        extras: dict[int, list[Hashable]] = {node: [mark] for node, mark in marks.items()}
        for (node, at), detail in sorted(graph.details.items()):
            if detail.slot is not None and nodes[node].op not in concats:
                extras.setdefault(node, []).append((at, detail.slot))
        for node, (owner, branch) in graph.scopes.items():
            extras.setdefault(node, []).append((self.position[owner] - self.position[node], branch))
        alphabet: dict[Hashable, int] = {}
        codes, kind_of = [], kinds.__getitem__
        for op in self.ops:
            name, taken = spellings.get(op, nodes[op].op), map(kind_of, inputs[op])
            token: tuple[Hashable, ...] = name, *(filter(None, taken) if name in concats else taken)
            if op in extras:
                token += (tuple(extras[op]),)
            codes.append(alphabet.setdefault(token, len(alphabet)))
        if len(alphabet) > sys.maxunicode:
            raise DotgradError(f"{len(alphabet):,} different ops are too many to fold")
        return "".join(map(chr, codes))

    def _repeated_units(self) -> list[Interval]:
        position, text = self.position, self.text
        units = [
            (position[fork] + 1, position[join] + 1)
            for fork, join in self.layers.line.joins
            if ABSENT != position[fork] < position[join]
        ]
        # Nested units can be long, so a checksum tells them apart. It goes by category, so that
        # a frozen block, or one with another activation, is still a unit like its neighbours.
        examples = dict(zip(text, range(len(text)), strict=True))
        weights = {token: crc32(self.category(at).encode()) for token, at in examples.items()}
        sums = [0, *accumulate(map(weights.__getitem__, text))]
        uses = Counter([sums[stop] - sums[start] for start, stop in units])
        return [(start, stop) for start, stop in units if uses[sums[stop] - sums[start]] > 1]

    def _scopes(self) -> list[Interval]:
        first: dict[int, int] = {}
        for node, (owner, _) in sorted(self.graph.scopes.items()):
            if ABSENT not in (self.position[node], self.position[owner]):
                first.setdefault(owner, first.get(node, self.position[node]))
        return [(start, self.position[owner] + 1) for owner, start in first.items()]
