"""Notes a change in the memory that is saved for the backward pass. It is never a difference."""

from __future__ import annotations

from collections import Counter

from dotgrad.base.wording import byte_size, listed
from dotgrad.layers.totals import rows_of
from dotgrad.model.measures import MEASURES
from dotgrad.transforms.diff.side import Side

# Less than this is the noise of a few scalars or indices.
_LEAST_CHANGE = 0.01


def memory_notes(first: Side, second: Side) -> list[str]:
    before, after = first.origin.file, second.origin.file
    if (before.facts.cotangent is None) != (after.facts.cotangent is None):
        return []  # An op saves more for an input that is measured.
    measure = MEASURES["saved"]
    old, new = (sum(measure.values(graph.nodes)) for graph in (before, after))
    if not (old and new) or abs(new - old) < _LEAST_CHANGE * old:
        return []
    changes: Counter[str] = Counter()
    for sign, graph in ((-1, before), (1, after)):
        for row in rows_of(graph, measure, "layer"):
            # An edit moves source lines.
            changes[row.where.partition(" at ")[0]] += sign * round(row.value)
    direction = 1 if new > old else -1
    causes = [
        f"{where} ({'+' if size > 0 else '−'}{byte_size(abs(size))})"
        for where, size in sorted(changes.items(), key=lambda each: -direction * each[1])
        if size * direction > 0
    ]
    return [f"saved memory: {byte_size(old)} → {byte_size(new)}, in {listed(causes)}"]
