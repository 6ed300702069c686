"""Compares the names that two graphs give to one tensor."""

from __future__ import annotations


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
