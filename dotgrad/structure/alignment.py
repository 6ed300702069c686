"""Lines up two sequences, so that what was inserted comes out in whole pieces.

A longest common subsequence alone is free to scatter an insertion:

    conv bn relu  .   .    .   pool        conv bn  .   .    .  relu pool
    conv bn relu conv bn relu  pool        conv bn relu conv bn relu pool

Both leave three tokens out. `common_subsequence` finds one of them, and `slide` then moves each
gap to where it costs least.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from dotgrad.base.groups import common_prefix_length

UNPAIRED = -1

# Tokens of each side that one step compares. Its table takes WINDOW² bits.
WINDOW = 8192


class Alignment(NamedTuple):
    """Which positions of two sequences are paired.

    Attributes:
        partners: For each position of the first sequence, that in the second, or `UNPAIRED`.
        exact: No longer common subsequence exists.
    """

    partners: list[int]
    exact: bool


def common_subsequence(first: Sequence[Hashable], second: Sequence[Hashable]) -> Alignment:
    """A longest common subsequence, or a long one where the changes span more than a window.

    >>> common_subsequence("abcd", "axcyd")
    Alignment(partners=[0, -1, 2, 4], exact=True)
    """
    partners = [UNPAIRED] * len(first)
    i = j = common_prefix_length(first, second)
    partners[:i] = range(i)
    tail = common_prefix_length(first[i:][::-1], second[j:][::-1])
    end_i, end_j = len(first) - tail, len(second) - tail
    partners[end_i:] = range(end_j, len(second))
    exact = True
    while i < end_i and j < end_j:
        left, right = first[i : min(i + WINDOW, end_i)], second[j : min(j + WINDOW, end_j)]
        if left == right:
            partners[i : i + len(left)] = range(j, j + len(left))
            i, j = i + len(left), j + len(left)
            continue
        last = i + len(left) == end_i and j + len(right) == end_j
        exact &= last
        # The cut at its end distorts the far half of a window, so that is aligned again.
        pairs, (used_i, used_j) = _window(left, right, WINDOW if last else WINDOW // 2)
        for at, to in pairs:
            partners[i + at] = j + to
        i, j = i + used_i, j + used_j
    if not exact:
        most = (Counter(first) & Counter(second)).total()
        exact = len(first) - partners.count(UNPAIRED) == most
    return Alignment(partners, exact)


def _window(
    first: Sequence[Hashable], second: Sequence[Hashable], reach: int
) -> tuple[list[tuple[int, int]], tuple[int, int]]:
    """The pairs of a longest common subsequence within `reach`, and where they stop.

    A row of the usual table is one integer, after Crochemore, Iliopoulos, Pinzon and Reid, "A
    fast and practical bit-vector algorithm for the longest common subsequence problem" (2001).
    Its cost does not grow with the number of edits, as that of Myers' algorithm does.
    """
    last = len(second) - 1
    masks: dict[Hashable, int] = {}
    for j, token in enumerate(second):
        masks[token] = masks.get(token, 0) | 1 << last - j
    row = ones = (1 << len(second)) - 1
    rows = []  # Bit `last - j` of row `i` is set if nothing is lost by skipping `second[j]`.
    for token in reversed(first):
        matches = row & masks.get(token, 0)
        row = (row + matches | row - matches) & ones
        rows.append(row)
    rows.reverse()

    pairs = []
    i = j = 0
    stop_i, stop_j = min(reach, len(first)), min(reach, len(second))
    while i < stop_i and j < stop_j:
        if first[i] == second[j]:
            pairs.append((i, j))
            i, j = i + 1, j + 1
        elif first[i] in masks and rows[i] >> last - j & 1:
            j += 1
        else:
            i += 1
    return pairs, (i, j)


def gaps(partners: list[int]) -> Iterator[tuple[int, int]]:
    """Each stretch of unpaired positions, as start and end. The caller may move the last one."""
    end = 0
    while True:
        try:
            start = partners.index(UNPAIRED, end)
        except ValueError:
            return
        end = _end_of_gap(partners, start)
        yield start, end


def _end_of_gap(partners: list[int], at: int) -> int:
    while at < len(partners) and partners[at] == UNPAIRED:
        at += 1
    return at


def slide(
    tokens: Sequence[Hashable], partners: list[int], cost: Callable[[int, int], float]
) -> None:
    """Join the gaps of one side that can be joined, and move each to its cheapest place.

    `cost` takes a gap's start and end. Of equal places the last wins.

    >>> partners = [0, -1, 1, -1, 2]
    >>> slide("abbbc", partners, lambda start, end: 0)
    >>> partners
    [0, 1, -1, -1, 2]
    """
    done = 0
    for start, end in gaps(partners):
        if start < done:
            continue
        size = 0
        while size != end - start:
            size = end - start
            while start and tokens[start - 1] == tokens[end - 1]:
                start, end = _step_back(partners, start, end)
                while start and partners[start - 1] == UNPAIRED:
                    start -= 1
            earliest = start
            while end < len(tokens) and tokens[start] == tokens[end]:
                partners[start], partners[end] = partners[end], UNPAIRED
                start, end = start + 1, _end_of_gap(partners, end)
        done = end
        # A gap can only move through periodic tokens, so a few periods hold every choice.
        choices = range(start, max(earliest, start - 2 * size - 16) - 1, -1)
        best = min([(cost(at, at + size), -at) for at in choices]) if start > earliest else None
        while best is not None and start > -best[1]:
            start, end = _step_back(partners, start, end)


def _step_back(partners: list[int], start: int, end: int) -> tuple[int, int]:
    partners[end - 1], partners[start - 1] = partners[start - 1], UNPAIRED
    return start - 1, end - 1


def inverse_of(partners: Sequence[int], size: int) -> list[int]:
    """The same pairs as seen from the other side, which has `size` positions."""
    inverse = [UNPAIRED] * (size + 1)
    for at, partner in enumerate(partners):
        inverse[partner] = at
    inverse.pop()
    return inverse
