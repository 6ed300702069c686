"""Finds runs: blocks that repeat back to back.

The longest repetition is not always the natural one. A network of stages `A A A B A A A B A A A
A A` holds `(A A A B)` twice, but only by accident, so a run of few repeats gives way when the
block inside it also runs elsewhere to another length, unless the run fills a module.
"""

from __future__ import annotations

import heapq
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile

from dotgrad.structure.repetitions import Repetition, repetitions
from dotgrad.transforms.collapse.phase import best_start
from dotgrad.transforms.collapse.sequence import OpSequence, Pattern
from dotgrad.transforms.collapse.verification import FoundRun, boxes_saved, verified_runs

_FEW_REPEATS = 3
_CLEAR_SAVING = 4
# A small body reads better spelled out than with a box inside it.
LEAST_INNER_SAVING = 3
_FREE = re.compile(b"\0{2,}")


def find_runs(sequence: OpSequence) -> tuple[list[FoundRun], dict[Pattern, int]]:
    """The runs, and where each pattern's model instance starts. Only those hold inner runs."""
    runs: list[FoundRun] = []
    models: dict[Pattern, int] = {}
    regions = [(0, len(sequence))]
    for start, stop in regions:
        for run in _RunSearch(sequence, start, stop).runs():
            runs.append(run)
            if run.pattern not in models:
                models[run.pattern] = run.start
                regions.append(run.body)
    return runs, models


