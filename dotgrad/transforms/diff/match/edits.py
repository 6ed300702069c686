"""What a matching implies: every node and edge that differs, and which of them belong together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import NamedTuple

from dotgrad.model import ops
from dotgrad.model.diff import Pair
from dotgrad.model.graph import PLAIN_EDGE
from dotgrad.model.names import without_indices
from dotgrad.structure.disjoint_sets import DisjointSets
from dotgrad.transforms.diff.match.facts import attribute_changes, renamed_among, shapes_differ
from dotgrad.transforms.diff.match.proposals import Matching
from dotgrad.transforms.diff.match.repair import disagreements
from dotgrad.transforms.diff.names import changed_part
from dotgrad.transforms.diff.normalise import same_computation
from dotgrad.transforms.diff.side import Side

# What one more sentence costs, in edited nodes, when matchings compete.
_SENTENCE_COST = 8
# An edge, a shape, a name or an attribute that differs is less than a whole node.
_DETAIL_COST = 1 / 3
# More kinds of new size or name than this are reported in one sentence.
MOST_KINDS = 3


@dataclass
class EditRegion:
    """Edits that touch each other."""

    removed: list[int] = field(default_factory=list)
    added: list[int] = field(default_factory=list)
    replaced: list[Pair] = field(default_factory=list)
    rewired: list[Pair] = field(default_factory=list)

    def mirrored(self) -> EditRegion:
        replaced, rewired = ([(b, a) for a, b in pairs] for pairs in (self.replaced, self.rewired))
        return EditRegion(self.added, self.removed, replaced, rewired)


class Stop(NamedTuple):
    """An edge that stops a gradient.

    Attributes:
        pair: The op that takes it, in both graphs.
        source: Its source, in the graph where it stops.
        is_new: That is the second graph.
        label: What stops it, such as `detach`.
    """

    pair: Pair
    source: int
    is_new: bool
    label: str | None


class Edits:
    """
    Attributes:
        rewired: Pairs that take other inputs, or the same in an order that matters.
        altered: Pairs of one op that differ in an attribute or in dtype.
        respelled: Pairs that compute the same in different words.
        restated: Pairs of parameters with another `status`, such as frozen.
    """

    def __init__(
        self, first: Side, second: Side, matching: Matching, ignore: Collection[str]
    ) -> None:
        self.first, self.second, self.matching, self.ignore = first, second, matching, ignore
        self.forward, self.backward = matching.forward, matching.backward
        self.removed = _unmatched(first, self.forward)
        self.added = _unmatched(second, self.backward)
        self.replaced: list[Pair] = []
        self.rewired: list[Pair] = []
        self.reshaped: list[Pair] = []
        self.altered: list[Pair] = []
        self.respelled: list[Pair] = []
        self.restated: list[Pair] = []
        self._compare_nodes()
        self._compare_wiring()
        self._compare_spellings()
        # An output that is another value has another name for that reason.
        explained = {a for a, _ in self.rewired if first.nodes[a].kind == "output"}
        tensors = [(a, self.forward[a]) for a in first.tensors if self.forward[a] >= 0]
        tensors = [(a, b) for a, b in tensors if a not in explained]
        self.renamed, self.renumbered = renamed_among(first, second, tensors)
        if "names" in ignore:
            self.renamed, self.renumbered = [], []

    def _compare_nodes(self) -> None:
        first, second, others = self.first, self.second, self.second.nodes
        for a, (b, ours) in enumerate(zip(self.forward, first.nodes, strict=True)):
            if b < 0 or (theirs := others[b]) == ours:
                continue
            if "shapes" not in self.ignore and shapes_differ(ours.shape, theirs.shape):
                self.reshaped.append((a, b))
            if ours.op != theirs.op and ours.kind == "op":
                if first.tokens[a] != second.tokens[b] or not same_computation(first, a, second, b):
                    self.replaced.append((a, b))
                    continue
                self.respelled.append((a, b))
            if ours.status != theirs.status and {ours.status, theirs.status} != {None, "hidden"}:
                self.restated.append((a, b))
            if attribute_changes(first, a, second, b, self.ignore):
                self.altered.append((a, b))

    def _compare_wiring(self) -> None:
        first, second, forward = self.first, self.second, self.forward
        unknown = {*(first.graph.facts.unordered or ())}
        unknown.update(self.backward[b] for b in second.graph.facts.unordered or ())
        for a, b in disagreements(first, second, forward):
            if a in unknown and not any(self.exchanged(a, b)):
                continue
            free = first.is_unordered(a) and second.is_unordered(b)
            if not free or any(self.exchanged(a, b)):
                self.rewired.append((a, b))
            elif first.is_computation:
                self.respelled.append((a, b))
        detailed = {a for a, _ in first.details} | first.graph.scopes.keys()
        detailed |= {self.backward[b] for b, _ in second.details}
        detailed |= {self.backward[b] for b in second.graph.scopes}
        detailed -= {-1, *[a for a, _ in self.rewired]}
        pairs = [(a, forward[a]) for a in detailed if forward[a] >= 0]
        self.rewired += [
            pair for pair in pairs if self.port_change(*pair) or self.left_scope(*pair)
        ]
        self.rewired.sort()

    def _compare_spellings(self) -> None:
        first, second = self.first, self.second
        hosts = {*first.absorbed, *[self.backward[b] for b in second.absorbed]} - {-1}
        hosts -= first.explained
        pairs = [(a, self.forward[a]) for a in hosts if self.forward[a] >= 0]
        found = [(a, b) for a, b in pairs if first.spelling(a) != second.spelling(b)]
        self.respelled = sorted({*self.respelled, *found}.difference(self.replaced))

    def exchanged(self, a: int, b: int) -> tuple[list[int], list[int]]:
        """The inputs that `a` has and `b` lacks, and those that only `b` has."""
        wanted = Counter(self.second.inputs[b])
        lost = []
        for source in self.first.inputs[a]:
            if wanted[self.forward[source]] > 0:
                wanted[self.forward[source]] -= 1
            else:
                lost.append(source)
        return lost, list(wanted.elements())

    def port_change(self, a: int, b: int) -> tuple[str, object, object] | None:
        """How the same inputs are taken differently: what differs, and its two values."""
        first, second = self.first, self.second
        if a in first.contracted or b in second.contracted or not first.graph.directed:
            return None
        ours = _ports(first, a, [self.forward[source] for source in first.inputs[a]])
        theirs = _ports(second, b, second.inputs[b])
        free = first.is_unordered(a)
        if free:
            ours, theirs = sorted(ours), sorted(theirs)
        is_respelled = a in first.absorbed or b in second.absorbed
        has_slots = first.is_export and second.is_export and not (free or is_respelled)
        has_results = first.records_results and second.records_results
        for old, new in zip(ours, theirs, strict=False):
            if old.source != new.source:
                continue
            if old.result != new.result and has_results and new.source not in second.contracted:
                return "result", old.result, new.result
            if old.label and new.label and old.label != new.label:
                return "label", old.label, new.label
            if old.slot != new.slot and has_slots and _same_stem(first, a, second, b):
                return "slot", old.slot, new.slot
        return None

    @cached_property
    def stops(self) -> list[Stop]:
        """The matched edges along which a gradient comes back in only one of the graphs."""
        first, second, found = self.first, self.second, []
        for side, other, partners in (
            (first, second, self.forward),
            (second, first, self.backward),
        ):
            for port, detail in side.details.items():
                source, target = side.source(port), port[0]
                twin, user = partners[source], partners[target]
                if not detail.forward or min(twin, user) < 0 or side.nodes[target].is_discrete:
                    continue
                if not (side.needs_gradient(source) and other.needs_gradient(twin)):
                    continue
                if _flows(other, twin, user) > _flows(side, source, target):
                    pair = (target, user) if side is first else (user, target)
                    found.append(Stop(pair, source, side is second, detail.label))
        return sorted(found, key=lambda stop: stop[:3])

    def left_scope(self, a: int, b: int) -> bool:
        """Whether the node now lies in another nested block."""
        ours, theirs = self.first.graph.scopes.get(a), self.second.graph.scopes.get(b)
        if ours is None or theirs is None:
            return ours != theirs and bool(self.first.graph.scopes and self.second.graph.scopes)
        return (self.forward[ours.owner], ours.branch) != theirs

    @property
    def outputs_reordered(self) -> bool:
        matches = [self.forward[a] for a in self.first.graph.outputs if self.forward[a] >= 0]
        shared = set(matches).intersection(self.second.graph.outputs)
        ours = [b for b in matches if b in shared]
        return ours != [b for b in self.second.graph.outputs if b in shared]

    @cached_property
    def size(self) -> float:
        """The cost of these edits, counted in edited nodes. The search keeps the cheapest."""
        old, new = self.first.nodes, self.second.nodes
        resizes = {(old[a].shape, new[b].shape) for a, b in self.reshaped}
        relabelled = self.renamed + [
            (a, b)
            for a, b in self.renumbered
            if without_indices(old[a].name) != without_indices(new[b].name)
        ]
        kinds = {
            (bool(region.removed and region.added), *self._signature(region))
            for region in self.regions
        }
        sentences = sum(2 if kind[0] else 1 for kind in kinds)
        renames = {changed_part(old[a].name or "", new[b].name or "") for a, b in relabelled}
        sentences += (
            min(len(resizes), MOST_KINDS) + min(len(renames), MOST_KINDS) + bool(self.altered)
        )
        nodes = len(self.removed) + len(self.added) + len(self.replaced)
        exchanges = [self.exchanged(a, b) for a, b in self.rewired]
        values = [{x for exchange in exchanges for x in exchange[side]} for side in (0, 1)]
        lesser = sum(map(len, (*values, self.reshaped, relabelled, self.altered)))
        # Among identical layers, prefer as the new one that which renumbers the fewest others.
        renumbering = len(self.renumbered) / (self._leaf_count or 1)
        # The same edit in one more place is a detail too, or one tangle would beat six clear moves.
        rest = (len(self.regions) + lesser) * _DETAIL_COST + renumbering
        return _SENTENCE_COST * sentences + nodes + rest

    @property
    def _leaf_count(self) -> int:
        return min(side.tokens.count("<leaf>") for side in (self.first, self.second))

    def _signature(self, region: EditRegion) -> list[frozenset[str]]:
        """Equal for regions that one sentence can describe."""
        old = [*region.removed, *[a for a, _ in region.replaced]]
        new = [*region.added, *[b for _, b in region.replaced]]
        if not old and not new:
            new = [b for _, b in region.rewired]
        sides = (self.first, old), (self.second, new)
        return [frozenset(map(side.tokens.__getitem__, nodes)) for side, nodes in sides]

    @property
    def is_empty(self) -> bool:
        return not (self.regions or self.reshaped or self.renamed or self.altered)

    @property
    def is_shortest(self) -> bool:
        """Whether no other matching needs to be tried: nothing differs, or just one op does."""
        nodes = len(self.removed) + len(self.added) + len(self.replaced)
        is_one_op = nodes <= 1 and len(self.regions) == 1 and self.size < _SENTENCE_COST + 3
        return self.is_empty or is_one_op

    @property
    def is_pure_growth(self) -> bool:
        """Whether one graph holds every node of the other, with its name and its shape."""
        is_named = bool(self.first.names and self.second.names)
        differing = self.replaced or self.reshaped or self.renamed or self.renumbered
        return bool(self.added) != bool(self.removed) and not differing and is_named

    @cached_property
    def regions(self) -> list[EditRegion]:
        """The structural edits in connected groups, from the input to the output."""
        groups = DisjointSets()
        key = self._key
        edited = {*self.added, *map(key, self.removed), *[b for _, b in self.replaced]}
        for a in self.removed:
            groups.join(~a, edited.intersection(map(key, self.first.inputs[a])))
        for b in (*self.added, *[b for _, b in self.replaced]):
            groups.join(b, edited.intersection(self.second.inputs[b]))
        rewired = {b for _, b in self.rewired}
        cut: set[int] = set()
        for a, b in self.rewired:
            lost, gained = self.exchanged(a, b)
            sources = [*map(key, lost), *gained]
            if not sources:
                groups.join(b, [("ports", x) for x in self._multiple_results(a, b)])
            groups.join(b, edited.intersection(sources))
            # Ops that lose or gain the same value belong to one edit.
            groups.join(b, [("value", source) for source in sources])
            if not (lost and gained):
                groups.join(b, self._cut_off_with(lost, gained, cut))
            both_ends = not self.first.graph.directed
            groups.join(b, [x for x in rewired & {*sources} if both_ends or self._has_moved(x)])

        regions: dict[object, EditRegion] = {}
        for b in sorted({*self.added, *rewired, *edited}, key=self._depth):
            regions.setdefault(groups.find(b), EditRegion())
        for a in self.removed:
            regions[groups.find(~a)].removed.append(a)
        for b in self.added:
            regions[groups.find(b)].added.append(b)
        for pair in self.replaced:
            regions[groups.find(pair[1])].replaced.append(pair)
        for pair in self.rewired:
            regions[groups.find(pair[1])].rewired.append(pair)
        return list(regions.values())

    def _cut_off_with(self, lost: list[int], gained: list[int], seen: set[int]) -> list[int]:
        """A detached value loses its edges to matched ops, and the ops that had no other input."""
        found = []
        sides = (self.first, self.forward, lost), (self.second, self.backward, gained)
        for side, partners, values in sides:
            key = self._key if side is self.first else int
            for value in values:
                if partners[value] >= 0 and side.is_op(value) and key(value) not in seen:
                    seen.add(key(value))
                    found += [key(x) for x in side.consumers[value] if partners[x] < 0]
        return found

    def _key(self, a: int) -> int:
        """One key for both graphs: the node's match in the second, or `~a` if it has none."""
        return ~a if self.forward[a] < 0 else self.forward[a]

    def _depth(self, key: int) -> float:
        return key / len(self.backward) if key >= 0 else 1 + ~key / len(self.forward)

    def _multiple_results(self, a: int, b: int) -> list[int]:
        change = self.port_change(a, b)
        return list(self.second.inputs[b]) if change and change[0] == "result" else []

    def _has_moved(self, b: int) -> bool:
        """Whether a rewired node gave up one matched input for another."""
        lost, gained = self.exchanged(self.backward[b], b)
        return any(self.forward[a] >= 0 for a in lost) and any(
            self.backward[b] >= 0 for b in gained
        )


def _unmatched(side: Side, partners: list[int]) -> list[int]:
    return [node for node in compress(range(len(partners)), side.present) if partners[node] < 0]


def _flows(side: Side, source: int, target: int) -> int:
    """How many edges between the two carry a gradient."""
    return sum(side.source(x) == source and not side.detail(x).forward for x in side.ports(target))


def _same_stem(first: Side, a: int, second: Side, b: int) -> bool:
    return ops.stem(first.nodes[a].op or "") == ops.stem(second.nodes[b].op or "")


class _Input(NamedTuple):
    source: int
    result: int
    label: str
    slot: int


def _ports(side: Side, node: int, sources: Iterable[int]) -> list[_Input]:
    ports = []
    for position, source in enumerate(sources):
        detail = side.details.get((node, position), PLAIN_EDGE)
        slot = position if detail.slot is None else detail.slot
        label = "" if detail.forward else detail.label or ""
        ports.append(_Input(source, detail.result, label, slot))
    return ports
