"""The distances between the tensors of two runs, and whether each is within its tolerance."""

from __future__ import annotations

import math
from statistics import median
from typing import Literal

from dotgrad.model.node import Node, Sketch
from dotgrad.model.sketches import TOLERANCES, distance, norm, tolerance_of
from dotgrad.transforms.diff.values.pairs import Pairs


class Distances:
    """Relative distances, ‖a − b‖ / max(‖a‖, ‖b‖), by the node of the second graph.

    Attributes:
        not_finite: The pairs that have no distance, as neither tensor is finite.
        tolerance: As given, or that of the coarsest dtype that either graph computes in.
    """

    def __init__(
        self, pairs: Pairs, field: Literal["values", "grad_values"], tolerance: float | None
    ) -> None:
        self._pairs, self.is_set, self._are_given = pairs, tolerance is not None, field == "values"
        old, new = (graph.nodes for graph in pairs.files)
        dtypes = {node.dtype for node in (*old, *new) if node.op is not None}
        self.tolerance = (
            max(map(tolerance_of, dtypes), default=0) if tolerance is None else tolerance
        )
        self._nodes = {b: (old[a], new[b]) for b, a in pairs.partners.items()}
        found = {b: (getattr(x, field), getattr(y, field)) for b, (x, y) in self._nodes.items()}
        self.sketches: dict[int, tuple[Sketch, Sketch]] = {b: x for b, x in found.items() if all(x)}
        self.of = {b: distance(*sketches) for b, sketches in self.sketches.items()}
        self.of |= {b: math.inf for b in self.of if len({x.elements for x in self._nodes[b]}) > 1}
        self.not_finite = {b for b, apart in self.of.items() if math.isnan(apart)}
        for b in self.not_finite | (set() if self._are_given else self._noise()):
            del self.of[b]

    def _noise(self) -> set[int]:
        """Gradients that would be zero but for rounding, as that of a bias before a norm."""
        sizes = {
            b: max(map(norm, self.sketches[b])) / math.sqrt(self._nodes[b][1].elements or 1)
            for b, apart in self.of.items()
            if apart < math.inf
        }
        usual = median(filter(None, sizes.values())) if any(sizes.values()) else 0
        return {
            b for b, size in sizes.items() if size < self.tolerance * usual and not self.agrees(b)
        }

    def agrees(self, node: int) -> bool:
        return node in self.of and self.of[node] <= self._allowed(*self._nodes[node])

    def is_alike(self, node: int) -> bool:
        """Whether the two have one shape, so that their distance means something."""
        return node in self.of and len({one.shape for one in self._nodes[node]}) == 1

    def _allowed(self, ours: Node, theirs: Node) -> float:
        """What was only loaded has been through no arithmetic, but for a cast."""
        if self.is_set or not self._are_given or theirs.kind not in ("leaf", "value"):
            return self.tolerance
        allowed = max(tolerance_of(ours.dtype), tolerance_of(theirs.dtype))
        is_cast = ours.dtype != theirs.dtype
        is_mps = any((node.device or "").startswith("mps") for node in (ours, theirs))
        allowed = max(allowed, TOLERANCES["float32"] * is_mps)  # It sketches integers in float32.
        return allowed if is_cast else min(allowed, TOLERANCES["float32"])

    def text(self, node: int, by: str = "by") -> str:
        ours, theirs = self._nodes[node]
        if ours.elements != theirs.elements:
            return "in size"
        if self.of[node] == math.inf:
            return "as only one is finite"
        return f"{by} {self.of[node]:.2g} of the norm (tolerance {self._allowed(ours, theirs):g})"

    def by_layer(self) -> dict[int, float]:
        """For each layer's last computing op: the distance of its result, or 0 if that agrees."""
        layers = self._pairs.layers
        return {
            layers.result(layers.layer(node)): 0 if self.agrees(node) else self.of[node]
            for node in self._pairs.results
            if node in self.of
        }
