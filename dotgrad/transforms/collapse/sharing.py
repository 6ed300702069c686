"""Completes the runs of a sequence with runs of one: blocks that repeat without being neighbours,
the odd blocks that break a run, and the source's own nested blocks."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby

from dotgrad.structure.nesting import Interval
from dotgrad.transforms.collapse import candidates
from dotgrad.transforms.collapse.folding import Folding
from dotgrad.transforms.collapse.oddities import odd_blocks
from dotgrad.transforms.collapse.sequence import Pattern

# With fewer boxes than this in view, boxes inside bodies cost more to read than they save.
_CROWDED = 56
_LARGE_BODY = 20
_LEAST_SAVING = 3
_SMALLEST = 3


def add_lone_blocks(folding: Folding) -> None:
    sequence = folding.sequence
    for start, stop in sorted(sequence.scopes, key=_longest_first):
        if folding.is_available(start, stop):
            folding.add(start, stop, sequence.pattern(start, stop)[0])
    for (start, stop), usual in list(odd_blocks(folding)):
        if folding.is_available(start, stop, around_run=True):
            pattern = sequence.pattern(start, stop)[0]
            if pattern not in folding.models:
                folding.odd[pattern] = usual
            folding.add(start, stop, pattern)
    sources = candidates.known_bodies, candidates.units, candidates.modules
    _share(folding, [interval for source in sources for interval in source(folding)])
    _share(folding, candidates.gaps(folding))
    if folding.boxes_in_view() > _CROWDED:
        _share(folding, candidates.layers(folding))


def _share(folding: Folding, intervals: Iterable[Interval]) -> None:
    """Give one body to the stretches that have one pattern, largest first."""
    crowded = folding.boxes_in_view() > _CROWDED
    ordered = sorted(set(intervals), key=_longest_first)
    for _, alike in groupby(ordered, lambda interval: interval[1] - interval[0]):
        uses: dict[Pattern, list[Interval]] = {}
        for start, stop in alike:
            if folding.is_available(start, stop) and _helps(folding, start, stop, crowded):
                same = uses.setdefault(folding.sequence.pattern(start, stop)[0], [])
                if not same or same[-1][1] <= start:
                    same.append((start, stop))
        for pattern, places in uses.items():
            free = [place for place in places if folding.is_available(*place)]
            saving = (len(free) - 1) * folding.sequence.boxes(*places[0]) - len(free)
            if pattern in folding.models or saving >= _LEAST_SAVING:
                for start, stop in free:
                    folding.add(start, stop, pattern)


def _helps(folding: Folding, start: int, stop: int, crowded: bool) -> bool:
    """Whether a box here makes the picture easier to read."""
    size = folding.sequence.boxes(start, stop)
    if size < _SMALLEST or folding.sequence.splits_a_layer(start):
        return False
    around = folding.body_around(start, stop)
    return around is None or (crowded and around >= max(_LARGE_BODY, size * 4 / 3))


def _longest_first(interval: Interval) -> Interval:
    return interval[0] - interval[1], interval[0]
