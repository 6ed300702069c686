"""The children of one module call, with an order and a signature that their wiring decides."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dotgrad.layers import TYPES, Layers
from dotgrad.model import ops
from dotgrad.model.hierarchy import Item
from dotgrad.model.names import numbers_in
from dotgrad.model.node import Shape


@dataclass(eq=False, slots=True)
class Part:
    """A layer, or a call of a module or helper function. A layer goes by its last op.

    Attributes:
        token: The same for parts with the same layers and wiring.
        module: Its path, if it is all of a module.
        results: The layers in it that others may take, each with a number for its place inside.
        sources: The layers and tensors that it takes, in the order of its arguments.
        is_bundle: It only concatenates what it takes, however many values that is.
    """

    token: int
    module: str
    items: list[Item]
    layers: list[int]
    results: dict[int, int]
    sources: list[int]
    is_bundle: bool = False


class Signature(NamedTuple):
    """`wiring` is equal for equal rows of parts. `sources` are what the row takes from outside."""

    wiring: Hashable
    sources: list[int]


class Flow:
    """The edges between a graph's layers. Weights and buffers are part of their layer."""

    def __init__(self, layers: Layers) -> None:
        self.layers, self.nodes = layers, layers.graph.nodes
        self.every, self.users = layers.by_id, layers.users
        self.returned = {
            layers.maker(source)
            for tensor in layers.wiring.tensors
            for source in layers.graph.inputs[tensor]
        }
        self._numbers: dict[Hashable, int] = {}

    def number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def is_constant(self, part: Part) -> bool:
        return self.layers.wiring.constants.issuperset(part.layers)

    def shape(self, part: Part) -> Shape | None:
        return self.nodes[self.layers.result(self.every[part.layers[-1]])].shape

    def _taken(self, last: int) -> list[int]:
        """The layers and tensors that a layer takes, without its own weights and buffers."""
        layers, layer = self.layers, self.layers.layer(last)
        taken = [
            each
            for each in layers.sources[last]
            if each in self.every
            or each in layers.learned
            or (each not in layers.weights.carried and self.nodes[each].role != "buffer")
        ]
        # Autograd lists the tensors that need no gradient elsewhere than the call does.
        if len(taken) > 1 and (calls := layers.calls) and last in calls.ending_in:
            operands = calls.graph.inputs[calls.ending_in[last][-1]]
            order = {layers.maker(calls.held[each][-1]): at for at, each in enumerate(operands)}
            if order.keys() >= set(taken):
                taken.sort(key=order.__getitem__)
        return list(dict.fromkeys(taken)) if len(layer.ops) > 1 or layer.type in TYPES else taken

    def part(self, last: int, mark: Hashable) -> Part:
        """Layers are alike if they have the same type, and the same of their weights are frozen.

        Their ops may differ, since a layer that needs no gradient is recorded in other ops.
        """
        layer = self.every[last]
        weights = [self.nodes[leaf] for leaf in self.layers.parameters(self.layers.layer(last))]
        weights.sort(key=lambda node: (-len(node.shape or ()), node.name or ""))
        token = self.number((layer.type, mark, *[node.status == "frozen" for node in weights]))
        is_bundle = ops.is_concat(self.nodes[layer.main].op or "")
        return Part(token, "", [*layer.ops], [last], {last: 0}, self._taken(last), is_bundle)

    def joined(self, parts: Sequence[Part], kind: Hashable) -> Part:
        """One part for a row of them."""
        wiring, sources = self.signature(parts)
        layers = [layer for part in parts for layer in part.layers]
        inside = set(layers)
        results = {
            layer: self.number((at, place))
            for at, part in enumerate(parts)
            for layer, place in part.results.items()
            if layer in self.returned or not inside.issuperset(self.users[layer])
        }
        items = [item for part in parts for item in part.items]
        return Part(self.number((kind, wiring)), "", items, layers, results, sources)

    def signature(self, parts: Sequence[Part], ignored: Container[int] = ()) -> Signature:
        """Masks are left out, since a run can say in words which one each instance takes."""
        made = {
            layer: (at, place)
            for at, part in enumerate(parts)
            for layer, place in part.results.items()
        }
        outside: dict[int, None] = {}
        ports: dict[int, int] = {}
        wiring: list[Hashable] = []
        for part in parts:
            outside.update(dict.fromkeys(each for each in part.sources if each not in made))
            taken = [
                each
                for each in part.sources
                if each in made or not (each in ignored or self.is_mask(each))
            ]
            if part.is_bundle and made.keys().isdisjoint(taken):
                taken = []
            places = (made.get(each) or ports.setdefault(each, len(ports)) for each in taken)
            wiring.append((part.token, *places))
        return Signature(tuple(wiring), list(outside))

    def is_mask(self, source: int) -> bool:
        return source in self.every and self.every[source].type == "Mask"

    def ordered(self, parts: Sequence[Part]) -> tuple[list[Part], set[Part]]:
        """Each part after those that feed it; and the parts that lie on a cycle, if any do."""
        home = {layer: part for part in parts for layer in part.results}
        feeding = {part: [home[each] for each in part.sources if each in home] for part in parts}
        used = {source for sources in feeding.values() for source in sources}

        def place(part: Part) -> tuple[bool, str, tuple[int, ...]]:
            node = self.nodes[part.layers[-1]]
            return part in used, node.source or "", numbers_in(part.module)

        done: dict[Part, None] = {}
        cyclic: set[Part] = set()
        path: dict[Part, Iterator[Part]] = {}
        for root in sorted(parts, key=place):
            if root not in done:
                path[root] = iter(feeding[root])
            while path:
                source = next(path[next(reversed(path))], None)
                if source is None:
                    done[path.popitem()[0]] = None
                elif source in path:
                    cyclic.update([*path][[*path].index(source) :])
                elif source not in done:
                    path[source] = iter(feeding[source])
        return self._constants_first(list(done), feeding), cyclic

    def _constants_first(self, parts: list[Part], feeding: dict[Part, list[Part]]) -> list[Part]:
        """Moves masks, shared tables and a loop's first state as early as their inputs allow.

        They would else stand inside the first block that takes them, and keep it out of its run.
        """
        counts = Counter(part.token for part in parts if not part.module)
        has_loop = counts.total() > 2 * len(counts)
        place: dict[Part, int] = {}
        for at, part in enumerate(parts):
            last = part.layers[-1]
            is_shared = self.is_mask(last) or len(self.users[last]) > 1
            if self.is_constant(part) and (is_shared or (has_loop and counts[part.token] == 1)):
                at = max((place.get(source, at) for source in feeding[part]), default=-has_loop)
            place[part] = at
        return sorted(parts, key=place.__getitem__)
