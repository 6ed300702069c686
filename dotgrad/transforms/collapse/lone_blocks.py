"""Finds the blocks that stand alone, and adds each as a run of one instance.

These are the nested blocks of the source, the odd blocks that interrupt a run, and blocks that
occur several times without being neighbours.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import compress, groupby, pairwise

from dotgrad.model import ops
from dotgrad.structure.nesting import Interval, Nesting, longest_first
from dotgrad.transforms.collapse.sequence import OpSequence, Pattern
from dotgrad.transforms.collapse.verification import FoundRun

# With fewer boxes than this in the figure, a block inside a block is harder to read than its ops.
_CROWDED = 56
_LARGE_BODY = 20
_LEAST_SAVING = _FEWEST_BOXES = 3
_FEWEST_ODD_OPS = 4


class Blocks:
    """The runs found so far. Further ones go only where they would be drawn: at the top level,
    and in the model instance of a pattern.

    Attributes:
        models: Where the instance that is drawn for each pattern starts.
        usual: For the pattern of an odd block, that of the run which it resembles.
    """

    def __init__(
        self, sequence: OpSequence, runs: list[FoundRun], models: dict[Pattern, int]
    ) -> None:
        self.sequence, self.runs, self.models = sequence, runs, models
        self.usual: dict[Pattern, Pattern] = {}
        self._is_drawn = bytearray(b"\1" * len(sequence))
        self._bodies: set[Interval] = set()
        self._spans: set[Interval] = set()
        self._drawn_bodies = {(0, len(sequence))}
        for run in runs:
            self._note(run)
        self._nesting = Nesting(len(sequence), self._bodies | self._spans)

    def add_lone_blocks(self) -> None:
        sequence = self.sequence
        for scope in sorted(sequence.scopes, key=longest_first):
            if self._is_available(*scope):
                self._add(*scope, sequence.pattern(*scope)[0])
        for odd, usual in list(self._odd_blocks()):
            if self._is_available(*odd, around_run=True):
                pattern = sequence.pattern(*odd)[0]
                if pattern not in self.models:
                    self.usual[pattern] = usual
                self._add(*odd, pattern)
        self._share([*self._known_bodies(), *self._units(), *self._modules()])
        # What stands between two blocks, such as the step from one stage to the next.
        self._share((one.stop, other.start) for one, other in pairwise(self._top_level()))

    def _odd_blocks(self) -> Iterator[tuple[Interval, Pattern]]:
        """The stretches that look like a changed instance of a run, each with the run's pattern.

        It is beside the run and has the same kinds of op, or of a like size between two such runs.
        """
        sequence = self.sequence
        latest: dict[Pattern, FoundRun] = {}
        for run in self._top_level():
            if (
                run.repeats == 1
                or run.parallel
                or len(sequence.members(*run.body)) < _FEWEST_ODD_OPS
            ):
                continue
            kinds = list(map(sequence.category, range(*run.body)))
            beside = [
                (start, start + run.period)
                for start in (run.start - run.period, run.stop)
                if 0 <= start <= len(sequence) - run.period
                and list(map(sequence.category, range(start, start + run.period))) == kinds
            ]
            before, latest[run.pattern] = latest.get(run.pattern), run
            if before and not beside and 1 / 2 < (run.start - before.stop) / run.period <= 4 / 3:
                beside.append((before.stop, run.start))
            yield from ((interval, run.pattern) for interval in beside)

    def _known_bodies(self) -> Iterator[Interval]:
        """Single uses of a body that repeats elsewhere."""
        text, bodies = self.sequence.text, {pattern.tokens for pattern in self.models}
        lengths: dict[str, set[int]] = {}
        for body in bodies:
            lengths.setdefault(body[:2], set()).add(len(body))
        for start in [*compress(range(len(text)), self._is_drawn), *[x.start for x in self.runs]]:
            for length in lengths.get(text[start : start + 2], ()):
                if text[start : start + length] in bodies and start + length <= len(text):
                    yield start, start + length

    def _units(self) -> Iterator[Interval]:
        """From a fork to its join, with and without the activation or norm after it."""
        for start, stop in self.sequence.units:
            if self._is_available(start, stop):
                yield start, stop
                if self._finishes(stop):
                    yield from [(start, stop + 1), (start, stop + 1 + self._finishes(stop + 1))]

    def _modules(self) -> Iterator[Interval]:
        """The modules that the names of parameters outline, if all their ops lead to the last."""
        for start, stop in self.sequence.spans.extents:
            if self._is_available(start, stop):
                used = {source for at in range(start, stop) for source in self.sequence.sources(at)}
                if used.issuperset(range(start, stop - 1)):
                    yield start, stop + self._finishes(stop)

    def _finishes(self, at: int) -> bool:
        """Whether the op at `at` is an activation, norm or learned scale of the op before it."""
        sequence = self.sequence
        if not sequence.follows(at):
            return False
        has_weight = len(sequence.graph.inputs[sequence.ops[at]]) == 2
        is_scale = has_weight and ops.label(sequence.name(at)) == "Mul"
        return is_scale or sequence.category(at) in ("activation", "norm")

    def _share(self, intervals: Iterable[Interval]) -> None:
        """Makes blocks of the stretches whose pattern occurs often enough, longest first."""
        sequence = self.sequence
        drawn = compress(sequence.ops, self._is_drawn)
        is_crowded = sum(op not in sequence.layers.origins for op in drawn) > _CROWDED
        ordered = sorted(set(intervals), key=longest_first)
        for _, alike in groupby(ordered, lambda interval: interval[1] - interval[0]):
            uses: dict[Pattern, list[Interval]] = {}
            for start, stop in alike:
                if self._is_available(start, stop) and self._helps(start, stop, is_crowded):
                    same = uses.setdefault(sequence.pattern(start, stop)[0], [])
                    if not same or same[-1][1] <= start:
                        same.append((start, stop))
            for pattern, places in uses.items():
                free = [place for place in places if self._is_available(*place)]
                saving = (len(free) - 1) * sequence.boxes(*places[0]) - len(free)
                for place in free if pattern in self.models or saving >= _LEAST_SAVING else ():
                    self._add(*place, pattern)

    def _helps(self, start: int, stop: int, is_crowded: bool) -> bool:
        """Whether a block here makes the picture easier to read."""
        sequence, outer = self.sequence, self._nesting.holding(start, stop)
        size = sequence.boxes(start, stop)
        if size < _FEWEST_BOXES or sequence.splits_a_layer(start):
            return False
        is_at_top = outer == self._nesting.whole
        return is_at_top or (
            is_crowded and sequence.boxes(*outer) >= max(_LARGE_BODY, size * 4 / 3)
        )

    def _is_available(self, start: int, stop: int, *, around_run: bool = False) -> bool:
        """Whether a stretch can become a block. With `around_run`, one run may fill it."""
        return (
            stop - start > 1
            and self._nesting.holding(start, stop) in self._drawn_bodies
            and (start, stop) not in self._bodies
            and (around_run or (start, stop) not in self._spans)
            and self._nesting.admits(start, stop)
            and self.sequence.is_whole(start, stop)
        )

    def _top_level(self) -> list[FoundRun]:
        top: list[FoundRun] = []
        for run in sorted(self.runs, key=lambda run: (run.start, -run.stop)):
            if not top or top[-1].stop <= run.start:
                top.append(run)
        return top

    def _add(self, start: int, stop: int, pattern: Pattern) -> None:
        self.models.setdefault(pattern, start)
        self.runs.append(FoundRun(start, stop - start, 1, pattern))
        self._nesting.add(start, stop)
        self._note(self.runs[-1])

    def _note(self, run: FoundRun) -> None:
        self._spans.add((run.start, run.stop))
        self._bodies.add(run.body)
        hidden_from = run.start
        if self.models[run.pattern] == run.start:
            hidden_from += run.period
            self._drawn_bodies.add(run.body)
        self._is_drawn[hidden_from : run.stop] = bytes(run.stop - hidden_from)
