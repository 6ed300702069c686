"""Lists the nodes and edges that differ under a matching, and groups them into regions.

Here and in `describe`, `a` is a node of the first graph and `b` a node of the second.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import compress
from typing import NamedTuple

from dotgrad.layers.sameness import SettingChange
from dotgrad.model import ops
from dotgrad.model.diff import Pair
from dotgrad.structure.disjoint_sets import DisjointSets
from dotgrad.transforms.diff.match.proposals import Matching
from dotgrad.transforms.diff.match.repair import disagreements
from dotgrad.transforms.diff.match.settings import reported_changes, shapes_differ
from dotgrad.transforms.diff.names import renamed_among
from dotgrad.transforms.diff.places import Places
from dotgrad.transforms.diff.side import Side
from dotgrad.transforms.diff.spellings import same_computation


class EditRegion(NamedTuple):
    """Structural edits that touch each other."""

    removed: list[int]
    added: list[int]
    replaced: list[Pair]
    rewired: list[Pair]


class Stop(NamedTuple):
    """An edge that stops a gradient in only one graph.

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
    """The edits that turn the first graph into the second.

    Attributes:
        old: Says where the nodes of `first` are. `new` does so for `second`.
        rewired: Pairs that take other inputs, or the same in an order that matters.
        altered: Pairs of one op that differ in a setting or in dtype, with those changes.
        respelled: Pairs that compute the same, but are written differently.
        restated: Pairs of parameters with another `status`, such as frozen.
    """

    def __init__(
        self, first: Side, second: Side, matching: Matching, ignore: Collection[str]
    ) -> None:
        self.first, self.second, self.matching, self.ignore = first, second, matching, ignore
        self.old, self.new = Places(first), Places(second)
        self.forward, self.backward = matching.forward, matching.backward
        self.removed = _unmatched(first, self.forward)
        self.added = _unmatched(second, self.backward)
        self.replaced: list[Pair] = []
        self.rewired: list[Pair] = []
        self.reshaped: list[Pair] = []
        self.altered: dict[Pair, list[SettingChange]] = {}
        self.respelled: list[Pair] = []
        self.restated: list[Pair] = []
        self._compare_nodes()
        self._compare_wiring()
        for a, b in self._pairs(first.absorbed, second.absorbed):
            if a not in first.explained and first.spelling(a) != second.spelling(b):
                self.respelled.append((a, b))
        self.respelled = sorted(set(self.respelled).difference(self.replaced))
        # An output that is another value has another name for that reason.
        outputs = {a for a, _ in self.rewired if first.nodes[a].kind == "output"}
        tensors = set(first.tensors) - outputs if "names" not in ignore else ()
        self.renamed, self.renumbered = renamed_among(first, second, self._pairs(tensors))

    def _pairs(self, ours: Iterable[int], theirs: Iterable[int] = ()) -> list[Pair]:
        """The matched pairs that have any of these nodes."""
        nodes = {*ours, *map(self.backward.__getitem__, theirs)}
        return [(a, self.forward[a]) for a in nodes if a >= 0 and self.forward[a] >= 0]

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
            if changes := reported_changes(first, a, second, b, self.ignore):
                self.altered[a, b] = changes

    def _compare_wiring(self) -> None:
        first, second = self.first, self.second
        unknown = {*self._pairs(*[side.graph.facts.unordered or () for side in (first, second)])}
        rewired = set()
        for a, b in disagreements(first, second, self.forward):
            is_free = (a, b) in unknown or (first.is_unordered(a) and second.is_unordered(b))
            if not is_free or any(self.exchanged(a, b)):
                rewired.add((a, b))
            elif first.is_computation and (a, b) not in unknown:
                self.respelled.append((a, b))
        detailed = ([*[x for x, _ in side.details], *side.graph.scopes] for side in (first, second))
        rest = [pair for pair in self._pairs(*detailed) if pair not in rewired]
        rewired.update(pair for pair in rest if self.edge_change(*pair) or self.left_scope(*pair))
        self.rewired = sorted(rewired)

    def exchanged(self, a: int, b: int) -> tuple[list[int], list[int]]:
        """The inputs that `a` has and `b` lacks, and those that only `b` has."""
        counts, lost = Counter(self.second.inputs[b]), []
        for source in self.first.inputs[a]:
            if counts[self.forward[source]] > 0:
                counts[self.forward[source]] -= 1
            else:
                lost.append(source)
        return lost, list(counts.elements())

    def edge_change(self, a: int, b: int) -> tuple[str, object, object] | None:
        """How the same inputs are taken differently: what differs, and its two values."""
        first, second = self.first, self.second
        if a in first.contracted or b in second.contracted or not first.graph.directed:
            return None
        ours = _edges(first, a, [self.forward[source] for source in first.inputs[a]])
        theirs = _edges(second, b, second.inputs[b])
        if is_free := first.is_unordered(a):
            ours, theirs = sorted(ours), sorted(theirs)
        is_respelled = a in first.absorbed or b in second.absorbed
        has_slots = first.is_export and second.is_export and not (is_free or is_respelled)
        has_slots &= ops.stem(first.nodes[a].op or "") == ops.stem(second.nodes[b].op or "")
        has_results = first.records_results and second.records_results
        for old, new in zip(ours, theirs, strict=False):
            if old.source != new.source:
                continue
            if old.result != new.result and has_results and new.source not in second.contracted:
                return "result", old.result, new.result
            if old.label and new.label and old.label != new.label:
                return "label", old.label, new.label
            if old.slot != new.slot and has_slots:
                return "slot", old.slot, new.slot
        return None

    def left_scope(self, a: int, b: int) -> bool:
        """Whether the node now lies in another nested block."""
        ours, theirs = self.first.graph.scopes.get(a), self.second.graph.scopes.get(b)
        if ours is None or theirs is None:
            return ours != theirs and bool(self.first.graph.scopes and self.second.graph.scopes)
        return (self.forward[ours.owner], ours.branch) != theirs

    @cached_property
    def stops(self) -> list[Stop]:
        found, sides = [], (self.first, self.second)
        for side, other, partners in ((*sides, self.forward), (*sides[::-1], self.backward)):
            for port, detail in side.details.items():
                source, target = side.source(port), port[0]
                twin, user = partners[source], partners[target]
                if not detail.forward or min(twin, user) < 0 or side.nodes[target].is_discrete:
                    continue
                has_gradient = side.needs_gradient(source) and other.needs_gradient(twin)
                if has_gradient and _flows(other, twin, user) > _flows(side, source, target):
                    pair = (user, target) if side.is_second else (target, user)
                    found.append(Stop(pair, source, side.is_second, detail.label))
        return sorted(found, key=lambda stop: stop[:3])

    @property
    def outputs_reordered(self) -> bool:
        ours = [self.forward[a] for a in self.first.graph.outputs]
        theirs = self.second.graph.outputs
        shared = set(ours).intersection(theirs)
        return [b for b in ours if b in shared] != [b for b in theirs if b in shared]

    def nodes_of(self, region: EditRegion) -> tuple[list[int], list[int]]:
        """All that the region touches in the first graph, and in the second."""
        pairs = region.replaced + region.rewired
        before = self.first.with_parts(region.removed) + [a for a, _ in pairs]
        return before, self.second.with_parts(region.added) + [b for _, b in pairs]

    @cached_property
    def regions(self) -> list[EditRegion]:
        """The structural edits in connected groups, from the input to the output."""
        groups, key = DisjointSets(), self._key
        new = [*self.added, *[b for _, b in self.replaced]]
        edited, rewired = {*new, *map(key, self.removed)}, {b for _, b in self.rewired}
        for a in self.removed:
            groups.join(~a, edited.intersection(map(key, self.first.inputs[a])))
        for b in new:
            groups.join(b, edited.intersection(self.second.inputs[b]))
        is_directed, cut = self.first.graph.directed, set[int]()
        for a, b in self.rewired:
            lost, gained = self.exchanged(a, b)
            sources = [*map(key, lost), *gained]
            # Ops that lose or gain the same value, or take other results of one op, are one edit.
            groups.join(b, [("value", source) for source in sources])
            if not sources and (self.edge_change(a, b) or [""])[0] == "result":
                groups.join(b, [("results", source) for source in self.second.inputs[b]])
            if not (lost and gained):
                groups.join(b, self._cut_off_with(lost, gained, cut))
            groups.join(b, edited.intersection(sources))
            groups.join(b, [x for x in rewired & {*sources} if not is_directed or self._moved(x)])

        def depth(key: int) -> float:
            return key / len(self.backward) if key >= 0 else 1 + ~key / len(self.forward)

        roots = dict.fromkeys(map(groups.find, sorted(edited | rewired, key=depth)))
        regions = {root: EditRegion([], [], [], []) for root in roots}
        for a in self.removed:
            regions[groups.find(~a)].removed.append(a)
        for b in self.added:
            regions[groups.find(b)].added.append(b)
        for pair in self.replaced:
            regions[groups.find(pair[1])].replaced.append(pair)
        for pair in self.rewired:
            regions[groups.find(pair[1])].rewired.append(pair)
        return list(regions.values())

    def _key(self, a: int) -> int:
        """One key for both graphs: the node's match in the second, or `~a` if it has none."""
        return ~a if self.forward[a] < 0 else self.forward[a]

    def _cut_off_with(self, lost: list[int], gained: list[int], seen: set[int]) -> list[int]:
        """The unmatched users of a value whose edges were lost, as after a `detach`."""
        side, partners = (self.first, self.forward) if lost else (self.second, self.backward)
        key, found = self._key if lost else int, []
        for value in lost or gained:
            if partners[value] >= 0 and side.is_op(value) and key(value) not in seen:
                seen.add(key(value))
                found += [key(x) for x in side.consumers[value] if partners[x] < 0]
        return found

    def _moved(self, b: int) -> bool:
        """Whether a rewired node gave up one matched input for another."""
        lost, gained = self.exchanged(self.backward[b], b)
        has_lost = any(self.forward[x] >= 0 for x in lost)
        return has_lost and any(self.backward[x] >= 0 for x in gained)


def _unmatched(side: Side, partners: list[int]) -> list[int]:
    return [node for node in compress(range(len(partners)), side.present) if partners[node] < 0]


def _flows(side: Side, source: int, target: int) -> int:
    """How many edges between the two carry a gradient."""
    return sum(side.source(x) == source and not side.detail(x).forward for x in side.ports(target))


class _ComparedEdge(NamedTuple):
    source: int
    result: int
    label: str
    slot: int


def _edges(side: Side, node: int, sources: Iterable[int]) -> list[_ComparedEdge]:
    edges = []
    for at, source in enumerate(sources):
        slot, _, label, result, is_forward = side.detail((node, at))
        label = "" if is_forward else label or ""
        edges.append(_ComparedEdge(source, result, label, at if slot is None else slot))
    return edges
