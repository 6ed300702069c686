"""Finds trees of ops in a graph, as if the reshapes, copies and casts between them were not there.

    x = Value("x")
    op("Mul", x, op("Sigmoid", x))      # x * sigmoid(x), or sigmoid(x.float()) * x

A pattern lists an op's inputs as autograd has them, without those that need no gradient. So
`op("Mul", x)` is `x` times a constant. A match is refused if one of its inner values is also used
outside it, since a box around it would hide that edge.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import NamedTuple

from dotgrad.layers.weights import Weights
from dotgrad.layers.wiring import Wiring
from dotgrad.model import ops

Test = Callable[["Matcher", int], bool]


class Op(NamedTuple):
    """
    Attributes:
        labels: The short names that the op may have.
        is_shown: Its result may also be used outside the match, as attention's weights are.
        any_weights: Inputs that are parameters are passed over.
    """

    labels: frozenset[str]
    inputs: tuple[Tree, ...]
    test: Test | None = None
    is_shown: bool = False
    any_weights: bool = False


class Value(NamedTuple):
    """Any node that passes the test; the same node wherever the name is the same.

    It is no part of the match, unless `tree` says what it is made of.
    """

    name: str | None = None
    test: Test | None = None
    tree: Tree | None = None


class Either(NamedTuple):
    """The first option that fits."""

    options: tuple[Tree, ...]


Tree = Op | Value | Either


class Match(NamedTuple):
    """The ops that fit a pattern, in forward order, and the values that it names."""

    wiring: Wiring
    weights: Weights
    ops: list[int]
    operands: dict[str, int]

    @property
    def steps(self) -> list[int]:
        return [op for op in self.ops if op not in self.wiring.moves]

    def inputs(self, op: int) -> tuple[int, ...]:
        return self.wiring.inputs[op]


class Pattern(NamedTuple):
    """One way to spell a type of layer.

    Attributes:
        check: Says whether recorded calls that fit the tree also compute what they should.
        spans_modules: Its ops may be recorded in modules inside that of its last op.
        is_stated: Its test reads what a file records, so a match is no inference.
    """

    type: str
    tree: Tree
    check: Callable[[Match], bool] | None = None
    spans_modules: bool = False
    is_stated: bool = False


def op(
    labels: str,
    *inputs: Tree,
    test: Test | None = None,
    is_shown: bool = False,
    any_weights: bool = False,
) -> Op:
    return Op(frozenset(labels.split()), inputs, test, is_shown, any_weights)


def either(*options: Tree) -> Either:
    return Either(options)


def maybe(labels: str, inner: Tree, *others: Tree) -> Either:
    """`inner`, perhaps behind one more op."""
    return either(op(labels, inner, *others), inner)


class _Option(NamedTuple):
    """An `Op` or a `Value`, with the choices for each of its inputs, or for its tree."""

    tree: Op | Value
    inputs: list[_Choices]


# What a tree can be in one graph, by the label of its last op. None stands for any label.
_Choices = dict[str | None, list[_Option]]
# Linked lists, so that going back to try another option undoes nothing.
_Goals = tuple[_Choices, int, "_Goals"] | None
_Found = tuple[int, bool, "_Found"] | None


class Matcher:
    """A search with backtracking. Its recursion follows a pattern, never the graph."""

    def __init__(self, wiring: Wiring, weights: Weights, taken: Container[int]) -> None:
        self.wiring, self.weights, self._taken = wiring, weights, taken
        self._present = set(wiring.labels)
        self._unordered = {ops.label(op) for op in wiring.vocabulary if ops.is_commutative(op)}
        self._choices: dict[int, _Choices] = {}
        # Each node, or for a reshape the node that its chain starts from.
        self._origin = list(range(len(wiring.nodes)))
        for move, source in wiring.moves.items():
            if wiring.labels[move] in ops.RESHAPES:
                self._origin[move] = self._origin[source]
        self._root, self._pattern = 0, Pattern("", Value())

    def last_labels(self, pattern: Pattern) -> set[str]:
        """What the last op of a match can be in this graph. Empty if the graph lacks some op."""
        return {label for label in self._choices_of(pattern.tree) if label is not None}

    def match(self, pattern: Pattern, root: int) -> Match | None:
        """The first match that ends in `root`."""
        self._root, self._pattern = root, pattern
        return self._solve((self._choices[id(pattern.tree)], root, None), None, {})

    def _choices_of(self, tree: Tree) -> _Choices:
        if id(tree) not in self._choices:
            choices: _Choices = {}
            if isinstance(tree, Either):
                for inner in map(self._choices_of, tree.options):
                    choices = {
                        label: choices.get(label, choices.get(None, []))
                        + inner.get(label, inner.get(None, []))
                        for label in {*choices, *inner}
                    }
            elif isinstance(tree, Value):
                inputs = [] if tree.tree is None else [self._choices_of(tree.tree)]
                labels = list(inputs[0]) if inputs else [None]
                choices = {label: [_Option(tree, inputs)] for label in labels}
            elif all(inputs := list(map(self._choices_of, tree.inputs))):
                choices = {label: [_Option(tree, inputs)] for label in tree.labels & self._present}
            self._choices[id(tree)] = choices
        return self._choices[id(tree)]

    def _solve(self, goals: _Goals, found: _Found, bound: dict[str, int]) -> Match | None:
        """Fit each goal's node to its choices, given the ops `found` and the values `bound`."""
        if goals is None:
            members = self._members(found)
            match = Match(self.wiring, self.weights, members, bound) if members else None
            return match if match and self._holds(match) else None
        choices, source, rest = goals
        node = self._origin[source]
        for tree, inputs in choices.get(self.wiring.labels[node]) or choices.get(None) or ():
            if isinstance(tree, Op):
                for more in self._input_goals(tree, inputs, node, rest):
                    if match := self._solve(more, (source, tree.is_shown, found), bound):
                        return match
            elif tree.name is None or bound.get(tree.name, node) == node:
                if tree.test is not None and not tree.test(self, source):
                    continue
                more = (inputs[0], source, rest) if inputs else rest
                if match := self._solve(
                    more, found, {**bound, tree.name: node} if tree.name else bound
                ):
                    return match
        return None

    def _holds(self, match: Match) -> bool:
        check = self._pattern.check
        return check is None or not all(map(self.wiring.is_call, match.ops)) or check(match)

    def _input_goals(
        self, tree: Op, inputs: list[_Choices], node: int, rest: _Goals
    ) -> list[_Goals]:
        """`rest` with the goals for an op's inputs, for each order in which their labels fit."""
        labels, origin, sources = self.wiring.labels, self._origin, self.wiring.inputs[node]
        if tree.any_weights:
            sources = tuple(each for each in sources if each not in self.weights.carried)
        if len(sources) != len(inputs):
            return []
        is_unordered = len(sources) == 2 and labels[node] in self._unordered
        orders = []
        for order in (sources, sources[::-1]) if is_unordered else (sources,):
            goals, at = rest, len(order)
            for choices in reversed(inputs):
                at -= 1
                if None not in choices and labels[origin[order[at]]] not in choices:
                    break
                goals = (choices, order[at], goals)
            else:
                orders.append(goals)
        fits = orders and self._is_free(node) and (tree.test is None or tree.test(self, node))
        return orders if fits else []

    def _is_free(self, node: int) -> bool:
        """Whether an op is in no layer yet, and recorded where the match's last op is."""
        if node in self._taken:
            return False
        ours, last = self.wiring.nodes[node], self.wiring.nodes[self._root]
        if ours.module == last.module:
            return ours.call == last.call
        outer = f"{last.module}." if last.module else ""
        return self._pattern.spans_modules and (ours.module or "").startswith(outer)

    def _members(self, found: _Found) -> list[int] | None:
        """The ops found with the reshapes between them, unless one is also used elsewhere."""
        wiring, origin = self.wiring, self._origin
        unused: dict[int, int] = {}
        while found is not None:
            node, is_shown, found = found
            unused[node] = 0 if is_shown else wiring.uses[node]
            while origin[node] != node:
                node = wiring.moves[node]
                unused[node] = 0 if is_shown else wiring.uses[node]
        unused[self._root] = 0
        for node in unused:
            for source in wiring.inputs[node]:
                if source in unused:
                    unused[source] -= 1
        return sorted(unused) if max(unused.values()) <= 0 else None
