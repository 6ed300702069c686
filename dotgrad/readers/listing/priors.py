"""Costs of wiring that is rare in real models, and so mostly comes from a wrong parse."""

from __future__ import annotations

from itertools import takewhile

from dotgrad.model import ops
from dotgrad.readers.listing.boxes import ListedBox
from dotgrad.readers.listing.signatures import is_padding, signature_of
from dotgrad.readers.listing.tensors import NodeOutput

# By the categories of (producer, consumer).
_UNUSUAL_EDGES = {
    ("activation", "activation"): 2.0,
    ("activation", "norm"): 0.9,
    ("pool", "pool"): 0.5,
    ("shape", "norm"): 0.3,
    ("pool", "norm"): 0.5,
    ("pool", "activation"): 0.3,
    ("norm", "norm"): 2.0,
    ("linear", "linear"): 0.4,
    ("linear", "pool"): 0.3,
}
# Between a layer, its norm and its activation, a value rarely has a second consumer.
_UNUSUAL_FORKS = {
    ("linear", "shape"): 0.5,
    ("linear", "norm"): 2.0,
    ("linear", "activation"): 1.5,
    ("norm", "activation"): 1.5,
}
# These are usual where a branch starts, behind a stem or another block.
_BRANCH_STARTS = {("linear", "linear"), ("activation", "norm"), ("pool", "norm")}
_REDUCTIONS = {"Mean", "Max", "Amax", "AdaptiveMaxPool"}
_OTHER_BLOCK = 1.5


class Priors:
    """The costs that depend only on op names. An extra box at the end stands for the outputs."""

    def __init__(self, boxes: list[ListedBox]) -> None:
        self.labels = [ops.label(box.op) if box.op else "" for box in boxes] + [""]
        self.categories = [ops.category(box.op) if box.op else "" for box in boxes] + [""]
        self._families = [signature_of(box.op).family if box.op else "" for box in boxes] + [""]
        self._transposes = {i for i, box in enumerate(boxes) if box.op and ops.stem(box.op) == "T"}

    def pull_cost(self, op: int, neighbour: int | None) -> float:
        """The cost of calling `op` pulled, beside a `neighbour` that the same node pulled."""
        if not self.labels[op]:
            return 0
        beside = "" if neighbour is None else self.labels[neighbour]
        if beside == self.labels[op] or {beside, self.labels[op]} <= _REDUCTIONS:
            return 0.05
        cost = 0.6 if beside else 1.2
        # A pulled op's missing operand costs little, so calling an Add pulled must cost more.
        return cost + 0.6 * (self.labels[op] == "Add")

    def step_cost(self, op: int) -> float:
        """The cost of calling `op` a step of the walk. A long run of one op is mostly pulled."""
        if self._families[op] not in ("concat", "unary"):
            return 0
        alike = takewhile(self.labels[op].__eq__, reversed(self.labels[max(0, op - 8) : op]))
        return 0.5 * max(0, len(list(alike)) - 2)

    def branch_cost(self, puller: NodeOutput, operand: NodeOutput | None) -> float:
        """The cost of a branch that starts at `puller`, in a sum whose first operand is known.

        Both sides of a sum mostly start behind the same earlier sum.
        """
        if operand is None or puller.parameter is not None:
            return 0
        return _OTHER_BLOCK * (operand.last_sum != puller.last_sum)

    def edge_cost(self, value: NodeOutput, op: int, *, pulled: bool = False) -> float:
        """The cost of an edge from `value` to `op`, which it may have pulled."""
        producer, consumer = self.labels[value.box], self.labels[op]
        pair = (self.categories[value.box], self.categories[op])
        if pair in _BRANCH_STARTS and (pulled or (value.forks and pair[1] == "linear")):
            return 0
        cost = _UNUSUAL_EDGES.get(pair, 0.0)
        if value.forks and not pulled:
            cost += _UNUSUAL_FORKS.get(pair, 0.0)
        if producer == consumer and consumer not in ("", "Add", "Mul"):
            cost += 0.6 if pair[0] == "shape" else 0.25
        if producer in _REDUCTIONS and producer != consumer and pair[1] in ("pool", "norm"):
            cost += 0.8
        if value.box in self._transposes and self._families[op] not in ("matrix", "other", ""):
            cost += 1
        if value.is_gate and consumer == "Add":
            cost += 1
        if is_padding(producer) and pair[1] not in ("linear", "pool"):
            # Zeros also widen a shortcut, or fit a tensor to another.
            cost += 0.2 if producer.startswith("Constant") else 1.5
        return cost
