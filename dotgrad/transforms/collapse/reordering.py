"""Corrects the order of ops where the wiring alone would pull the steps of a loop apart."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

_LEAST_STEPS = 3


def by_step(
    line: list[int], inputs: Sequence[Sequence[int]], weights: Mapping[int, int]
) -> list[int]:
    """`line` with stacked recurrent cells in the order of time, not one cell after the other.

    `weights` has a shared parameter for each op that uses any. Its nth use is in step n.
    """
    uses: Counter[int] = Counter()
    steps: dict[int, int] = {}
    for op in filter(weights.__contains__, line):
        steps[op] = uses[weights[op]]
        uses[weights[op]] += 1
    if max(uses.values(), default=0) < _LEAST_STEPS or sorted(steps.values()) == list(
        steps.values()
    ):
        return line
    for op in line:
        if known := [steps[each] for each in (op, *inputs[op]) if each in steps]:
            steps[op] = max(known)
    # What no cell feeds, such as one step's slice of the input, goes with its first user.
    early = {op: len(line) for op in line if op not in steps}
    for op in reversed(line):
        step = steps.setdefault(op, early.get(op, 0))
        for source in inputs[op]:
            if source in early:
                early[source] = min(early[source], step)
    return sorted(line, key=steps.__getitem__)
