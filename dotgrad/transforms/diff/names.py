"""Dotted module paths: what they share, and how to name many of them at once."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from dotgrad.model.names import common_modules
from dotgrad.wording import listed

_DIGITS = re.compile(r"([0-9]{1,9})")
_INDEX = re.compile(r"(?<![^.])[0-9]+(?![^.])")


@lru_cache(maxsize=65536)
def without_digits(name: str) -> str:
    """
    >>> without_digits("layer3.1.bn2")
    'layer#.#.bn#'
    """
    return _DIGITS.sub("#", name)


@lru_cache(maxsize=65536)
def without_indices(name: str | None) -> str:
    """The name less the positions in a `Sequential` or a `ModuleList`.

    >>> without_indices("layer3.1.bn2")
    'layer3.#.bn2'
    """
    return _INDEX.sub("#", name or "")


def numbers_in(name: str) -> tuple[int, ...]:
    return tuple(map(int, _DIGITS.findall(name)))


def common_module(modules: Iterable[str]) -> str:
    """
    >>> common_module(["layer3.1.bn2", "layer3.10.bn2"])
    'layer3'
    """
    return "".join(common_modules(set(modules))[-1:])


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


def summarised(names: Iterable[str]) -> str:
    """A short list that stands for all the names.

    >>> summarised(["h.0.mlp", "h.1.mlp", "h.2.mlp", "h.7.mlp", "head"])
    'h.{0–2,7}.mlp and head'
    >>> summarised(["layer1.0", "layer1.1", "layer2.0", "layer2.1"])
    'layer1–2.0–1'
    """
    families: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        families.setdefault(without_digits(name), []).append(name)
    siblings: dict[str, list[str]] = {}
    for members in families.values():
        for pattern in _patterns(members):
            parent, _, last = pattern.rpartition(".")
            if parent and "{" not in last:
                siblings.setdefault(f"{parent}.", []).append(last)
            else:
                siblings[pattern] = [""]
    return listed([parent + _choice(lasts) for parent, lasts in siblings.items()])


def _choice(texts: list[str]) -> str:
    if len(texts) > 6:
        texts = [*texts[:4], "…", texts[-1]]
    return texts[0] if len(texts) == 1 else "{" + ",".join(texts) + "}"


def _patterns(names: Sequence[str]) -> list[str]:
    """Names that differ only in their numbers, as one pattern if that says the same."""
    if len(names) == 1:
        return list(names)
    pieces = _DIGITS.split(names[0])
    rows = {numbers_in(name) for name in names}
    if len(rows) < len(names) or any(len(row) != len(pieces) // 2 for row in rows):
        return list(names)
    columns = [sorted(set(column)) for column in zip(*rows, strict=True)]
    combinations = 1
    for column in columns:
        combinations *= len(column)
    if combinations == len(rows):
        pieces[1::2] = map(_ranges, columns)
        return ["".join(pieces)]
    varying = next(at for at, column in enumerate(columns) if len(column) > 1)
    parts: dict[int, list[str]] = {}
    for name in names:
        parts.setdefault(numbers_in(name)[varying], []).append(name)
    return [text for members in parts.values() for text in _patterns(members)]


def _ranges(numbers: list[int]) -> str:
    spans: list[list[int]] = []
    for number in numbers:
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return _choice([str(low) if low == high else f"{low}–{high}" for low, high in spans])
