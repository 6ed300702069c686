"""Finds blocks that stand where one more instance of a run would, but differ from the others."""

from __future__ import annotations

from collections.abc import Iterator

from dotgrad.structure.nesting import Interval
from dotgrad.transforms.collapse.folding import Folding
from dotgrad.transforms.collapse.sequence import OpSequence, Pattern
from dotgrad.transforms.collapse.verification import Run

_SMALLEST = 4


def odd_blocks(folding: Folding) -> Iterator[tuple[Interval, Pattern]]:
    """Each odd stretch, with the pattern of the run that it resembles.

    It is beside a run and much like its body, or of a like size between two halves of one.
    """
    latest: dict[Pattern, Run] = {}
    for run in folding.top_level():
        if run.repeats == 1 or run.parallel or _size(folding, run) < _SMALLEST:
            continue
        beside = [
            (start, start + run.period)
            for start in (run.start - run.period, run.stop)
            if _resembles(folding.sequence, start, run)
        ]
        before, latest[run.pattern] = latest.get(run.pattern), run
        if before and not beside and 1 / 2 < (run.start - before.stop) / run.period <= 4 / 3:
            beside.append((before.stop, run.start))
        yield from ((interval, run.pattern) for interval in beside)


def _size(folding: Folding, run: Run) -> int:
    return len(folding.sequence.members(run.start, run.start + run.period))


def _resembles(sequence: OpSequence, start: int, run: Run) -> bool:
    return 0 <= start <= len(sequence) - run.period and all(
        sequence.category(start + at) == sequence.category(run.start + at)
        for at in range(run.period)
    )
