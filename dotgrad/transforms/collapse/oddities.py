"""Finds the odd ones out: stretches that stand where one more instance of a run would."""

from __future__ import annotations

from collections.abc import Iterator

from dotgrad.model.names import CONTAINERS
from dotgrad.structure.nesting import Interval
from dotgrad.transforms.collapse.folding import Folding
from dotgrad.transforms.collapse.sequence import OpSequence, Pattern
from dotgrad.transforms.collapse.verification import Run

_SMALLEST = 4


def odd_blocks(folding: Folding) -> list[tuple[Interval, Pattern]]:
    """Each odd stretch, with the pattern of the run that it resembles."""
    return [*_by_class(folding), *_by_place(folding)]


def _by_class(folding: Folding) -> Iterator[tuple[Interval, Pattern]]:
    classes = folding.sequence.graph.classes
    calls = folding.modules.extents.items() if classes else ()
    runs = {(run.start, run.start + run.period): run for run in folding.top_level()}
    usual = {classes.get(path): runs[span] for path, span in calls if span in runs}
    for path, (start, stop) in calls:
        run = None if classes.get(path) in (None, *CONTAINERS) else usual.get(classes[path])
        is_loose = folding.body_around(start, stop) is None
        if (
            run is not None
            and is_loose
            and _size(folding, run) >= _SMALLEST
            and run.period < 2 * (stop - start)
        ):
            yield (start, stop), run.pattern


def _by_place(folding: Folding) -> Iterator[tuple[Interval, Pattern]]:
    """Beside a run and much like its body, or of a like size between two halves of one."""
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
        for interval in beside:
            if not folding.modules.is_part_of_a_module(*interval):
                yield interval, run.pattern


def _size(folding: Folding, run: Run) -> int:
    return len(folding.sequence.members(run.start, run.start + run.period))


def _resembles(sequence: OpSequence, start: int, run: Run) -> bool:
    return 0 <= start <= len(sequence) - run.period and all(
        sequence.category(start + at) == sequence.category(run.start + at)
        for at in range(run.period)
    )
