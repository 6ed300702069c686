"""Small helpers for lists of anything: grouping, common starts and overlaps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, compress, count
from operator import ne
from typing import TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key")


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Unlike for `itertools.groupby`, the items need not be sorted.

    >>> grouped(["conv", "fc", "norm"], len)
    {4: ['conv', 'norm'], 2: ['fc']}
    """
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))


def overlap_counts(spans: Iterable[tuple[int, int]], length: int) -> list[int]:
    """For each position from 0 to `length`, how many of the half-open spans hold it.

    >>> overlap_counts([(0, 2), (1, 3)], 3)
    [1, 2, 1, 0]
    """
    steps = [0] * (length + 1)
    for start, stop in spans:
        steps[start] += 1
        steps[stop] -= 1
    return list(accumulate(steps))
