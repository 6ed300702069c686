"""Describes parameters that are added or removed while the ops stay, or that no op uses."""

from __future__ import annotations

from collections.abc import Iterator

from dotgrad.base.groups import grouped
from dotgrad.base.wording import counted, shape_text
from dotgrad.model.diff import Difference, DifferenceKind, Pair
from dotgrad.model.names import sorted_span_name, without_digits
from dotgrad.model.node import Node
from dotgrad.transforms.diff.describe.gradients import get_gradient, status_change
from dotgrad.transforms.diff.describe.sentences import excerpt, of_pairs
from dotgrad.transforms.diff.describe.unmatched import Unmatched
from dotgrad.transforms.diff.match.edits import Edits
from dotgrad.transforms.diff.match.settings import shapes_differ
from dotgrad.transforms.diff.scope import is_whole_export


def without_gradient(edits: Edits, weights: list[Unmatched]) -> list[Difference]:
    """One sentence for all the weights that one graph lacks for the same reason."""
    changes = []
    for (_, reason), group in grouped(weights, lambda each: (each.added, _reason(each))).items():
        nodes = [edits.nodes_of(each.region) for each in group]
        before, after = (tuple(node for each in nodes for node in each[at]) for at in (0, 1))
        changes.append(_sentence(group, reason)._replace(before=before, after=after))
    return changes


def _reason(weights: Unmatched) -> str:
    """Why the other graph lacks the weights: their status there, `absent`, `input`, or unknown."""
    leaf = weights.side.nodes[weights.leaves[0]]
    if not leaf.is_parameter:
        return "input"
    is_known = weights.other.side.is_export and leaf.name
    return (weights.status_in_other(weights.leaves[0]) or "absent") if is_known else "unknown"


def _sentence(group: list[Unmatched], reason: str) -> Difference:
    places, added, has_flow = group[0].own, group[0].added, group[0].side.has_flow
    leaves = [leaf for each in group for leaf in each.leaves]
    if reason == "frozen" and not has_flow:
        return status_change(places, leaves, *(("frozen", None) if added else (None, "frozen")))
    names, are_modules = places.covering(leaves)
    where = sorted_span_name(names)
    subject = counted(len(leaves), "input" if reason == "input" else "parameter tensor")
    subject = f"the {subject} of {where}" if are_modules else f"{subject} ({where})"
    if len(leaves) == 1 and places.nodes[leaves[0]].name:
        subject = ("the input " if reason == "input" else "") + places.label(leaves[0])
    kind: DifferenceKind = "unfrozen" if added else "frozen"
    text = f"{subject} {get_gradient(len(leaves), not added)}"
    if reason == "absent":
        kind, text = places.verb, f"{subject} {places.verb}"
        parts = [(places.nodes[leaf].name or "").rpartition(".") for leaf in leaves]
        owners, _, roles = zip(*parts, strict=True)
        if len(set(roles)) == 1 < len(leaves) and all(owners):
            where = sorted_span_name(owners)
            text = f"{roles[0]} {kind} in {where} ({counted(len(leaves), 'tensor')})"
    elif has_flow:
        text = f"{subject} {'are' if leaves[1:] else 'is'} {'now' if added else 'no longer'} used"
    elif reason not in ("unknown", "input"):
        text += f", no longer {reason}" if added else f", now {reason}"
    elif reason == "unknown" and not are_modules and places.parameters:
        text += ": new or unfrozen" if added else ": frozen or removed"
    op_count = sum(each.op_count for each in group)
    if not has_flow and (op_count or reason != "absent"):
        text += f" ({counted(op_count, 'op') if op_count else 'no op'} {places.verb})"
    return Difference(kind, where, text, lines=excerpt(places.sign, leaves, places.line))


class Unconnected:
    """Compares the parameters that two exports list without edges: frozen, unused and so on.

    Attributes:
        changed: Pairs without edges that differ in status or shape.
        paired: Those, and the pairs of which only one has edges, which are reported as structure.
    """

    def __init__(self, edits: Edits) -> None:
        self.edits, first, second = edits, edits.first, edits.second
        sides, are_exports = (first, second), first.is_export and second.is_export
        old, new = (dict(side.unconnected) if are_exports else {} for side in sides)
        self.paired = [(a, new.pop(x)) for a in edits.removed if (x := first.nodes[a].name) in new]
        self.paired += [(old.pop(x), b) for b in edits.added if (x := second.nodes[b].name) in old]
        for a, b in edits.renamed:
            was, now = first.nodes[a].name or "", second.nodes[b].name or ""
            if was in new and now in old:  # One ran in place of the other, as the names tell.
                del new[was], old[now]
        pairs = [(old.pop(name), new.pop(name)) for name in list(old) if name in new]
        self.changed = [pair for pair in pairs if self._change(pair)]
        self.paired += self.changed
        for own, other in ((old, second), (new, first)):
            # Only a whole export lists the parameters of a second model that feeds this one.
            for name in [] if is_whole_export(other.whole) or first.has_flow else list(own):
                if name.partition(".")[0] not in (name, *other.graph.classes):
                    del own[name]
        # What is left may have been renumbered, or renamed.
        spare = grouped(reversed(new.values()), lambda b: self._key(second.nodes[b]))
        self.removed: list[int] = []
        for a in old.values():
            if twins := spare.get(self._key(first.nodes[a])):
                twins.pop()
            else:
                self.removed.append(a)
        self.added = sorted(b for twins in spare.values() for b in twins)

    def _change(self, pair: Pair) -> str:
        """The words for how the two differ; empty if they do not."""
        ours, theirs = self.edits.first.nodes[pair[0]], self.edits.second.nodes[pair[1]]
        # Only the forward flow shows that a parameter behind a cut took part.
        is_known = self.edits.first.has_flow or "frozen" in (ours.status, theirs.status)
        if ours.status != theirs.status and is_known:
            return f"{ours.status} → {theirs.status}"
        if "shapes" in self.edits.ignore or not shapes_differ(ours.shape, theirs.shape):
            return ""
        return f"{ours.status}, {shape_text(ours.shape or ())} → {shape_text(theirs.shape or ())}"

    def _key(self, node: Node) -> object:
        name = None if "names" in self.edits.ignore else without_digits(node.name or "")
        return name, node.status, None if "shapes" in self.edits.ignore else node.shape

    def describe(self) -> Iterator[Difference]:
        for places, leaves in ((self.edits.old, self.removed), (self.edits.new, self.added)):
            if nodes := [places.nodes[leaf] for leaf in leaves]:
                status = " or ".join(sorted({node.status or "" for node in nodes}))
                where = sorted_span_name(node.name or "" for node in nodes)
                text = f"{counted(len(nodes), f'{status} parameter tensor')} {places.verb}: {where}"
                lines = excerpt(places.sign, leaves, places.line)
                before, after = ((), (*leaves,)) if places.side.is_second else ((*leaves,), ())
                yield Difference(places.verb, where, text, before, after, lines)
        for what, pairs in grouped(self.changed, self._change).items():
            where = sorted_span_name(self.edits.new.label(b) for _, b in pairs)
            yield of_pairs("attribute", where, f"{where}: {what}", pairs)
