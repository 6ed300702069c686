"""Disjoint sets (union-find) over anything hashable."""

from __future__ import annotations

from collections.abc import Hashable, Iterable


class DisjointSets:
    """Everything starts in a group of its own.

    >>> groups = DisjointSets()
    >>> groups.join("a", ["b", "c"])
    >>> groups.find("b") == groups.find("c") != groups.find("d")
    True
    """

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def find(self, member: Hashable) -> Hashable:
        """The member that stands for the whole group."""
        parents = self._parents
        while (parent := parents.get(member, member)) != member:
            grandparent = parents[member] = parents.get(parent, parent)
            member = grandparent
        return member

    def join(self, member: Hashable, others: Iterable[Hashable]) -> None:
        for other in others:
            self._parents[self.find(other)] = self.find(member)
