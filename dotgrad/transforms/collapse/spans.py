"""Where modules begin and end in a sequence of ops, as far as the names of parameters tell."""

from __future__ import annotations

from bisect import bisect_left
from itertools import accumulate, pairwise

from dotgrad.model.names import lineage
from dotgrad.structure.nesting import Interval
from dotgrad.transforms.collapse.sequence import OpSequence


class ModuleSpans:
    """
    Attributes:
        extents: For each module, the stretch from its first op to its last. In a torchviz file
            only layers with parameters are known to be in it.
    """

    def __init__(self, sequence: OpSequence) -> None:
        self._sequence = sequence
        self._places = [at for at, op in enumerate(sequence.ops) if op in sequence.modules]
        paths = [sequence.modules[sequence.ops[at]] for at in self._places]
        spans = _unbroken_modules(paths)
        self.extents = {
            module: (self._places[first], self._places[last] + 1)
            for module, (first, last) in spans.items()
        }
        steps = [0] * (len(self._places) + 1)
        for first, last in spans.values():
            steps[first + 1] += 1
            steps[last + 1] -= 1
        # How many modules a cut would split, before each of `_places` and after the last.
        self._depths = list(accumulate(steps))

    def is_whole(self, start: int, stop: int) -> bool:
        """Whether a stretch may be a block."""
        return self.cuts_no_unit(start, stop) and not self._straddles(start, stop)

    def cuts_no_unit(self, start: int, stop: int) -> bool:
        return self._sequence.uncut.admits(start, stop)

    def pieces(self, start: int, stop: int, period: int) -> list[Interval]:
        """A run of whole instances, cut wherever it would straddle a module."""
        pending, pieces = [(start, stop)], []
        while pending:
            start, stop = pending.pop()
            cuts = range(start + period, stop, period)
            if not cuts or not self._straddles(start, stop):
                pieces.append((start, stop))
                continue
            depths = list(map(self._depth, cuts))
            least = min(depths)
            outermost = [cut for cut, depth in zip(cuts, depths, strict=True) if depth == least]
            if len(outermost) == len(cuts):  # Siblings stay together. Only an end can straddle.
                ends = (cuts[0], start), (cuts[-1], stop)
                outermost = sorted({cut for cut, end in ends if self._depth(end) > least} or cuts)
            pending += reversed(list(pairwise([start, *outermost, stop])))
        return pieces

    def _depth(self, cut: int) -> int:
        return self._depths[bisect_left(self._places, cut)]

    def _straddles(self, start: int, stop: int) -> bool:
        """Whether a stretch holds part of a module together with something outside it."""
        first, last = bisect_left(self._places, start), bisect_left(self._places, stop)
        if last - first < 2:
            return False
        return max(self._depths[first], self._depths[last]) > min(self._depths[first + 1 : last])


def _unbroken_modules(paths: list[str]) -> dict[str, Interval]:
    """For each module with several of `paths` inside it, the indexes of the first and last.

    Modules whose members alternate, as with one list of convolutions and one of norms, do not
    mark blocks, so only those that stand together count.
    """
    spans: dict[str, Interval] = {}
    broken = set()
    for at, path in enumerate(paths):
        for module in lineage(path):
            first, last = spans.get(module, (at, at - 1))
            spans[module] = first, at
            if last < at - 1:
                broken.add(module)
    return {name: span for name, span in spans.items() if span[0] < span[1] and name not in broken}
