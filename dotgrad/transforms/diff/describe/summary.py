"""What is said about a comparison as a whole."""

from __future__ import annotations

from collections.abc import Iterable

from dotgrad.base.wording import counted, rounded
from dotgrad.model.diff import Difference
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
    is_contained = not (edits.replaced or (edits.removed and edits.added)) and 2 * common > smaller
    if is_contained or common == smaller:
        return []
    if not (few and scattered) and not (smaller > 8 and few and matched < smaller / 2):
        return []
    text = (
        f"the graphs have little in common: {counted(common, first.unit)} of "
        f"{len(first.ops):,} and {len(second.ops):,} match"
    )
    before = (*edits.removed, *[a for a, _ in edits.replaced])
    after = (*edits.added, *[b for _, b in edits.replaced])
    return [Difference("unrelated", "the whole graph", text, before, after)]


def summary(edits: Edits, changes: int, gone: Iterable[int], come: Iterable[int]) -> str:
    """It counts calls if those were compared, and else autograd's ops."""
    first, second = edits.first, edits.second
    removed, added = _ops(first, gone), _ops(second, come)
    old_ops, new_ops = (_ops(side, range(len(side.nodes))) for side in (first, second))
    parts = [counted(new_ops, first.unit)]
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
    old_note, new_note = (side.origin.file.facts.stand_in_note() for side in (first, second))
    if old_note == new_note:
        parts += [new_note] * bool(new_note)
    else:
        parts += [f"before {old_note}"] * bool(old_note) + [f"after {new_note}"] * bool(new_note)
    return f"{counted(changes, 'change') if changes else 'no differences'}: {', '.join(parts)}"


def _ops(side: Side, nodes: Iterable[int]) -> int:
    found = map(side.file.nodes.__getitem__, nodes)
    return sum(node.kind == "op" and node.op != "aten::detach" for node in found)


def _trained(side: Side) -> int:
    trained = (node for node in side.tensors if side.nodes[node].status in (None, "hidden"))
    return side.graph.parameter_count(trained)
