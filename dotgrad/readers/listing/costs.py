"""How plausible it is that a value is some op's input.

A convolution that is handed `layer1.bn1.weight (64)` as its weight, or 128 channels where its
weight wants 64, replays as well as the right one. These costs are what tells them apart.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from dotgrad import ops
from dotgrad.model.node import Node
from dotgrad.readers.listing import signatures
from dotgrad.readers.listing.boxes import ACCUMULATOR, Box
from dotgrad.readers.listing.signatures import Signature, Slot

MISMATCH = 3.0
"""The cost of shapes or names that contradict each other. From here on, a step is reported."""

GATES = {"Sigmoid", "Hardsigmoid"}
_KEEPS_WIDTH = {"Transpose", "Permute", "Clone", "Alias", "Cast", "Expand"}
_ON_PARAMETERS = {"Transpose": 0, "Expand": 0, "Cast": 0, "View": 0.4, "Unsqueeze": 0.4, "": 0}
"""The cost of an op that takes parameters alone. Any other is rarer."""
# By (producer, consumer). Each occurs in real models, but more often it is a pulled op misread.
_ODD_EDGES = {
    ("activation", "activation"): 2.0,
    ("activation", "norm"): 0.9,
    ("pool", "norm"): 0.5,
    ("pool", "activation"): 0.3,
    ("norm", "norm"): 2.0,
    ("linear", "linear"): 0.4,
    ("linear", "pool"): 0.3,
}
# A layer, its norm and its activation are seldom tapped in between.
_ODD_FORKS = {("linear", "norm"): 2.0, ("linear", "activation"): 1.5, ("norm", "activation"): 1.5}


class Value(NamedTuple):
    """What later ops need to know of a finished node.

    Attributes:
        parameter: The tensor box that it was computed from, or None if data went into it.
        shape: A parameter's shape, where it is still known.
        width: The number of channels or features, or 0 if it is not known.
        forks: Whether it pulled consumers.
        is_gate: Whether it is a sigmoid, perhaps reshaped. Those multiply, and are not added.
    """

    box: int
    parameter: int | None = None
    shape: tuple[int, ...] | None = None
    width: int = 0
    forks: bool = False
    is_gate: bool = False


class Inputs(NamedTuple):
    """A summary of what an op has been given. Two parses with equal summaries go on alike.

    Attributes:
        slot: The first slot that can still be filled.
        reserved: Bits of the slots that were filled ahead of their turn.
        flow: The inputs that are no weight or bias, merged.
    """

    slot: int = 0
    reserved: int = 0
    flow: Value | None = None
    weight: Value | None = None
    bias: Value | None = None


class Costs:
    """The costs for one listing. The box after the last stands for the tuple of outputs."""

    def __init__(self, boxes: list[Box], results: set[int]) -> None:
        self.boxes = boxes
        self.outputs = len(boxes)
        self.labels = [ops.label(box.op) if box.op else "" for box in boxes] + [""]
        self.categories = [ops.category(box.op) if box.op else "" for box in boxes] + [""]
        self.signatures = [_signature(box, index in results) for index, box in enumerate(boxes)]
        self.signatures.append(signatures.OUTPUTS)
        tensors = {i: len(box.shape) for i, box in enumerate(boxes) if box.shape is not None}
        ranks = {index: rank for index, rank in tensors.items() if index not in results}
        self._first_matrix = next((index for index, rank in ranks.items() if rank > 1), None)
        self._forgive_missing_parameters(Counter(min(rank, 2) for rank in ranks.values()))
        # Rival parses mostly ask the same questions.
        remembered = lru_cache(maxsize=4096)
        self.placements = remembered(self._placements)
        self.reserve = remembered(self._reserve)
        self.least_for = remembered(self._least_for)
        self.finish = remembered(self._finish)

    def _forgive_missing_parameters(self, ranks: Counter[int]) -> None:
        """With too few tensors to go round, some layers are frozen or have no scale."""
        families = Counter(signature.family for signature in self.signatures)
        short = set()
        if ranks[1] < sum(len(s.slots) - 1 for s in self.signatures if s.family == "norm"):
            short.add("norm")
        if ranks[2] < families["conv"] + families["matrix"]:
            short |= {"conv", "matrix"}
        for index, signature in enumerate(self.signatures):
            if signature.family in short:
                slots = tuple(
                    slot if slot.takes == "data" else slot._replace(omitted=slot.omitted / 6)
                    for slot in signature.slots
                )
                self.signatures[index] = signature._replace(slots=slots)

    def leaf(self, box: int, tensor: int | None) -> Value:
        if tensor is None:
            return Value(box, box)
        name, shape = self.boxes[tensor].name, self.boxes[tensor].shape
        if not Node("leaf", name=name).is_parameter:
            return Value(box, width=shape[1] if shape and len(shape) in (2, 4, 5) else 0)
        return Value(box, tensor, shape)

    def _placements(
        self, op: int, given: Inputs, value: Value, pulled: bool
    ) -> list[tuple[float, int, Inputs]]:
        """The cost, the slot and the new summary for each way to make `value` the next input."""
        options = []
        for skipped, index, slot in self._open_slots(op, given, pulled, value):
            cost, after = self._fill(op, given, slot, value)
            cost += skipped + self._oddness(value, op)
            options.append((cost, index, after._replace(slot=index + 1)))
        return options

    def _reserve(self, op: int, given: Inputs, value: Value) -> tuple[float, int, Inputs] | None:
        """Put `value` into the slot that suits it best, ahead of its turn."""
        options = []
        for _, index, slot in self._open_slots(op, given, True, value):
            cost, after = self._fill(op, given, slot, value)
            cost += self._oddness(value._replace(forks=False), op)
            options.append((cost, index, after._replace(reserved=given.reserved | 1 << index)))
        return min(options, default=None)

    def _least_for(self, op: int, given: Inputs, pulled: bool, child: int) -> float | None:
        """A floor for the cost of `child` as the next input, or None if there is no room."""
        as_parameter = math.inf
        if all(slot.takes == "any" for slot in self.signatures[child].slots):
            as_parameter = 0
        return min(
            (
                skipped + (min(as_parameter, slot.misused) if slot.takes != "data" else 0)
                for skipped, _, slot in self._open_slots(op, given, pulled, None)
            ),
            default=None,
        )

    def _finish(self, op: int, given: Inputs, pulled: bool, forks: bool) -> tuple[float, Value]:
        """The cost of the slots that stay empty, and the op's result."""
        signature, flow = self.signatures[op], given.flow
        cost = 0.0
        for index in range(given.slot, len(signature.slots)):
            if not given.reserved >> index & 1:
                cost += self._omission(signature.slots[index], pulled, None)
        label, category = self.labels[op], self.categories[op]
        if pulled and not given.slot and signature.family == "elementwise":
            cost += 0.8
        if flow and flow.parameter is not None and signature.slots[0].takes == "any":
            shape = flow.shape if category == "shape" else None
            cost += _ON_PARAMETERS.get(label, 0.9)
            turned = shape and label == "Transpose"
            return cost, Value(
                op, flow.parameter, shape[::-1] if turned and shape else shape, 0, forks
            )
        width = flow.width if flow else 0
        if signature.family in ("conv", "matrix", "norm"):
            width = self._widths(op, given)[1]
        elif signature.family == "concat":
            width = 0 if pulled or given.slot < 2 else width
        elif signature.family == "other" or (category == "shape" and label not in _KEEPS_WIDTH):
            width = 0
        is_gate = label in GATES or bool(category == "shape" and flow and flow.is_gate)
        return cost, Value(op, width=width, forks=forks, is_gate=is_gate)

    def _open_slots(
        self, op: int, given: Inputs, pulled: bool, value: Value | None
    ) -> Iterator[tuple[float, int, Slot]]:
        """Each slot that is left, with the cost of skipping those before it."""
        signature = self.signatures[op]
        skipped = 0.0
        for index in range(given.slot, len(signature.slots)):
            if not given.reserved >> index & 1:
                slot = signature.slots[index]
                yield skipped, index, slot
                if slot.takes == "any":
                    return
                skipped += self._omission(slot, pulled, value)
        if signature.further is not None:
            yield skipped + signature.further, len(signature.slots), Slot("any", 0)

    def _omission(self, slot: Slot, pulled: bool, following: Value | None) -> float:
        if pulled:
            # Edges into an op that is already painted leave no trace.
            return min(slot.omitted, 0.4 if slot.takes in ("data", "any") else 2)
        if slot.takes == "data" and following and following.parameter is not None:
            if following.parameter == self._first_matrix:
                return 0
            if following.shape and len(following.shape) > 2 and following.shape[1] <= 3:
                return 2
        return slot.omitted

    def _fill(self, op: int, given: Inputs, slot: Slot, value: Value) -> tuple[float, Inputs]:
        family = self.signatures[op].family
        if slot.takes in ("data", "any"):
            cost = 0.0
            if slot.takes == "data" and value.parameter is not None:
                cost = 1 if value.parameter == self._first_matrix else slot.misused
            elif family in ("elementwise", "concat"):
                cost = (
                    sum(self._odd_operand(op, v) for v in (value, given.flow) if v)
                    if given.flow and (given.flow.parameter is None) != (value.parameter is None)
                    else 0
                )
            clash, flow = _merged(family, given.flow, value)
            after = given._replace(flow=flow)
        elif value.parameter is None:
            return slot.misused, given
        else:
            cost, clash = self._wrong_kind(family, slot, value), False
            after = given._replace(**{slot.takes: value})
            if (
                after.weight
                and after.bias
                and self._module(after.weight) != self._module(after.bias)
            ):
                cost += MISMATCH
        if family in ("conv", "matrix", "norm"):
            cost += max(0, self._widths(op, after)[0] - self._widths(op, given)[0])
        return cost + MISMATCH * clash, after

    def _odd_operand(self, op: int, value: Value) -> float:
        """Data is scaled and shifted by vectors, or by tensors with names of their own."""
        if value.parameter is None:
            return 0
        name, shape = self._name(value), value.shape or ()
        if name.endswith("weight"):
            return 0.8 if len(shape) < 2 and self.labels[op] in ("Mul", "Div") else 4
        return (
            4
            if not name
            and len(shape) > 1
            and min(shape[:2]) > 1
            or len(shape) == 4
            and shape[0] > 1
            else 0.8
        )

    def _wrong_kind(self, family: str, slot: Slot, value: Value) -> float:
        name = self._name(value)
        wrong = name.endswith("bias" if slot.takes == "weight" else "weight")
        if value.shape is not None:
            rank = len(value.shape)
            if slot.takes == "bias" or family == "norm":
                # Only LayerNorm scales by more than a vector.
                return MISMATCH * wrong + (
                    0 if rank < 2 else 2 if family == "norm" and rank < 4 else 5
                )
            if rank < 2 or (family == "conv" and rank < 3):
                return 2 * MISMATCH
            wrong = wrong or (family == "matrix" and rank > 2)
        return MISMATCH * wrong

    def _widths(self, op: int, given: Inputs) -> tuple[float, int]:
        """How badly a layer's input, weight and bias disagree, and the width of its result."""
        family = self.signatures[op].family
        width = given.flow.width if given.flow else 0
        weight = (given.weight and given.weight.shape) or ()
        bias = (given.bias and given.bias.shape) or ()
        if family == "norm":
            size = weight[0] if len(weight) == 1 and weight[0] > 1 else 0
            clash = (width and size and width != size) or (weight and bias and weight != bias)
            return MISMATCH * bool(clash), size or width
        if len(weight) < 2:
            return 0, 0
        takes_weight_last = self.signatures[op].slots[-1].takes == "weight"
        gives, takes = weight[1::-1] if takes_weight_last else weight[:2]
        if family == "conv":
            return _conv_widths(width, takes, gives, bias[0] if bias else 0)
        clash = (width and width != takes) or (len(bias) == 1 and bias[0] != gives)
        return MISMATCH * bool(clash), gives

    def _oddness(self, value: Value, op: int) -> float:
        pair = (self.categories[value.box], self.categories[op])
        cost = _ODD_EDGES.get(pair, 0.0) + (_ODD_FORKS.get(pair, 0.0) if value.forks else 0.0)
        if self.labels[value.box] == self.labels[op] and self.labels[op] not in ("", "Add"):
            cost += 0.25
        if value.is_gate and self.labels[op] == "Add":
            cost += 1
        return cost

    def _name(self, value: Value) -> str:
        return "" if value.parameter is None else self.boxes[value.parameter].name or ""

    def _module(self, value: Value) -> str:
        return self._name(value).rpartition(".")[0].removesuffix(".parametrizations.weight")


