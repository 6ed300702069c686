"""The edges that the search found, with the queries that placing skip connections needs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from dotgrad.readers.listing.costs import Costs
from dotgrad.readers.listing.tensors import NodeOutput, module_of

REACH = 96
"""How many dominators are tried as the start of a skip connection."""

Module = tuple[str, ...]


class Candidate(NamedTuple):
    """A start for an edge, or -1 for no edge. `branch` holds the ops that it goes around."""

    cost: float
    source: int
    branch: tuple[str, ...] = ()
    ends_a_block: bool = False


class PartialGraph:
    """A graph that may still gain edges.

    Attributes:
        values: The result of each node, in post-order.
        parents: The op from which the walk reached each node.
        modules: The module of each op's first parameter.
        latest_modules: The last of those, up to each op.
        first_blocks: Residual Adds whose skip needs no gradient, and so is not drawn.
    """

    def __init__(
        self,
        costs: Costs,
        inputs: list[list[int]],
        values: dict[int, NodeOutput],
        parents: dict[int, int],
    ) -> None:
        self.boxes, self.signatures = costs.boxes, costs.signatures
        self.labels, self.categories = costs.labels, costs.categories
        self.inputs, self.values, self.parents = inputs, values, parents
        self.modules = {box: self._module(box) for box in values}
        self.latest_modules: dict[int, Module] = {}
        latest: Module = ()
        for box, module in self.modules.items():
            self.latest_modules[box] = latest = module or latest
        self.first_blocks: set[int] = set()
        self._dominators: dict[int, int | None] = {}

    def settle(self, box: int) -> None:
        """Note that an op has all its inputs, which were settled before it."""
        self._dominators[box] = self._common_dominator(self.data(box))

    def chain(self, box: int | None) -> Iterator[int]:
        """A settled node and its dominators, nearest first."""
        for _ in range(REACH):
            if box is None:
                return
            yield box
            box = self._dominators.get(box)

    def data(self, box: int) -> list[int]:
        """The inputs that are no parameters."""
        values = self.values
        return [s for s in self.inputs[box] if s in values and values[s].parameter is None]

    def consumer(self, box: int) -> int:
        return self.parents.get(box, box)

    def is_residual(self, box: int) -> bool:
        return self.labels[box] == "Add" and (box in self.first_blocks or len(self.data(box)) > 1)

    def next_module(self, box: int) -> Module:
        for _ in range(16):
            box = self.consumer(box)
            if module := self.modules.get(box):
                return module
        return ()

    def width_for(self, layer: int) -> int:
        """The width that a layer is made for, or 0."""
        shape = next((self.boxes[tensor].shape for tensor in self._parameters(layer)), None)
        return shape[len(shape) > 1] if shape else 0

    def entry_cost(self, first: int, source: int) -> float:
        """How unusual it is for a block to start with the op `first`, applied to `source`."""
        if self.is_residual(first):
            return 0.0
        kind, before = self.categories[first], self.categories[source]
        if before == "shape" and (kind == "shape" or self.signatures[first].family == "matrix"):
            return 0.8
        if (before, kind) in (("linear", "norm"), ("norm", "activation")):
            return 0.6 if before == "linear" else 1.2
        if before == "norm" and kind != "activation":
            return 0.2
        return 0.0 if kind in ("linear", "norm", "shape") else 0.7

    def _common_dominator(self, sources: list[int]) -> int | None:
        """Where the paths to `sources` diverge. A side input, such as a mask, does not count."""
        if len(sources) < 2:
            return next(iter(sources), None)
        main = {box: index for index, box in enumerate(self.chain(sources[0]))}
        meetings = [next((box for box in self.chain(s) if box in main), None) for s in sources[1:]]
        met = [box for box in meetings if box is not None]
        return max(met, key=main.__getitem__, default=sources[0])

    def _parameters(self, box: int) -> Iterator[int]:
        for source in self.inputs[box]:
            if source in self.values and (tensor := self.values[source].parameter) is not None:
                yield tensor

    def _module(self, box: int) -> Module:
        name = next((self.boxes[tensor].name for tensor in self._parameters(box)), None)
        return tuple(module_of(name).split(".") if "." in name else [name]) if name else ()
