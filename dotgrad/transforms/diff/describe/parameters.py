"""Describes parameters that come or go while the ops stay, or that the ops do not use."""

from __future__ import annotations

from collections.abc import Iterator

from dotgrad.base.wording import counted, shape_text
from dotgrad.model.diff import Difference, Kind, Pair
from dotgrad.model.names import sorted_span_name, without_digits
from dotgrad.transforms.diff.describe.gradient import status_change
from dotgrad.transforms.diff.describe.places import Places
from dotgrad.transforms.diff.describe.sentences import excerpt
from dotgrad.transforms.diff.describe.unmatched import UnmatchedNodes
from dotgrad.transforms.diff.match.edits import Edits
from dotgrad.transforms.diff.match.facts import shapes_differ
from dotgrad.transforms.diff.scope import is_whole
from dotgrad.transforms.diff.side import Side


def without_gradient(regions: list[UnmatchedNodes]) -> list[Difference]:
    """One sentence for all the weights that lack a gradient for the same reason."""
    groups: dict[tuple[bool, str], list[UnmatchedNodes]] = {}
    for region in regions:
        groups.setdefault((region.added, _reason(region)), []).append(region)
    return [_sentence(group, reason) for (_, reason), group in groups.items()]


def _reason(region: UnmatchedNodes) -> str:
    """Why the other graph lacks the weights, if it is an export and so can tell."""
    other, leaf = region.other.side, region.side.nodes[region.leaves[0]]
    if not leaf.is_parameter:
        return "input"
    if not other.is_export or not leaf.name:
        return ""
    found = other.unconnected.get(leaf.name)
    return "absent" if found is None else other.nodes[found].status or ""


def _sentence(regions: list[UnmatchedNodes], reason: str) -> Difference:
    first = regions[0]
    places, added = first.own, first.added
    leaves = [leaf for region in regions for leaf in region.leaves]
    rewired = [pair for region in regions for pair in region.region.rewired]
    ours = (*[node for region in regions for node in region.nodes], *[node for node, _ in rewired])
    theirs = tuple(partner for _, partner in rewired)
    before, after = (theirs, ours) if added else (ours, theirs)
    if reason == "frozen" and not places.side.has_flow:
        change = status_change(places, leaves, *(("frozen", None) if added else (None, "frozen")))
        return change._replace(before=before, after=after)
    names, are_modules = places.covering(leaves)
    where = sorted_span_name(names)
    subject = counted(len(leaves), "input" if reason == "input" else "parameter tensor")
    if len(leaves) == 1 and places.side.nodes[leaves[0]].name:
        subject = "the input " * (reason == "input") + places.label(leaves[0])
    elif are_modules:
        subject = f"the {subject} of {where}"
    else:
        subject = f"{subject} ({where})"
    ending = "s" * (len(leaves) == 1)
    kind: Kind = "unfrozen" if added else "frozen"
    text = (
        f"{subject} now get{ending} a gradient" if added else f"{subject} get{ending} no gradient"
    )
    if reason == "absent":
        kind, text = first.verb, f"{subject} {first.verb}"
        owners, _, roles = zip(
            *[(places.side.nodes[x].name or "").rpartition(".") for x in leaves], strict=True
        )
        if len(set(roles)) == 1 < len(leaves) and all(owners):
            where = sorted_span_name(owners)
            text = f"{roles[0]} {kind} in {where} ({counted(len(leaves), 'tensor')})"
    elif places.side.has_flow:
        text = f"{subject} {'is' if ending else 'are'} {'now' if added else 'no longer'} used"
    elif reason not in ("", "input"):
        text += f", no longer {reason}" if added else f", now {reason}"
    elif not reason and not are_modules and places.parameters:
        text += ": new or unfrozen" if added else ": frozen or removed"
    op_count = sum(region.op_count for region in regions)
    if not places.side.has_flow and (op_count or reason != "absent"):
        amount = counted(op_count, "op") if op_count else "no op"
        text += f" ({amount} {'added' if added else 'removed'})"
    lines = tuple(excerpt(first.sign, leaves, places.line))
    return Difference(kind, where, text, before, after, lines)


