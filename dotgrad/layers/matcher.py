"""Finds trees of ops in a graph, as if the reshapes, copies and casts between them were not there.

    x = AnyNode("x")
    op("Mul", x, op("Sigmoid", x))      # x * sigmoid(x), or sigmoid(x.float()) * x

A tree lists an op's inputs without the constants, so `op("Mul", x)` is `x` times a constant. A
match is refused if one of its inner values is also used outside it, since a box around it would
hide that edge.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import NamedTuple

from dotgrad.layers.wiring import Wiring
from dotgrad.model import ops

Test = Callable[[Wiring, int], bool]


class Op(NamedTuple):
    """An op that has one of the short names `labels`, and passes the test.

    Attributes:
        is_shown: Its result may also be used outside the match, as attention's weights are.
        any_weights: It may have parameters as further inputs.
    """

    labels: list[str]
    inputs: tuple[Tree, ...]
    test: Test | None
    is_shown: bool
    any_weights: bool


class AnyNode(NamedTuple):
    """Any node that passes the test; the same node wherever the name is the same.

    It is no part of the match, unless `tree` says what it is made of.
    """

    name: str | None = None
    test: Test | None = None
    tree: Tree | None = None


# A list holds alternatives, of which the first that fits is taken.
Tree = Op | AnyNode | list["Tree"]


class LayerPattern(NamedTuple):
    """One tree of ops that computes a type of layer.

    Attributes:
        spans_modules: Its ops may be recorded in modules inside that of its last op.
        is_stated: Its test reads what a file records, so a match is not an inference.
    """

    type: str
    tree: Tree
    spans_modules: bool = False
    is_stated: bool = False


def op(
    labels: str,
    *inputs: Tree,
    test: Test | None = None,
    is_shown: bool = False,
    any_weights: bool = False,
) -> Op:
    return Op(labels.split(), inputs, test, is_shown, any_weights)


def maybe(labels: str, inner: Tree, *others: Tree) -> Tree:
    """`inner`, with or without one more op after it."""
    return [op(labels, inner, *others), inner]


# Alternatives, each with the choices for its inputs.
_Options = list[tuple[Op | AnyNode, list["_Choices"]]]
# A tree's alternatives by the label of their last op, with None for any label.
_Choices = dict[str | None, _Options]
# Linked lists, so that going back to try another alternative has nothing to undo.
_Goals = tuple[_Options, int, "_Goals"] | None
_Found = tuple[int, bool, "_Found"] | None


class Matcher:
    """A search with backtracking. Its recursion follows a tree, never the graph."""

    def __init__(
        self,
        wiring: Wiring,
        taken: Container[int],
        accepts: Callable[[LayerPattern, list[int]], bool],
    ) -> None:
        """A match has no op that is `taken` at the time, and is one that `accepts` passes."""
        self._wiring, self._taken, self._accepts = wiring, taken, accepts
        self._present = set(map(ops.label, wiring.vocabulary))
        self._unordered = set(filter(ops.is_commutative, self._present))
        self._choices: dict[int, _Choices] = {}
        nodes = range(len(wiring.nodes))
        self._origin = list(map(wiring.reshaped.get, nodes, nodes))
        self._labels = list(map(wiring.labels.__getitem__, self._origin))
        self._root, self._pattern = 0, LayerPattern("", [])

    def choices(self, tree: Tree) -> _Choices:
        """Leaves out the alternatives that need an op which this graph lacks."""
        if id(tree) not in self._choices:
            found: _Choices = {}
            if isinstance(tree, list):
                for inner in map(self.choices, tree):
                    found = {
                        label: found.get(label, found.get(None, []))
                        + inner.get(label, inner.get(None, []))
                        for label in {*found, *inner}
                    }
            elif isinstance(tree, AnyNode):
                inputs = [] if tree.tree is None else [self.choices(tree.tree)]
                found = {label: [(tree, inputs)] for label in (inputs[0] if inputs else [None])}
            elif all(inputs := list(map(self.choices, tree.inputs))):
                found = {x: [(tree, inputs)] for x in self._present.intersection(tree.labels)}
            self._choices[id(tree)] = found
        return self._choices[id(tree)]

    def match(self, pattern: LayerPattern, root: int) -> list[int] | None:
        """The ops of the first match that ends in `root`, in forward order."""
        self._root, self._pattern = root, pattern
        options = self._choices[id(pattern.tree)].get(self._labels[root], [])
        return self._solve((options, root, None), None, {})

    def _solve(self, goals: _Goals, found: _Found, named: dict[str, int]) -> list[int] | None:
        """Fits each goal's node to its options, given the ops `found` and the `named` values."""
        if goals is None:
            members = self._members(found)
            return members if members and self._accepts(self._pattern, members) else None
        options, source, rest = goals
        node = self._origin[source]
        for each, inputs in options:
            if isinstance(each, Op):
                for more in self._input_goals(each, inputs, node, rest):
                    if match := self._solve(more, (source, each.is_shown, found), named):
                        return match
                continue
            name, test, _ = each
            if (name and named.get(name, node) != node) or (
                test and not test(self._wiring, source)
            ):
                continue
            more = (inputs[0][self._labels[node]], source, rest) if inputs else rest
            if match := self._solve(more, found, {**named, name: node} if name else named):
                return match
        return None

    def _input_goals(
        self, tree: Op, inputs: list[_Choices], node: int, rest: _Goals
    ) -> list[_Goals]:
        """`rest` with the goals for an op's inputs, for each order in which their labels fit."""
        wiring, labels, sources = self._wiring, self._labels, self._wiring.inputs[node]
        if tree.any_weights:
            sources = tuple(each for each in sources if each not in wiring.weights.carried)
        if len(sources) != len(inputs):
            return []
        is_unordered = len(sources) == 2 and labels[node] in self._unordered
        orders = []
        for order in (sources, sources[::-1]) if is_unordered else (sources,):
            goals, at = rest, len(order)
            while at:
                at -= 1
                options = inputs[at].get(labels[order[at]]) or inputs[at].get(None)
                if not options:
                    break
                goals = (options, order[at], goals)
            else:
                orders.append(goals)
        fits = orders and self._is_free(node) and (tree.test is None or tree.test(wiring, node))
        return orders if fits else []

    def _is_free(self, node: int) -> bool:
        """Whether an op is in no layer yet, and recorded where the match's last op is."""
        if node in self._taken:
            return False
        ours, last = self._wiring.nodes[node], self._wiring.nodes[self._root]
        if ours.module == last.module:
            return ours.call == last.call
        outer = f"{last.module}." if last.module else ""
        return self._pattern.spans_modules and (ours.module or "").startswith(outer)

    def _members(self, found: _Found) -> list[int] | None:
        """The ops found with the reshapes between them, unless one is also used elsewhere."""
        wiring, origin = self._wiring, self._origin
        outside_uses: dict[int, int] = {}
        while found is not None:
            node, is_shown, found = found
            outside_uses[node] = 0 if is_shown else wiring.uses[node]
            while origin[node] != node:
                node = wiring.moves[node]
                outside_uses[node] = 0 if is_shown else wiring.uses[node]
        outside_uses[self._root] = 0
        for node in outside_uses:
            for source in wiring.inputs[node]:
                if source in outside_uses:
                    outside_uses[source] -= 1
        return sorted(outside_uses) if max(outside_uses.values()) <= 0 else None
