"""Finds trees of ops in a graph, as if the reshapes, copies and casts between them were not there.

    x = Value("x")
    op("Mul", x, op("Sigmoid", x))      # x * sigmoid(x), or sigmoid(x.float()) * x

A pattern lists an op's inputs as autograd has them, without those that need no gradient. So
`op("Mul", x)` is `x` times a constant. A match is refused if one of its inner values is also used
outside it, since a box around it would hide that edge.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from typing import NamedTuple

from dotgrad import ops
from dotgrad.layers.weights import Weights
from dotgrad.layers.wiring import Wiring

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


class Pattern(NamedTuple):
    """One way to spell a type of layer.

    Attributes:
        spans_modules: Its ops may be recorded in modules inside that of its last op.
    """

    type: str
    tree: Tree
    spans_modules: bool = False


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


class Matcher:
    """Recursion here follows a pattern, never the graph.

    Attributes:
        bound: The node of each named value, in the match that is being tried.
    """

    def __init__(self, wiring: Wiring, weights: Weights, taken: Container[int]) -> None:
        self.wiring, self.weights, self._taken = wiring, weights, taken
        self.bound: dict[str, int] = {}
        self._present = set(wiring.labels)
        self._unordered = {
            ops.label(each) for each in wiring.vocabulary if ops.is_commutative(each)
        }
        self._choices: dict[int, Mapping[str | None, list[Op | Value]]] = {}
        self._ops: list[int] = []
        self._shown: list[int] = []
        self._root, self._spans_modules = 0, False

    def last_labels(self, pattern: Pattern) -> set[str]:
        """What the last op of a match can be in this graph. Empty if the graph lacks some op."""
        return {label for label in self._options(pattern.tree) if label is not None}

    def match(self, pattern: Pattern, root: int) -> list[int] | None:
        """The ops of the first match that ends in `root`, in forward order."""
        self._root, self._spans_modules = root, pattern.spans_modules
        self.bound, self._ops, self._shown = {}, [], []
        for _ in self._tree(pattern.tree, root):
            if self._is_closed(found := set(self._ops)):
                return sorted(found)
        return None

    def _options(self, tree: Tree) -> Mapping[str | None, list[Op | Value]]:
        """What `tree` can be in this graph, by the label of its last op; None is any label."""
        if id(tree) not in self._choices:
            choices: dict[str | None, list[Op | Value]] = {}
            if isinstance(tree, Either):
                for inner in map(self._options, tree.options):
                    for label in {*choices, *inner}:
                        so_far = choices.get(label, choices.get(None, []))
                        choices[label] = so_far + inner.get(label, inner.get(None, []))
            elif isinstance(tree, Value):
                labels = [None] if tree.tree is None else self._options(tree.tree)
                choices = {label: [tree] for label in labels}
            elif all(map(self._options, tree.inputs)):
                choices = {label: [tree] for label in tree.labels & self._present}
            self._choices[id(tree)] = choices
        return self._choices[id(tree)]

    def _tree(self, tree: Tree, source: int) -> Iterator[None]:
        """Yields once for each way in which `source` fits, with `_ops` and `bound` set for it."""
        wiring, node, reshapes = self.wiring, source, []
        while wiring.is_reshape(node):
            reshapes.append(node)
            node = wiring.moves[node]
        choices = self._options(tree)
        for option in choices.get(wiring.labels[node]) or choices.get(None, []):
            if isinstance(option, Value):
                yield from self._value(option, node, source)
            elif self._is_free(node) and (option.test is None or option.test(self, node)):
                length, shown = len(self._ops), len(self._shown)
                self._ops += (node, *reshapes)
                self._shown += (node, *reshapes) if option.is_shown else ()
                yield from self._op(option, node)
                del self._ops[length:], self._shown[shown:]

    def _value(self, value: Value, node: int, source: int) -> Iterator[None]:
        name = value.name
        if value.test is not None and not value.test(self, source):
            return
        if name is not None and self.bound.get(name, node) != node:
            return
        is_new = name is not None and name not in self.bound
        if name is not None:
            self.bound[name] = node
        if value.tree is None:
            yield
        else:
            yield from self._tree(value.tree, source)
        if name is not None and is_new:
            del self.bound[name]

    def _op(self, tree: Op, node: int) -> Iterator[None]:
        sources = self.wiring.inputs[node]
        if tree.any_weights:
            sources = tuple(each for each in sources if each not in self.weights.carried)
        if len(sources) == len(tree.inputs):
            yield from self._all(tree.inputs, sources)
            if len(sources) == 2 and self.wiring.labels[node] in self._unordered:
                yield from self._all(tree.inputs, sources[::-1])

    def _all(self, trees: tuple[Tree, ...], sources: tuple[int, ...]) -> Iterator[None]:
        if not trees:
            yield
            return
        for _ in self._tree(trees[0], sources[0]):
            yield from self._all(trees[1:], sources[1:])

    def _is_free(self, node: int) -> bool:
        """Whether an op is in no layer yet, and recorded where the match's last op is."""
        if node in self._taken:
            return False
        ours, last = self.wiring.nodes[node], self.wiring.nodes[self._root]
        if ours.module == last.module:
            return ours.call == last.call
        outer = f"{last.module}." if last.module else ""
        return self._spans_modules and (ours.module or "").startswith(outer)

    def _is_closed(self, found: set[int]) -> bool:
        inputs, uses = self.wiring.inputs, self.wiring.uses
        inside = Counter([source for node in found for source in inputs[node]])
        hidden = found.difference(self._shown, [self._root])
        return all(inside[node] == uses[node] for node in hidden)
