"""Describes nodes that only one graph has: blocks, skip connections, a part that was cut off.

An addition is a removal with the two graphs exchanged, so one class serves both.
"""

from __future__ import annotations

import heapq
from functools import cached_property

from dotgrad.base.wording import counted
from dotgrad.model import ops
from dotgrad.model.names import common_module, sorted_span_name, without_digits
from dotgrad.transforms.diff.describe.gradients import gradient_clause
from dotgrad.transforms.diff.describe.sentences import Sentence, excerpt
from dotgrad.transforms.diff.match.edits import EditRegion, Edits
from dotgrad.transforms.diff.places import FARTHEST, FEWEST_CALLS, Location
from dotgrad.transforms.diff.side import Side
from dotgrad.transforms.diff.spellings import may_be_dropout

# A convolution with its norm is a layer, or the projection of a skip; more makes a block.
_MOST_WEIGHTED_OPS_OF_A_LAYER = 2


class Unmatched:
    """The nodes of a region that the `own` graph has and the `other` lacks.

    Attributes:
        users: Each rewired node of the own graph, with its match.
        steps: The ops among the nodes that do more than prepare a weight.
    """

    def __init__(self, edits: Edits, region: EditRegion, *, added: bool) -> None:
        self.region, self.added = region, added
        self.own, self.other = (edits.new, edits.old) if added else (edits.old, edits.new)
        self.partners = edits.backward if added else edits.forward
        self.nodes = region.added if added else region.removed
        self.users = {pair[added]: pair[not added] for pair in region.rewired}
        self.side, self.members = self.own.side, set(self.nodes)
        self.steps = list(filter(self.side.is_step, self.nodes))
        self.leaves = [node for node in self.nodes if self.side.nodes[node].kind == "leaf"]
        self.op_count = sum(map(self.side.is_op, self.side.with_parts(self.nodes)))

    @cached_property
    def entries(self) -> list[int]:
        """The values from outside that the nodes take."""
        sources = (source for node in self.nodes for source in self.side.inputs[node])
        return [source for source in dict.fromkeys(sources) if source not in self.members]

    def status_in_other(self, leaf: int) -> str | None:
        """Why the other graph has this parameter without edges; None if it does not."""
        found = self.other.side.unconnected.get(self.side.nodes[leaf].name or "")
        return None if found is None else self.other.nodes[found].status

    @property
    def is_only_weights(self) -> bool:
        """Also true if the other graph has frozen the weights, and so lacks their ops."""
        statuses = set(map(self.status_in_other, self.leaves))
        is_frozen = statuses == {"frozen"} and not self.side.has_flow
        return bool(self.leaves) and (is_frozen or not self.steps) and self._is_cut

    @cached_property
    def _is_cut(self) -> bool:
        """Whether the users simply lack an input in the other graph."""
        for user, partner in self.users.items():
            ours, theirs = self.side.inputs[user], self.other.side.inputs[partner]
            if len(theirs) >= len(ours) or not {self.partners[x] for x in ours}.issuperset(theirs):
                return False
        return bool(self.users)

    @cached_property
    def _ends_in_concat(self) -> bool:
        return all(ops.is_concat(self.side.nodes[user].op or "") for user in self.users)

    def describe(self) -> Sentence:
        sentence = (
            self._named_blocks()
            or self._more_steps()
            or self._parallel_branches()
            or self._cut()
            or self._repeats()
            or self._side_branch()
            or self._ops()
        )
        line, weights = self.own.line, self.side.layers.weights.carried
        lines = excerpt(" ", [node for node in self.entries if node not in weights][-1:], line)
        lines += excerpt(self.own.sign, self.steps or self.nodes, line)
        return sentence._replace(lines=lines + excerpt(" ", [*self.users][:1], line))

    def for_each_module(self, sentence: Sentence) -> list[Sentence]:
        """Splits a sentence about several equal modules into one each, for `merged` to join."""
        own = self.own
        modules = own.whole_modules(self.steps) if sentence.kind == own.verb else {}
        names = {own.listing(members) for members in modules.values()}
        name = names.pop() if len(names) == 1 else None
        if sentence.tail or sentence.what != f"{name} ×{len(modules)} {own.verb}":
            return [sentence]
        alike = sentence._replace(what=f"{name} {own.verb}")
        return [
            alike._replace(place=Location("at", module), size=len(self.side.with_parts(members)))
            for module, members in modules.items()
        ]

    def _sentence(self, what: str, place: Location, tail: str = "") -> Sentence:
        return Sentence(self.own.verb, f"{what} {self.own.verb}", place, tail, size=self.op_count)

    def _sizes(self, total: int, extra: int) -> str:
        """Such as ": 4 → 6", where the own graph has a `total`, and the other lacks the `extra`."""
        was, now = (total - extra, total) if self.added else (total, total - extra)
        return f": {was:,} → {now:,}"

    def _more(self, extra: int, noun: str, place: Location, tail: str = "") -> Sentence:
        """Such as "2 blocks added in layer3". Each place gets a sentence of its own."""
        what = f"a {noun}" if extra == 1 else counted(extra, noun)
        return self._sentence(what, place._replace(call=None), tail)._replace(alone=True)

    def _place(self) -> Location:
        place = self.own.of(self.steps or self.nodes)
        if place.layer or place.preposition != "in":
            return place
        is_own_name = self.leaves or place.name in map(self.own.module, self.nodes)
        is_layer = not any(name.startswith(f"{place.name}.") for name in self.own.parameters)
        return place._replace(preposition="at") if is_layer and is_own_name else place

    def _ops(self) -> Sentence:
        own, side = self.own, self.side
        is_unclear = not side.has_flow and all(
            own.label(node) == "Mul" and may_be_dropout(side, node) for node in self.nodes
        )
        tail = ": dropout, or a constant factor" if is_unclear else ""
        return self._sentence(own.listing(self.nodes), self._place(), tail)

    def _named_blocks(self) -> Sentence | None:
        """The sentence for whole numbered modules, such as `layer3.2` to `layer3.5`."""
        names, are_modules = self.own.covering(self.leaves)
        series = {(without_digits(name), name.rpartition(".")[0]) for name in names}
        owners = {self.side.nodes[leaf].owner for leaf in self.leaves}
        if not are_modules or len(series) != 1 or not names[0][-1].isdigit() or owners <= {*names}:
            return None
        stem = names[0].rstrip("0123456789")
        ours, theirs = (
            sum(module.removeprefix(stem).isdigit() for module in places.parameters)
            for places in (self.own, self.other)
        )
        if not theirs:
            return None
        if ours - theirs != len(names):
            return self._more(len(names), "block", Location("at", sorted_span_name(names)))
        place = Location("in", names[0].rpartition(".")[0] or "the model")
        return self._more(len(names), "block", place, f"{self._sizes(ours, len(names))} blocks")

    def _more_steps(self) -> Sentence | None:
        """The sentence for more calls of a recurrent cell whose weights both graphs have."""
        side = self.side
        shared = [node for node in self.entries if side.nodes[node].kind == "leaf"]
        if self.leaves or not shared or not all(side.nodes[x].is_parameter for x in shared):
            return None
        users = min((side.consumers[leaf] for leaf in shared), key=len)
        extra = len(self.members.intersection(users))
        if extra == len(users) or len(users) < FEWEST_CALLS or len(self.steps) < 2:
            return None
        place = self.own.of(shared if self.own.module(shared[0]) else self.steps[:1])
        return self._more(extra, "step", place, f"{self._sizes(len(users), extra)} steps")

    def _repeats(self) -> Sentence | None:
        """The sentence for more repeats of a block, in a graph whose blocks have no names."""
        side = self.side
        if len(self.steps) < 3 or side.calls or (self.leaves and self.own.parameters):
            return None
        for total, steps in self.own.runs:
            extra, rest = divmod(len(self.steps) * total, len(steps) or 1)
            if rest or not 0 < extra < total or steps.isdisjoint(self.steps):
                continue
            weighted = sum(op in side.weights for op in self.steps) // extra
            if self.leaves and weighted <= _MOST_WEIGHTED_OPS_OF_A_LAYER:
                return None
            tail = f"{self._sizes(total, extra)} such blocks in a row"
            return self._more(extra, "block", self._place(), tail)
        return None

    def _parallel_branches(self) -> Sentence | None:
        """The sentence for more branches between a shared value and a concatenation."""
        side, other = self.side, self.other.side
        is_branch = self._is_cut and self._ends_in_concat and any(map(side.is_op, self.entries))
        if not (is_branch and self.leaves) or any(map(self.status_in_other, self.leaves)):
            return None
        join, partner = next(iter(self.users.items()))
        total, place = len(side.inputs[join]), Location("before", self.own.title(join))
        extra = total - len(other.inputs[partner])
        what = "a parallel branch" if extra == 1 else f"{extra:,} parallel branches"
        found = self._sentence(what, place, f"{self._sizes(total, extra)} branches")
        is_known = self.added or other.is_export
        return found if is_known else found._replace(what=f"{found.what} or detached")

    def _cut(self) -> Sentence | None:
        """The sentence for a `detach`. Autograd's graph lacks all that comes before one."""
        own, side, users = self.own, self.side, list(self.users)
        if side.has_flow or not self._is_cut or not side.is_computation:
            return None
        parameters = [leaf for leaf in self.leaves if side.nodes[leaf].is_parameter]
        is_named = parameters and all(side.nodes[leaf].name for leaf in parameters)
        # An export lists every parameter, so one that it does not list has left the model.
        has_left = is_named and not any(map(self.status_in_other, parameters))
        if (has_left and self.other.side.is_export) or (self._ends_in_concat and not self.leaves):
            return None
        name = common_module(own.module(node) or "" for node in users) if len(users) > 1 else ""
        place = Location("before", name or own.title(users[0]))
        if len(self.entries) == 1 and any(self.entries[0] in side.inputs[node] for node in users):
            place = Location("at", own.title(self.entries[0]))
        tail = gradient_clause(len(parameters), is_lost=not self.added)
        tail += f" ({counted(self.op_count, 'op') if self.op_count else 'no op'} {own.verb})"
        if self.added:
            return Sentence("reconnected", "the graph is no longer cut", place, tail)
        return Sentence("cut", "the graph is cut", place, tail)

    def _side_branch(self) -> Sentence | None:
        """The sentence for a second path to a sum or a concatenation, such as a skip connection."""
        own, side, join = self.own, self.side, self.steps[-1] if self.steps else -1
        if join < 0 or own.label(join) not in ("Add", "Cat") or len(side.inputs[join]) != 2:
            return None
        members = list(filter(side.is_op, self.nodes))
        if self.leaves and [members] == [*own.whole_modules(members).values()]:
            return None  # It is a whole module, whose class says more.
        theirs = {x for partner in self.users.values() for x in self.other.side.inputs[partner]}
        trunk = [source for source in side.inputs[join] if self.partners[source] in theirs]
        fork, between = _fork(side, join)
        if len(trunk) != 1 or fork < 0:
            return None
        if trunk == [fork]:
            return self._sentence("residual branch", self._place())
        place, bypassed = own.of([join]), [node for node in between if node not in self.members]
        is_small = sum(op in side.weights for op in self.steps) <= _MOST_WEIGHTED_OPS_OF_A_LAYER
        if not (bypassed and is_small) or "Linear" in map(own.label, self.steps[1:]):
            return self._sentence("side branch", place, f": {own.listing(self.steps[:-1])}")
        if place.preposition != "in" and len(set(map(own.module, bypassed)) - {None}) == 1:
            place = own.of(bypassed)._replace(layer="")
        return self._sentence("skip connection", place)


def _fork(side: Side, join: int) -> tuple[int, list[int]]:
    """The nearest node that both inputs of `join` come from, or -1; and the ops after that node."""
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
