"""How plausible it is that a value is some op's input.

Many graphs replay to one listing. Most give a convolution two weights or none, or put a ReLU
between it and its norm. These costs, with the shapes and names in `tensors`, tell them apart.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

from dotgrad.model import ops
from dotgrad.readers.listing import signatures
from dotgrad.readers.listing.boxes import ACCUMULATOR, ListedBox
from dotgrad.readers.listing.priors import Priors
from dotgrad.readers.listing.signatures import WEIGHT_NORMS, OpSignature, Slot
from dotgrad.readers.listing.tensors import (
    MISMATCH,
    Inputs,
    NodeOutput,
    Tensors,
    as_bias,
    as_weight,
    layer_fit,
    merged,
    passes_over,
)

_LAYERS = ("conv", "matrix", "norm")
GATES = {"Sigmoid", "Hardsigmoid"}
_MAY_DROP_CHANNELS = {"Max", "Min", "Amax", "Amin", "Sum"}
_KEEPS_WIDTH = {"Transpose", "Permute", "Clone", "Alias", "Cast", "Expand"}
_ON_PARAMETERS = {"T": 0, "Expand": 0, "ToCopy": 0, "View": 0.5, "Unsqueeze": 0.4, "": 0}
_ON_PARAMETERS |= dict.fromkeys(["Repeat", *WEIGHT_NORMS], 0)


class Costs:
    """The costs for one listing. The box after the last stands for the tuple of outputs."""

    def __init__(self, boxes: list[ListedBox], results: set[int]) -> None:
        self.boxes = boxes
        self.outputs = len(boxes)
        self.tensors, self.priors = Tensors(boxes, results), Priors(boxes)
        self.labels, self.categories = self.priors.labels, self.priors.categories
        self.signatures = [_signature(box, index in results) for index, box in enumerate(boxes)]
        self.signatures.append(signatures.OUTPUTS)
        self._is_modern = bool(results)
        self._discount_missing_parameters()
        # Competing parses mostly need the same costs.
        cached = lru_cache(maxsize=4096)
        self.placements = cached(self._placements)
        self.reserve = cached(self._reserve)
        self.advance_for = cached(self._advance_for)
        self.finish = cached(self._finish)

    def _discount_missing_parameters(self) -> None:
        """With fewer tensors than the layers take, some layers are frozen or have no scale."""
        families = Counter(signature.family for signature in self.signatures)
        short = set()
        if self.tensors.spare_vectors < sum(
            len(s.slots) - 1 for s in self.signatures if s.family == "norm"
        ):
            short.add("norm")
        if self.tensors.matrices < families["conv"] + families["matrix"]:
            short |= {"conv", "matrix"}
        for index, signature in enumerate(self.signatures):
            if signature.family in short:
                slots = tuple(
                    slot if slot.takes == "data" else slot._replace(omitted=slot.omitted / 6)
                    for slot in signature.slots
                )
                self.signatures[index] = signature._replace(slots=slots)

    def frozen_layer_cost(self, op: int, given: Inputs, before: int) -> float:
        """The cost of a layer without its weight, just before the box `before`.

        Whole modules are frozen, so such a layer seldom stands between two of one module.
        """
        if given.weight or self.signatures[op].family not in ("conv", "norm"):
            return 0
        return 0.05 * self.tensors.depth_at(before)

    def saved_tensor_cost(self, op: int, tensor: int) -> float | None:
        """The cost of a tensor that a Python function saved, or None if it cannot be one."""
        is_custom = self.categories[op] == "other"
        if self.boxes[tensor].name or (self._is_modern and not is_custom):
            return None
        if tensor in self.tensors.activations:
            return 0.1 if self.categories[op] in ("activation", "pool") else 0.4
        return 1 if is_custom or self.tensors.has_names else 2.5

    def _placements(
        self, op: int, given: Inputs, value: NodeOutput, pulled: bool
    ) -> list[tuple[float, int, Inputs]]:
        """The cost, the slot and the new summary for each way to make `value` the next input."""
        options = []
        for skipped, index, slot in self._open_slots(op, given, pulled, value):
            cost, after = self._fill(op, given, slot, value)
            cost += skipped + self.priors.edge_cost(value, op)
            options.append((cost, index, after._replace(slot=index + 1)))
        return options

    def _reserve(
        self, op: int, given: Inputs, value: NodeOutput
    ) -> tuple[float, int, Inputs] | None:
        """Put `value` into the slot that suits it best, ahead of its turn."""
        options = []
        for _, index, slot in self._open_slots(op, given, True, value):
            cost, after = self._fill(op, given, slot, value)
            options.append((cost, index, after._replace(reserved=given.reserved | 1 << index)))
        return min(options, default=None)

    def _advance_for(
        self, op: int, given: Inputs, pulled: bool, child: int
    ) -> tuple[float, bool] | None:
        """The least cost of `child` as the next input, and whether it must be a parameter.

        None means that there is no room for it.
        """
        slots = list(self._open_slots(op, given, pulled, None))
        if not slots:
            return None
        passes_on = self.passes_parameters(child)
        least = min(
            skipped + (0 if passes_on or slot.takes in ("data", "any") else slot.misused)
            for skipped, _, slot in slots
        )
        for_parameter = passes_on and all(slot.misused >= MISMATCH for _, _, slot in slots)
        return least + self.priors.edge_cost(NodeOutput(child), op), for_parameter

    def passes_parameters(self, op: int) -> bool:
        """Whether the op's result can still be a weight or a bias."""
        return all(slot.takes == "any" for slot in self.signatures[op].slots)

    def on_parameters(self, op: int) -> float:
        """The cost of an op whose inputs are all parameters."""
        stem = ops.stem(self.boxes[op].op or "") if self.labels[op] else ""
        return _ON_PARAMETERS.get(stem, 1.2) if self.passes_parameters(op) else 6

    def _finish(
        self, op: int, given: Inputs, pulled: bool, forks: bool
    ) -> tuple[float, NodeOutput]:
        """The cost of the slots that stay empty, and the op's result."""
        signature, flow = self.signatures[op], given.flow
        cost = 0.0
        for index in range(given.slot, len(signature.slots)):
            if not given.reserved >> index & 1:
                cost += self._omission(signature.slots[index], pulled, given.weight)
        label, category = self.labels[op], self.categories[op]
        is_frozen = bool(flow and flow.is_frozen)
        if signature.family in _LAYERS:
            cost *= 0.2 if is_frozen and not given.weight else 1
            is_frozen = not given.weight and not given.bias and cost < MISMATCH / 2
            cost += 0 if pulled else self._split_parameters_cost(op, given)
            cost += 0.7 * bool(flow and given.weight and passes_over(flow.name, given.weight.name))
        if pulled and not given.slot:
            cost = {"elementwise": cost + 0.8, "concat": 0}.get(signature.family, cost)
        if flow and flow.parameter is not None and signature.slots[0].takes == "any":
            shape = flow.shape if category == "shape" or label in WEIGHT_NORMS else None
            if shape and label == "Transpose":
                shape = shape[::-1]
            return cost + self.on_parameters(op), flow._replace(box=op, shape=shape, forks=forks)
        width = flow.width if flow else 0
        if signature.family in _LAYERS:
            width = layer_fit(signature, given)[1]
        elif signature.family == "concat":
            width = 0 if pulled or given.slot < 2 else width
        elif (
            signature.family == "other"
            or (category == "shape" and label not in _KEEPS_WIDTH)
            or label in _MAY_DROP_CHANNELS
        ):
            width = 0
        is_gate = label in GATES or bool(category == "shape" and flow and flow.is_gate)
        last_sum = flow.last_sum if flow else None
        if flow and label == "Add":
            is_alone = given.slot == 1 and not pulled
            # Its one operand is then a branch, which seldom ends in a fork or another sum.
            cost += 0.5 * (is_alone and (flow.forks or self.labels[flow.box] == "Add"))
            last_sum = op if is_alone or pulled or flow.forks else last_sum
        name = given.weight.name if given.weight else ""
        return cost, NodeOutput(op, None, name, None, width, forks, is_gate, is_frozen, last_sum)

    def _split_parameters_cost(self, op: int, given: Inputs) -> float:
        """The cost of a layer that has a module's weight without its bias, or the reverse."""
        signature, present = self.signatures[op], given.weight or given.bias
        if present is None or (given.weight and given.bias) or len(signature.slots) < 3:
            return 0
        if not present.name:
            return 1.0 * (signature.family == "norm")
        if given.bias:
            return MISMATCH * self.tensors.has_sibling(present.name, "weight")
        if not self.tensors.has_sibling(present.name, "bias"):
            return 0
        if signature.family == "norm":
            return MISMATCH
        # Another layer's bias may go to an Add, and with cuDNN it always does.
        return 0.0 if "Cudnn" in (self.boxes[op].op or "") else 1.0

    def _open_slots(
        self, op: int, given: Inputs, pulled: bool, value: NodeOutput | None
    ) -> Iterator[tuple[float, int, Slot]]:
        """Each slot that is left, with the cost of skipping those before it."""
        signature = self.signatures[op]
        # A pulled concat mostly gathers what the walk has already seen.
        skipped = 1.0 if pulled and given.reserved and signature.family == "concat" else 0.0
        for index in range(given.slot, len(signature.slots)):
            if not given.reserved >> index & 1:
                slot = signature.slots[index]
                yield skipped, index, slot
                if slot.takes == "any":
                    return
                skipped += self._omission(slot, pulled, given.weight or value)
        if signature.further is not None:
            yield skipped + signature.further, len(signature.slots), Slot("any", 0)

    def _omission(self, slot: Slot, pulled: bool, following: NodeOutput | None) -> float:
        if pulled:
            # Edges into an op that is already painted leave no trace.
            return min(slot.omitted, 0.4 if slot.takes in ("data", "any") else 2)
        if slot.takes == "data" and following and following.parameter is not None:
            if following.parameter == self.tensors.first_matrix:
                return 0
            if self.tensors.suits_the_input(following.shape):
                return 0.8
            if following.shape and len(following.shape) > 2 and following.shape[1] <= 3:
                return 2
        return slot.omitted

    def _fill(self, op: int, given: Inputs, slot: Slot, value: NodeOutput) -> tuple[float, Inputs]:
        signature = self.signatures[op]
        family = signature.family
        if value.box in self.tensors.activations:
            return MISMATCH, given
        if slot.takes in ("data", "any"):
            cost, flow = merged(family, self.labels[op], given.flow, value)
            if slot.takes == "data" and value.parameter is not None:
                cost += 1 if value.parameter == self.tensors.first_matrix else slot.misused
            after = given._replace(flow=flow)
        elif value.parameter is None:
            return slot.misused, given
        elif slot.takes == "weight":
            cost, after = as_weight(family, value), given._replace(weight=value)
        else:
            cost, after = as_bias(family, value), given._replace(bias=value)
            # A convolution's bias is reshaped only in order to be added.
            cost += family == "conv" and self.labels[value.box] == "View"
        if family in _LAYERS:
            cost += max(0, layer_fit(signature, after)[0] - layer_fit(signature, given)[0])
        return cost, after


def _signature(box: ListedBox, is_result: bool) -> OpSignature:
    if box.op is None or box.op == ACCUMULATOR:
        return signatures.RESULT if is_result else signatures.LEAF
    return signatures.signature_of(box.op)
