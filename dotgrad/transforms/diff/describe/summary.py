"""What is said about a comparison as a whole."""

from __future__ import annotations

from collections.abc import Iterable

from dotgrad.base.wording import counted, rounded
from dotgrad.model.diff import Difference
from dotgrad.model.flow import has_forward_flow
from dotgrad.model.names import sorted_span_name
from dotgrad.transforms.diff.match.edits import Edits
from dotgrad.transforms.diff.side import Side

# Graphs have little in common if a share of their ops below this is untouched, and it would
# take more sentences than this to list the rest.
_COMMON_SHARE = 0.45
_MANY_CHANGES = 6
_TOO_MANY_REGIONS = 2000


def unrelated(edits: Edits, changes: int = 0) -> list[Difference]:
    """One sentence in place of all `changes`, if the graphs have little in common."""
    first, second = edits.first, edits.second
    total = len(first.ops) + len(second.ops)
    touched = {*edits.removed, *[a for a, _ in (*edits.replaced, *edits.rewired)]}
    common = len(first.ops) - sum(map(first.is_op, touched))
    smaller = min(len(first.ops), len(second.ops))
    matched = len(first.ops) - sum(map(first.is_op, edits.removed))
    scattered = changes > _MANY_CHANGES or len(edits.regions) > _TOO_MANY_REGIONS
    few = 2 * common < _COMMON_SHARE * total
    if not (few and scattered) and not (smaller > 8 and few and matched < smaller / 2):
        return []
    text = (
        f"the graphs have little in common: {counted(common, 'op')} of "
        f"{len(first.ops):,} and {len(second.ops):,} match"
    )
    before = (*edits.removed, *[a for a, _ in edits.replaced])
    after = (*edits.added, *[b for _, b in edits.replaced])
    return [Difference("unrelated", "the whole graph", text, before, after)]


def summary(edits: Edits, changes: int, gone: Iterable[int], come: Iterable[int]) -> str:
    """Ops are those of autograd, so the counts are the same whatever else the files hold."""
    first, second = edits.first, edits.second
    removed, added = _ops(first, gone), _ops(second, come)
    old_ops, new_ops = (side.file.kind_counts()["op"] for side in (first, second))
    parts = [counted(new_ops, "op")]
    if old_ops != new_ops:
        parts[0] = f"{old_ops:,} → {parts[0]}"
    if added or removed:
        parts[0] += f" ({added:,} added, {removed:,} removed)"
    old, new = _trained(first), _trained(second)
    if old != new:
        change = f"{'+' if new > old else '−'}{rounded(abs(new - old))}"
        parts.append(f"{rounded(old)} → {rounded(new)} trained parameters ({change})")
    elif new:
        parts.append(f"{rounded(new)} trained parameters")
    old_note, new_note = (side.file.facts.stand_in_note() for side in (first, second))
    if old_note == new_note:
        parts += [new_note] * bool(new_note)
    else:
        parts += [f"before {old_note}"] * bool(old_note) + [f"after {new_note}"] * bool(new_note)
    return f"{counted(changes, 'change') if changes else 'no differences'}: {', '.join(parts)}"


def _ops(side: Side, nodes: Iterable[int]) -> int:
    return sum(side.file.nodes[node].kind == "op" for node in nodes)


def _trained(side: Side) -> int:
    trained = (node for node in side.tensors if side.nodes[node].status in (None, "hidden"))
    return side.graph.parameter_count(trained)


def notes(edits: Edits, strict: bool, changes: int) -> list[str]:
    found = []
    if edits.respelled and not strict:
        amount = counted(len(edits.respelled), "op is", "ops are")
        found.append(f"{amount} spelled differently, to the same effect; --strict lists them")
    if calls := sorted(edits.second.fused_calls):
        modules = sorted_span_name(edits.second.nodes[call].module or "the model" for call in calls)
        found.append(
            f"the devices run {modules} differently: compared by weights and neighbours only"
        )
    first, second = edits.first, edits.second
    is_stated = first.is_export and second.is_export
    if first.is_computation and not is_stated and not changes and edits.outputs_reordered:
        found.append("the files list their outputs in another order, which may mean nothing")
    unseen = sum(
        side.file.nodes[x].kind == "forward" for side in (first, second) for x in side.unseen
    )
    if unseen and first.has_flow:
        amount = counted(unseen, "op needs", "ops need")
        found.append(f"{amount} a gradient in only one graph: compared by activations and scalars")
    elif (
        first.is_export
        and second.is_export
        and has_forward_flow(first.file) != has_forward_flow(second.file)
    ):
        found.append("only one file records masks, constants and frozen layers; export both anew")
    if edits.renumbered:
        a, b = edits.renumbered[0]
        example = f"{edits.first.nodes[a].name} → {edits.second.nodes[b].name}"
        amount = counted(len(edits.renumbered), "parameter tensor is", "parameter tensors are")
        found.append(f"{amount} renumbered, which is no change ({example})")
    if changes and not edits.matching.minimal:
        found.append(
            "the search ran out of its budget: this diff is valid, but may not be minimal, "
            "and the graphs may even be equal"
        )
    for name, side in (("before", edits.first), ("after", edits.second)):
        found += [f"{name}: {caveat}" for caveat in side.graph.caveats]
    return found
