"""Dotted module paths, and short names for several of them."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import TypeVar

from dotgrad.base import limits
from dotgrad.base.groups import common_prefix_length, grouped
from dotgrad.base.wording import listed

Member = TypeVar("Member")

# Classes that say nothing about what a module does.
CONTAINERS = ("Sequential", "ModuleList", "ModuleDict", "ParameterList", "ParameterDict")

# Where the wrappers of torch.compile, activation checkpoints, FSDP and Lightning keep their module.
WRAPPER_ATTRIBUTES = frozenset(
    {
        "_orig_mod",
        "_checkpoint_wrapped_module",
        "_fsdp_wrapped_module",
        "_forward_module",
        "_original_module",
    }
)

_ORDINARY_DEPTH = 16
_MOST_CHOICES = 6
_LONGEST_PATH = 32
_INDEX = re.compile(r"(?<![^.])[0-9]+(?![^.])")
_NUMBER = re.compile(r"([0-9]{1,9})")


def lineage(path: str) -> list[str]:
    """The module and those around it, outermost first.

    >>> lineage("layer1.0.conv")
    ['layer1', 'layer1.0', 'layer1.0.conv']
    """
    if path.count(".") >= _ORDINARY_DEPTH:
        limits.NESTING.enforce(path.count(".") + 1)
        return list(accumulate(path.split("."), "{}.{}".format))
    return [*_holders(path.rpartition(".")[0]), path] if path else []


@lru_cache(maxsize=1024)
def _holders(path: str) -> list[str]:
    """Cached, since the modules of one parent share this part."""
    return lineage(path)


def by_module(members: Iterable[tuple[Member, str | None]]) -> dict[str, list[Member]]:
    """For each module, the members whose path is inside it. "" is the model, and has them all.

    >>> by_module([(1, "a.b"), (2, "a"), (3, None)])
    {'': [1, 2, 3], 'a': [1, 2], 'a.b': [1]}
    """
    found: dict[str, list[Member]] = {}
    for member, path in members:
        for module in ("", *lineage(path or "")):
            found.setdefault(module, []).append(member)
    return found


def count_by_module(paths: Iterable[str | None]) -> Counter[str]:
    """For each module, how many of the paths are inside it."""
    counts: Counter[str] = Counter()
    for path, count in Counter(paths).items():
        for module in lineage(path or ""):
            counts[module] += count
    return counts


def common_modules(paths: Iterable[str]) -> list[str]:
    """The modules that hold all of `paths`, outermost first."""
    levels = zip(*map(lineage, paths), strict=False)
    return [level[0] for level in levels if len(set(level)) == 1]


def common_module(paths: Iterable[str]) -> str:
    """The innermost module that holds all of `paths`; "" is the model itself.

    >>> common_module(["layer3.1.bn2", "layer3.10.bn2"])
    'layer3'
    """
    return "".join(common_modules(set(paths))[-1:])


def common_depth(path: str | None, other: str | None) -> int:
    """How many modules hold both paths."""
    return common_prefix_length(lineage(path or ""), lineage(other or ""))


def is_list_item(path: str) -> bool:
    """Whether a module is an item of a `Sequential` or a `ModuleList`, such as `layers.3`."""
    return path.rpartition(".")[2].isdigit()


@lru_cache(maxsize=65536)
def without_digits(name: str) -> str:
    """A key that is the same for the repeats of a module.

    >>> without_digits("layer3.1.bn2")
    'layer#.#.bn#'
    """
    return _NUMBER.sub("#", name)


@lru_cache(maxsize=65536)
def without_indices(name: str | None) -> str:
    """The name without the positions in a `Sequential` or a `ModuleList`.

    >>> without_indices("layer3.1.bn2")
    'layer3.#.bn2'
    """
    return _INDEX.sub("#", name or "")


def numbers_in(name: str) -> tuple[int, ...]:
    return tuple(map(int, _NUMBER.findall(name)))


def relative(name: str | None, within: str | None) -> str | None:
    """`name` without the modules that the surrounding frame has named already.

    >>> relative("layer1.0.conv", "layer1.0"), relative("net.layer1.0", "net.layer1")
    ('conv', 'layer1.0')
    """
    if name is None or not within or name == within:
        return None if name == within else name
    for outer in reversed(lineage(within)):
        rest = name.removeprefix(f"{outer}.")
        if rest != name and not rest[:1].isdigit():
            return rest
    return name


def short_path(path: str) -> str:
    """A long path without its middle modules.

    >>> short_path("encoder.block.0.layer.0.SelfAttention.relative_attention_bias")
    'encoder…relative_attention_bias'
    """
    first, *rest = path.split(".")
    if len(path) <= _LONGEST_PATH or len(rest) < 2:
        return path
    kept = rest.pop()
    while len(first) + len(kept) + len(rest[-1]) + 2 <= _LONGEST_PATH:
        kept = f"{rest.pop()}.{kept}"
    return f"{first}…{kept}"


def span_name(names: Iterable[str]) -> str:
    """A short name for just these names. A range leaves no number out and keeps their order.

    >>> span_name(["h.0.mlp", "h.1.mlp", "h.2.mlp", "h.7.mlp", "head"])
    'h.{0–2,7}.mlp and head'
    >>> span_name(["layer1.0", "layer1.1", "layer2.0", "layer2.1"]), span_name(["up3", "up2"])
    ('layer1–2.0–1', 'up3–2')
    >>> span_name(["attn.q", "attn.k", "attn.v"])
    'attn.{q,k,v}'
    """
    siblings: dict[str, list[str]] = {}
    for members in grouped(dict.fromkeys(names), without_digits).values():
        for pattern in _patterns(members):
            parent, _, last = pattern.rpartition(".")
            if parent and "{" not in last:
                siblings.setdefault(f"{parent}.", []).append(last)
            else:
                siblings[pattern] = [""]
    return listed([parent + _choice(lasts) for parent, lasts in siblings.items()])


def sorted_span_name(names: Iterable[str]) -> str:
    """`span_name` for names whose order means nothing.

    >>> sorted_span_name(["h.2", "h.0", "head", "h.1"])
    'h.0–2 and head'
    """
    return span_name(name for series in numbered_series(names) for name in series)


def numbered_series(names: Iterable[str]) -> list[list[str]]:
    """The names that differ only in their numbers, together and sorted by those."""
    series = grouped(dict.fromkeys(names), without_digits)
    return [sorted(members, key=numbers_in) for members in series.values()]


def ranges(numbers: Iterable[str]) -> list[str]:
    """Consecutive numbers as ranges.

    >>> ranges(["0", "1", "2", "7", "5", "4"])
    ['0–2', '7', '5–4']
    """
    spans: list[list[str]] = []
    for number in numbers:
        if spans and abs(int(number) - int(spans[-1][-1])) == 1:
            spans[-1].append(number)
        else:
            spans.append([number])
    return [span[0] if len(span) == 1 else f"{span[0]}–{span[-1]}" for span in spans]


def _patterns(names: Sequence[str]) -> list[str]:
    """Names that differ only in their numbers, as one pattern if it matches no other name."""
    pieces = _NUMBER.split(names[0])
    rows = [_NUMBER.findall(name) for name in names]
    if len(names) == 1 or any(len(row) != len(pieces) // 2 for row in rows):
        return list(names)
    columns = [list(dict.fromkeys(column)) for column in zip(*rows, strict=True)]
    if math.prod(map(len, columns)) == len(names):
        pieces[1::2] = [_choice(ranges(column)) for column in columns]
        return ["".join(pieces)]
    varying = next((at for at, column in enumerate(columns) if len(column) > 1), None)
    if varying is None:
        return list(names)
    parts = grouped(names, lambda name: _NUMBER.findall(name)[varying])
    return [text for members in parts.values() for text in _patterns(members)]


def _choice(texts: list[str]) -> str:
    if len(texts) > _MOST_CHOICES:
        texts = [*texts[: _MOST_CHOICES - 2], "…", texts[-1]]
    return texts[0] if len(texts) == 1 else "{" + ",".join(texts) + "}"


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
