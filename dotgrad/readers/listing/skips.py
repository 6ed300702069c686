"""Places the edges that leave no trace in the paint order.

In `f(x) + x` the Add is painted before `x`, so `x` pulls nothing, and the listing is the same
wherever the skip connection starts. All that shows is an Add with one input. Its other input is
taken from the nodes that every path to it passes (its dominators), by these signs:

- the widths agree;
- the parameters in between make up one module, such as `layer2.1`;
- it is where the previous block ends, or the ops in between are those of the other blocks.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from dotgrad import limits
from dotgrad.readers.listing.costs import GATES, Costs
from dotgrad.readers.listing.values import Value, common_depth

_REACH = 96
"""How many dominators are tried as the start of a skip connection."""
_CLEAR_LEAD = 0.5
_GLOBAL_POOLS = {"Mean", "AdaptiveAvgPool", "AdaptiveMaxPool", "AvgPool"}
# An Add beside one of these adds a constant: an epsilon, a mask, or the 1 of `1 + tanh(x)`.
_BEFORE_A_CONSTANT = {"Mean", "Var", "Std", "Sum", "Pow", "Sqrt", "Erf", "Exp"}
_AFTER_A_CONSTANT = {"Rsqrt", "Sqrt", "Softmax", "Log"}

Module = tuple[str, ...]


class _Candidate(NamedTuple):
    """A start for an edge, or -1 for no edge. `branch` holds the ops that it goes around."""

    cost: float
    source: int
    branch: tuple[str, ...]
    ends_a_block: bool = False


class Skips:
    """Adds the untraceable edges to `inputs`.

    Args:
        values: The result of each node, in post-order.
        parents: The op from which the walk reached each node.
        pullers: The node that pulled each pulled op.
    """

    def __init__(
        self,
        costs: Costs,
        inputs: list[list[int]],
        values: dict[int, Value],
        parents: dict[int, int],
        pullers: dict[int, int],
    ) -> None:
        self.costs, self.labels, self.inputs = costs, costs.labels, inputs
        self.values, self.parents, self.pullers = values, parents, pullers
        self.placed = 0
        self.doubtful: list[int] = []
        self._modules = {box: self._module(box) for box in values}
        self._latest_modules: dict[int, Module] = {}
        latest: Module = ()
        for box, module in self._modules.items():
            self._latest_modules[box] = latest = module or latest
        self._dominators: dict[int, int | None] = {}
        self._branches: dict[int, tuple[str, ...]] = {}
        self._first_guess: dict[int, tuple[str, ...]] = {}
        self._first_blocks: set[int] = set()
        self._usual: Counter[tuple[str, ...]] = Counter()

    def place(self) -> None:
        """The first pass learns what a block looks like, and the second uses it."""
        known = {box: len(self.inputs[box]) for box in self.values}
        for _ in range(2):
            self._first_guess, self._usual = self._branches, Counter(self._branches.values())
            self._branches, self.placed, self.doubtful = {}, 0, []
            self._first_blocks.clear()
            for box, count in known.items():
                del self.inputs[box][count:]
            for box in self.values:
                self._complete(box)
                self._dominators[box] = self._common_dominator(self._data(box))

    def _complete(self, box: int) -> None:
        label, sources = self.labels[box], self.inputs[box]
        if self.costs.signatures[box].family == "concat" and box in self.pullers:
            self._share_dense_inputs(box)
        elif len(sources) == 1 and self._data(box) and box not in self.pullers:
            find = {"Add": self._residuals, "Mul": self._gated, "Cat": self._concatenated}
            ranked = sorted(find[label](box))[:2] if label in find else []
            if ranked and ranked[0].source < 0:
                self._first_blocks.add(box)
            elif ranked:
                sources.append(ranked[0].source)
                self.placed += 1
                if ranked[0].ends_a_block:
                    self._branches[box] = ranked[0].branch
                if ranked[1:] and ranked[1].cost - ranked[0].cost < _CLEAR_LEAD:
                    self.doubtful.append(box)

    def _residuals(self, add: int) -> Iterator[_Candidate]:
        (last,) = self.inputs[add]
        after = self.labels[self.parents.get(add, add)]
        if self.labels[last] in _BEFORE_A_CONSTANT or after in _AFTER_A_CONSTANT:
            return
        chain = list(self._chain(last))
        following = self._next_module(add)
        scope: Module | None = None
        earliest: Module | None = None
        layers = joins = 0
        for index, source in enumerate(chain[1:], 1):
            inner = chain[index - 1]
            layers += self.costs.categories[inner] in ("linear", "attention")
            layers += len(self._data(inner)) > 1
            joins += self._is_residual(inner)
            if module := self._modules[inner]:
                earliest = module
                scope = module if scope is None else module[: common_depth(scope, module)]
            if not layers or _clash(self.values[last].width, self.values[source].width):
                continue
            branch = tuple(self.labels[box] for box in chain[: min(index, 24)])
            cost = 0.01 * index + 2.0 * (joins > 0) + 2.2 * (layers == 1)
            cost += self._entry_cost(inner, source)
            cost -= 0 if joins else self._familiarity(add, branch)
            ends_a_block = self._ends_a_block(chain[index : index + 4])
            cost -= 1.5 * ends_a_block
            if scope is not None and earliest is not None:
                cut = common_depth(earliest, self._latest_modules[source])
                is_no_module = len(scope) <= cut
                cost += 0.6 * cut + 3.0 * is_no_module + (cut > common_depth(earliest, following))
            yield _Candidate(cost, source, branch, ends_a_block and not joins)

        # Behind frozen layers, the first block's input needs no gradient and is not drawn.
        first = chain[-1]
        if layers and not joins and 0 < self.values[last].width == self._width_for(first):
            in_block = scope is None or common_depth(scope, self._modules[first]) > 0
            branch = tuple(self.labels[box] for box in chain)
            yield _Candidate(
                0.3 + 3.0 * (not in_block) - self._familiarity(add, branch), -1, branch
            )

    def _familiarity(self, add: int, branch: tuple[str, ...]) -> int:
        """How many other blocks consist of these ops, up to two."""
        return min(2, self._usual[branch] - (self._first_guess.get(add) == branch))

    def _entry_cost(self, first: int, source: int) -> float:
        """How odd it is for a block to start with the op `first`, applied to `source`."""
        if self._is_residual(first):
            return 0.0
        kind, before = self.costs.categories[first], self.costs.categories[source]
        if before == "shape" and (
            kind == "shape" or self.costs.signatures[first].family == "matrix"
        ):
            return 0.8
        if (before, kind) in (("linear", "norm"), ("norm", "activation")):
            return 0.6 if before == "linear" else 1.2
        if before == "norm" and kind != "activation":
            return 0.2
        return 0.0 if kind in ("linear", "norm", "shape") else 0.7

    def _ends_a_block(self, chain: list[int]) -> bool:
        """Whether the first of these dominators is a residual Add, or its norm or activation."""
        if self._is_residual(chain[0]):
            return True
        trailing = self.costs.categories[chain[0]] in ("activation", "norm")
        return trailing and len(chain) > 1 and self._is_residual(chain[1])

    def _gated(self, product: int) -> Iterator[_Candidate]:
        """In `gate(x) * x` the gate ends in a sigmoid, and may start by pooling `x`."""
        chain = list(self._chain(self.inputs[product][0]))[:16]
        while chain and self.costs.categories[chain[0]] == "shape":
            del chain[0]
        if len(chain) < 2 or self.labels[chain[0]] not in GATES:
            return
        yield _Candidate(1, chain[1], ())
        for index, box in enumerate(chain[1:-1], 1):
            if self.labels[box] in GATES or self.costs.categories[box] == "norm":
                return
            if self.labels[box] in _GLOBAL_POOLS:
                yield _Candidate(0, chain[index + 1], ())
                return

    def _concatenated(self, concat: int) -> Iterator[_Candidate]:
        """A decoder takes what the encoder pooled; a dense layer takes the previous concat."""
        chain = list(self._chain(self.inputs[concat][0]))
        own, total = self.values[chain[0]].width, self._width_taken(concat)
        for index, source in enumerate(chain[2:], 2):
            inner = chain[index - 1]
            width = self.values[source].width or self._width_taken(source)
            pooled = self.costs.categories[inner] == "pool" and self.labels[inner] != "Upsample"
            cost = 0.02 * index - 1.5 * pooled - 1.0 * (self.labels[source] == "Cat")
            if total and width:
                cost += -2 if width + own == total else -1 if 2 * width == total else 1
            if cost < 0:
                yield _Candidate(cost + self._entry_cost(inner, source) * (not pooled), source, ())

    def _share_dense_inputs(self, concat: int) -> None:
        """A concat inside a branch of another, with the same first input, has all before it."""
        branch = concat
        for _ in range(_REACH):
            outer = self.parents.get(branch)
            if outer is None:
                return
            sources = self.inputs[outer]
            if self.labels[outer] == self.labels[concat] and sources[:1] == self.inputs[concat]:
                if earlier := sources[1 : sources.index(branch)]:
                    self.inputs[concat] += earlier
                    self.placed += len(earlier)
                    limits.EDGES.enforce(self.placed)
                return
            branch = outer

    def _chain(self, box: int | None) -> Iterator[int]:
        """A node and its dominators, nearest first."""
        for _ in range(_REACH):
            if box is None:
                return
            yield box
            box = self._dominators.get(box)

    def _common_dominator(self, sources: list[int]) -> int | None:
        """Where the paths to `sources` part. A side input, such as a mask, does not count."""
        if not sources:
            return None
        main = (
            {box: index for index, box in enumerate(self._chain(sources[0]))} if sources[1:] else {}
        )
        meetings = [next((box for box in self._chain(s) if box in main), None) for s in sources[1:]]
        met = [box for box in meetings if box is not None]
        return max(met, key=main.__getitem__, default=sources[0])

    def _data(self, box: int) -> list[int]:
        values = self.values
        return [s for s in self.inputs[box] if s in values and values[s].parameter is None]

    def _parameters(self, box: int) -> Iterator[int]:
        for source in self.inputs[box]:
            if source in self.values and (tensor := self.values[source].parameter) is not None:
                yield tensor

    def _is_residual(self, box: int) -> bool:
        return self.labels[box] == "Add" and (box in self._first_blocks or len(self._data(box)) > 1)

    def _module(self, box: int) -> Module:
        name = next((self.costs.boxes[tensor].name for tensor in self._parameters(box)), None)
        return tuple(name.split(".")[:-1] or [name]) if name else ()

    def _next_module(self, box: int) -> Module:
        for _ in range(16):
            box = self.parents.get(box, box)
            if module := self._modules.get(box):
                return module
        return ()

    def _width_taken(self, box: int) -> int:
        return self._width_for(self.parents.get(box, box))

    def _width_for(self, layer: int) -> int:
        """The width that a layer is made for, or 0."""
        shape = next((self.costs.boxes[t].shape for t in self._parameters(layer)), None)
        return shape[len(shape) > 1] if shape else 0


def _clash(first: int, second: int) -> bool:
    return bool(first and second and first != second)
