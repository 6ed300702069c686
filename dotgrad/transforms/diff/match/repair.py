"""Improves a matching along the edges, which an alignment of two sequences does not see.

Insert a ReLU on one of two branches that both end in a ReLU, and the alignment may call the
wrong one new, and so need two rewired edges. `Repair` tries the pairs that the wiring suggests,
follows each a little way, and keeps the part that raised the score (after Kernighan and Lin).
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

from dotgrad.model import ops
from dotgrad.model.diff import Pair
from dotgrad.model.names import without_digits, without_indices
from dotgrad.structure.alignment import UNPAIRED, inverse_of
from dotgrad.transforms.diff.side import Side

# Edges that one repair may look at.
BUDGET = 400_000

# A trial ends after this many pairs without a gain, or this far below its best score.
_PATIENCE = 24
_DEEPEST_LOSS = 10
# Of a node with more neighbours than this, only some suggest pairs.
_NEIGHBOURS = 12
_EPSILON = 1e-9
_INPUT = "value", "input"

# A pair of the same op is worth 1, and so are the edges of one value. These add to that.
_SAME_SHAPE = 0.5
_SAME_NAME_EXCEPT_NUMBERS = 0.5
_SAME_NAME_EXCEPT_INDICES = 0.25
_SAME_ATTRIBUTES = 0.1
# Where names are trusted, one outweighs the edges on both sides of its node.
_SAME_NAME = 4
# Two different ops stay a pair only if that makes an edge match.
_OTHER_OP = -0.01
# The share of an edge's worth that is lost if it arrives as another argument.
_OTHER_SLOT = 0.25


def disagreements(first: Side, second: Side, forward: list[int]) -> list[Pair]:
    """The matched nodes whose inputs are not each other's matches, one for one."""
    match, theirs = forward.__getitem__, second.inputs
    return [
        (a, b)
        for a, (b, sources) in enumerate(zip(forward, first.inputs, strict=True))
        if b >= 0 and tuple(map(match, sources)) != theirs[b]
    ]


def _neighbours(side: Side, *nodes: int) -> list[int]:
    rows = [each[node] for node in nodes if node >= 0 for each in (side.inputs, side.consumers)]
    return [other for row in rows for other in row[:_NEIGHBOURS]]


def _computed(side: Side, node: int) -> list[int]:
    return [x for x in side.inputs[node][:_NEIGHBOURS] if side.nodes[x].kind != "leaf"]


