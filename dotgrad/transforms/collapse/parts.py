"""The children of one module call, with an order and a signature that their wiring decides."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dotgrad.layers import TYPES, Layer, Layers
from dotgrad.layers.contraction import taken_by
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
        self.every = {layers.layer(each.main).ops[-1]: each for each in layers}
        self.sources = {last: self._taken(layers.layer(last)) for last in self.every}
        self.users: dict[int, list[int]] = {last: [] for last in self.every}
        for last, sources in self.sources.items():
            for source in filter(self.users.__contains__, sources):
                self.users[source].append(last)
        self.returned = {
            self._maker(source)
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

    def _maker(self, node: int) -> int:
        layers = self.layers
        node = layers.origins[node] if node in layers.hosts else node
        return layers.grouped[node].ops[-1] if node in layers.grouped else node

    def _taken(self, layer: Layer) -> list[int]:
        """In the order of its arguments: for attention, query, key and value."""
        layers, members, taken = self.layers, set(layer.ops), []
        for maker in map(self._maker, taken_by(layers.graph, layer.ops)):
            is_weight = maker in layers.weights.carried and maker not in layers.learned
            is_other = maker not in members and (maker in self.every or not is_weight)
            if is_other and self.nodes[maker].role != "buffer":
                taken.append(maker)
        # Autograd lists the tensors that need no gradient elsewhere than the call does.
        if len(taken) > 1 and (calls := layers.calls) and layer.ops[-1] in calls.ending_in:
            operands = calls.graph.inputs[calls.ending_in[layer.ops[-1]][-1]]
            order = {self._maker(calls.held[each][-1]): at for at, each in enumerate(operands)}
            if order.keys() >= set(taken):
                taken.sort(key=order.__getitem__)
        return list(dict.fromkeys(taken)) if len(members) > 1 or layer.type in TYPES else taken

    def part(self, last: int, token: Hashable) -> Part:
        layer = self.every[last]
        is_bundle = ops.is_concat(self.nodes[layer.main].op or "")
        items: list[Item] = [*layer.ops]
        return Part(self.number(token), "", items, [last], {last: 0}, self.sources[last], is_bundle)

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
        return _with_tables_first(list(done), feeding, self.is_table), cyclic

    def is_table(self, part: Part) -> bool:
        last = part.layers[-1]
        return self.is_constant(part) and (self.is_mask(last) or len(self.users[last]) > 1)


def _with_tables_first(
    parts: list[Part], feeding: dict[Part, list[Part]], is_table: Callable[[Part], bool]
) -> list[Part]:
    """A mask that only the second of some blocks takes would stand between them."""
    wanted = set(filter(is_table, parts))
    if not wanted:
        return parts
    place: dict[Part, int] = {}
    for at, part in enumerate(parts):
        earliest = max((place.get(source, at) for source in feeding[part]), default=0)
        place[part] = earliest if part in wanted else at
    return sorted(parts, key=place.__getitem__)
