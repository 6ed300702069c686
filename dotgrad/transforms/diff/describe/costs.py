"""Notes on new totals of FLOPs or of memory saved for backward. They do not count as changes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from dotgrad.base.groups import grouped
from dotgrad.base.wording import listed
from dotgrad.model import ops
from dotgrad.model.flops import unknown_costs
from dotgrad.model.measures import MEASURES, Measure
from dotgrad.model.names import sorted_span_name, without_indices
from dotgrad.transforms.diff.match.edits import Edits

# A cost that changes by less than this share differs only by a few scalars or indices.
_LEAST_CHANGE = 0.01


def cost_notes(edits: Edits) -> Iterator[str]:
    before, after = edits.first.file, edits.second.file
    # An op saves more if its input needs a gradient, as it does with `--grads`.
    is_measured_alike = (before.facts.cotangent is None) == (after.facts.cotangent is None)
    if is_measured_alike and (note := _note(edits, MEASURES["saved"])):
        yield note
    if edits.first.calls and (note := _note(edits, MEASURES["flops"])):
        unknown = unknown_costs(after) or unknown_costs(before)
        yield f"{note}. {unknown}" if unknown else note


def _note(edits: Edits, measure: Measure) -> str | None:
    """The two totals if they differ, and the modules that account for most of the difference."""
    sides = first, second = edits.first, edits.second
    values = [dict(measure.of_graph(side.file)) for side in sides]
    old, new = (sum(each.values()) for each in values)
    if not (old and new) or abs(new - old) < _LEAST_CHANGE * old:
        return None
    growth: Counter[str] = Counter()
    for side, of_node in zip(sides, values, strict=True):
        for index, node in enumerate(side.whole.nodes):
            value = round(sum(of_node.pop(each, 0) for each in side.in_file([index])))
            if side is first and (partner := edits.forward[first.host_of(index)]) >= 0:
                node = second.whole.nodes[partner]  # Its module may have a new name.
            growth[node.owner or ops.label(node.op or node.kind)] += (
                value if side is second else -value
            )
    sign, direction = ("+", 1) if new > old else ("−", -1)
    repeats = grouped(filter(growth.get, growth), without_indices).values()
    sizes = Counter(
        {sorted_span_name(x): direction * sum(map(growth.__getitem__, x)) for x in repeats}
    )
    causes = [f"{at} ({sign}{measure.number_text(size)})" for at, size in (+sizes).most_common()]
    totals = f"{measure.noun}: {measure.number_text(old)} → {measure.number_text(new)}"
    return f"{totals}, in {listed(causes)}" if causes else totals