class Repair:
    """Takes a matching of ops, and changes it in place.

    Attributes:
        trusts_names: Equal names score high. Otherwise the numbers in names are ignored.
    """

    def __init__(self, first: Side, second: Side, backward: list[int], trusts_names: bool) -> None:
        self.first, self.second, self.trusts_names = first, second, trusts_names
        self.forward, self.backward = inverse_of(backward, len(first.nodes)), backward
        self._work_left = BUDGET
        self._slots: tuple[dict[int, dict[int, list[int]]], ...] = ({}, {})

    def run(self) -> bool:
        """Match the tensors, then improve the whole. False if the budget ran out."""
        self._match_tensors()
        mismatched = disagreements(self.first, self.second, self.forward)
        unsettled = deque(a for a, _ in mismatched)
        for a, b in mismatched:
            theirs = [self.backward[source] for source in self.second.inputs[b]]
            unsettled += [*self.first.inputs[a], *[source for source in theirs if source >= 0]]
        for pair in self._same_named_tensors() if self.trusts_names else ():
            unsettled += self._try(pair)
        waiting = set(unsettled)
        while unsettled and self._work_left > 0:
            a = unsettled.popleft()
            is_due = a in waiting and self.forward[a] >= 0
            waiting.discard(a)
            for pair in list(self._suggested(a, self.forward[a], any_op=True)) if is_due else ():
                touched = self._try(pair)
                unsettled += touched
                waiting.update(touched)
        self._match_leftover_tensors()
        self._match_swapped_neighbours()
        return self._work_left > 0

    def _match_tensors(self) -> None:
        """Pair each tensor with the most similar one that is next to its neighbours' matches."""
        first, second, forward, backward = self.first, self.second, self.forward, self.backward
        for a in first.tensors:
            near: list[int] = []
            for user in first.consumers[a][:3]:
                if forward[user] >= 0:
                    theirs, slot = second.inputs[forward[user]], self._slots_of(0, user)[a][0]
                    near += theirs[slot : slot + 1] + theirs[:_NEIGHBOURS]
            for source in first.inputs[a][:3]:
                if forward[source] >= 0:
                    near += second.consumers[forward[source]][-_NEIGHBOURS:]
            if free := [b for b in near if backward[b] < 0 and self._is_new(a, b)]:
                self._set(a, max(free, key=partial(self._likeness, a)))

    def _same_named_tensors(self) -> list[Pair]:
        """Tensors of one name and shape that are not matched to each other."""
        ours, theirs = (
            {side.nodes[x].name: x for x in side.tensors if side.present[x]}
            for side in (self.first, self.second)
        )
        pairs = [(a, theirs[name]) for name, a in ours.items() if name and name in theirs]
        old, new = self.first.nodes, self.second.nodes
        return [(a, b) for a, b in pairs if self._is_new(a, b) and old[a].shape == new[b].shape]

    def _match_leftover_tensors(self) -> None:
        """Pair what is left by name; then inputs, outputs and tensors without edges, in order."""

        def leftovers(side: Side, partners: list[int]) -> list[int]:
            left = [x for x in side.tensors if side.present[x] and partners[x] < 0]
            inputs = {x for x in left if (side.nodes[x].kind, side.nodes[x].role) == _INPUT}
            return [node for node in left if node in inputs or not side.consumers[node]]

        for a, b in self._same_named_tensors():  # Such as the weight of a layer that moved far.
            if max(self.forward[a], self.backward[b]) < 0:
                self._try((a, b))
        waiting: dict[str, deque[int]] = {}
        for b in leftovers(self.second, self.backward):
            waiting.setdefault(self.second.tokens[b], deque()).append(b)
        for a in leftovers(self.first, self.forward):
            if others := waiting.get(self.first.tokens[a]):
                self._set(a, others.popleft())

    def _match_swapped_neighbours(self) -> None:
        """Pair an op that changed places with its neighbour, which no edge would suggest."""
        first, second, forward = self.first, self.second, self.forward
        for a in first.ops:
            if forward[a] >= 0 or len(first.inputs[a]) != 1 or not first.consumers[a]:
                continue
            source, user = forward[first.inputs[a][0]], forward[first.consumers[a][0]]
            # The second graph must have closed the gap that the op left.
            if min(source, user) < 0 or source not in second.inputs[user]:
                continue
            for b in (*second.inputs[source][:_NEIGHBOURS], *second.consumers[user][:_NEIGHBOURS]):
                if self.backward[b] < 0 and self._is_new(a, b) and len(second.inputs[b]) == 1:
                    self._set(a, b)
                    break

    def _try(self, start: Pair) -> list[int]:
        """Pair `start` and what that suggests. Returns the nodes around what was kept."""
        queue = deque([start])
        undo: list[tuple[int, int, int, int]] = []
        fixed: tuple[set[int], set[int]] = (set(), set())
        gain = best = 0.0
        kept = 0
        while queue and len(undo) - kept < _PATIENCE and gain > best - _DEEPEST_LOSS:
            a, b = queue.popleft()
            if self.forward[a] == b or a in fixed[0] or b in fixed[1] or self._work_left <= 0:
                continue
            fixed[0].add(a)
            fixed[1].add(b)
            old_b, old_a = self.forward[a], self.backward[b]
            undo.append((a, b, old_b, old_a))
            if min(old_a, old_b) >= 0 and self._is_new(old_a, old_b):
                queue.appendleft((old_a, old_b))
            gain -= self._release(a) + self._release(old_a)
            self._set(a, b)
            gain += self._score(a, b)
            if gain > best + _EPSILON:
                best, kept = gain, len(undo)
            queue += self._suggested(a, b, any_op=False)
        for a, b, old_b, old_a in reversed(undo[kept:]):
            self.forward[a] = self.backward[b] = UNPAIRED
            self._set(a, old_b)
            self._set(old_a, b)
        near = []
        for a, b, old_b, old_a in undo[:kept]:
            near += [a, *_neighbours(self.first, a, old_a)]
            near += map(self.backward.__getitem__, _neighbours(self.second, b, old_b))
        return [node for node in near if node >= 0]

    def _set(self, a: int, b: int) -> None:
        if a >= 0 and b >= 0:
            self.forward[a], self.backward[b] = b, a

    def _release(self, a: int) -> float:
        """Unpair `a`, and return the score that this loses."""
        if a < 0 or self.forward[a] < 0:
            return 0
        b = self.forward[a]
        lost = self._score(a, b)
        self.forward[a] = self.backward[b] = UNPAIRED
        return lost

    def _suggested(self, a: int, b: int, *, any_op: bool) -> Iterator[Pair]:
        """Pairs of neighbours that would match one more edge. With `any_op`, ops may differ."""
        first, second = self.first, self.second
        ours, theirs = first.inputs[a], second.inputs[b]
        self._work_left -= 1 + (len(ours) + len(first.consumers[a])) // 8
        if len(ours) == len(theirs) and not first.is_unordered(a):
            by_slot = (pair for pair in zip(ours, theirs, strict=True) if self._is_new(*pair))
            yield from islice(by_slot, _NEIGHBOURS if any_op else None)
        for near, far in ((ours, theirs), (first.consumers[a], second.consumers[b])):
            our_rest, their_rest = self._mismatched(near, far)
            for x in our_rest:
                for y in their_rest:
                    if first.tokens[x] == second.tokens[y] or (any_op and self._may_replace(x, y)):
                        yield x, y

    def _is_new(self, a: int, b: int) -> bool:
        """Whether the two are the same kind of node, and not yet a pair."""
        return self.forward[a] != b and self.first.tokens[a] == self.second.tokens[b]

    def _mismatched(
        self, ours: Sequence[int], theirs: Sequence[int]
    ) -> tuple[list[int], list[int]]:
        """Those of each list whose match is not in the other."""
        matches = set(map(self.forward.__getitem__, ours))
        their_rest = [b for b in dict.fromkeys(theirs) if b not in matches]
        if not their_rest:
            return [], []
        others = set(theirs)
        our_rest = [a for a in dict.fromkeys(ours) if self.forward[a] not in others]
        return our_rest[:_NEIGHBOURS], their_rest[:_NEIGHBOURS]

    def _may_replace(self, a: int, b: int) -> bool:
        """Two different ops are a pair if they are of one category, or are in the same place."""
        first, second = self.first, self.second
        if not (first.is_op(a) and second.is_op(b)):
            return False
        categories = {ops.category(node.op or "") for node in (first.nodes[a], second.nodes[b])}
        if len(categories) == 1 and categories.isdisjoint(("other", "shape", "arithmetic")):
            return True
        sources = _computed(first, a), _computed(second, b)
        return all(
            not (ours or theirs) or not set(map(self.forward.__getitem__, ours)).isdisjoint(theirs)
            for ours, theirs in (sources, (first.consumers[a], second.consumers[b]))
        )

    def _score(self, a: int, b: int) -> float:
        """The score of the pair, with that of the edges which it keeps."""
        forward = self.forward
        sources, users = self._slots_of(0, a), set(self.first.consumers[a])
        self._work_left -= 1 + len(sources) + len(users)
        score = self._likeness(a, b)
        for source in sources:
            if forward[source] >= 0:
                score += self._edge(source, a)
        for user in users:
            if user != a and forward[user] >= 0:
                score += self._edge(a, user)
        return score

    def _edge(self, source: int, target: int) -> float:
        """A value's edges share one point, so cutting at a fork costs no more than in a chain."""
        other_source, other_target = self.forward[source], self.forward[target]
        theirs = self._slots_of(1, other_target).get(other_source)
        if theirs is None:
            return 0
        ours = self._slots_of(0, target)[source]
        in_place = ours == theirs or self.first.is_unordered(target)
        if self.first.details and self.second.details:
            result = self.first.detail((target, ours[0])).result
            in_place &= result == self.second.detail((other_target, theirs[0])).result
        fans = len(self.first.consumers[source]), len(self.second.consumers[other_source])
        share = 0.5 / fans[0] + 0.5 / fans[1]
        return min(len(ours), len(theirs)) * share - (0 if in_place else share * _OTHER_SLOT)

    def _slots_of(self, side: int, node: int) -> dict[int, list[int]]:
        """For each input of a node, the positions at which it is taken."""
        slots = self._slots[side].get(node)
        if slots is None:
            slots = self._slots[side][node] = {}
            for slot, source in enumerate((self.second if side else self.first).inputs[node]):
                slots.setdefault(source, []).append(slot)
        return slots

    def _likeness(self, a: int, b: int) -> float:
        if self.first.tokens[a] != self.second.tokens[b]:
            return _OTHER_OP
        ours, theirs = self.first.nodes[a], self.second.nodes[b]
        score = 1 + _SAME_SHAPE * (ours.shape == theirs.shape is not None)
        score += _SAME_ATTRIBUTES * (ours.attrs == theirs.attrs != ())
        name, other = (ours.module, theirs.module) if ours.op else (ours.name, theirs.name)
        if name and other and without_digits(name) == without_digits(other):
            score += _SAME_NAME_EXCEPT_NUMBERS
            score += _SAME_NAME_EXCEPT_INDICES * (without_indices(name) == without_indices(other))
            score += _SAME_NAME * (self.trusts_names and name == other)
        return score
