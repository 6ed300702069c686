"""Turns a repetition of op names into runs whose instances also have the same wiring."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import groupby, pairwise
from operator import ne
from typing import NamedTuple

from dotgrad.transforms.collapse.sequence import ABSENT, Boundary, OpSequence, Pattern


class FoundRun(NamedTuple):
    """`repeats` instances of one pattern, side by side on the sequence."""

    start: int
    period: int
    repeats: int
    pattern: Pattern
    parallel: bool = False

    @property
    def stop(self) -> int:
        return self.start + self.period * self.repeats

    @property
    def body(self) -> tuple[int, int]:
        """The start and stop of the first instance."""
        return self.start, self.start + self.period


def boxes_saved(period: int, repeats: int) -> int:
    """How many fewer boxes a picture has with a run folded."""
    return period * (repeats - 1) - 1


class _Connection(NamedTuple):
    """How an instance is fed, compared with the one before it.

    Attributes:
        taken: For each input, how far back in that instance its values come from, if they do.
        fresh: For each input, how many of its values that instance did not have there.
        growth: For each bundle, how many more values it holds.
        forks: A result of that instance also starts a branch beyond this one.
    """

    taken: tuple[Hashable, ...]
    fresh: tuple[int, ...]
    growth: tuple[int, ...]
    forks: bool


def verified_runs(sequence: OpSequence, start: int, stop: int, period: int) -> Iterator[FoundRun]:
    """Splits a repetition wherever an instance differs, inside or in how it is fed."""

    def pattern_of(instance: tuple[int, Pattern, Boundary]) -> Pattern | None:
        return instance[1] if sequence.is_whole(instance[0], instance[0] + period) else None

    starts = range(start, stop - period + 1, period)
    instances = ((at, *sequence.pattern(at, at + period)) for at in starts)
    for pattern, same in groupby(instances, pattern_of):
        boundaries = {at: boundary for at, _, boundary in same}
        if pattern and len(boundaries) > 1:
            pairs = pairwise(boundaries.items())
            links = [_link(sequence, before, own, at, period) for (_, before), (at, own) in pairs]
            yield from _linked_runs(sequence, min(boundaries), pattern, links)


def _linked_runs(
    sequence: OpSequence, first: int, pattern: Pattern, links: list[_Connection]
) -> Iterator[FoundRun]:
    """Splits the instances of one pattern wherever the link from one to the next changes."""
    usual = min(Counter(links).most_common(), key=lambda each: (each[0].forks, -each[1]))[0]
    series = [(link, len(list(alike))) for link, alike in groupby(links)]
    period, free, high = len(pattern.tokens), 0, 0
    for index, (link, length) in enumerate(series):
        low, high = max(high, free), high + length
        # The instance between two series goes to the usual one.
        last = high - (index + 1 < len(series) and series[index + 1][0] == usual)
        span = first + low * period, first + (last + 1) * period
        for begin, end in sequence.spans.pieces(*span, period):
            run = FoundRun(begin, period, (end - begin) // period, pattern, not any(link.taken))
            # A fork ends a run, unless instance after instance has one, as with a head on each.
            if run.repeats > 1 + link.forks and sequence.uncut.admits(begin, end):
                free = (end - first) // period
                yield run


def _link(
    sequence: OpSequence, before: Boundary, boundary: Boundary, start: int, period: int
) -> _Connection:
    previous = range(start - period, start)
    taken: list[Hashable] = [at in previous and start - at for at in boundary.ports]
    fresh: list[int] = list(map(ne, before.ports, boundary.ports))
    growth = []
    for old, new in zip(before.bundles, boundary.bundles, strict=True):
        taken.append(tuple(start - at for at in new if at in previous))
        fresh.append(len(set(new).difference(old, [ABSENT])))
        growth.append(len(new) - len(old))
    if not any(taken):  # Parallel branches are alike whatever they hang from.
        return _Connection(tuple(taken), (), tuple(growth), False)
    forks = sequence.forks_past(previous.start, start, start + period)
    return _Connection(tuple(taken), tuple(fresh), tuple(growth), forks)
