"""Pairs the tensors of two runs, and measures the distance within each pair."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property, partial
from statistics import median
from typing import Literal

from dotgrad.base.groups import grouped
from dotgrad.layers import Layers, layers_of
from dotgrad.model.sketches import TOLERANCES, distance, norm, tolerance_of
from dotgrad.transforms.diff.match.edits import Edits
from dotgrad.transforms.diff.values.locating import Sketches

# Within this distance two tensors are taken for the same one, wherever they are.
_EQUAL = 1e-5


class Pairs:
    """Tensors are paired by the matching where it has them, and else by name.

    Attributes:
        partners: The node of the first graph for each of `given`, `results` and the outputs.
        given: The second graph's inputs, parameters and buffers.
        results: Those of its layers, in forward order. Masks and tables may differ in form.
    """

    def __init__(self, edits: Edits, *, by_values: bool) -> None:
        first, second = edits.first, edits.second
        self.first_layers, self.layers = layers_of(first.whole), layers_of(second.whole)
        self.old, self.new = first.whole.nodes, second.whole.nodes
        ours = [a for a in first.tensors if self.old[a].values]
        theirs = [b for b in second.tensors if self.new[b].values]
        self.partners = {b: edits.backward[b] for b in theirs if edits.backward[b] >= 0}
        self._pair_by(lambda layers, node: layers.graph.nodes[node].name, ours, theirs)

        old, new = self._results = _results(self.first_layers), _results(self.layers)
        taken: set[int] = set()
        for main, b in new.items():
            a = edits.backward[second.host_of(main)]
            parts = first.with_parts([a]) if a >= 0 and a not in first.explained else []
            found = {old.get(self.first_layers.layer(part).main, -1) for part in parts} - {-1}
            if len(found) == 1 and found.isdisjoint(taken):
                taken |= found
                self.partners[b] = found.pop()
        self._pair_by(_name_and_type, [*old.values()], [*new.values()])
        self._drop_other_sizes(new.values())
        if by_values:
            self._pair_by_values()
        self.given = [b for b in theirs if b in self.partners and self.new[b].kind != "output"]
        self.results = [b for b in new.values() if b in self.partners]

    @cached_property
    def runs(self) -> tuple[Sketches, Sketches]:
        old, new = self._results
        return Sketches(self.first_layers, old.values()), Sketches(self.layers, new.values())

    def earlier(self, nodes: Iterable[int]) -> tuple[int, ...]:
        """The partners of those nodes that have one."""
        return tuple(self.partners[b] for b in nodes if b in self.partners)

    def _pair_by_values(self) -> None:
        """Pairs tensors that have equal values, then the other inputs and outputs in order."""
        old, new = self.runs
        weights = [b for b, node in enumerate(new.nodes) if node.is_parameter and node.values]
        for b in (*weights, *new.operands):
            is_equal = b in self.partners and new.distance(b, old, self.partners[b]) <= _EQUAL
            if not is_equal and (twin := new.nearest(old, b, _EQUAL)[1]) is not None:
                self.partners[b] = twin
        self._drop_other_sizes(self.layers.graph.outputs)
        outputs = [
            [x for x in run.layers.graph.outputs if run.nodes[x].values] for run in self.runs
        ]
        inputs = [[x for x in run.operands if run.nodes[x].role == "input"] for run in self.runs]
        for nodes in (outputs, inputs):
            self._pair_by(lambda layers, node: layers.graph.nodes[node].elements, *nodes)

    def _drop_other_sizes(self, nodes: Iterable[int]) -> None:
        for b in self.partners.keys() & nodes:
            if self.old[self.partners[b]].elements != self.new[b].elements:
                del self.partners[b]

    def _pair_by(
        self, key: Callable[[Layers, int], Hashable], ours: Sequence[int], theirs: Sequence[int]
    ) -> None:
        """Pair what is left in order, where both graphs have equally many with one key."""
        taken = set(self.partners.values())
        old = grouped([a for a in ours if a not in taken], partial(key, self.first_layers))
        new = grouped([b for b in theirs if b not in self.partners], partial(key, self.layers))
        for found, nodes in new.items():
            if found and len(old.get(found, ())) == len(nodes):
                self.partners.update(zip(nodes, old[found], strict=True))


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


class Distances:
    """Relative distances, ‖a − b‖ / max(‖a‖, ‖b‖), by the node of the second graph.

    Attributes:
        differing: The nodes whose distance is above their tolerance.
        not_finite: Those that have no distance, as neither tensor is finite.
        tolerance: As given, or that of the coarsest dtype that either graph computes in.
    """

    def __init__(
        self, pairs: Pairs, field: Literal["values", "grad_values"], tolerance: float | None
    ) -> None:
        self._pairs, self.is_set, self._is_forward = pairs, tolerance is not None, field == "values"
        dtypes = {node.dtype for node in (*pairs.old, *pairs.new) if node.op is not None}
        self.tolerance = (
            max(map(tolerance_of, dtypes), default=0) if tolerance is None else tolerance
        )
        self._nodes = {b: (pairs.old[a], pairs.new[b]) for b, a in pairs.partners.items()}
        self.of: dict[int, float] = {}
        sizes: dict[int, float] = {}
        for b, (old, new) in self._nodes.items():
            if all(sketches := (getattr(old, field), getattr(new, field))):
                self.of[b] = distance(*sketches) if old.elements == new.elements else math.inf
                if self.of[b] < math.inf and not self._is_forward:
                    sizes[b] = max(map(norm, sketches)) / math.sqrt(new.elements or 1)
        self.not_finite = {b for b, apart in self.of.items() if math.isnan(apart)}
        self.differing = {b for b, apart in self.of.items() if apart > self._allowed(b)}
        # Some gradients are zero except for rounding, as that of a bias before a norm is.
        floor = self.tolerance * median([*filter(None, sizes.values())] or [0])
        for b in self.not_finite | {b for b in self.differing if sizes.get(b, floor) < floor}:
            del self.of[b]
            self.differing.discard(b)

    def agrees(self, node: int) -> bool:
        return node in self.of and node not in self.differing

    def is_alike(self, node: int) -> bool:
        """Whether the two have one shape, so that their distance means something."""
        return node in self.of and len({one.shape for one in self._nodes[node]}) == 1

    def _allowed(self, node: int) -> float:
        """The tolerance for a node. It is tighter for a tensor that was loaded, not computed."""
        old, new = self._nodes[node]
        if self.is_set or not self._is_forward or new.kind not in ("leaf", "value"):
            return self.tolerance
        allowed = max(tolerance_of(old.dtype), tolerance_of(new.dtype))
        if any((each.device or "").startswith("mps") for each in (old, new)):
            allowed = max(allowed, TOLERANCES["float32"])  # It sketches integers in float32.
        return allowed if old.dtype != new.dtype else min(allowed, TOLERANCES["float32"])

    def text(self, node: int, qualifier: str = "") -> str:
        """A clause that says how far apart the two are."""
        if len({one.elements for one in self._nodes[node]}) > 1:
            return "the sizes differ"
        if self.of[node] == math.inf:
            return "only one of the two is finite"
        amount = f"{qualifier}{self.of[node]:.2g} (tolerance {self._allowed(node):g})"
        return f"the relative distance is {amount}"

    def by_layer(self) -> dict[int, float]:
        """For each layer's last computing op: the distance of its result, or 0 if that agrees."""
        layers = self._pairs.layers
        return {
            layers.result(layers.layer(node)): self.of[node] if node in self.differing else 0
            for node in self._pairs.results
            if node in self.of
        }