def _signature(box: Box, is_result: bool) -> Signature:
    if box.op is None or box.op == ACCUMULATOR:
        return signatures.RESULT if is_result else signatures.LEAF
    return signatures.signature_of(box.op)


def _merged(family: str, flow: Value | None, value: Value) -> tuple[bool, Value]:
    """Whether two operands disagree in width, and what they amount to."""
    if flow is None:
        return False, value._replace(box=0, forks=False)
    parameter = None if value.parameter is None else flow.parameter
    narrow, wide = sorted((flow.width, value.width))
    if family == "concat":
        return False, Value(0, parameter, width=narrow and narrow + wide)
    return family == "elementwise" and 1 < narrow < wide, Value(0, parameter, width=wide)


def _conv_widths(width: int, takes: int, gives: int, bias: int) -> tuple[float, int]:
    """The op's name tells neither a grouped nor a transposed convolution from a plain one."""
    if bias and bias != gives:
        transposed = takes and bias % takes == 0 and width in (0, gives)
        return 0 if transposed else MISMATCH, bias
    if width in (0, takes) or (takes == 1 and width == gives):
        return 0, gives
    if width == gives:
        return 1.5, bias
    grouped = takes and width % takes == 0 and gives % (width // takes) == 0
    return 1.5 if grouped else MISMATCH, gives
