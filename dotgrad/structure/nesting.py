"""Intervals that never cross: any two are apart, or one holds the other."""

from __future__ import annotations

from collections.abc import Iterable

Interval = tuple[int, int]


class Nesting:
    """Says in constant time whether one more interval would fit in.

    >>> nesting = Nesting(10, [(2, 6)])
    >>> nesting.admits(3, 5), nesting.admits(0, 8), nesting.admits(4, 8)
    (True, True, False)
    """

    def __init__(self, length: int, intervals: Iterable[Interval] = ()) -> None:
        self.whole = (0, length)
        self._around = [self.whole] * (length + 1)
        opened = [self.whole]
        filled, outermost_first = 0, sorted(intervals, key=lambda each: (each[0], -each[1]))
        for start, stop in [*outermost_first, (length, length)]:
            while len(opened) > 1 and opened[-1][1] <= start:
                filled = self._fill(filled, opened[-1][1], opened.pop())
            if stop <= opened[-1][1]:
                filled = self._fill(filled, start + 1, opened[-1])
                opened.append((start, stop))

    def around(self, cut: int) -> Interval:
        """The smallest interval that a cut before position `cut` would split."""
        return self._around[cut]

    def holding(self, start: int, stop: int) -> Interval:
        """The smallest larger interval around one that fits in."""
        one, other = self._around[start], self._around[stop]
        return one if one[1] - one[0] < other[1] - other[0] else other

    def admits(self, start: int, stop: int) -> bool:
        return stop <= self._around[start][1] and self._around[stop][0] <= start

    def add(self, start: int, stop: int) -> None:
        """Add an interval that `admits` accepts."""
        interval, around = (start, stop), self._around
        cut = start + 1
        while cut < stop:
            first, last = around[cut]
            if last - first > stop - start:
                around[cut] = interval
                cut += 1
            else:
                cut = last

    def _fill(self, start: int, stop: int, interval: Interval) -> int:
        self._around[start:stop] = [interval] * (stop - start)
        return stop


def longest_first(interval: Interval) -> Interval:
    """A key for sorting."""
    return interval[0] - interval[1], interval[0]
