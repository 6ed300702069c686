"""Stretches that a person would call a block, whether or not they repeat."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from dotgrad import ops
from dotgrad.structure.folding import Folding
from dotgrad.structure.nesting import Interval
from dotgrad.structure.strip import Strip

_LONGEST_BRANCH = 16


def known_bodies(folding: Folding) -> Iterator[Interval]:
    """Lone uses of a body that runs elsewhere."""
    bodies = {pattern.tokens for pattern in folding.models}
    lengths: dict[str, set[int]] = {}
    for body in bodies:
        lengths.setdefault(body[:2], set()).add(len(body))
    text = folding.strip.text
    for start in folding.in_view() + [run.start for run in folding.runs]:
        for length in lengths.get(text[start : start + 2], ()):
            if text[start : start + length] in bodies and start + length <= len(text):
                yield start, start + length


def units(folding: Folding) -> Iterator[Interval]:
    """From a fork to its join, with and without the activation or norm after it."""
    strip = folding.strip
    available = [unit for unit in strip.units if folding.is_available(*unit)]
    for start, stop in [*available, *_branches(folding)]:
        yield start, stop
        for end in range(stop, stop + 2):
            if not _finishes(strip, end):
                break
            yield start, end + 1


def modules(folding: Folding) -> Iterator[Interval]:
    """Recorded module calls, and the modules that parameter names outline."""
    strip = folding.strip
    yield from (interval for _, interval in folding.modules.calls(folding.in_view()))
    for start, stop in folding.modules.extents:
        ends = strip.category(start), strip.category(stop - 1)
        if "shape" in ends or not folding.is_available(start, stop):
            continue
        used = {source for at in range(start, stop) for source in strip.sources(at)}
        if used.issuperset(range(start, stop - 1)):
            while strip.follows(start) and strip.category(start - 1) == "shape":
                start -= 1
            yield start, stop + _finishes(strip, stop)


def gaps(folding: Folding) -> Iterator[Interval]:
    """What stands between two blocks, such as the step from one stage to the next."""
    return ((one.stop, other.start) for one, other in pairwise(folding.top_level()))


def layers(folding: Folding) -> Iterator[Interval]:
    """A weighted op with the reshaping around it, or with its norm and activation."""
    strip = folding.strip
    for at in folding.in_view():
        if strip.category(at) != "linear":
            continue
        start, stop = at, at + 1
        while start and _prepares_leaf(strip, start - 1) and start - 1 in strip.sources(at):
            start -= 1
        if start and _is_view(strip, start - 1) and strip.follows(stop) and _is_view(strip, stop):
            yield start - 1, stop + 1
        while stop < at + 3 and _finishes(strip, stop):
            stop += 1
        yield start, stop


def _branches(folding: Folding) -> Iterator[Interval]:
    """Short units whose fork has other users too, such as a norm beside a skip connection."""
    strip = folding.strip
    for join in folding.in_view():
        needed = set(strip.sources(join))
        start = join
        while len(needed) > 1 and start - 1 in needed and join - start < _LONGEST_BRANCH:
            start -= 1
            needed.remove(start)
            needed.update(strip.sources(start))
        if len(needed) == 1 and start < join:
            yield start, join + 1


def _finishes(strip: Strip, at: int) -> bool:
    """Whether the op at `at` is an activation, norm or learned scale of what comes before."""
    if not strip.follows(at):
        return False
    is_scale = ops.label(strip.name(at)) == "Mul" and len(strip.graph.inputs[strip.ops[at]]) == 2
    return is_scale or strip.category(at) in ("activation", "norm")


def _prepares_leaf(strip: Strip, at: int) -> bool:
    return strip.category(at) == "shape" and not strip.sources(at)


def _is_view(strip: Strip, at: int) -> bool:
    return ops.label(strip.name(at)) in ("View", "Reshape")
