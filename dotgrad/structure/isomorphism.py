"""Decides whether two graphs are the same but for their numbering.

Most nodes are told apart by their inputs, which come in order. What is left is the order of a
sum's operands, of several outputs, and of the edges of a plain diagram. Colour refinement
(Weisfeiler and Leman) settles that, with backtracking where nodes look alike.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from dotgrad.structure.order import is_sorted

# The search gives up after this many visits of a node, plus a few for each node.
BUDGET = 1_000_000
_VISITS_PER_NODE = 6


class Labelled(NamedTuple):
    """A graph whose nodes may only be paired if their labels are equal.

    Attributes:
        unordered: For each node, whether its inputs may come in any order.
    """

    labels: Sequence[Hashable]
    inputs: Sequence[tuple[int, ...]]
    unordered: Sequence[bool]


class BudgetError(Exception):
    """The search took too long, so the graphs may or may not be the same."""


def isomorphism(first: Labelled, second: Labelled) -> list[int] | None:
    """The node of `second` for each of `first`; None if they differ. May raise `BudgetError`."""
    if len(first.labels) != len(second.labels):
        return None
    return _Colouring(first, second).run()


class _Colouring:
    """Colours both graphs as one, the nodes of the second after those of the first."""

    def __init__(self, first: Labelled, second: Labelled) -> None:
        self.size = size = len(first.labels)
        self.labels = [*first.labels, *second.labels]
        self.inputs = [*first.inputs, *(tuple([s + size for s in row]) for row in second.inputs)]
        self.unordered = [*first.unordered, *second.unordered]
        self.visits_left = BUDGET + _VISITS_PER_NODE * 2 * size
        self.consumers: list[list[tuple[int, int]]] = []
        # Where inputs come first, one sweep carries a colour through the whole graph.
        self.sorted = is_sorted(self.inputs)

    def run(self) -> list[int] | None:
        palette: dict[Hashable, int] = {}
        guesses = [iter([[palette.setdefault(label, len(palette)) for label in self.labels]])]
        while guesses and self.visits_left > 0:
            guess = next(guesses[-1], None)
            if guess is None:
                guesses.pop()
            elif (found := self._refined(guess)) is not None:
                colours, partners = found
                if partners is not None:
                    return partners
                guesses.append(self._guesses(colours))
        if self.visits_left <= 0:
            raise BudgetError
        return None

    def _refined(self, colours: list[int]) -> tuple[list[int], list[int] | None] | None:
        """Stable colours, and any matching that pairing by colour gives. None if graphs differ."""
        colour_count = 0
        while self.visits_left > 0:
            colours = self._by_inputs(colours)
            if sorted(colours[: self.size]) != sorted(colours[self.size :]):
                return None
            partners = self._paired_in_order(colours)
            if partners is not None or colour_count == len(set(colours)):
                return colours, partners
            colour_count = len(set(colours))
            colours = self._by_consumers(colours)
        return None

    def _by_inputs(self, old: list[int]) -> list[int]:
        self.visits_left -= len(old)
        new = old.copy()
        colour = (new if self.sorted else old).__getitem__
        palette: dict[Hashable, int] = {}
        for node, sources in enumerate(self.inputs):
            taken = sorted(map(colour, sources)) if self.unordered[node] else map(colour, sources)
            new[node] = palette.setdefault((old[node], *taken), len(palette))
        return new

    def _by_consumers(self, old: list[int]) -> list[int]:
        if not self.consumers:
            self.consumers = [[] for _ in old]
            for node, sources in enumerate(self.inputs):
                for slot, source in enumerate(sources):
                    self.consumers[source].append((node, 0 if self.unordered[node] else slot))
        self.visits_left -= len(old)
        new = old.copy()
        colours = new if self.sorted else old
        palette: dict[Hashable, int] = {}
        for node in reversed(range(len(old))):
            uses = sorted([(colours[target], slot) for target, slot in self.consumers[node]])
            new[node] = palette.setdefault((old[node], *uses), len(palette))
        return new

    def _paired_in_order(self, colours: list[int]) -> list[int] | None:
        size = self.size
        partners = [0] * size
        firsts = sorted(range(size), key=colours.__getitem__)
        seconds = sorted(range(size, 2 * size), key=colours.__getitem__)
        for node, partner in zip(firsts, seconds, strict=True):
            partners[node] = partner
        for node, partner in enumerate(partners):
            ours, theirs = tuple(map(partners.__getitem__, self.inputs[node])), self.inputs[partner]
            if ours != theirs and not (self.unordered[node] and sorted(ours) == sorted(theirs)):
                return None
        return [partner - size for partner in partners]

    def _guesses(self, colours: list[int]) -> Iterator[list[int]]:
        """Picks a node whose colour is not unique, and pairs it with each candidate in turn."""
        seen: set[int] = set()
        for node in range(self.size):
            if colours[node] in seen:
                break
            seen.add(colours[node])
        else:
            return
        for partner in range(self.size, 2 * self.size):
            if colours[partner] == colours[node]:
                guess = colours.copy()
                guess[node] = guess[partner] = -1
                yield guess
