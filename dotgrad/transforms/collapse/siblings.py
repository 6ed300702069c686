"""Stacks the children of one module call: a row of sibling modules, or the steps of a loop.

Blocks that change the shape, or that each have a skip connection of their own, are better drawn
one by one. They are stacked only where the level would otherwise be too long.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

from dotgrad.model.names import without_digits, without_indices
from dotgrad.structure.repetitions import Repetition, repetitions
from dotgrad.transforms.collapse.parts import LayerFlow, Part

# With more boxes than these, a level stacks blocks of unequal shapes, and then those with skips.
_LONG_LEVEL, _OVERLONG_LEVEL = 24, 44
# A loop is spelled out unless it has this many steps, and folding saves this many boxes.
_LEAST_STEPS, _LEAST_SAVING = 3, 4
_LEAST_PARALLEL = 4
_ROTATIONS_TRIED = 64


class Stack(NamedTuple):
    """Equal rows of parts, from `start` on. `instances` has each row as one part."""

    start: int
    period: int
    instances: list[Part]
    is_parallel: bool

    @property
    def stop(self) -> int:
        return self.start + self.period * len(self.instances)

    @property
    def saving(self) -> int:
        return self.stop - self.start - 1


def stacks_in(flow: LayerFlow, parts: list[Part]) -> list[Stack]:
    """The stacks among some siblings, in order and without overlap."""
    names = [(part.token, without_digits(part.module)) for part in parts]
    if len(set(names)) == len(names):
        return []
    alphabet = {name: chr(number) for number, name in enumerate(dict.fromkeys(names))}
    text = "".join(map(alphabet.__getitem__, names))
    found = sorted(repetitions(text, 0, len(text)), key=lambda at: (at.start - at.stop, at.period))
    for most, any_shapes, any_skips in (
        (_LONG_LEVEL, False, False),
        (_OVERLONG_LEVEL, True, False),
        (len(parts), True, True),
    ):
        stacks = _StackSearch(flow, parts, any_shapes, any_skips).stacks(found)
        if len(parts) - sum(stack.saving for stack in stacks) <= most:
            break
    return stacks


class _StackSearch:
    """One attempt. It may stack blocks of `any_shapes`, and blocks with `any_skips`."""

    def __init__(
        self, flow: LayerFlow, parts: list[Part], any_shapes: bool, any_skips: bool
    ) -> None:
        self.flow, self.parts, self.any_shapes, self.any_skips = flow, parts, any_shapes, any_skips
        self.home = {layer: part for part in parts for layer in part.layers}

    def stacks(self, found: list[Repetition]) -> list[Stack]:
        taken, chosen = bytearray(len(self.parts)), list[Stack]()
        for first, last, period in found:
            known = len(chosen)
            for is_taken, places in groupby(range(first, last), taken.__getitem__):
                free = [] if is_taken else list(places)
                if len(free) >= 2 * period:
                    chosen += self.within(free[0], free[-1] + 1, period)
            for stack in chosen[known:]:
                taken[stack.start : stack.stop] = b"\1" * (stack.stop - stack.start)
        return sorted(chosen, key=lambda stack: stack.start)

    def within(self, first: int, stop: int, period: int) -> Iterator[Stack]:
        """The stacks in one repetition of tokens."""
        flow, parts = self.flow, self.parts

        def cost(start: int) -> tuple[int, int]:
            """Prefers the start at which a step passes the fewest values to the next."""
            before = {layer for part in parts[start : start + period] for layer in part.results}
            taken = flow.signature(parts[start + period : start + 2 * period]).sources
            return len(before.intersection(taken)), -((stop - start) // period)

        starts = range(first, min(first + period, stop - 2 * period + 1))
        start = min(starts[:_ROTATIONS_TRIED], key=cost)
        rows = [
            parts[at] if period == 1 else flow.joined(parts[at : at + period], "step")
            for at in range(start, stop - period + 1, period)
        ]
        # The first step of a loop starts from zeros, where the others have the state before them.
        state = {*rows[0].layers, *flow.layers.wiring.constants.intersection(rows[0].sources)}
        one, other = (
            flow.signature(parts[at : at + period], state) for at in (start, start + period)
        )
        has_start = flow.layers.calls or len(state) > len(rows[0].layers)
        if period > 1 and has_start and one.wiring == other.wiring:
            rows[0].token = rows[1].token
        free = end = 0
        for link, alike in groupby(map(self.link, rows, rows[1:])):
            begin, end = max(end, free), end + len(list(alike))
            if link is None:
                continue
            for low, high in self.unbranched(rows, begin, end + 1, bool(link)):
                stack = Stack(start + low * period, period, rows[low:high], not link)
                if self.is_worthwhile(stack):
                    free = high
                    yield stack

    def link(self, before: Part, row: Part) -> tuple[Hashable, ...] | None:
        """What a row takes from the one before it. None if the two cannot be in one stack."""
        flow, constants = self.flow, self.flow.layers.wiring.constants
        if before.token != row.token:
            return None
        if not self.any_shapes and flow.shape(before) != flow.shape(row):
            return None
        sources = [each for each in row.sources if not flow.is_mask(each)]
        own = set(sources).difference(before.sources, before.results, constants)
        if not self.any_skips and any(each in flow.by_id for each in own):
            return None
        # Counted from the end, since a dense block takes one more value each time.
        taken = enumerate(reversed(sources))
        return tuple((at, before.results[each]) for at, each in taken if each in before.results)

    def unbranched(
        self, rows: list[Part], start: int, stop: int, is_serial: bool
    ) -> Iterator[tuple[int, int]]:
        """Cuts a stack where a skip connection leaves it, unless all go to the same place."""
        inside, users = {layer for row in rows[start:stop] for layer in row.layers}, self.flow.users
        targets = [
            {self.home.get(user, user) for layer in row.results for user in users[layer] - inside}
            for row in rows[start:stop]
        ]
        common = set.intersection(*targets) if targets else set()
        cuts = [at for at, each in enumerate(targets, start + 1) if each - common]
        if not is_serial and cuts:
            cuts = list(range(start, stop))
        if self.any_skips and len(cuts) > 2:
            cuts = []
        return pairwise(sorted({start, *cuts, stop}))

    def weight_shapes(self, row: Part) -> Hashable:
        layers = self.flow.layers
        leaves = (leaf for each in row.layers for leaf in layers.parameters(layers.by_id[each]))
        return tuple(layers.graph.nodes[leaf].shape for leaf in leaves)

    def is_worthwhile(self, stack: Stack) -> bool:
        count, first = len(stack.instances), self.parts[stack.start : stack.start + stack.period]
        if count < (_LEAST_PARALLEL if stack.is_parallel else 2):
            return False
        if stack.period == 1 and first[0].block and (first[0].module or count > 2):
            is_alike = len(set(map(self.weight_shapes, stack.instances[:2]))) == 1
            return count > 2 or self.any_shapes or is_alike
        # Layers such as `conv1`, `conv2` and `conv3` are written out one by one, not as a loop.
        second = self.parts[stack.start + stack.period : stack.start + 2 * stack.period]
        names = ([without_indices(part.module) for part in row] for row in (first, second))
        is_loop = next(names) == next(names)
        is_large = stack.saving >= _LEAST_SAVING * (1 if count >= _LEAST_STEPS else 2)
        return is_large and (is_loop or self.any_shapes)
