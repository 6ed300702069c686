"""Places the edges that do not show in the paint order.

In `f(x) + x` the Add is painted before `x`, so `x` pulls nothing, and the listing is the same
wherever the skip connection starts. All that shows is an Add with one input. The same goes for
`gate(x) * x` and `cat([f(x), x])`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from dotgrad.base import limits
from dotgrad.readers.listing.costs import GATES
from dotgrad.readers.listing.residuals import Residuals
from dotgrad.readers.listing.wiring import REACH, Candidate, PartialGraph

_CLEAR_LEAD = 0.5
_GLOBAL_POOLS = {"Mean", "AdaptiveAvgPool", "AdaptiveMaxPool", "AvgPool"}
# An Add beside one of these adds a constant: an epsilon, a mask, or the 1 of `1 + tanh(x)`.
_BEFORE_A_CONSTANT = {"Mean", "Var", "Std", "Sum", "Pow", "Sqrt", "Erf", "Exp"}
_AFTER_A_CONSTANT = {"Rsqrt", "Sqrt", "Softmax", "Log"}


def place_skips(wiring: PartialGraph, pulled: set[int]) -> tuple[set[int], set[int]]:
    """Add the edges to `wiring`. The first pass learns the blocks, and the second uses them.

    Returns the ops whose further inputs were guessed, even if they got none, and those of them
    for which another choice came close.
    """
    traced = {box: len(wiring.inputs[box]) for box in wiring.values}
    first = Residuals(wiring)
    _place(wiring, pulled, first)
    second = Residuals(wiring, first)
    wiring.first_blocks.clear()
    for box, count in traced.items():
        del wiring.inputs[box][count:]
    return _place(wiring, pulled, second)


def _place(wiring: PartialGraph, pulled: set[int], sums: Residuals) -> tuple[set[int], set[int]]:
    finders: dict[str, Callable[[int], Iterator[Candidate]]] = {
        "Add": sums.candidates,
        "Mul": partial(_gated, wiring),
        "Cat": partial(_concatenated, wiring),
    }
    guessed, close_calls, added = set(), set(), 0
    for box in wiring.values:
        label, inputs = wiring.labels[box], wiring.inputs[box]
        is_alone = len(inputs) == 1 and wiring.data(box)
        if is_alone and box in pulled and label in ("Add", "Cat", "Stack"):
            guessed.add(box)
            inputs += _dense_inputs(wiring, box) if label != "Add" else []
            added += len(inputs) - 1
            limits.EDGES.enforce(added)
        elif is_alone and label in finders and not (box in pulled or _adds_constant(wiring, box)):
            ranked = sorted(finders[label](box))[:2]
            # A product with a constant is common. A sum or a concat with one is not.
            if ranked or label != "Mul":
                guessed.add(box)
            if ranked:
                sums.accept(box, ranked[0])
                inputs += [ranked[0].source] if ranked[0].source >= 0 else []
            if ranked[1:] and ranked[1].cost - ranked[0].cost < _CLEAR_LEAD:
                close_calls.add(box)
        wiring.settle(box)
    return guessed, close_calls


def _gated(wiring: PartialGraph, product: int) -> Iterator[Candidate]:
    """In `gate(x) * x` the gate ends in a sigmoid, and may start by pooling `x`."""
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


def _concatenated(wiring: PartialGraph, concat: int) -> Iterator[Candidate]:
    """A decoder takes what the encoder pooled; a dense layer takes the previous concat."""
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


def _dense_inputs(wiring: PartialGraph, concat: int) -> list[int]:
    """A concat in a branch of another, with the same first input, gets its earlier inputs."""
    branch = concat
    for _ in range(REACH):
        if (outer := wiring.parents.get(branch)) is None:
            break
        sources = wiring.inputs[outer]
        if wiring.labels[outer] == wiring.labels[concat] and sources[:1] == wiring.inputs[concat]:
            return sources[1 : sources.index(branch)]
        branch = outer
    return []


def _adds_constant(wiring: PartialGraph, op: int) -> bool:
    before, after = (wiring.labels[box] for box in (wiring.inputs[op][0], wiring.consumer(op)))
    is_beside_one = before in _BEFORE_A_CONSTANT or after in _AFTER_A_CONSTANT
    return wiring.labels[op] == "Add" and is_beside_one
