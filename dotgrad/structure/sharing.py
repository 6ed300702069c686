"""Finds blocks that repeat without being neighbours, and the odd blocks that break a run.

Candidates are stretches that a person would call a block: a fork and its join with the
activation after it, a module, a body that runs elsewhere, the gap between two runs. Those with
equal patterns share one body, largest first.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import compress, pairwise

from dotgrad import ops
from dotgrad.structure.modules import ModuleMap
from dotgrad.structure.nesting import Interval, Nesting
from dotgrad.structure.strip import Pattern, Strip
from dotgrad.structure.verification import Run

# With fewer ops than this in view, boxes inside bodies cost more to read than they save.
_CROWDED = 56
_LEAST_SAVING = 3
_SMALLEST = 3
_LARGE_BODY = 20
_LONGEST_BRANCH = 16


class Folding:
    """The runs of a strip, completed with runs of one.

    Attributes:
        models: Where the instance that stands for each pattern starts.
        odd: For the pattern of an odd block, that of the run beside it.
    """

    def __init__(
        self, strip: Strip, modules: ModuleMap, runs: list[Run], models: dict[Pattern, int]
    ) -> None:
        self.strip, self.modules, self.runs, self.models = strip, modules, runs, models
        self.odd: dict[Pattern, Pattern] = {}
        self._visible = bytearray(b"\1" * len(strip))
        self._taken: set[Interval] = set()
        intervals = [(run.start, run.stop) for run in runs]
        intervals += [(run.start, run.start + run.period) for run in runs]
        self._nesting = Nesting(len(strip), intervals)
        self._drawn = {self._nesting.whole}
        for run in runs:
            self._note(run)

        for start, stop in sorted(strip.scopes, key=_longest_first):
            if self._is_available(start, stop):
                self._add(start, stop, strip.pattern(start, stop)[0])
        for (start, stop), usual in [*self._odd_modules(), *self._odd_blocks()]:
            if self._is_available(start, stop):
                pattern = strip.pattern(start, stop)[0]
                if pattern not in models:
                    self.odd[pattern] = usual
                self._add(start, stop, pattern)
        self._share([*self._known_bodies(), *self._units(), *self._modules()])
        self._share(self._gaps())
        if self._is_crowded():
            self._share(self._layers())

    def _share(self, candidates: Iterable[Interval]) -> None:
        crowded = self._is_crowded()
        by_length: dict[int, list[int]] = {}
        for start, stop in sorted(set(candidates), key=_longest_first):
            by_length.setdefault(stop - start, []).append(start)
        for length, starts in by_length.items():
            uses: dict[Pattern, list[int]] = {}
            for start in starts:
                if self._is_available(start, start + length) and self._helps(
                    start, length, crowded
                ):
                    same = uses.setdefault(self.strip.pattern(start, start + length)[0], [])
                    if not same or same[-1] + length <= start:
                        same.append(start)
            for pattern, places in uses.items():
                free = [start for start in places if self._is_available(start, start + length)]
                saving = (len(free) - 1) * length - len(free)
                if pattern in self.models or saving >= _LEAST_SAVING:
                    for start in free:
                        self._add(start, start + length, pattern)

    def _helps(self, start: int, length: int, crowded: bool) -> bool:
        """Whether a box here makes the picture easier to read."""
        if length < _SMALLEST or self.strip.splits_a_layer(start):
            return False
        first, last = outer = self._nesting.holding(start, start + length)
        if outer == self._nesting.whole:
            return True
        return crowded and last - first >= max(_LARGE_BODY, length * 4 / 3)

    def _is_available(self, start: int, stop: int) -> bool:
        return (
            stop - start > 1
            and self._nesting.holding(start, stop) in self._drawn
            and (start, stop) not in self._taken
            and self._nesting.admits(start, stop)
            and self.modules.is_whole(start, stop)
        )

    def _add(self, start: int, stop: int, pattern: Pattern) -> None:
        run = Run(start, stop - start, 1, pattern)
        self.models.setdefault(pattern, start)
        self.runs.append(run)
        self._nesting.add(start, stop)
        self._note(run)

    def _note(self, run: Run) -> None:
        self._taken |= {(run.start, run.stop), (run.start, run.start + run.period)}
        hidden_from = run.start
        if self.models[run.pattern] == run.start:
            hidden_from += run.period
            self._drawn.add((run.start, hidden_from))
        self._visible[hidden_from : run.stop] = bytes(run.stop - hidden_from)

    def _in_view(self) -> list[int]:
        return list(compress(range(len(self.strip)), self._visible))

    def _is_crowded(self) -> bool:
        return self._visible.count(1) > _CROWDED

    def _top_level(self) -> list[Run]:
        top: list[Run] = []
        for run in sorted(self.runs, key=lambda run: (run.start, -run.stop)):
            if not top or top[-1].stop <= run.start:
                top.append(run)
        return top

    def _odd_modules(self) -> Iterator[tuple[Interval, Pattern]]:
        """Modules outside any block, whose class is that of a run's instances."""
        classes = self.strip.graph.classes
        calls = list(self.modules.calls(self._in_view())) if classes else []
        runs = {(run.start, run.start + run.period): run for run in self._top_level()}
        usual = {classes.get(path): runs[span].pattern for path, span in calls if span in runs}
        for path, span in calls:
            pattern = usual.get(classes.get(path)) if classes.get(path) != "Sequential" else None
            is_loose = self._nesting.holding(*span) == self._nesting.whole
            if pattern and is_loose and 2 * (span[1] - span[0]) > len(pattern.tokens) > _SMALLEST:
                yield span, pattern

    def _odd_blocks(self) -> Iterator[tuple[Interval, Pattern]]:
        """Stretches that stand where one more instance of a run would."""
        latest: dict[Pattern, Run] = {}
        for run in self._top_level():
            if run.repeats == 1 or run.parallel or run.period <= _SMALLEST:
                continue
            beside = [
                (start, start + run.period)
                for start in (run.start - run.period, run.stop)
                if self._resembles(start, run)
            ]
            before, latest[run.pattern] = latest.get(run.pattern), run
            if before and not beside and 1 / 2 < (run.start - before.stop) / run.period <= 4 / 3:
                beside.append((before.stop, run.start))
            yield from ((interval, run.pattern) for interval in beside)

    def _resembles(self, start: int, run: Run) -> bool:
        category = self.strip.category
        return 0 <= start <= len(self.strip) - run.period and all(
            category(start + at) == category(run.start + at) for at in range(run.period)
        )

    def _known_bodies(self) -> Iterator[Interval]:
        bodies = {pattern.tokens for pattern in self.models}
        lengths: dict[str, set[int]] = {}
        for body in bodies:
            lengths.setdefault(body[:2], set()).add(len(body))
        text = self.strip.text
        for start in self._in_view() + [run.start for run in self.runs]:
            for length in lengths.get(text[start : start + 2], ()):
                if text[start : start + length] in bodies and start + length <= len(text):
                    yield start, start + length

    def _units(self) -> Iterator[Interval]:
        visible = [unit for unit in self.strip.units if self._nesting.holding(*unit) in self._drawn]
        for start, stop in [*visible, *self._branches()]:
            yield start, stop
            for end in range(stop, stop + 2):
                if not self._finishes(end):
                    break
                yield start, end + 1

    def _branches(self) -> Iterator[Interval]:
        """Short units whose fork has other users too, such as a norm beside a skip connection."""
        strip = self.strip
        for join in self._in_view():
            needed = set(strip.sources(join))
            start = join
            while len(needed) > 1 and start - 1 in needed and join - start < _LONGEST_BRANCH:
                start -= 1
                needed.remove(start)
                needed.update(strip.sources(start))
            if len(needed) == 1 and start < join:
                yield start, join + 1

    def _modules(self) -> Iterator[Interval]:
        strip = self.strip
        yield from (interval for _, interval in self.modules.calls(self._in_view()))
        for start, stop in self.modules.extents:
            ends = strip.category(start), strip.category(stop - 1)
            if "shape" in ends or not self._is_available(start, stop):
                continue
            used = {source for at in range(start, stop) for source in strip.sources(at)}
            if used.issuperset(range(start, stop - 1)):
                while strip.follows(start) and strip.category(start - 1) == "shape":
                    start -= 1
                yield start, stop + self._finishes(stop)

    def _gaps(self) -> Iterator[Interval]:
        return ((one.stop, other.start) for one, other in pairwise(self._top_level()))

    def _layers(self) -> Iterator[Interval]:
        """A weighted op with the reshaping around it, or with its norm and activation."""
        strip = self.strip
        for at in self._in_view():
            if strip.category(at) != "linear":
                continue
            start, stop = at, at + 1
            while start and self._prepares_leaf(start - 1) and start - 1 in strip.sources(at):
                start -= 1
            if (
                start
                and self._is_view(start - 1)
                and self.strip.follows(stop)
                and self._is_view(stop)
            ):
                yield start - 1, stop + 1
            while stop < at + 3 and self._finishes(stop):
                stop += 1
            yield start, stop

    def _finishes(self, at: int) -> bool:
        """Whether the op at `at` is an activation, norm or learned scale of what comes before."""
        if not self.strip.follows(at):
            return False
        name, operands = self.strip.name(at), self.strip.graph.inputs[self.strip.ops[at]]
        is_scale = ops.label(name) == "Mul" and len(operands) == 2
        return is_scale or ops.category(name) in ("activation", "norm")

    def _prepares_leaf(self, at: int) -> bool:
        return self.strip.category(at) == "shape" and not self.strip.sources(at)

    def _is_view(self, at: int) -> bool:
        return ops.label(self.strip.name(at)) in ("View", "Reshape")


def _longest_first(interval: Interval) -> Interval:
    return interval[0] - interval[1], interval[0]
