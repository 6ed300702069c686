"""The `index` of a recorded call, such as `:, -1` or `:, 1:4, None`, and when two are the same."""

from __future__ import annotations

import re
from itertools import zip_longest
from typing import Literal

from dotgrad.model.node import DATA

Likeness = Literal["same", "resized", "other"]

_PART = re.compile(r"(?:\[.*?\]+|[^,])+")
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_SLICE = re.compile(r"(-?[0-9]{1,18})?:(-?[0-9]{1,18})?(?::([1-9][0-9]{0,17})?)?")
_NEW_AXES = ("None", "True", "False")


def compare_indices(old: str, old_size: str, new: str, new_size: str) -> Likeness:
    """Whether two indices pick the same items. Each comes with the size of its tensor.

    >>> compare_indices(":, -1", "(2, 8)", ":, 7", "(2, 8)")
    'same'
    >>> compare_indices(":, 4:", "(2, 8)", ":, 8:", "(2, 16)")
    'resized'
    >>> compare_indices(":, :-1", "(2, 8)", ":, 1:", "(2, 8)")
    'other'
    """
    if DATA in (old, new):
        return "same"
    pairs = zip_longest(_parts(old, old_size), _parts(new, new_size))
    found = {
        _compare_parts(*(ours or (":", theirs[1])), *(theirs or (":", ours[1])))
        for ours, theirs in pairs
    }
    return "other" if "other" in found else "resized" if "resized" in found else "same"


def explicit_index(index: str, size: str) -> str:
    """The index with the bounds and the step of each slice written out.

    >>> explicit_index(":, :4", "(2, 8)")
    '0:2:1, 0:4:1'
    """
    spans = (
        (part, _range(part, length) if length else None) for part, length in _parts(index, size)
    )
    return ", ".join(part if x is None else f"{x.start}:{x.stop}:{x.step}" for part, x in spans)


def index_parts(index: str) -> list[str]:
    return [part.strip() for part in _PART.findall(index)]


def _parts(index: str, size: str) -> list[tuple[str, int]]:
    """Each part of the index with the length of its axis, or 0 where that is not known."""
    lengths = map(int, _INTEGER.findall(size))
    parts = []
    for part in index_parts(index):
        parts.append((part, 0 if part in _NEW_AXES else next(lengths, 0)))
        if part == "tensor":  # A mask may take several axes.
            lengths = map(int, "")
    return parts


def _compare_parts(old: str, length: int, new: str, new_length: int) -> Likeness:
    if old == new:
        return "same"
    if not (length and new_length):
        return "other"
    ours, theirs = _range(old, length), _range(new, new_length)
    if ours is not None and theirs is not None:
        if ours == theirs and length == new_length:
            return "same"
        is_anchored = len(ours) != len(theirs) and (
            ours.start == theirs.start == 0 or (ours.stop, theirs.stop) == (length, new_length)
        )
        bounds = (ours.start, theirs.start), (ours.stop, theirs.stop)
        follows = all(_follows(*bound, length, new_length) for bound in bounds)
        return "resized" if ours.step == theirs.step and (is_anchored or follows) else "other"
    if _INTEGER.sub("", old) != _INTEGER.sub("", new):
        return "other"
    places = zip(_INTEGER.findall(old), _INTEGER.findall(new), strict=True)
    if all(int(a) % length - length == int(b) % new_length - new_length for a, b in places):
        return "same" if length == new_length else "resized"
    return "other"


def _range(part: str, length: int) -> range | None:
    if (found := _SLICE.fullmatch(part)) is None:
        return None
    start, stop, step = (int(bound) if bound else None for bound in found.groups())
    return range(length)[start:stop:step]


def _follows(old: int, new: int, length: int, new_length: int) -> bool:
    """Whether a bound stayed as far from the start, as far from the end, or at the same share."""
    return old == new or length - old == new_length - new or old * new_length == new * length
