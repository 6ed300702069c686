"""Builds the result of a comparison, with the node numbers of the two files."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from dotgrad.base.wording import listed
from dotgrad.model.diff import Diff, Difference, Pair, Values
from dotgrad.structure.alignment import UNPAIRED
from dotgrad.transforms.diff.describe.notes import summary
from dotgrad.transforms.diff.describe.parameters import Unconnected
from dotgrad.transforms.diff.match.edits import Edits
from dotgrad.transforms.diff.picture import changes_figure


def result_of(
    edits: Edits,
    unconnected: Unconnected,
    changes: list[Difference],
    notes: list[str],
    values: Values | None,
    strict: bool,
) -> Diff:
    first, second = edits.first, edits.second
    paired = dict(unconnected.paired)
    removed = {*first.with_parts(edits.removed), *first.exclusive, *unconnected.removed}
    added = {*second.with_parts(edits.added), *second.exclusive, *unconnected.added}
    removed.difference_update(paired)
    added.difference_update(paired.values())
    partners = _partners(edits, paired, removed, added)
    matched = set(partners) if first.calls else set()

    def in_files(*pairs: Iterable[Pair]) -> list[Pair]:
        return sorted({(first.place(a), second.place(b)) for each in pairs for a, b in each})

    changed = edits.replaced, edits.reshaped, edits.altered, edits.renamed, edits.restated
    respelled = [(a, b) for a, b in edits.respelled if first.spelling(a) != second.spelling(b)]
    # No box of the picture would show these otherwise.
    remarks = {
        second.place(b): listed(texts, most=2)
        for (_, b), found in edits.altered.items()
        if (texts := [change.text for change in found if not change.is_size])
    }
    distances = {second.place(b): x for b, x in values.distances.items()} if values else {}
    return Diff(
        before=first.file,
        after=second.file,
        partners=partners,
        # Several calls may have made one node of autograd's, which stays if one of them does.
        added=sorted(b for b in second.in_file(added) if b not in matched),
        removed=sorted(a for a in first.in_file(removed) if not matched or partners[a] < 0),
        changed=in_files(*changed, paired.items(), respelled if strict else ()),
        rewired=in_files(edits.rewired, [stop.pair for stop in edits.stops]),
        changes=[
            each._replace(before=first.in_file(each.before), after=second.in_file(each.after))
            for each in changes
        ],
        summary=summary(edits, len(changes), removed, added),
        notes=notes,
        minimal=edits.matching.minimal or not changes,
        values=values and values._replace(distances=distances),
        _draw=partial(changes_figure, remarks),
    )


def _partners(
    edits: Edits, paired: dict[int, int], removed: set[int], added: set[int]
) -> list[int]:
    """For each node of the first file, its match in the second."""
    first, second, partners = edits.first, edits.second, list(edits.forward)
    for a, b in paired.items():
        partners[a] = b
    for a, parts in first.absorbed.items():
        b = edits.forward[a]
        if a in removed or b in added:
            partners[a] = UNPAIRED
        elif b >= 0 and a not in first.explained and first.spelling(a) == second.spelling(b):
            for part, twin in zip(parts, second.absorbed.get(b, ()), strict=False):
                partners[part] = twin
    if not (first.calls and second.calls):
        return partners
    old, new = ([node.op for node in side.file.nodes] for side in (first, second))
    in_file = [UNPAIRED] * len(old)
    for a, b in [pair for pair in enumerate(partners) if pair[1] >= 0]:
        ours, theirs = first.calls.held[a], second.calls.held[b]
        if [old[op] for op in ours] != [new[op] for op in theirs]:
            ours, theirs = [first.place(a)], [second.place(b)]
        for node, twin in zip(ours, theirs, strict=True):
            in_file[node] = twin
    return in_file
