"""Walks along edges: what a node leads to, and longest paths."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

Vertex = TypeVar("Vertex")


def reached(
    starts: Iterable[Vertex],
    onward: Callable[[Vertex], Iterable[Vertex]],
    admits: Callable[[Vertex], object] = lambda vertex: True,
) -> Iterator[Vertex]:
    """The starts and all that they lead to, nearest first. Vertices must pass `admits`.

    >>> list(reached([3], [[], [0], [1], [0, 2]].__getitem__, lambda node: node != 1))
    [3, 0, 2]
    """
    seen, steps = set(), [starts]
    for step in steps:
        for vertex in step:
            if vertex not in seen and admits(vertex):
                seen.add(vertex)
                yield vertex
                steps.append(onward(vertex))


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
