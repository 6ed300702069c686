"""Tries several matchings of two graphs, and keeps the one with the fewest edits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from itertools import compress

from dotgrad.structure.alignment import UNPAIRED, inverted
from dotgrad.structure.isomorphism import BudgetError, Labelled, isomorphism
from dotgrad.transforms.diff.match.edits import Edits
from dotgrad.transforms.diff.match.proposals import Matching, proposals, quick_proposal
from dotgrad.transforms.diff.side import Side

# With more nodes than this on both sides together, a first matching with few edits is accepted.
_LARGE = 50_000
_FEW_REGIONS = 8


def fewest_edits(first: Side, second: Side, ignore: Collection[str]) -> Edits:
    # The search always runs the same way round, so that diff(b, a) mirrors diff(a, b).
    flipped = _precedes(second, first)
    sides = (second, first) if flipped else (first, second)
    is_large = len(first.nodes) + len(second.nodes) > _LARGE

    gave_up = False

    def edits_of(matching: Matching) -> Edits:
        matching = matching._replace(minimal=matching.minimal and not gave_up)
        return Edits(first, second, matching.mirrored() if flipped else matching, ignore)

    quick = edits_of(quick_proposal(*sides))
    for same_wiring in () if quick.is_empty else _isomorphic(*sides, ignore):
        if same_wiring is None:
            gave_up = True
            quick.matching = quick.matching._replace(minimal=False)
        else:
            quick = min(edits_of(same_wiring), quick, key=_size)
    if quick.is_shortest or (is_large and len(quick.regions) <= _FEW_REGIONS):
        return quick
    candidates = []
    for matching in proposals(*sides, with_clues=not is_large):
        candidates.append(edits_of(matching))
        if candidates[-1].is_pure_growth and candidates[-1].size <= quick.size:
            break
    return min([*candidates, quick], key=_size)


def _size(edits: Edits) -> float:
    return edits.size


def _precedes(side: Side, other: Side) -> bool:
    """An order of graphs. Any would do."""
    keys = [(len(each.nodes), each.tokens, each.inputs) for each in (side, other)]
    if keys[0] != keys[1]:
        return keys[0] < keys[1]
    facts = [[repr(each.nodes[tensor]) for tensor in each.tensors] for each in (side, other)]
    return facts[0] < facts[1]


def _isomorphic(first: Side, second: Side, ignore: Collection[str]) -> Iterator[Matching | None]:
    """A matching under which the wiring is the same, and as much else as can be.

    None stands for a search that ran out of its budget.
    """
    if len(first.ops) != len(second.ops) or _degrees(first) != _degrees(second):
        return
    members = [list(compress(range(len(side.nodes)), side.present)) for side in (first, second)]
    facts = [fact for fact in ("name", "shape") if f"{fact}s" not in ignore]
    best, kinds = None, -1
    for chosen in dict.fromkeys([(), tuple(facts[-1:]), tuple(facts), (*facts, "attrs")]):
        ours, theirs = map(_labelled, (first, second), members, (chosen, chosen))
        known, kinds = kinds, len({*ours.labels, *theirs.labels})
        if kinds == known:
            continue  # These facts tell no more nodes apart than the last ones did.
        try:
            found = isomorphism(ours, theirs)
        except BudgetError:
            yield None  # More facts may yet tell the nodes apart.
            continue
        if found is None and not chosen:
            break
        best = found or best
    if best is None:
        return
    forward = [UNPAIRED] * len(first.nodes)
    for node, twin in zip(members[0], best, strict=True):
        forward[node] = members[1][twin]
    yield Matching(forward, inverted(forward, len(second.nodes)))


def _degrees(side: Side) -> Counter[tuple[str, int]]:
    return Counter(compress(zip(side.tokens, map(len, side.consumers), strict=True), side.present))


def _labelled(side: Side, members: list[int], facts: Sequence[str]) -> Labelled:
    labels: list[Hashable] = [
        (side.tokens[node], *[getattr(side.nodes[node], fact) for fact in facts])
        for node in members
    ]
    number = inverted(members, len(side.nodes)).__getitem__
    inputs = [tuple(map(number, side.inputs[node])) for node in members]
    return Labelled(labels, inputs, list(map(side.is_unordered, members)))
