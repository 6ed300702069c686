"""Chooses where the repeats of a repetition begin.

In `… Add Relu Conv Add Relu Conv Add Relu …` three rotations repeat equally well, but only
`Conv Add Relu` is a block to a person. Each of `PREFERENCES` scores a cut between the first two
repeats. Lower is better, and a later one only breaks the ties of those before it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

from dotgrad.base.groups import overlap_counts
from dotgrad.model import ops
from dotgrad.structure.repetitions import Repetition, repetitions
from dotgrad.transforms.collapse.sequence import OpSequence

# A unit may be followed by a norm and an activation before the cut.
_FINISHING_OPS = 2


def best_start(sequence: OpSequence, repetition: Repetition) -> int | None:
    """The start of the first repeat, or None if every rotation would cut a unit or a module."""
    first, stop, period = repetition
    cuts = [
        cut
        for cut in range(first + period, min(first + 2 * period, stop - period + 1))
        if sequence.is_whole(cut - period, cut) or sequence.is_whole(cut, cut + period)
    ]
    rotations = Rotations(sequence, repetition)
    for preference in PREFERENCES:
        if len(cuts) > 1:
            scores = {cut: preference(rotations, cut) for cut in cuts}
            best = min(scores.values())
            cuts = [cut for cut in cuts if scores[cut] == best]
    return cuts[0] - period if cuts else None


class Rotations:
    def __init__(self, sequence: OpSequence, repetition: Repetition) -> None:
        self.sequence, (self.first, self.stop, self.period) = sequence, repetition
        # Where the second repeat ends at the latest.
        self._end = min(self.first + 3 * self.period, self.stop)

    def values_crossing(self, cut: int) -> int:
        """A block passes few values to the next."""
        return self._widths[cut - self.first]

    def splits_off_an_activation(self, cut: int) -> bool:
        """An activation stays with what it follows, and so does a norm after weights."""
        return self.sequence.category(cut) == "activation" or self.sequence.splits_a_layer(cut)

    def repeats_lost(self, cut: int) -> int:
        is_first_lost = not self.sequence.is_whole(cut - self.period, cut)
        return is_first_lost - (self.stop - cut) // self.period

    def leaves_half_a_step(self, cut: int) -> bool:
        """After a loop's last repeat come all of its shared weights again, or none."""
        end = self.stop - (self.stop - cut) % self.period
        used = set(self.sequence.shared_parameters(cut, cut + self.period))
        later = self.sequence.shared_parameters(end, end + self.period)
        return 0 < len(used.intersection(later)) < len(used)

    def ends_before_a_fork(self, cut: int) -> bool:
        """A block ends in the value that the next one's skip connection takes."""
        return self.sequence.ops[cut - 1] not in self.sequence.forks

    def ends_in_a_concat(self, cut: int) -> bool:
        """A concatenation gathers the inputs of the block that follows it."""
        return ops.is_concat(self.sequence.name(cut - 1))

    def last_unit_length(self, cut: int) -> int:
        """A transformer's layer ends with its smaller residual unit, the MLP."""
        length, uncut = 0, self.sequence.uncut
        for inside in range(max(cut - 1 - _FINISHING_OPS, 1), cut):
            first, last = uncut.around(inside)
            while cut - self.period <= first and last <= cut:
                length = max(length, last - first)
                first, last = uncut.holding(first, last)
        return length

    def splits_an_inner_run(self, cut: int) -> bool:
        return any(
            max(cut - start, stop - cut) // period < (stop - start) // period
            for start, stop, period in self._inner_runs
        )

    @cached_property
    def _inner_runs(self) -> set[Repetition]:
        text, longest = self.sequence.text, self.period - 1
        return repetitions(text, self.first, self._end, longest) if longest > 1 else set()

    @cached_property
    def _widths(self) -> list[int]:
        """How many values cross each cut, less those that outlive a period and so cross all."""
        last_use = {}
        for at in range(self.first, self._end):
            for source in self.sequence.sources(at):
                if max(self.first, at - self.period) <= source < at:
                    last_use[source] = at
        spans = ((one + 1 - self.first, at + 1 - self.first) for one, at in last_use.items())
        return overlap_counts(spans, self._end - self.first)


PREFERENCES: tuple[Callable[[Rotations, int], int], ...] = (
    Rotations.values_crossing,
    Rotations.splits_off_an_activation,
    Rotations.repeats_lost,
    Rotations.leaves_half_a_step,
    Rotations.ends_before_a_fork,
    Rotations.ends_in_a_concat,
    Rotations.last_unit_length,
    Rotations.splits_an_inner_run,
)
