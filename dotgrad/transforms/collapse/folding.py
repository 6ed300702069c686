"""The blocks found so far on a sequence, and which ops they leave in view."""

from __future__ import annotations

from itertools import compress

from dotgrad.structure.nesting import Interval, Nesting
from dotgrad.transforms.collapse.sequence import OpSequence, Pattern
from dotgrad.transforms.collapse.spans import ModuleSpans
from dotgrad.transforms.collapse.verification import Run


class Folding:
    """Only the top level and one instance of each pattern are in view, and take further blocks.

    Attributes:
        models: Where the instance that stands for each pattern starts.
        odd: For the pattern of an odd block, that of the run which it resembles.
    """

    def __init__(
        self,
        sequence: OpSequence,
        modules: ModuleSpans,
        runs: list[Run],
        models: dict[Pattern, int],
    ) -> None:
        self.sequence, self.modules, self.runs, self.models = sequence, modules, runs, models
        self.odd: dict[Pattern, Pattern] = {}
        self._visible = bytearray(b"\1" * len(sequence))
        self._instances: set[Interval] = set()
        self._runs: set[Interval] = set()
        intervals = [(run.start, run.stop) for run in runs]
        intervals += [(run.start, run.start + run.period) for run in runs]
        self._nesting = Nesting(len(sequence), intervals)
        self._drawn = {self._nesting.whole}
        for run in runs:
            self._note(run)

    def is_available(self, start: int, stop: int, *, around_run: bool = False) -> bool:
        """Whether a stretch can become one more block, perhaps `around_run` that fills it."""
        return (
            stop - start > 1
            and self._nesting.holding(start, stop) in self._drawn
            and (start, stop) not in self._instances
            and (around_run or (start, stop) not in self._runs)
            and self._nesting.admits(start, stop)
            and self.modules.is_whole(start, stop)
        )

    def add(self, start: int, stop: int, pattern: Pattern) -> None:
        """Make an available stretch a run of one."""
        run = Run(start, stop - start, 1, pattern)
        self.models.setdefault(pattern, start)
        self.runs.append(run)
        self._nesting.add(start, stop)
        self._note(run)

    def body_around(self, start: int, stop: int) -> int | None:
        """The boxes in the block that holds a stretch; None at the top level."""
        first, last = outer = self._nesting.holding(start, stop)
        return None if outer == self._nesting.whole else self.sequence.boxes(first, last)

    def in_view(self) -> list[int]:
        return list(compress(range(len(self.sequence)), self._visible))

    def boxes_in_view(self) -> int:
        hidden = self.sequence.hidden
        return sum(op not in hidden for op in compress(self.sequence.ops, self._visible))

    def top_level(self) -> list[Run]:
        top: list[Run] = []
        for run in sorted(self.runs, key=lambda run: (run.start, -run.stop)):
            if not top or top[-1].stop <= run.start:
                top.append(run)
        return top

    def _note(self, run: Run) -> None:
        self._runs.add((run.start, run.stop))
        self._instances.add((run.start, run.start + run.period))
        hidden_from = run.start
        if self.models[run.pattern] == run.start:
            hidden_from += run.period
            self._drawn.add((run.start, hidden_from))
        self._visible[hidden_from : run.stop] = bytes(run.stop - hidden_from)
