"""Notes a change in FLOPs, or in the memory saved for the backward pass. It is no difference."""

from __future__ import annotations

from collections import Counter

from dotgrad.base.wording import listed
from dotgrad.layers.totals import rows_of
from dotgrad.model.flops import unknown_costs
from dotgrad.model.graph import Graph
from dotgrad.model.measures import MEASURES, Measure
from dotgrad.transforms.diff.side import Side

# Less than this is the noise of a few scalars or indices.
_LEAST_CHANGE = 0.01


def memory_notes(first: Side, second: Side, prefixes: tuple[str, str]) -> list[str]:
    """`prefixes` has the wrapper that each graph has around the other one, if any."""
    before, after = first.origin.file, second.origin.file
    # An op saves more for an input that is measured.
    is_measured_alike = (before.facts.cotangent is None) == (after.facts.cotangent is None)
    notes = _notes(before, after, MEASURES["saved"], prefixes) if is_measured_alike else []
    if flops := _notes(before, after, MEASURES["flops"], prefixes):
        unknown = unknown_costs(after) or unknown_costs(before)
        notes.append(f"{flops[0]}. {unknown}" if unknown else flops[0])
    return notes


def _notes(before: Graph, after: Graph, measure: Measure, prefixes: tuple[str, str]) -> list[str]:
    old, new = (sum(measure.of_graph(graph).values()) for graph in (before, after))
    if not (old and new) or abs(new - old) < _LEAST_CHANGE * old:
        return []
    changes: Counter[str] = Counter()
    for sign, graph, prefix in zip((-1, 1), (before, after), prefixes, strict=True):
        for row in rows_of(graph, measure, "layer"):
            # An edit moves source lines, and a wrapper puts its name before all others.
            where = row.where.partition(" at ")[0]
            changes[where.replace(f"{prefix}.", "", 1) if prefix else where] += sign * round(
                row.value
            )
    direction, text = 1 if new > old else -1, measure.number_text
    causes = [
        f"{where} ({'+' if size > 0 else '−'}{text(abs(size))})"
        for where, size in sorted(changes.items(), key=lambda each: -direction * each[1])
        if size * direction > 0
    ]
    return [f"{measure.noun}: {text(old)} → {text(new)}, in {listed(causes)}"]
