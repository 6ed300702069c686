"""Describes nodes that only one graph has: blocks, skip connections, a part that was cut off.

An addition is a removal with the two graphs exchanged, so one class serves both.
"""

from __future__ import annotations

import heapq
from functools import cached_property

from dotgrad.base.wording import counted
from dotgrad.model import ops
from dotgrad.model.diff import Kind, Sign
from dotgrad.model.names import common_module, sorted_span_name, without_digits
from dotgrad.transforms.diff.describe.places import FARTHEST, FEWEST_CALLS, Location, Places
from dotgrad.transforms.diff.describe.sentences import Lines, Sentence, excerpt
from dotgrad.transforms.diff.match.edits import EditRegion
from dotgrad.transforms.diff.normalise import may_be_dropout
from dotgrad.transforms.diff.side import Side

# A convolution with its norm is a layer, or the projection of a skip; more makes a block.
_MOST_WEIGHTED_OPS_OF_A_LAYER = 2


class UnmatchedNodes:
    """The nodes that `own` has and `other` lacks at one region, and the pairs that they rewire.

    Args:
        region: As if `own` were the first graph.
        partners: For each node of `own`, its match in `other`.
    """

    def __init__(
        self, own: Places, other: Places, region: EditRegion, partners: list[int], *, added: bool
    ) -> None:
        self.own, self.other, self.region, self.partners, self.added = (
            own,
            other,
            region,
            partners,
            added,
        )
        self.side = side = own.side
        self.nodes = region.removed
        self.members = set(self.nodes)
        self.verb: Kind = "added" if added else "removed"
        self.sign: Sign = "+" if added else "-"
        self.op_nodes = list(filter(side.is_op, self.nodes))
        self.steps = list(filter(side.is_step, self.nodes))
        self.leaves = [node for node in self.nodes if side.nodes[node].kind == "leaf"]
        self.op_count = sum(map(side.is_op, side.with_parts(self.nodes)))

    @cached_property
    def entries(self) -> list[int]:
        """The values from outside that the nodes take."""
        sources = (source for node in self.nodes for source in self.side.inputs[node])
        return [source for source in dict.fromkeys(sources) if source not in self.members]

    @property
    def is_only_weights(self) -> bool:
        """Also true if the other graph has frozen the weights, and so lacks their ops."""
        is_bare = not self.steps or (self.is_frozen and not self.side.has_flow)
        return bool(self.leaves) and is_bare and self._is_cut

    @property
    def is_frozen(self) -> bool:
        other = self.other.side
        found = [other.unconnected.get(self.side.nodes[leaf].name or "") for leaf in self.leaves]
        return all(node is not None and other.nodes[node].status == "frozen" for node in found)

    @cached_property
    def _is_cut(self) -> bool:
        """Whether the consumers simply lack an input in the other graph."""
        for node, partner in self.region.rewired:
            kept = [self.partners[x] for x in self.side.inputs[node] if x not in self.members]
            theirs = self.other.side.inputs[partner]
            if not set(kept).issuperset(theirs) or len(theirs) >= len(self.side.inputs[node]):
                return False
        return bool(self.region.rewired)

    def describe(self) -> Sentence:
        return (
            self._named_blocks()
            or self._steps()
            or self._parallel()
            or self._cut()
            or self._repeats()
            or self._branch()
            or self._ops()
        )

    def _ops(self) -> Sentence:
        what, tail = self.own.listing(self.nodes), ""
        if not self.side.has_flow and all(
            self.own.label(n) == "Mul" and may_be_dropout(self.side, n) for n in self.nodes
        ):
            tail = ": dropout, or a constant factor"
        return self._sentence(f"{what} {self.verb}", self._place(), tail)

    def lines(self) -> Lines:
        side, line = self.side, self.own.line
        entries = [node for node in self.entries if node not in side.layers.weights.carried]
        users = [node for node, _ in self.region.rewired]
        return [
            *excerpt(" ", entries[-1:], line),
            *excerpt(self.sign, self.steps or self.nodes, line),
            *excerpt(" ", users[:1], line),
        ]

    def _sentence(
        self, what: str, place: Location, tail: str = "", *, alone: bool = False
    ) -> Sentence:
        ours = [*self.side.with_parts(self.nodes), *[node for node, _ in self.region.rewired]]
        theirs = [partner for _, partner in self.region.rewired]
        before, after = (theirs, ours) if self.added else (ours, theirs)
        return Sentence(
            self.verb,
            what,
            place,
            before,
            after,
            self.lines(),
            tail,
            self.op_count,
            self.side.unit,
            alone,
        )

    def _place(self) -> Location:
        place = self.own.of(self.steps or self.nodes)
        if place.layer:
            return place
        is_own_name = any(self.own.module(node) == place.name for node in self.nodes)
        is_layer = not any(name.startswith(f"{place.name}.") for name in self.own.parameters)
        if place.preposition == "in" and is_layer and (is_own_name or self.leaves):
            return place._replace(preposition="at")
        return place

    def _sizes(self, ours: int, theirs: int) -> str:
        return f"{theirs:,} → {ours:,}" if self.added else f"{ours:,} → {theirs:,}"

    def _named_blocks(self) -> Sentence | None:
        """Whole numbered modules, such as `layer3.2` to `layer3.5`."""
        names, are_modules = self.own.covering(self.leaves)
        if not names or not are_modules or len(set(map(without_digits, names))) > 1:
            return None
        container = names[0].rpartition(".")[0]
        owners = {self.side.nodes[leaf].owner for leaf in self.leaves}
        if not names[0][-1].isdigit() or owners.issubset(names):
            return None
        if any(name.rpartition(".")[0] != container for name in names):
            return None
        ours, theirs = (_siblings(places, names[0]) for places in (self.own, self.other))
        if not theirs:
            return None
        what = "a block" if len(names) == 1 else f"{len(names):,} blocks"
        place = Location("in", container or "the model")
        tail = f": {self._sizes(ours, theirs)} blocks" if ours - theirs == len(names) else ""
        if not tail:
            place = Location("at", sorted_span_name(names))
        return self._sentence(f"{what} {self.verb}", place, tail, alone=True)

    def _steps(self) -> Sentence | None:
        """More calls of a cell, whose weights both graphs have."""
        side = self.side
        shared = [node for node in self.entries if side.nodes[node].kind == "leaf"]
        if self.leaves or not shared or not all(side.nodes[x].is_parameter for x in shared):
            return None
        users = min((side.consumers[leaf] for leaf in shared), key=len)
        extra = len(self.members.intersection(users))
        if extra == len(users) or len(users) < FEWEST_CALLS or len(self.steps) < 2:
            return None
        what = "a step" if extra == 1 else f"{extra:,} steps"
        tail = f": {self._sizes(len(users), len(users) - extra)} steps"
        place = self.own.of(shared if self.own.module(shared[0]) else self.steps[:1])
        return self._sentence(f"{what} {self.verb}", place._replace(call=None), tail, alone=True)

    def _repeats(self) -> Sentence | None:
        """More of what comes just before or after, where no names say what a block is."""
        side = self.side
        if len(self.steps) < 3 or side.has_calls or (self.leaves and self.own.parameters):
            return None
        for run in self.own.runs:
            steps = set(filter(side.is_step, run.ops()))
            total = len(run.instances)
            extra, rest = divmod(len(self.steps) * total, len(steps) or 1)
            if rest or not 0 < extra < total or steps.isdisjoint(self.steps):
                continue
            weighted = sum(op in side.weights for op in self.steps) // extra
            if self.leaves and weighted <= _MOST_WEIGHTED_OPS_OF_A_LAYER:
                return None
            what = "a block" if extra == 1 else f"{extra:,} blocks"
            tail = f": {self._sizes(total, total - extra)} such blocks in a row"
            place = self._place()._replace(call=None)
            return self._sentence(f"{what} {self.verb}", place, tail, alone=True)
        return None

    def _parallel(self) -> Sentence | None:
        """More layers from a shared value to a concatenation, which takes any number of inputs."""
        side, users = self.side, self.region.rewired
        if not (self.leaves and self._is_cut and any(map(side.is_op, self.entries))):
            return None
        if not all(ops.is_concat(side.nodes[node].op or "") for node, _ in users):
            return None
        if any(side.nodes[leaf].name in self.other.side.unconnected for leaf in self.leaves):
            return None
        join, partner = users[0]
        ours, theirs = len(side.inputs[join]), len(self.other.side.inputs[partner])
        what = "a parallel branch" if ours - theirs == 1 else f"{ours - theirs:,} parallel branches"
        place = Location("before", self.own.title(join))
        what += f" {self.verb}" + " or detached" * (not (self.added or self.other.side.is_export))
        return self._sentence(what, place, f": {self._sizes(ours, theirs)} branches")

    def _cut(self) -> Sentence | None:
        side = self.side
        if side.has_flow or not self._is_cut or not side.is_computation or self._left_the_model():
            return None
        users = [node for node, _ in self.region.rewired]
        if not self.leaves and all(ops.is_concat(side.nodes[node].op or "") for node in users):
            return None
        modules = [self.own.module(node) or "" for node in users]
        name = common_module(modules) if len(users) > 1 else ""
        place = Location("before", name or self.own.title(users[0]))
        if len(self.entries) == 1 and any(self.entries[0] in side.inputs[node] for node in users):
            place = Location("at", self.own.title(self.entries[0]))
        parameters = [leaf for leaf in self.leaves if side.nodes[leaf].is_parameter]
        tensors, ending = counted(len(parameters), "parameter tensor"), "s" * (len(parameters) == 1)
        if self.added:
            what, tail = "the graph is no longer cut", f"; {tensors} now get{ending} a gradient"
        else:
            what, tail = "the graph is cut", f"; {tensors} get{ending} no gradient"
        if not parameters:
            tail = ""
        ops_text = counted(self.op_count, "op") if self.op_count else "no op"
        tail += f" ({ops_text} {'added' if self.added else 'removed'})"
        kind: Kind = "reconnected" if self.added else "cut"
        return self._sentence(what, place, tail)._replace(kind=kind, size=0)

    def _left_the_model(self) -> bool:
        """An export lists every parameter, so one that it does not list is gone."""
        other = self.other.side
        names = [self.side.nodes[x].name for x in self.leaves if self.side.nodes[x].is_parameter]
        return (
            other.is_export
            and bool(names)
            and all(names)
            and other.unconnected.keys().isdisjoint(names)
        )

    def _branch(self) -> Sentence | None:
        """A second path to a join, where the other graph has only the first."""
        side = self.side
        join = self.steps[-1] if self.steps else -1
        if join < 0 or self.own.label(join) not in ("Add", "Cat") or len(side.inputs[join]) != 2:
            return None
        if [self.op_nodes] == [*self.own.whole_modules(self.op_nodes).values()] and self.leaves:
            return None  # Its class says more.
        theirs = {x for _, partner in self.region.rewired for x in self.other.side.inputs[partner]}
        trunk = [source for source in side.inputs[join] if self.partners[source] in theirs]
        fork, between = _branches(side, join)
        if len(trunk) != 1 or fork < 0:
            return None
        if trunk == [fork]:
            return self._sentence(f"residual branch {self.verb}", self._place())
        bypassed = [node for node in between if node not in self.members]
        is_skip = sum(
            node in side.weights for node in self.steps
        ) <= _MOST_WEIGHTED_OPS_OF_A_LAYER and not any(
            self.own.label(node) == "Linear" for node in self.steps[1:]
        )
        if is_skip and bypassed:
            place = self.own.of([join])
            if place.preposition != "in" and len(set(map(self.own.module, bypassed)) - {None}) == 1:
                place = self.own.of(bypassed)._replace(layer="")
            return self._sentence(f"skip connection {self.verb}", place)
        tail = f": {self.own.listing(self.steps[:-1])}"
        return self._sentence(f"side branch {self.verb}", self.own.of([join]), tail)


def _branches(side: Side, join: int) -> tuple[int, list[int]]:
    """The nearest node that both inputs of `join` come from, and the ops after it. Or -1."""
    reached = {source: source for source in side.inputs[join]}
    heap = sorted(-source for source in reached)
    forks: set[int] = set()
    between: list[int] = []
    while len(heap) + len(forks) > 1 and heap and len(between) < FARTHEST:
        node = -heapq.heappop(heap)
        if node in forks:
            return node, between
        between.append(node)
        for source in side.data_inputs(node):
            if source not in reached:
                reached[source] = reached[node]
                heapq.heappush(heap, -source)
            elif reached[source] != reached[node]:
                forks.add(source)
    return -1, []


def _siblings(places: Places, name: str) -> int:
    """How many modules are named as this one but for their last number."""
    stem = name.rstrip("0123456789")
    return sum(module.removeprefix(stem).isdigit() for module in places.parameters)
