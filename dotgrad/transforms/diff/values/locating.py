"""Finds where two runs first differ, by their values alone.

A port may name, split and lay out its layers otherwise, so structure cannot pair them. But a result
that is right also occurs somewhere in the other run. The layer at fault takes only such results,
gives one that is not, and leads to a wrong output with no right result in between.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import combinations

from dotgrad.layers import Layers
from dotgrad.model.paths import reached
from dotgrad.model.sketches import distance, norm

_REORDERED = 0.5  # A distance from here up may be that of the same values in another order.
_NEAR = 0.01  # Up to here two results are surely meant to be the same one.
_JUMP = 30  # Rounding does not grow by this factor in one activation or norm.


class Sketches:
    """The sketches of one run, indexed by their norms. A layer is known by its result.

    Attributes:
        operands: For each result and input, the results and inputs that its layer takes.
        behind: For each node, itself if it is one of those, or else the last ones before it.
        depth: The most layers on a path from an input to it.
    """

    def __init__(self, layers: Layers, results: Iterable[int]) -> None:
        self.layers, self.nodes = layers, layers.graph.nodes
        given = [at for at, node in enumerate(self.nodes) if node.role == "input" and node.values]
        known = {*given, *results}
        self.operands: dict[int, frozenset[int]] = {}
        self.depth: dict[int, int] = {}
        self.behind: list[frozenset[int]] = []
        for node, sources in enumerate(layers.graph.inputs):
            taken = frozenset().union(*(self.behind[one] for one in sources if one < node))
            self.behind.append(frozenset([node]) if node in known else taken)
            if node in known:
                self.operands[node] = taken
                self.depth[node] = 1 + max(map(self.depth.__getitem__, taken), default=0)
        # By their number of elements, the norms of all tensors and of those that may be fused.
        self._norms: dict[int, list[tuple[float, tuple[int, ...]]]] = {}
        singles = [(at,) for at, node in enumerate(self.nodes) if node.values]
        for group in (*singles, *self.siblings()):
            elements, size = self.total(group)
            if math.isfinite(size) and self.nodes[group[0]].kind != "output":
                self._norms.setdefault(elements, []).append((size, group))
        for entries in self._norms.values():
            entries.sort()

    def siblings(self) -> Iterator[tuple[int, ...]]:
        """Layers that another model may have as one, such as query, key and value."""
        groups: dict[Hashable, list[int]] = {}
        for result, operands in self.operands.items():
            if operands and self.weights([result]):
                groups.setdefault((operands, self.layers.layer(result).type), []).append(result)
        for group in groups.values():
            for size in {2, 3, len(group)} - {1} if len(group) <= 4 else {len(group)}:
                yield from combinations(group, size)

    def weights(self, results: Iterable[int]) -> list[int]:
        layers = [self.layers.layer(one) for one in results if self.nodes[one].op]
        found = {weight for layer in layers for weight in self.layers.parameters(layer)}
        return sorted(weight for weight in found if self.nodes[weight].values)

    def total(self, tensors: Sequence[int]) -> tuple[int, float]:
        """The elements and the norm of some tensors together."""
        nodes = [self.nodes[one] for one in tensors]
        norms = [norm(node.values) for node in nodes if node.values]
        return sum(node.elements for node in nodes), math.hypot(*norms)

    def with_norm(self, elements: int, size: float, within: float) -> list[tuple[int, ...]]:
        entries = self._norms.get(elements, [])
        start = bisect_left(entries, size * (1 - within), key=lambda one: one[0])
        end = bisect_right(entries, size * (1 + within), key=lambda one: one[0])
        return [group for _, group in entries[start:end]]

    def nearest(self, other: Sketches, node: int, within: float) -> tuple[float, int | None]:
        """The distance from a tensor of this run to the closest one of the `other`, and that."""
        groups = other.with_norm(*self.total([node]), within)
        found = [
            (self.distance(node, other, group[0]), group[0]) for group in groups if not group[1:]
        ]
        return min((one for one in found if one[0] <= within), default=(math.inf, None))

    def distance(self, node: int, other: Sketches, twin: int) -> float:
        return distance(self.nodes[node].values or (), other.nodes[twin].values or ())


class Origin:
    """Finds the layers at which a run starts to differ from another one.

    Args:
        outputs: Those that differ.
        within: The distance up to which two results are the same.

    Attributes:
        results: Those of the layers at fault. Several are side by side and cannot be told apart.
        unchecked: Results just before those, which are known to have the right norm but no more.
    """

    def __init__(
        self, run: Sketches, other: Sketches, outputs: Iterable[int], within: float
    ) -> None:
        self._run, self._other, self._within = run, other, within
        self._reordered: set[int] = set()
        fused = {one for group in run.siblings() if self._twins(group) for one in group}
        exact = {one for one in run.operands if run.nearest(other, one, within)[1] is not None}
        right = set(exact)
        for result, operands in run.operands.items():
            is_next = result not in exact and operands <= right
            if is_next and (result in fused or self._has_twin(result)):
                right.add(result)
        lasts = (one for output in outputs for one in run.behind[output])
        wrong = set(reached(lasts, run.operands.__getitem__, lambda one: one not in right))
        # One near the inputs may only be another way to something that is right.
        firsts = sorted(one for one in wrong if run.operands[one] <= right)
        deepest = max(map(run.depth.__getitem__, firsts), default=0)
        self.results = [one for one in firsts if run.depth[one] == deepest]
        self._taken = sorted({x for one in self.results for x in run.operands[one]} - exact)
        self.unchecked = [*reached(self._taken, lambda one: sorted(run.operands[one] - exact))]

    def likeliest(self, other: Origin) -> int | None:
        """The result to blame: best one of a layer type that the `other` run blames too."""
        alike = [one for one in self.results if self._type(one) in map(other._type, other.results)]
        rotations = [one for one in self._taken if self._type(one) == "RoPE"]  # Any keeps the norm.
        return next(iter(alike + rotations + self.results), None)

    def _type(self, result: int) -> str | None:
        return self._run.nodes[result].op and self._run.layers.layer(result).type

    def _twins(self, group: Sequence[int]) -> list[tuple[int, ...]]:
        # A norm is an average, so rounding moves it less than it moves the values.
        return self._other.with_norm(*self._run.total(group), self._within / 2)

    def _has_twin(self, result: int) -> bool:
        """Whether the other run has the same values in another layout, or split in parts."""
        run, other = self._run, self._other
        twins, shape = self._twins([result]), run.nodes[result].shape
        alike = [one[0] for one in twins if not one[1:] and other.nodes[one[0]].shape == shape]
        if alike:  # Then only weights can have brought the values into another order.
            may_reorder = run.weights([result]) or self._reordered & run.operands[result]
            if (
                not may_reorder
                or min(run.distance(result, other, one) for one in alike) < _REORDERED
            ):
                return False
            self._reordered.add(result)
        return bool(twins)


def slight_change(
    run: Sketches, other: Sketches, least: float, most: float
) -> tuple[int, int, float] | None:
    """An activation or norm whose formula differs a little: its result, its twin, their distance.

    Such a layer does not magnify rounding, so a distance that jumps there is due to the formula.
    """
    for result, operands in run.operands.items():
        if operands and run.layers.category(run.layers.layer(result)) in ("activation", "norm"):
            apart, twin = run.nearest(other, result, min(most, _NEAR))
            if twin is not None and apart > least:
                before = (run.nearest(other, one, apart / _JUMP)[1] for one in operands)
                if None not in before:
                    return result, twin, apart
    return None
