"""Chooses where the repeats of a repetition begin.

In `… Add Relu Conv Add Relu Conv Add Relu …` three rotations repeat equally well, but only
`Conv Add Relu` is a block to a person.
"""

from __future__ import annotations

from collections.abc import Container
from itertools import accumulate

from dotgrad import ops
from dotgrad.structure.repetitions import Repetition, repetitions
from dotgrad.transforms.collapse.sequence import OpSequence
from dotgrad.transforms.collapse.spans import ModuleSpans


def best_start(
    sequence: OpSequence, modules: ModuleSpans, repetition: Repetition, known_bodies: Container[str]
) -> int | None:
    """The start of the first repeat, or None if every rotation would cut a unit or a module."""
    first, stop, period = repetition
    starts = [
        start
        for start in range(first, min(first + period, stop - 2 * period + 1))
        if modules.is_whole(start, start + period)
        or modules.is_whole(start + period, start + 2 * period)
    ]
    if len(starts) < 2:
        return starts[0] if starts else None

    widths = _cut_widths(sequence, first, starts[-1] + 2 * period, period)
    # Each test looks at the cut between the first two repeats. Lower is better.
    preferences = (
        lambda cut: widths[cut - first],
        lambda cut: sequence.category(cut) == "activation" or sequence.splits_a_layer(cut),
        lambda cut: sequence.text[cut - period : cut] not in known_bodies,
        lambda cut: (not modules.is_whole(cut - period, cut)) - (stop - cut) // period,
        lambda cut: [
            sequence.first_uses[leaf] for leaf in sequence.shared_parameters(cut, cut + period)
        ],
        lambda cut: sequence.ops[cut - 1] not in sequence.forks,
        lambda cut: ops.is_concat(sequence.name(cut - 1)),
        lambda cut: _splits_a_reshape(sequence, cut),
        lambda cut: _last_unit_length(sequence, cut, period),
    )
    cuts = [start + period for start in starts]
    for preference in preferences:
        scores = list(map(preference, cuts))
        best = min(scores)
        cuts = [cut for cut, score in zip(cuts, scores, strict=True) if score == best]
        if len(cuts) == 1:
            return cuts[0] - period
    inner = (
        repetitions(sequence.text, first, cuts[-1] + period, period - 1) if period > 2 else set()
    )
    return min(cuts, key=lambda cut: any(_splits(each, cut) for each in inner)) - period


def _cut_widths(sequence: OpSequence, start: int, stop: int, period: int) -> list[int]:
    """How many values cross each cut. One that outlives a period crosses them all alike."""
    last_use = {}
    for at in range(start, stop):
        for source in sequence.sources(at):
            if max(start, at - period) <= source < at:
                last_use[source] = at
    steps = [0] * (stop - start + 1)
    for source, at in last_use.items():
        steps[source + 1 - start] += 1
        steps[at + 1 - start] -= 1
    return list(accumulate(steps))


def _splits_a_reshape(sequence: OpSequence, cut: int) -> bool:
    """Reshapes in a row belong together, but one that splits a value starts something new."""
    both = sequence.category(cut - 1) == sequence.category(cut) == "shape"
    return both and sequence.follows(cut) and sequence.ops[cut] not in sequence.forks


def _last_unit_length(sequence: OpSequence, cut: int, period: int) -> int:
    """The length of the unit before a cut. A layer ends with its smallest: the MLP."""
    length = 0
    for inside in range(max(cut - 3, 1), cut):
        first, last = sequence.uncut.around(inside)
        while cut - period <= first and last <= cut:
            length = max(length, last - first)
            first, last = sequence.uncut.holding(first, last)
    return length


def _splits(inner: Repetition, cut: int) -> bool:
    """Whether a cut leaves neither side with all the repeats of an inner run."""
    start, stop, period = inner
    return max(cut - start, stop - cut) // period < (stop - start) // period