class _RunSearch:
    """The runs of one level: the whole sequence, or one instance of a block."""

    def __init__(self, sequence: OpSequence, start: int, stop: int) -> None:
        self.sequence, self.start, self.stop = sequence, start, stop
        self.taken = bytearray(stop - start)
        self.queue: list[tuple[int, int, int, FoundRun, Repetition]] = []
        self.proposed: dict[str, list[FoundRun]] = {}
        self.least_saving = 1 if stop - start == len(sequence) else LEAST_INNER_SAVING

    def runs(self) -> list[FoundRun]:
        """The runs of this level. Where a long repetition gives none, shorter periods are tried."""
        chosen: list[FoundRun] = []
        searches = [(self.start, self.stop, self.stop - self.start)]
        while searches:
            text = self.sequence.text
            found = [each for search in searches for each in repetitions(text, *search)]
            for repetition in sorted(found, key=lambda each: (each.start - each.stop, each)):
                self.propose(repetition)
            chosen += self.choose()
            searches = [
                (*gap, each.period - 1)
                for each in found
                if each.is_long and each.period > 1
                for gap in self.gaps(each.start, each.stop)
            ]
        return chosen

    def propose(self, repetition: Repetition) -> None:
        """Queues the runs in a repetition, by how many boxes they save."""
        first, stop, period = repetition
        period *= self.cells_in_a_step(repetition)
        repetition = Repetition(first, stop, period)
        size = len(self.sequence.members(first, first + period))
        if boxes_saved(size, (stop - first) // period) < self.least_saving:
            return
        start = best_start(self.sequence, repetition)
        for run in () if start is None else verified_runs(self.sequence, start, stop, period):
            if self.is_worthwhile(run):
                self.proposed.setdefault(run.pattern.tokens, []).append(run)
                saving = boxes_saved(period, run.repeats)
                heapq.heappush(self.queue, (-saving, period, run.start, run, repetition))

    def cells_in_a_step(self, repetition: Repetition) -> int:
        """How many stacked recurrent cells make one step, which ends where their weights recur."""
        first, stop, period = repetition
        starts = range(first, stop - period + 1, period)
        weights = (self.sequence.shared_parameters(at, at + period) for at in starts)
        if not (model := next(weights, None)):
            return 1
        cells = next((count for count, each in enumerate(weights, 1) if each == model), 1)
        return cells if 2 * cells <= len(starts) else 1

    def is_worthwhile(self, run: FoundRun) -> bool:
        sequence, body = self.sequence, run.body
        saving = boxes_saved(sequence.boxes(*body), run.repeats)
        if saving >= _CLEAR_SAVING:
            return True
        if not sequence.boxes(*body):  # Nothing is drawn, but a long row of views is a run.
            return run.parallel and run.repeats > _FEW_REPEATS and self.least_saving == 1
        is_detail = sequence.uncut.holding(run.start, run.stop) != sequence.uncut.whole
        if run.parallel or (run.repeats == 2 and is_detail):
            return False
        if self.least_saving > 1:
            return saving >= self.least_saving
        # On the main path, a small run is worth a box if it saves ops.
        saving = boxes_saved(len(sequence.members(*body)), run.repeats)
        is_misaligned = sequence.splits_a_layer(run.start) or sequence.splits_a_layer(run.stop)
        return saving >= (_CLEAR_SAVING if run.repeats == 2 and is_misaligned else 1)

    def choose(self) -> Iterator[FoundRun]:
        """Takes runs from the queue. What is left of one that overlaps is proposed again."""
        lengths = sorted({len(body) for body in self.proposed} - {1})
        while self.queue:
            *_, run, repetition = heapq.heappop(self.queue)
            if not self.is_free(run.start, run.stop):
                first = max(repetition.start, run.start - run.period + 1)
                for gap in self.gaps(first, min(repetition.stop, run.stop + run.period - 1)):
                    self.propose(Repetition(*gap, run.period))
            elif not self.is_accident(run, lengths):
                self.take(run.start, run.stop)
                yield self.extended(run)

    def is_accident(self, run: FoundRun, lengths: list[int]) -> bool:
        """Whether a run only repeats smaller runs by chance, as this file's docstring shows."""
        if run.repeats > _FEW_REPEATS or (run.start, run.stop) in self.sequence.spans.extents:
            return False
        for length in takewhile(lambda length: length < run.period, lengths):
            for body, counts in self.inner_runs(run, length).items():
                if 3 * length * sum(counts) >= run.period and any(
                    _contradicts(other, run, max(counts)) for other in self.proposed[body]
                ):
                    return True
        return False

    def inner_runs(self, run: FoundRun, length: int) -> dict[str, list[int]]:
        """The proposed bodies of one length inside a run's body, and how often each repeats."""
        text, found = self.sequence.text, defaultdict(list)
        at, stop = run.body
        while at + length <= stop:
            body, first = text[at : at + length], at
            while body in self.proposed and text.startswith(body, at, stop):
                at += length
            if at == first:
                at += 1
            elif self.is_exposed(run, first, at) and self.is_proposed(first, first + length):
                found[body].append((at - first) // length)
        return found

    def is_proposed(self, start: int, stop: int) -> bool:
        """Whether a proposed run has this pattern. Equal ops may be wired differently."""
        pattern = self.sequence.pattern(start, stop)[0]
        return any(run.pattern == pattern for run in self.proposed[pattern.tokens])

    def is_exposed(self, run: FoundRun, start: int, stop: int) -> bool:
        """Whether a stretch lies directly in the run's body, and not inside a smaller unit."""
        units = self.sequence.uncut.around(start), self.sequence.uncut.around(stop)
        return all(last - first > run.period for first, last in units)

    def extended(self, run: FoundRun) -> FoundRun:
        """Adds a last instance whose ops are in another order because no instance follows it."""
        sequence, start, stop = self.sequence, run.stop, run.stop + run.period
        if (
            stop > self.stop
            or sequence.graph.scopes
            or sorted(sequence.text[start:stop]) != sorted(run.pattern.tokens)
            or not (self.is_free(start, stop) and sequence.is_whole(start, stop))
            or not sequence.uncut.admits(run.start, stop)
        ):
            return run
        before = sequence.ops[start:stop]
        model, own = _walk(sequence, start - run.period, start), _walk(sequence, start, stop)
        sequence.rearrange(start, [at for _, at in sorted(zip(model, own, strict=True))])
        tail = next(verified_runs(sequence, start - 2 * run.period, stop, run.period), run)
        if tail.stop == stop and tail.repeats == 3:
            self.take(start, stop)
            return run._replace(repeats=run.repeats + 1)
        sequence.rearrange(start, [sequence.position[op] for op in before])
        return run

    def gaps(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The stretches of two or more ops that no chosen run has taken."""
        found = _FREE.finditer(self.taken, start - self.start, stop - self.start)
        return [(gap.start() + self.start, gap.end() + self.start) for gap in found]

    def is_free(self, start: int, stop: int) -> bool:
        return self.taken.find(1, start - self.start, stop - self.start) < 0

    def take(self, start: int, stop: int) -> None:
        self.taken[start - self.start : stop - self.start] = b"\1" * (stop - start)


def _contradicts(other: FoundRun, run: FoundRun, repeats_inside: int) -> bool:
    """Whether `other` crosses from one instance of `run` to the next, or has another length."""
    if run.start <= other.start and other.stop <= run.stop:
        return (other.start - run.start) // run.period != (other.stop - 1 - run.start) // run.period
    return other.repeats != repeats_inside


def _walk(sequence: OpSequence, start: int, stop: int) -> list[int]:
    """A stretch's positions in a post-order that only its own wiring decides."""
    waiting, order = set(range(start, stop)), []
    used = {source for at in waiting for source in sequence.sources(at)}
    stack = sorted(range(start, stop), key=lambda at: (at not in used, sequence.text[at]))
    while stack:
        if (at := stack.pop()) < 0:
            order.append(~at)
        elif at in waiting:
            waiting.remove(at)
            stack += (~at, *reversed(sequence.sources(at)))
    return order
