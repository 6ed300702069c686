"""Compares the names that two graphs give to one tensor."""

from __future__ import annotations

import re
from functools import lru_cache

_INDEX = re.compile(r"(?<![^.])[0-9]+(?![^.])")


@lru_cache(maxsize=65536)
def without_indices(name: str | None) -> str:
    """The name less the positions in a `Sequential` or a `ModuleList`.

    >>> without_indices("layer3.1.bn2")
    'layer3.#.bn2'
    """
    return _INDEX.sub("#", name or "")


def changed_part(old: str, new: str) -> tuple[str, str]:
    """
    >>> changed_part("net.attn.q.weight", "net.attention.q.weight")
    ('attn', 'attention')
    """
    was, now = old.split("."), new.split(".")
    for end in (0, -1):
        while was and now and was[end] == now[end]:
            del was[end], now[end]
    return ".".join(was), ".".join(now)
