"""Groups items by a key. Unlike `itertools.groupby`, they need not be sorted."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key")


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """
    >>> grouped(["conv", "fc", "norm"], len)
    {4: ['conv', 'norm'], 2: ['fc']}
    """
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
