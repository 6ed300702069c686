"""Longest paths, for a graph's depth, a picture's trunk and ranks, and the gradient plot."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence


def longest_paths(
    order: Iterable[int],
    before: Sequence[Iterable[int]],
    length: Callable[[int], int] = lambda node: 1,
) -> list[int]:
    """For each node, the total `length` of the nodes on the longest path that ends in it.

    `before` holds each node's predecessors. An edge that runs against `order` is ignored.

    >>> longest_paths(range(4), [[], [0], [1], [0, 2]])
    [1, 2, 3, 4]
    """
    lengths = [0] * len(before)
    for node in order:
        lengths[node] = max(map(lengths.__getitem__, before[node]), default=0) + length(node)
    return lengths
