"""Stretches that a person would call a block, whether or not they repeat."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from dotgrad.model import ops
from dotgrad.structure.nesting import Interval
from dotgrad.transforms.collapse.folding import Folding
from dotgrad.transforms.collapse.sequence import OpSequence

_LONGEST_BRANCH = 16


def known_bodies(folding: Folding) -> Iterator[Interval]:
    """Lone uses of a body that runs elsewhere."""
    bodies = {pattern.tokens for pattern in folding.models}
    lengths: dict[str, set[int]] = {}
    for body in bodies:
        lengths.setdefault(body[:2], set()).add(len(body))
    text = folding.sequence.text
    for start in folding.in_view() + [run.start for run in folding.runs]:
        for length in lengths.get(text[start : start + 2], ()):
            if text[start : start + length] in bodies and start + length <= len(text):
                yield start, start + length


def units(folding: Folding) -> Iterator[Interval]:
    """From a fork to its join, with and without the activation or norm after it."""
    sequence = folding.sequence
    available = [unit for unit in sequence.units if folding.is_available(*unit)]
    for start, stop in [*available, *_branches(folding)]:
        yield start, stop
        for end in range(stop, stop + 2):
            if not _finishes(sequence, end):
                break
            yield start, end + 1


def modules(folding: Folding) -> Iterator[Interval]:
    """Those that the names of parameters outline."""
    sequence = folding.sequence
    for start, stop in folding.modules.extents.values():
        if folding.is_available(start, stop):
            used = {source for at in range(start, stop) for source in sequence.sources(at)}
            if used.issuperset(range(start, stop - 1)):
                yield start, stop + _finishes(sequence, stop)


def gaps(folding: Folding) -> Iterator[Interval]:
    """What stands between two blocks, such as the step from one stage to the next."""
    return ((one.stop, other.start) for one, other in pairwise(folding.top_level()))


def layers(folding: Folding) -> Iterator[Interval]:
    """A layer of several ops, or one with weights together with its norm and activation."""
    sequence = folding.sequence
    for at in folding.in_view():
        op = sequence.ops[at]
        start, layer = at, sequence.layers.layer(op)
        if op != layer.ops[-1]:
            continue
        if sequence.level == "op":
            start = at + 1 - len(layer.ops)
            if sorted(sequence.ops[start : at + 1]) != sorted(layer.ops):
                continue
            yield start, at + 1
        if sequence.layers.category(layer) == "linear":
            stop = at + 1
            while stop < at + 3 and _finishes(sequence, stop):
                stop += 1
            yield start, stop


def _branches(folding: Folding) -> Iterator[Interval]:
    """Short units whose fork has other users too, such as a norm beside a skip connection."""
    sequence = folding.sequence
    for join in folding.in_view():
        needed = set(sequence.sources(join))
        start = join
        while len(needed) > 1 and start - 1 in needed and join - start < _LONGEST_BRANCH:
            start -= 1
            needed.remove(start)
            needed.update(sequence.sources(start))
        if len(needed) == 1 and start < join:
            yield start, join + 1


def _finishes(sequence: OpSequence, at: int) -> bool:
    """Whether the op at `at` is an activation, norm or learned scale of what comes before."""
    if not sequence.follows(at):
        return False
    is_scale = (
        ops.label(sequence.name(at)) == "Mul" and len(sequence.graph.inputs[sequence.ops[at]]) == 2
    )
    return is_scale or sequence.category(at) in ("activation", "norm")