class UnconnectedParameters:
    """Compares the parameters that two exports list without edges: frozen, unused and so on.

    Attributes:
        connected_in_one: Pairs of which one has edges. These are reported as structure.
        changed: Pairs without edges that differ in status or shape.
    """

    def __init__(self, edits: Edits) -> None:
        first, second = edits.first, edits.second
        self.connected_in_one: list[Pair] = []
        self.changed: list[Pair] = []
        self.removed: list[int] = []
        self.added: list[int] = []
        if not (first.is_export and second.is_export):
            return
        old, new = dict(first.unconnected), dict(second.unconnected)
        self.connected_in_one += [
            (a, new.pop(n)) for a, n in _names(first, edits.removed) if n in new
        ]
        self.connected_in_one += [
            (old.pop(n), b) for b, n in _names(second, edits.added) if n in old
        ]
        for a, b in edits.renamed:
            was, now = first.nodes[a].name or "", second.nodes[b].name or ""
            if was in new and now in old:  # One ran in place of the other, as the names tell.
                del new[was], old[now]
        pairs = [(old.pop(name), new.pop(name)) for name in list(old) if name in new]
        for a, b in pairs:
            ours, theirs = first.nodes[a], second.nodes[b]
            reshaped = "shapes" not in edits.ignore and shapes_differ(ours.shape, theirs.shape)
            # Only the forward flow shows that a parameter behind a cut took part.
            is_known = first.has_flow or "frozen" in (ours.status, theirs.status)
            if reshaped or (ours.status != theirs.status and is_known):
                self.changed.append((a, b))
        for listed, other in () if first.has_flow else ((old, second), (new, first)):
            # Nor does any other file know of a second model that only feeds this one.
            for name in [name for name in listed if _is_of_another_model(name, other)]:
                del listed[name]
        # What is left may have been renumbered, or renamed.
        spare: dict[object, list[int]] = {}
        for b in reversed(new.values()):
            spare.setdefault(self._key(edits, second, b), []).append(b)
        for a in old.values():
            if twins := spare.get(self._key(edits, first, a)):
                twins.pop()
            else:
                self.removed.append(a)
        self.added = sorted(b for twins in spare.values() for b in twins)

    @staticmethod
    def _key(edits: Edits, side: Side, leaf: int) -> object:
        node = side.nodes[leaf]
        name = None if "names" in edits.ignore else without_digits(node.name or "")
        return name, node.status, None if "shapes" in edits.ignore else node.shape

    def describe(self, old: Places, new: Places) -> Iterator[Difference]:
        for places, leaves in ((old, self.removed), (new, self.added)):
            kind: Kind = "added" if places is new else "removed"
            if leaves:
                nodes = [places.side.nodes[leaf] for leaf in leaves]
                status = " or ".join(sorted({node.status or "" for node in nodes}))
                where = sorted_span_name(node.name or "" for node in nodes)
                text = f"{counted(len(leaves), f'{status} parameter tensor')} {kind}: {where}"
                before, after = ((), (*leaves,)) if kind == "added" else ((*leaves,), ())
                lines = excerpt("+" if after else "-", leaves, places.line)
                yield Difference(kind, where, text, before, after, tuple(lines))
        groups: dict[str, list[Pair]] = {}
        for a, b in self.changed:
            ours, theirs = old.side.nodes[a], new.side.nodes[b]
            what = f"{ours.status} → {theirs.status}"
            if ours.status == theirs.status:
                what = f"{ours.status}, {shape_text(ours.shape or ())} → "
                what += shape_text(theirs.shape or ())
            groups.setdefault(what, []).append((a, b))
        for what, pairs in groups.items():
            before, after = zip(*pairs, strict=True)
            where = sorted_span_name(map(new.label, after))
            yield Difference("attribute", where, f"{where}: {what}", before, after)


def _names(side: Side, nodes: list[int]) -> list[tuple[int, str]]:
    return [(node, side.nodes[node].name or "") for node in nodes if not side.is_op(node)]


def _is_of_another_model(name: str, side: Side) -> bool:
    return not is_whole(side.file) and name.partition(".")[0] not in {*side.graph.classes, name}
