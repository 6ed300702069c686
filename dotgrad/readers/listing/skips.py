"""Places the edges that do not show in the paint order.

In `f(x) + x` the Add is painted before `x`, so `x` pulls nothing, and the listing is the same
wherever the skip connection starts. All that shows is an Add with one input. The same goes for
`gate(x) * x` and `cat([f(x), x])`.
"""

from __future__ import annotations

from collections.abc import Iterator

from dotgrad.base import limits
from dotgrad.readers.listing.costs import GATES
from dotgrad.readers.listing.residuals import Residuals
from dotgrad.readers.listing.wiring import REACH, Candidate, PartialGraph

_CLEAR_LEAD = 0.5
_GLOBAL_POOLS = {"Mean", "AdaptiveAvgPool", "AdaptiveMaxPool", "AvgPool"}
# An Add beside one of these adds a constant: an epsilon, a mask, or the 1 of `1 + tanh(x)`.
_BEFORE_A_CONSTANT = {"Mean", "Var", "Std", "Sum", "Pow", "Sqrt", "Erf", "Exp"}
_AFTER_A_CONSTANT = {"Rsqrt", "Sqrt", "Softmax", "Log"}


def place_skips(wiring: PartialGraph, pulled: set[int]) -> Skips:
    """Adds the edges to `wiring`. The first pass learns the blocks, and the second uses them."""
    traced = {box: len(wiring.inputs[box]) for box in wiring.values}
    first = Residuals(wiring)
    Skips(wiring, pulled, first).place()
    second = Residuals(wiring, first)
    wiring.first_blocks.clear()
    for box, count in traced.items():
        del wiring.inputs[box][count:]
    skips = Skips(wiring, pulled, second)
    skips.place()
    return skips


class Skips:
    """One pass over the ops.

    Attributes:
        guessed: The ops whose further inputs it decided, even if it gave them none.
        doubtful: Those of them where another choice came close.
    """

    def __init__(self, wiring: PartialGraph, pulled: set[int], residuals: Residuals) -> None:
        self._wiring, self._pulled, self._residuals = wiring, pulled, residuals
        self._shared_edges = 0
        self.guessed: list[int] = []
        self.doubtful: list[int] = []

    def place(self) -> None:
        wiring = self._wiring
        for box in wiring.values:
            is_alone = len(wiring.inputs[box]) == 1 and wiring.data(box)
            if box not in self._pulled:
                if is_alone:
                    self._complete(box)
            elif is_alone and wiring.labels[box] in ("Add", "Cat", "Stack"):
                self.guessed.append(box)
                if wiring.signatures[box].family == "concat":
                    self._share_dense_inputs(box)
            wiring.settle(box)

    def _complete(self, box: int) -> None:
        wiring = self._wiring
        label = wiring.labels[box]
        find = {
            "Add": self._residuals.candidates,
            "Mul": self._gated,
            "Cat": self._concatenated,
        }.get(label)
        if find is None or (label == "Add" and _adds_a_constant(wiring, box)):
            return
        ranked = sorted(find(box))[:2]
        # A product with a constant is common. A sum or a concat with one is not.
        if ranked or label != "Mul":
            self.guessed.append(box)
        if not ranked:
            return
        self._residuals.accept(box, ranked[0])
        if ranked[0].source >= 0:
            wiring.inputs[box].append(ranked[0].source)
        if ranked[1:] and ranked[1].cost - ranked[0].cost < _CLEAR_LEAD:
            self.doubtful.append(box)

    def _gated(self, product: int) -> Iterator[Candidate]:
        """In `gate(x) * x` the gate ends in a sigmoid, and may start by pooling `x`."""
        wiring = self._wiring
        chain = list(wiring.chain(wiring.inputs[product][0]))[:16]
        while chain and wiring.categories[chain[0]] == "shape":
            del chain[0]
        if len(chain) < 2 or wiring.labels[chain[0]] not in GATES:
            return
        yield Candidate(1, chain[1])
        for index, box in enumerate(chain[1:-1], 1):
            if wiring.labels[box] in GATES or wiring.categories[box] == "norm":
                return
            if wiring.labels[box] in _GLOBAL_POOLS:
                yield Candidate(0, chain[index + 1])
                return

    def _concatenated(self, concat: int) -> Iterator[Candidate]:
        """A decoder takes what the encoder pooled; a dense layer takes the previous concat."""
        wiring = self._wiring
        chain = list(wiring.chain(wiring.inputs[concat][0]))
        own, total = wiring.values[chain[0]].width, wiring.width_for(wiring.consumer(concat))
        for index, source in enumerate(chain[2:], 2):
            inner = chain[index - 1]
            width = wiring.values[source].width or wiring.width_for(wiring.consumer(source))
            pooled = wiring.categories[inner] == "pool" and wiring.labels[inner] != "Upsample"
            cost = 0.02 * index - 1.5 * pooled - 1.0 * (wiring.labels[source] == "Cat")
            if total and width:
                cost += -2 if width + own == total else -1 if 2 * width == total else 1
            if cost < 0:
                yield Candidate(cost + wiring.entry_cost(inner, source) * (not pooled), source)

    def _share_dense_inputs(self, concat: int) -> None:
        """A concat in a branch of another, with the same first input, gets its earlier inputs."""
        wiring, branch = self._wiring, concat
        for _ in range(REACH):
            outer = wiring.parents.get(branch)
            if outer is None:
                return
            own, sources = wiring.inputs[concat], wiring.inputs[outer]
            if wiring.labels[outer] == wiring.labels[concat] and sources[:1] == own:
                if earlier := sources[1 : sources.index(branch)]:
                    own += earlier
                    self._shared_edges += len(earlier)
                    limits.EDGES.enforce(self._shared_edges)
                return
            branch = outer


def _adds_a_constant(wiring: PartialGraph, add: int) -> bool:
    before, after = (wiring.labels[box] for box in (wiring.inputs[add][0], wiring.consumer(add)))
    return before in _BEFORE_A_CONSTANT or after in _AFTER_A_CONSTANT
