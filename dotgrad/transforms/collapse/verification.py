"""Turns a repetition of op names into runs whose instances also have the same wiring."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import groupby
from operator import ne
from typing import NamedTuple

from dotgrad.transforms.collapse.sequence import ABSENT, Boundary, OpSequence, Pattern
from dotgrad.transforms.collapse.spans import ModuleSpans


class Run(NamedTuple):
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
    def saving(self) -> int:
        return boxes_saved(self.period, self.repeats)


def boxes_saved(period: int, repeats: int) -> int:
    """How many fewer boxes a picture has with a run folded."""
    return period * (repeats - 1) - 1


class _Link(NamedTuple):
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


def verified_runs(
    sequence: OpSequence, modules: ModuleSpans, start: int, stop: int, period: int
) -> Iterator[Run]:
    """Split a repetition wherever an instance differs, inside or in how it is fed."""
    for first, pattern, links in _equal_instances(sequence, modules, start, stop, period):
        usual = min(Counter(links).most_common(), key=lambda each: (each[0].forks, -each[1]))[0]
        series = [(link, len(list(alike))) for link, alike in groupby(links)]
        free, high = 0, 0
        for index, (link, length) in enumerate(series):
            low, high = max(high, free), high + length
            # The instance between two series goes to the usual one.
            last = high - (index + 1 < len(series) and series[index + 1][0] == usual)
            span = first + low * period, first + (last + 1) * period
            for begin, end in modules.pieces(*span, period):
                run = Run(begin, period, (end - begin) // period, pattern, not any(link.taken))
                # A fork ends a run, unless instance after instance has one, as with a head on each.
                if run.repeats > 1 + link.forks and modules.cuts_no_unit(begin, end):
                    free = (end - first) // period
                    yield run


def _equal_instances(
    sequence: OpSequence, modules: ModuleSpans, start: int, stop: int, period: int
) -> Iterator[tuple[int, Pattern, list[_Link]]]:
    """Each series of two or more instances of one pattern: its start, and the links in it."""
    first, model, before = start, None, Boundary([], [])
    links: list[_Link] = []
    for at in range(start, stop - period + 1, period):
        pattern, boundary = sequence.pattern(at, at + period)
        is_whole = modules.is_whole(at, at + period)
        if is_whole and pattern == model:
            links.append(_link(sequence, before, boundary, at, period))
        else:
            if model is not None and links:
                yield first, model, links
            first, model, links = at, pattern if is_whole else None, []
        before = boundary
    if model is not None and links:
        yield first, model, links


def _link(
    sequence: OpSequence, before: Boundary, boundary: Boundary, start: int, period: int
) -> _Link:
    previous = range(start - period, start)
    taken: list[Hashable] = [at in previous and start - at for at in boundary.ports]
    fresh: list[int] = list(map(ne, before.ports, boundary.ports))
    growth = []
    for old, new in zip(before.bundles, boundary.bundles, strict=True):
        taken.append(tuple(start - at for at in new if at in previous))
        fresh.append(len(set(new).difference(old, [ABSENT])))
        growth.append(len(new) - len(old))
    if not any(taken):  # Parallel branches are alike whatever they hang from.
        return _Link(tuple(taken), (), tuple(growth), False)
    forks = sequence.forks_past(previous.start, start, start + period)
    return _Link(tuple(taken), tuple(fresh), tuple(growth), forks)
