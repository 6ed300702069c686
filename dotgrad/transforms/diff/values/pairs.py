"""Which tensor of one run is which tensor of the other."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from functools import cached_property

from dotgrad.layers import Layers, layers_of
from dotgrad.transforms.diff.match.edits import Edits
from dotgrad.transforms.diff.side import Side
from dotgrad.transforms.diff.values.locating import Run

_EQUAL = 1e-5


class Pairs:
    """By the matching where that pairs them, and else by name. Nodes are of the second graph.

    Attributes:
        partners: The node of the first graph for each of `given`, `results` and the outputs.
        given: Inputs, parameters and buffers.
        results: Those of layers, in forward order. Masks and tables have no one right form.
    """

    def __init__(self, edits: Edits, *, by_values: bool) -> None:
        first, second = edits.first, edits.second
        self.first_layers, self.layers = layers_of(first.whole), layers_of(second.whole)
        self.files = first.whole, second.whole
        self.partners = {
            b: a for b in second.tensors if (a := edits.backward[b]) >= 0 and _has_values(second, b)
        }
        tensors = [[x for x in side.tensors if _has_values(side, x)] for side in (first, second)]
        self._pair_by(tensors, lambda layers, node: layers.graph.nodes[node].name)
        self.given = [b for b in sorted(self.partners) if second.whole.nodes[b].kind != "output"]

        old, new = _results(self.first_layers), _results(self.layers)
        taken: set[int] = set()
        for main, b in new.items():
            a = edits.backward[second.host_of(main)]
            if a < 0 or a in first.explained:
                continue
            mains = (self.first_layers.layer(part).main for part in first.with_parts([a]))
            found = {old[each] for each in mains if each in old}
            if len(found) == 1 and found.isdisjoint(taken):
                taken |= found
                self.partners[b] = found.pop()
        self._pair_by([[*old.values()], [*new.values()]], _name_and_type)
        for b in self.partners.keys() & new.values():
            if first.whole.nodes[self.partners[b]].elements != second.whole.nodes[b].elements:
                del self.partners[b]
        self._own = [*old.values()], [*new.values()]
        if by_values:
            self._pair_by_values()
        self.results = [b for b in new.values() if b in self.partners]

    @cached_property
    def runs(self) -> tuple[Run, Run]:
        return Run(self.first_layers, self._own[0]), Run(self.layers, self._own[1])

    def _pair_by_values(self) -> None:
        """In a rewrite, equal values say more than structure does, and order says the rest."""
        old, new = self.runs
        weights = [b for b, node in enumerate(new.nodes) if node.is_parameter and node.values]
        for b in (*weights, *new.operands):
            a = self.partners.get(b)
            if a is None or not new.apart(b, old, a) <= _EQUAL:
                twin = new.nearest(old, b, _EQUAL)[1]
                self.partners |= {} if twin is None else {b: twin}
        for b in self.files[1].outputs:
            if b in self.partners and old.nodes[self.partners[b]].elements != new.nodes[b].elements:
                del self.partners[b]
        outputs = [[x for x in graph.outputs if graph.nodes[x].values] for graph in self.files]
        inputs = [[x for x in run.operands if run.nodes[x].role == "input"] for run in self.runs]
        for nodes in (outputs, inputs):
            self._pair_by(nodes, lambda layers, node: layers.graph.nodes[node].elements)
        self.given = [b for b in sorted(self.partners) if new.nodes[b].kind in ("leaf", "value")]

    def earlier(self, nodes: Iterable[int]) -> tuple[int, ...]:
        return tuple(self.partners[b] for b in nodes if b in self.partners)

    def _pair_by(self, nodes: list[list[int]], key: Callable[[Layers, int], Hashable]) -> None:
        """Pair what is left in order, where both graphs have as many with one key."""
        left: list[dict[Hashable, list[int]]] = [{}, {}]
        paired = set(self.partners.values()), self.partners.keys()
        for at, layers in enumerate((self.first_layers, self.layers)):
            for node in nodes[at]:
                if node not in paired[at] and (found := key(layers, node)):
                    left[at].setdefault(found, []).append(node)
        for found, later in left[1].items():
            if len(earlier := left[0].get(found, ())) == len(later):
                self.partners.update(zip(later, earlier, strict=True))


def _has_values(side: Side, node: int) -> bool:
    return side.whole.nodes[node].values is not None


def _results(layers: Layers) -> dict[int, int]:
    """By each layer's main op, the last of its ops whose values were stored."""
    nodes, found = layers.graph.nodes, {}
    for layer in layers:
        measured = [op for op in layer.ops if nodes[op].values is not None]
        if measured and layer.main not in layers.wiring.constants:
            found[layer.main] = measured[-1]
    return found


def _name_and_type(layers: Layers, node: int) -> Hashable:
    """A layer with an adapter has the type of its base."""
    layer = layers.layer(node)
    return layers.name(layer), "Linear" if layer.type in ("LoRA", "Conv") else layer.type
