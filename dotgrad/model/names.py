"""Dotted module paths, and short names for several of them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import accumulate

from dotgrad import limits

# Classes that say nothing about what a module does.
CONTAINERS = ("Sequential", "ModuleList", "ModuleDict")

_ORDINARY_DEPTH = 16
_NUMBER = re.compile(r"(\d+)")


def lineage(path: str) -> list[str]:
    """
    >>> lineage("layer1.0.conv")
    ['layer1', 'layer1.0', 'layer1.0.conv']
    """
    parts = path.split(".") if path else []
    if len(parts) > _ORDINARY_DEPTH:
        limits.NESTING.enforce(len(parts))
    return list(accumulate(parts, "{}.{}".format))


def common_modules(paths: Iterable[str]) -> list[str]:
    """The modules that hold all of `paths`, outermost first."""
    levels = zip(*map(lineage, paths), strict=False)
    return [level[0] for level in levels if len(set(level)) == 1]


def span_name(names: Sequence[str]) -> str:
    """One name for a series of them.

    >>> span_name(["layer3.1", "layer3.2", "layer3.3"]), span_name(["up1.conv", "up2.conv"])
    ('layer3.1–3', 'up1–2.conv')
    >>> span_name(["attn.q", "attn.k", "attn.v"]), span_name(["a.0–1", "a.2–3"])
    ('attn.{q, k, v}', 'a.0–3')
    """
    names = list(dict.fromkeys(names))
    if len(names) == 1:
        return names[0]
    first, last = re.sub(r"–\d+", "", names[0]), re.sub(r"\d+–", "", names[-1])
    head, tail = _NUMBER.split(first), _NUMBER.split(last)
    if len({_NUMBER.sub("0", re.sub(r"–\d+", "", name)) for name in names}) == 1:
        pairs = list(zip(head, tail, strict=True))
        if len({pair for pair in pairs if pair[0] != pair[1]}) == 1 and _is_monotonic(names):
            return "".join(low if low == high else f"{low}–{high}" for low, high in pairs)
    if any(mark in name for name in names for mark in "…,") or len(names) > 3:
        first, last = re.split(" … |, ", first)[0], re.sub(r"(?<=\{).*, |.* … ", "", last)
        return f"{first} … {last.rpartition(', ')[2]}".replace("{", "").replace("}", "")
    parent = "".join(f"{module}." for module in common_modules(names)[-1:] if module not in names)
    ends = ", ".join(name.removeprefix(parent) for name in names)
    return f"{parent}{{{ends}}}" if parent else ends


def _is_monotonic(names: Sequence[str]) -> bool:
    """A range would hide that `a.2` ran before `a.1`."""
    numbers = [[(len(digits), digits) for digits in _NUMBER.findall(name)] for name in names]
    return numbers in (sorted(numbers), sorted(numbers, reverse=True))


def letters(number: int) -> str:
    """The name of a template.

    >>> letters(0), letters(25), letters(26)
    ('A', 'Z', 'AA')
    """
    name = ""
    while number >= 0:
        number, digit = divmod(number, 26)
        name = chr(ord("A") + digit) + name
        number -= 1
    return name
