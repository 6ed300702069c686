"""Where modules begin and end in a sequence of ops, as far as the names of parameters tell."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from dotgrad.base.groups import overlap_counts
from dotgrad.model.names import lineage
from dotgrad.structure.nesting import Interval


class ModuleSpans:
    """Tells whether a stretch of ops cuts through a module.

    Attributes:
        extents: For each module, the stretch from its first op to its last. In a torchviz file
            only layers with parameters are known to be in it.
    """

    def __init__(self, paths: Sequence[str | None]) -> None:
        """`paths` has the module of each op of the sequence, where it is known."""
        self._places = [at for at, path in enumerate(paths) if path is not None]
        spans: dict[str, Interval] = {}
        # Modules whose members alternate, as a list of convolutions and one of norms do, mark
        # no blocks.
        broken = set()
        for index, at in enumerate(self._places):
            for module in lineage(paths[at] or ""):
                first, last = spans.get(module, (index, index - 1))
                spans[module] = first, index
                if last < index - 1:
                    broken.add(module)
        whole = [span for name, span in spans.items() if span[0] < span[1] and name not in broken]
        self.extents = {(self._places[first], self._places[last] + 1) for first, last in whole}
        # How many modules a cut would split, before each of `_places` and after the last.
        self._depths = overlap_counts([(a + 1, b + 1) for a, b in whole], len(self._places))

    def straddles(self, start: int, stop: int) -> bool:
        """Whether a stretch holds part of a module together with something outside it."""
        first, last = bisect_left(self._places, start), bisect_left(self._places, stop)
        if last - first < 2:
            return False
        return max(self._depths[first], self._depths[last]) > min(self._depths[first + 1 : last])

    def pieces(self, start: int, stop: int, period: int) -> list[Interval]:
        """A run of whole instances, cut wherever it would straddle a module."""
        pending, pieces = [(start, stop)], []
        while pending:
            start, stop = pending.pop()
            cuts = range(start + period, stop, period)
            if not cuts or not self.straddles(start, stop):
                pieces.append((start, stop))
                continue
            least = min(map(self._depth, cuts))
            outermost = [cut for cut in cuts if self._depth(cut) == least]
            if len(outermost) == len(cuts):  # Siblings stay together. Only an end can straddle.
                ends = (cuts[0], start), (cuts[-1], stop)
                outermost = sorted({cut for cut, end in ends if self._depth(end) > least} or cuts)
            pending += reversed(list(pairwise([start, *outermost, stop])))
        return pieces

    def _depth(self, cut: int) -> int:
        return self._depths[bisect_left(self._places, cut)]
