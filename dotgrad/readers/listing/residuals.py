"""Where the skip connection of an Add with one input may start.

The candidates are the nodes that every path to the Add passes (its dominators). A good one has:

- the same width as the Add;
- one whole module, such as `layer2.1`, between it and the Add;
- the end of another block before it, or the same ops behind it as in the other blocks.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from dotgrad.base.groups import common_prefix_length
from dotgrad.readers.listing.wiring import Candidate, Module, PartialGraph

_SCALINGS = {"Mul", "Div", "Dropout"}

Branch = tuple[str, ...]


@dataclass
class _Span:
    """What lies between a candidate and the Add.

    Attributes:
        joins: How many residual Adds.
        scope: The module that holds all its parameters, or None if none has a name.
        earliest: The module of its first op with parameters.
        lead: How many ops come before that one.
    """

    layers: int = 0
    joins: int = 0
    scope: Module | None = None
    earliest: Module = ()
    lead: int = 0

    def extend(self, wiring: PartialGraph, op: int) -> None:
        self.layers += wiring.categories[op] in ("linear", "attention")
        self.layers += len(wiring.data(op)) > 1
        is_join = wiring.is_residual(op)
        self.joins += is_join
        self.lead += 1
        # A join stands for its whole block, whose ops are no dominators.
        if module := wiring.latest_modules[op] if is_join else wiring.modules[op]:
            self.earliest, self.lead = module, 0
            # A layer is a module in its block, and a bare parameter is the block's own.
            is_bare = wiring.signatures[op].family == "elementwise" and not is_join
            owner = module if is_bare else module[:-1]
            self.scope = (
                owner if self.scope is None else owner[: common_prefix_length(self.scope, owner)]
            )


class Residuals:
    """One pass over a graph's Adds, which learns from an `earlier` one what a block looks like."""

    def __init__(self, wiring: PartialGraph, earlier: Residuals | None = None) -> None:
        self.wiring = wiring
        self._chosen: dict[int, Candidate] = {}
        self._lone_layers: Counter[Branch] = Counter()
        self._guesses = {add: c.branch for add, c in earlier._chosen.items()} if earlier else {}
        self._usual = Counter(self._guesses.values())
        self._usual_lone_layers = earlier._lone_layers if earlier else Counter[Branch]()
        self._preactivated = earlier._find_preactivated() if earlier else set()

    def candidates(self, add: int) -> Iterator[Candidate]:
        wiring = self.wiring
        chain = list(wiring.chain(wiring.inputs[add][0]))
        width, following = wiring.values[chain[0]].width, wiring.next_module(add)
        span = _Span()
        lone_layers = set()
        for index, source in enumerate(chain[1:], 1):
            span.extend(wiring, chain[index - 1])
            if not span.layers or _clash(width, wiring.values[source].width):
                continue
            branch = tuple(wiring.labels[box] for box in chain[: min(index, 24)])
            ends_a_block = self._ends_a_block(source)
            naming, is_module = _name_cost(span, wiring.latest_modules[source], following)
            cost = 0.01 * index + 2.2 * (span.layers == 1) + naming - 1.5 * ends_a_block
            cost += wiring.entry_cost(chain[index - 1], source)
            cost += 2.0 if span.joins else -self._equal_blocks(add, branch)
            if branch in self._preactivated and wiring.categories[source] == "activation":
                cost += 3.0
            # A skip around one layer is rare, unless block after block is no more than that.
            if is_module and span.layers == 1 and index > 1:
                layer = tuple(op for op in branch if op not in _SCALINGS)
                lone_layers.add(layer)
                cost -= 2.0 * (self._usual_lone_layers[layer] > 1)
            yield Candidate(cost, source, branch, ends_a_block and not span.joins)
        self._lone_layers.update(lone_layers)

        # Behind frozen layers, the first block's input needs no gradient and is not drawn.
        first = chain[-1]
        if span.layers and not span.joins and 0 < width == wiring.width_for(first):
            in_block = (
                span.scope is None or common_prefix_length(span.scope, wiring.modules[first]) > 0
            )
            branch = tuple(wiring.labels[box] for box in chain)
            yield Candidate(
                0.3 + 3.0 * (not in_block) - self._equal_blocks(add, branch), -1, branch
            )

    def accept(self, add: int, chosen: Candidate) -> None:
        if chosen.source < 0:
            self.wiring.first_blocks.add(add)
        elif chosen.ends_a_block:
            self._chosen[add] = chosen

    def _equal_blocks(self, add: int, branch: Branch) -> int:
        """How many other blocks consist of these ops, up to two."""
        return min(2, self._usual[branch] - (self._guesses.get(add) == branch))

    def _ends_a_block(self, box: int) -> bool:
        """Whether the op is a residual Add, or the norm or activation behind one."""
        wiring = self.wiring
        trailing = wiring.categories[box] in ("activation", "norm")
        return any(map(wiring.is_residual, [box, *wiring.data(box)[: int(trailing)]]))

    def _find_preactivated(self) -> set[Branch]:
        """Pre-activation blocks: there is an activation between two, but none after the last."""
        kinds, consumer = self.wiring.categories, self.wiring.consumer
        between = {c.branch for c in self._chosen.values() if kinds[c.source] == "activation"}
        last = {c.branch for add, c in self._chosen.items() if kinds[consumer(add)] != "activation"}
        return between & last


def _name_cost(span: _Span, before: Module, after: Module) -> tuple[float, bool]:
    """The cost of the span's names as a block's, and whether they make up a module."""
    if span.scope is None:
        return 0, False
    cut = common_prefix_length(span.earliest, before)
    cost = 0.6 * cut + (cut > common_prefix_length(span.earliest, after))
    # A group of blocks is not over while the next layer belongs to it.
    cost += bool(span.joins and span.scope and after[: len(span.scope)] == span.scope)
    if len(span.scope) <= cut:
        return cost + 3.0, False
    # If the first parameter is `body.1.weight`, then `body.0` belongs to the block as well.
    place = int(span.earliest[-1]) if re.fullmatch("[0-9]", span.earliest[-1]) else 0
    return cost + 1.5 * (span.lead < place and not span.joins), True


def _clash(first: int, second: int) -> bool:
    return bool(first and second and first != second)
