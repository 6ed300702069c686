"""Finds the stretches of a string in which a word repeats back to back.

>>> sorted(repetitions("xabcabcaby", 0, 10))
[Repetition(start=1, stop=9, period=3)]

A repetition with period p holds an aligned probe of length p/4 or more whose next copy lies p
further on. So one `str.find` for each probe, at each scale, finds them all: 2n calls in total.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

# A probe that is itself periodic occurs everywhere, so only its first copies are tried.
_COPIES_TRIED = 4
_LONG = 8


class Repetition(NamedTuple):
    start: int
    stop: int
    period: int

    @property
    def is_long(self) -> bool:
        """If so, `repetitions` did not search the middle of it for shorter periods."""
        return self.stop - self.start >= _LONG * self.period


def repetitions(text: str, start: int, stop: int, longest: int | None = None) -> set[Repetition]:
    """The maximal repetitions in `text[start:stop]`, with periods up to `longest`."""
    window = text[start:stop]
    longest = min(len(window) // 2, longest or len(window))
    found: set[Repetition] = set()
    settled = bytearray(len(window))
    probe = 1 << max(((longest + 1) // 2).bit_length() - 1, 0)
    while probe:
        for repetition in _at_scale(window, probe, longest, settled):
            found.add(repetition)
            if repetition.is_long:
                first, last, period = repetition
                settled[first + period : last - period] = b"\1" * (last - first - 2 * period)
        probe //= 2
    return {Repetition(first + start, last + start, period) for first, last, period in found}


def _at_scale(text: str, probe: int, longest: int, settled: bytearray) -> Iterator[Repetition]:
    nearest, farthest = 2 * probe - 1, min(4 * probe - 2, longest)
    known_until: dict[int, int] = {}
    at = 0
    while at + nearest + probe <= len(text):
        if settled[at] and (free := settled.find(0, at)) >= at + probe:
            at = free - free % probe
            continue
        word, copy = text[at : at + probe], at + nearest - 1
        for _ in range(_COPIES_TRIED):
            copy = text.find(word, copy + 1, at + farthest + probe)
            if copy < 0:
                break
            gap = copy - at
            if known_until.get(gap, 0) > at:
                continue
            first = at - _agreement(text, at, copy, -1)
            known_until[gap] = at + _agreement(text, at, copy, 1)
            if known_until[gap] - first >= gap:
                body = text[first : first + gap]
                yield Repetition(first, known_until[gap] + gap, (body + body).find(body, 1))
        at += probe


def _agreement(text: str, left: int, right: int, direction: int) -> int:
    """For how many characters the text reads the same from two places, forward or backward."""
    room = len(text) - right if direction > 0 else left
    length, step = 0, 1
    while step:
        near = length if direction > 0 else -length - step
        if length + step <= room and text.startswith(
            text[left + near : left + near + step], right + near
        ):
            length += step
            step *= 2
        else:
            step //= 2
    return length
