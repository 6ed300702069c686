"""The children of one module call: orders them, and finds which of them are wired alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from dotgrad.layers import TYPES, Layers
from dotgrad.model import ops
from dotgrad.model.hierarchy import Block, Item
from dotgrad.model.names import numbers_in
from dotgrad.model.node import Shape
from dotgrad.structure.order import by_step


@dataclass(eq=False, slots=True)
class Part:
    """A layer, or a call of a module or helper function. Layers are given by their ids.

    Attributes:
        token: The same for parts with the same layers and wiring.
        module: Its path, if it is all of a module.
        results: The layers in it that others may take, each with a number for its place inside.
        sources: The layers and tensors that it takes, in the order of its arguments.
        is_bundle: It only concatenates what it takes, however many values that is.
        children: For a call, the parts that it is made of.
    """

    token: int
    module: str
    items: list[Item]
    layers: list[int]
    results: dict[int, int]
    sources: list[int]
    is_bundle: bool = False
    children: list[Part] = field(default_factory=list)

    @property
    def block(self) -> Block | None:
        """Its only item, if that is a block."""
        return self.items[0] if len(self.items) == 1 and isinstance(self.items[0], Block) else None


class Signature(NamedTuple):
    """`wiring` is equal for equal rows of parts. `sources` are what the row takes from outside."""

    wiring: Hashable
    sources: list[int]


class LayerFlow:
    """Makes parts, and compares and orders them. Weights and buffers belong to their layer."""

    def __init__(self, layers: Layers) -> None:
        self.layers, self.nodes = layers, layers.graph.nodes
        self.by_id, self.users = layers.by_id, layers.users
        inputs = layers.graph.inputs
        self.returned = {layers.maker(x) for at in layers.wiring.tensors for x in inputs[at]}
        self._numbers: dict[Hashable, int] = {}

    def number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def is_constant(self, part: Part) -> bool:
        return self.layers.wiring.constants.issuperset(part.layers)

    def shape(self, part: Part) -> Shape | None:
        return self.nodes[self.layers.result(self.by_id[part.layers[-1]])].shape

    def _taken(self, last: int) -> list[int]:
        """The layers and tensors that a layer takes, without its own weights and buffers."""
        layers, layer = self.layers, self.layers.layer(last)
        taken = [
            each
            for each in layers.sources[last]
            if each in self.by_id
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
        layer = self.by_id[last]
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
        """The wiring of a row of parts. Masks are ignored, since a run's box names them."""
        made = {x: (at, part.results[x]) for at, part in enumerate(parts) for x in part.results}
        outside: dict[int, None] = {}
        ports: dict[int, int] = {}
        wiring: list[Hashable] = []
        for part in parts:
            outside.update(dict.fromkeys(each for each in part.sources if each not in made))
            taken = [x for x in part.sources if x in made or not (x in ignored or self.is_mask(x))]
            if part.is_bundle and made.keys().isdisjoint(taken):
                taken = []
            places = (made.get(each) or ports.setdefault(each, len(ports)) for each in taken)
            wiring.append((part.token, *places))
        return Signature(tuple(wiring), list(outside))

    def is_mask(self, source: int) -> bool:
        return source in self.by_id and self.by_id[source].type == "Mask"

    def ordered(self, parts: list[Part], take_apart: bool = True) -> list[Part]:
        """Each part after those that feed it.

        With `take_apart`, a call that data would leave and enter again is replaced by its children.
        """
        while True:
            home = {layer: part for part in parts for layer in part.results}
            feeding = {part: [home[x] for x in part.sources if x in home] for part in parts}
            parts, cyclic = self._sorted(feeding)
            if not (take_apart and any(part.children for part in cyclic)):
                break
            parts = [x for part in parts for x in (part in cyclic and part.children) or [part]]
        parts = self._with_whole_steps(parts, feeding)
        # The steps of stacked recurrent cells go in the order of time.
        uses, place = Counter(part.module for part in parts), dict(zip(parts, count()))
        cells = {place[x]: x.module for x in parts if x.module and uses[x.module] > 1}
        if len(set(cells.values())) < 2 or cyclic or not take_apart:
            return parts
        inputs = [[place[source] for source in feeding[part]] for part in parts]
        return [parts[at] for at in by_step(list(range(len(parts))), inputs, cells)]

    def _with_whole_steps(self, parts: list[Part], feeding: dict[Part, list[Part]]) -> list[Part]:
        """Reorders parts so that nothing stands inside a loop's step or a block of a run."""
        lines = {x: (x.token, self.nodes[x.layers[-1]].source) for x in parts if not x.module}
        runs = Counter(lines.values())
        looped = {part for part, line in lines.items() if runs[line] > 2}
        if has_loop := 2 * len(looped) > len(lines):
            depth: Counter[Part] = Counter()
            for part in parts:  # The deepest input is the step before, which must come first.
                if part in looped and not part.is_bundle:
                    feeding[part].sort(key=depth.__getitem__, reverse=True)
                depth[part] = 1 + max(map(depth.__getitem__, feeding[part]), default=0)
            parts = self._sorted(feeding)[0]
        # A mask, a shared table or a loop's first state comes as early as its inputs allow.
        place: dict[Part, int] = {}
        for at, part in enumerate(parts):
            is_shared = self.is_mask(part.layers[-1]) or len(self.users[part.layers[-1]]) > 1
            if self.is_constant(part) and (is_shared or (has_loop and part not in looped)):
                at = max((place.get(source, at) for source in feeding[part]), default=-has_loop)
            place[part] = at
        return sorted(parts, key=place.__getitem__)

    def _sorted(self, feeding: dict[Part, list[Part]]) -> tuple[list[Part], set[Part]]:
        """The parts in post-order, and those among them that lie on a cycle."""
        used = {source for sources in feeding.values() for source in sources}

        def place(part: Part) -> tuple[bool, str, tuple[int, ...]]:
            return part in used, self.nodes[part.layers[-1]].source or "", numbers_in(part.module)

        done: dict[Part, None] = {}
        cyclic: set[Part] = set()
        path: dict[Part, Iterator[Part]] = {}
        for root in sorted(feeding, key=place):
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
        return list(done), cyclic
