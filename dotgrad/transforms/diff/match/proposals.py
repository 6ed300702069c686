"""Proposes which node of one graph is which node of the other.

No single clue is safe. Names mislead once an insertion renumbers the layers behind it, shapes
once a model is widened, and ops alone cannot tell two stages of a network apart. So each clue
gives its own proposal, and the caller keeps the one that needs the fewest edits.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from dotgrad.base.groups import common_prefix_length, overlap_counts
from dotgrad.model import ops
from dotgrad.model.node import Node
from dotgrad.structure.alignment import UNPAIRED, common_subsequence, inverse_of, slide
from dotgrad.transforms.diff.match.repair import Repair
from dotgrad.transforms.diff.side import Side

# A clue is what the weights of two ops must share for the ops to be aligned first.
Clue = Callable[[Node], Hashable]
_NAME: Clue = attrgetter("name")
_SHAPE: Clue = attrgetter("shape")

# These break ties between places where an inserted block may begin. Each costs less than one value
# that crosses the boundary. A norm or an activation belongs with the op before it.
_SPLITS_A_LAYER = 0.1
_BETWEEN_MODULES = 0.5


class Matching(NamedTuple):
    """The pairs of nodes between two graphs.

    Attributes:
        forward: For each node of the first side, its match, or `UNPAIRED`.
        minimal: False if a search ran out of its budget.
    """

    forward: list[int]
    backward: list[int]
    minimal: bool = True

    def mirrored(self) -> Matching:
        return Matching(self.backward, self.forward, self.minimal)


def quick_proposal(first: Side, second: Side) -> Matching:
    """From the ops alone, in the order in which the graphs hold them."""
    # Most changes of a setting, or of one kind of op, leave each node where it was.
    if first.inputs == second.inputs and first.present == second.present:
        kinds = {*zip(first.tokens, second.tokens, strict=True)}
        tensors = first.tensors + second.tensors
        keeps_tensors = all(first.tokens[x] == second.tokens[x] for x in tensors)
        if keeps_tensors and sum(ours != theirs for ours, theirs in kinds) < 2:
            same = [node if first.present[node] else UNPAIRED for node in range(len(first.nodes))]
            return Matching(same, list(same))
    return _aligned(first, first.ops, second, second.ops, None)


def proposals(first: Side, second: Side, *, with_clues: bool) -> Iterator[Matching]:
    """Matchings that keep blocks whole, those from the better clues first."""
    clues = [_NAME, _SHAPE] if first.names and second.names else [_SHAPE]
    for clue in [*clues * with_clues, None]:
        yield _aligned(first, first.line, second, second.line, clue)


def _aligned(
    first: Side, line: list[int], second: Side, other_line: list[int], clue: Clue | None
) -> Matching:
    tokens = list(map(first.tokens.__getitem__, line))
    other_tokens = list(map(second.tokens.__getitem__, other_line))
    keys: Sequence[Hashable] = tokens
    other_keys: Sequence[Hashable] = other_tokens
    if clue is None:
        partners, exact = common_subsequence(tokens, other_tokens)
    else:
        keys, other_keys = _keys(first, line, clue), _keys(second, other_line, clue)
        partners, exact = _anchored(keys, tokens, other_keys, other_tokens), True
    slide(keys, partners, _Boundaries(first, line).cost)
    other_partners = inverse_of(partners, len(other_line))
    slide(other_keys, other_partners, _Boundaries(second, other_line).cost)

    backward = [UNPAIRED] * len(second.nodes)
    line = [*line, UNPAIRED]
    for op, partner in zip(other_line, other_partners, strict=True):
        backward[op] = line[partner]
    repair = Repair(first, second, backward, trusts_names=clue is _NAME)
    return Matching(repair.forward, repair.backward, repair.run() and exact)


def _keys(side: Side, line: list[int], clue: Clue) -> list[Hashable]:
    """An op's token, in a tuple with its weights and the result that it takes, if it has any."""
    known: dict[int, list[Hashable]] = {
        op: [clue(side.nodes[leaf]) for leaf in leaves] for op, leaves in side.weights.items()
    }
    for (op, _), detail in side.details.items():
        if detail.result:
            known.setdefault(op, []).append(detail.result)
    return [(side.tokens[op], *known[op]) if op in known else side.tokens[op] for op in line]


def _anchored(
    keys: Sequence[Hashable],
    tokens: list[str],
    other_keys: Sequence[Hashable],
    other_tokens: list[str],
) -> list[int]:
    """Align the ops that have a tuple for a key by that, and the ops between by their tokens."""
    anchors = [at for at, key in enumerate(keys) if type(key) is tuple]
    others = [at for at, key in enumerate(other_keys) if type(key) is tuple]
    found = common_subsequence([keys[at] for at in anchors], [other_keys[at] for at in others])
    pairs = [(at, others[to]) for at, to in zip(anchors, found.partners, strict=True) if to >= 0]
    partners: list[int] = []
    start = 0
    for at, to in [*pairs, (len(keys), len(other_keys))]:
        between = common_subsequence(tokens[len(partners) : at], other_tokens[start:to]).partners
        partners += [UNPAIRED if partner < 0 else start + partner for partner in between]
        partners.append(to)
        start = to + 1
    return partners[:-1]


class _Boundaries:
    """Rates a stretch of the line as a block: few values cross its ends, and no layer is split."""

    def __init__(self, side: Side, line: list[int]) -> None:
        self.side, self.line = side, line

    def cost(self, start: int, end: int) -> float:
        return self._cut(start) + self._cut(end)

    def _cut(self, at: int) -> float:
        if not 0 < at < len(self.line):
            return 1
        last, following = (self.side.nodes[op] for op in self.line[at - 1 : at + 1])
        category = ops.category(following.op or "")
        belongs_to_last = category == "activation" or (category == "norm" and at > 1)
        apart = _module_boundary(last.module, following.module)
        return self._crossing[at] + _SPLITS_A_LAYER * belongs_to_last - apart

    @cached_property
    def _crossing(self) -> list[int]:
        """For each position, how many values are made before it and used from it on."""
        position = {op: at for at, op in enumerate(self.line)}
        spans = (
            (at + 1, max([at, *[position.get(user, at) for user in self.side.consumers[op]]]) + 1)
            for at, op in enumerate(self.line)
        )
        return overlap_counts(spans, len(self.line))


def _module_boundary(module: str | None, other: str | None) -> float:
    """Reward for a boundary between modules: whole if their paths differ at the root, else less."""
    if module is None or other is None:
        return 0
    paths = module.split("."), other.split(".")
    depth = common_prefix_length(*paths)
    return 0 if depth in map(len, paths) else _BETWEEN_MODULES / (1 + depth)
