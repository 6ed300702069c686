"""Tries several matchings of two graphs, and keeps the one with the fewest edits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from itertools import compress

from dotgrad.model.names import without_indices
from dotgrad.structure.alignment import UNPAIRED, inverse_of
from dotgrad.structure.isomorphism import BudgetError, Labelled, isomorphism
from dotgrad.transforms.diff.match.edits import EditRegion, Edits
from dotgrad.transforms.diff.match.proposals import Matching, proposals, quick_proposal
from dotgrad.transforms.diff.names import changed_part
from dotgrad.transforms.diff.side import Side

# With more nodes than this on both sides together, a first matching with few edits is accepted.
_LARGE = 50_000
_FEW_REGIONS = 8
# Costs are counted in edited nodes. An edge, a shape, a name or a setting is a detail.
_SENTENCE_COST = 8
_DETAIL_COST = 1 / 3
# More kinds of new size or name than this are reported in one sentence.
MOST_KINDS = 3


def fewest_edits(first: Side, second: Side, ignore: Collection[str]) -> Edits:
    # The search always runs the same way round, so that diff(b, a) mirrors diff(a, b).
    flipped = _precedes(second, first)
    sides = (second, first) if flipped else (first, second)
    is_large = len(first.nodes) + len(second.nodes) > _LARGE
    costs: dict[Edits, float] = {}

    def tried(matching: Matching) -> Edits:
        edits = Edits(first, second, matching.mirrored() if flipped else matching, ignore)
        costs[edits] = _cost(edits)
        return edits

    best = tried(quick_proposal(*sides))
    if costs[best] < _SENTENCE_COST:  # Nothing differs.
        return best
    same_wiring, is_complete = _isomorphic(*sides, ignore)
    if same_wiring:
        best = min(tried(same_wiring), best, key=costs.__getitem__)
    if not (_is_shortest(best, costs[best]) or (is_large and len(best.regions) <= _FEW_REGIONS)):
        candidates = []
        for edits in map(tried, proposals(*sides, with_clues=not is_large)):
            candidates.append(edits)
            if _is_pure_growth(edits) and costs[edits] <= costs[best]:
                break
        best = min(*candidates, best, key=costs.__getitem__)
    best.matching = best.matching._replace(minimal=best.matching.minimal and is_complete)
    return best


def _cost(edits: Edits) -> float:
    """An estimate of how long the description of these edits would be."""
    old, new = edits.first.nodes, edits.second.nodes
    renamed = edits.renamed + [
        (a, b)
        for a, b in edits.renumbered
        if without_indices(old[a].name) != without_indices(new[b].name)
    ]
    kinds = {(bool(x.removed and x.added), _op_kinds(edits, x)) for x in edits.regions}
    resizes = {(old[a].shape, new[b].shape) for a, b in edits.reshaped}
    renames = {changed_part(old[a].name or "", new[b].name or "") for a, b in renamed}
    sentences = sum(1 + is_mixed for is_mixed, _ in kinds) + bool(edits.altered)
    sentences += min(len(resizes), MOST_KINDS) + min(len(renames), MOST_KINDS)
    nodes = len(edits.removed) + len(edits.added) + len(edits.replaced)
    exchanges = [edits.exchanged(a, b) for a, b in edits.rewired]
    values = [{x for exchange in exchanges for x in exchange[side]} for side in (0, 1)]
    # The same edit in one more place is a detail too, or one large region would beat six moves.
    details = sum(map(len, (*values, edits.reshaped, renamed, edits.altered, edits.regions)))
    # Among identical layers, the new one is that which renumbers the fewest others.
    leaves = min(side.tokens.count("<leaf>") for side in (edits.first, edits.second))
    rest = details * _DETAIL_COST + len(edits.renumbered) / (leaves or 1)
    return _SENTENCE_COST * sentences + nodes + rest


def _op_kinds(edits: Edits, region: EditRegion) -> Hashable:
    """Equal for regions that one sentence can describe."""
    old = [*region.removed, *[a for a, _ in region.replaced]]
    new = [*region.added, *[b for _, b in region.replaced]]
    sides = (edits.first, old), (edits.second, new if old or new else dict(region.rewired).values())
    return tuple(frozenset(map(side.tokens.__getitem__, nodes)) for side, nodes in sides)


def _is_shortest(edits: Edits, cost: float) -> bool:
    """Whether no other matching needs to be tried."""
    nodes = len(edits.removed) + len(edits.added) + len(edits.replaced)
    is_one_op = nodes <= 1 and len(edits.regions) == 1 and cost < _SENTENCE_COST + 3
    is_wired_alike = not (edits.removed or edits.added or edits.rewired)
    return cost < _SENTENCE_COST or is_one_op or (is_wired_alike and _keeps_names(edits))


def _is_pure_growth(edits: Edits) -> bool:
    """Whether one graph holds every node of the other, with its name and its shape."""
    is_kept = _keeps_names(edits) and not (edits.replaced or edits.reshaped)
    return is_kept and bool(edits.added) != bool(edits.removed)


def _keeps_names(edits: Edits) -> bool:
    is_named = bool(edits.first.names and edits.second.names)
    return is_named and not (edits.renamed or edits.renumbered)


def _precedes(side: Side, other: Side) -> bool:
    """Orders two graphs. Any fixed order would do."""
    keys = [(len(each.nodes), each.tokens, each.inputs) for each in (side, other)]
    if keys[0] != keys[1]:
        return keys[0] < keys[1]
    pairs = ((side.nodes[tensor], other.nodes[tensor]) for tensor in side.tensors)
    return next((repr(ours) < repr(theirs) for ours, theirs in pairs if ours != theirs), False)


def _isomorphic(first: Side, second: Side, ignore: Collection[str]) -> tuple[Matching | None, bool]:
    """A matching that keeps the wiring and as much else as it can; whether every search ended."""
    if len(first.ops) != len(second.ops) or _degrees(first) != _degrees(second):
        return None, True
    members = [list(compress(range(len(side.nodes)), side.present)) for side in (first, second)]
    facts = [fact for fact in ("name", "shape") if f"{fact}s" not in ignore]
    best, kinds, is_complete = None, -1, True
    for chosen in dict.fromkeys([(), tuple(facts[-1:]), tuple(facts), (*facts, "attrs")]):
        ours, theirs = map(_labelled, (first, second), members, (chosen, chosen))
        known, kinds = kinds, len({*ours.labels, *theirs.labels})
        if kinds == known:
            continue  # These facts tell no more nodes apart than the last ones did.
        try:
            best = isomorphism(ours, theirs) or best
        except BudgetError:
            is_complete = False  # More facts may yet tell the nodes apart.
        if best is None and is_complete:
            break
    if best is None:
        return None, is_complete
    forward = [UNPAIRED] * len(first.nodes)
    for node, twin in zip(members[0], best, strict=True):
        forward[node] = members[1][twin]
    return Matching(forward, inverse_of(forward, len(second.nodes))), is_complete


def _degrees(side: Side) -> Counter[tuple[str, int]]:
    return Counter(compress(zip(side.tokens, map(len, side.consumers), strict=True), side.present))


def _labelled(side: Side, members: list[int], facts: Sequence[str]) -> Labelled:
    labels: list[Hashable] = [
        (side.tokens[node], *[getattr(side.nodes[node], fact) for fact in facts])
        for node in members
    ]
    number = inverse_of(members, len(side.nodes)).__getitem__
    inputs = [tuple(map(number, side.inputs[node])) for node in members]
    return Labelled(labels, inputs, list(map(side.is_unordered, members)))
