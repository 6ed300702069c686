"""Adds what needs no gradient to a draft: `forward` nodes and edges, inputs and buffers."""

from __future__ import annotations

import math

import torch

from dotgrad.base.errors import DotgradError
from dotgrad.base.wording import counted, listed
from dotgrad.model import ops
from dotgrad.model.graph import Edge
from dotgrad.model.node import Node
from dotgrad.producer.capture import functions
from dotgrad.producer.capture.added_numbers import note_added_numbers
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.capture.records import TensorValue, TorchCall
from dotgrad.producer.capture.sketches import Sketcher
from dotgrad.producer.capture.slots import Slots, main_node
from dotgrad.producer.capture.value_nodes import ValueNodes

_SCALARS = ops.SCALARS | {"dropout_p"}
_UNNAMED_INPUT = ("value", "input", None)
_STATISTICS = ("running_mean", "running_var")


class ForwardPart:
    def __init__(self, values: ValueNodes) -> None:
        self._values, self._graph = values, values.graph
        self._draft, self._reach = values.draft, values.reach
        self._slots = Slots(values.draft.walk.ops)
        # The calls that ran with gradients off, and that depend on a trainable parameter.
        self._after_weights: set[TorchCall] = set()
        self._taken_by_functions: set[tuple[LiveNode, TensorValue]] = set()
        self._unexplained: dict[TensorValue, str] = {}  # Of unknown origin, each with its user.

    def add(self) -> None:
        reach, graph = self._reach, self._graph
        for call in reach.others:
            self._add_forward_node(call)
        for call, nodes in reach.nodes.items():
            self._link_autograd_nodes(call, nodes)
            if call.site.custom is None and functions.may_take(call.op, _SCALARS):
                self._add_scalars(call, nodes)
            if call.meta.device == "meta" and ops.label(call.op) == "Attention":
                self._save_as_kernel(call, nodes)
        for value, output in zip(reach.outputs, graph.outputs, strict=True):
            if not self._draft.tensors[output].requires_grad:
                self._link(value, output, 0, self._stop_behind(value))
        for value, key in reach.leaves.items():
            leaf = self._draft.leaves[key]
            if reach.maker(value) and graph.nodes[leaf].role == "input":
                self._link(value, leaf, 0, self._stop_behind(value))
        self._add_unused_inputs()
        note_added_numbers(graph, reach.flow.floats.get(reach.flow.step, {}))
        graph.facts.idle_ops = reach.idle_count()
        graph.facts.uses_transforms = reach.flow.saw_transform
        if reach.flow.sketcher:
            self._add_sketches(reach.flow.sketcher)
        if unexplained := self._unexplained:
            is_numpy = any(value.is_foreign for value in unexplained)
            way = "NumPy" if is_numpy else "torch.Tensor(...), extensions or other threads"
            graph.caveats.append(
                f"No torch call that was seen made {counted(len(unexplained), 'tensor')}, drawn as "
                f"input to {listed([*dict.fromkeys(unexplained.values())])}. Data is not followed "
                f"through {way}."
            )

    def _add_unused_inputs(self) -> None:
        flow = self._reach.flow
        unused = [value for value in flow.inputs if self._values.tensor_node(value) is None]
        names = [self._graph.nodes[self._values.source(value)[0]].name or "" for value in unused]
        if names and flow.first_export:
            self._graph.caveats.append(
                f"No torch call leads from {listed(names)} to an output. Data is not followed "
                f"through {flow.first_export}."
            )

    def _add_sketches(self, sketcher: Sketcher) -> None:
        reach, nodes = self._reach, self._graph.nodes
        if any(tensor.is_meta for tensor in self._draft.tensors.values()):
            raise DotgradError("tensors on meta have no values to sketch; use --device cpu")
        # What a custom Function computes on the way is no result of its node.
        taken = [
            value
            for call in (*reach.nodes, *reach.others)
            for value, _ in _shown_inputs(call)
            if call.site.custom is None
            or not (value.call and value.call.site.custom == call.site.custom)
        ]
        values = dict.fromkeys([*reach.flow.inputs, *taken, *reach.outputs])
        numbers = {self._values.source(value)[0]: value.sketch for value in values if value.sketch}
        for index, tensor in self._draft.tensors.items():
            if index not in numbers and (number := sketcher.add(tensor, may_change=False)):
                numbers[index] = number
        for index, number in numbers.items():
            sketch = sketcher.fetch(number)
            if sketch[0] == math.inf and nodes[index].kind == "output":  # As masked logits are.
                sketch += sketcher.of_partly_finite(self._draft.tensors[index])
            nodes[index] = nodes[index]._replace(values=sketch)

    def _add_forward_node(self, call: TorchCall) -> None:
        place, attrs = self._draft.place(call.site), tuple(call.settings().items())
        node = Node("forward", call.op, None, *call.meta, *place, attrs=attrs)
        index = self._values.forward[call] = self._draft.builder.add(node)
        if self._draft.timer and call.interval:
            self._draft.timer.without_gradient[index] = call.interval
        for slot, (value, has_gradient) in enumerate(_shown_inputs(call)):
            label = None
            if call.mode and (value.call in self._after_weights or value.parameter):
                if has_gradient or not value.parameter:
                    self._after_weights.add(call)
            elif not has_gradient or (value.call and value.call.mode):
                label = None if call.mode else self._stop_behind(value)
            elif call.mode or not (call.is_differentiable or call.site.custom is not None):
                label = call.mode or call.name
            self._link(value, index, slot, label, call)

    def _stop_behind(self, value: TensorValue) -> str | None:
        """Return what kept the gradient from a value, if no earlier edge has that label."""
        call = self._reach.maker(value)
        if call is None:
            return None
        if call in self._after_weights:
            return call.mode
        is_index = call.is_differentiable and not value.has_gradient
        return call.name or None if is_index else None

    def _link_autograd_nodes(self, call: TorchCall, nodes: list[LiveNode]) -> None:
        """Add an edge for each input of a call that autograd has none for."""
        missing, reach = {}, self._reach
        for position, (value, has_gradient) in enumerate(_shown_inputs(call)):
            maker, has_edge = reach.maker(value), has_gradient
            if maker and value not in reach.leaves:
                # The value may also lie inside the nodes, as it does in a custom Function.
                has_edge = maker in reach.nodes and (has_gradient or reach.nodes[maker] == nodes)
            if not has_edge:
                missing[position] = value
        if not missing or call.op == "aten::grad":  # The nodes of that are a whole backward pass.
            return
        if call.site.custom is None:
            places = self._slots.fill(call.op, nodes, {at: x.meta for at, x in missing.items()})
        else:
            places = {}
            for at, value in missing.items():
                if (nodes[0], value) not in self._taken_by_functions:
                    self._taken_by_functions.add((nodes[0], value))
                    places[at] = self._slots.append(nodes[0])
        for at, (node, slot) in places.items():
            value = missing[at]
            self._link(value, self._draft.ops[node], slot, self._stop_behind(value), call)

    def _add_scalars(self, call: TorchCall, nodes: list[LiveNode]) -> None:
        """Give arguments such as `eps` and `p` to the op that computes with them."""
        found = call.settings()
        if _SCALARS.isdisjoint(found):
            return
        indexes, label = self._values.ops[call], ops.label(call.op)
        labels = [ops.label(type(node).__name__) for node in nodes]
        main = nodes.index(main_node(nodes))
        if call.op == "aten::dropout" or label == labels[main]:
            self._set_scalars(indexes[main], {x: found[x] for x in found.keys() & ops.SCALARS})
        elif call.op == "aten::rms_norm" and "eps" in found and "Add" in labels:
            self._set_scalars(indexes[labels.index("Add")], {"other": found["eps"]})
        elif label == "Attention" and "Softmax" in labels and "dropout_p" in found:
            for at in range(labels.index("Softmax"), len(labels)):
                if labels[at] in ("Mul", "Dropout"):
                    self._set_scalars(indexes[at], {"p": found["dropout_p"]})

    def _set_scalars(self, index: int, scalars: dict[str, str]) -> None:
        node = self._graph.nodes[index]
        attrs = tuple(sorted((scalars | dict(node.attrs)).items()))
        self._graph.nodes[index] = node._replace(attrs=attrs)

    def _save_as_kernel(self, call: TorchCall, nodes: list[LiveNode]) -> None:
        """Count the memory that a fused attention kernel would save.

        On `meta` torch runs attention as several ops, which also save the attention weights. A
        kernel saves its operands and one number for each query.
        """
        metas = [value.meta for value, _ in call.inputs[:3]]
        sizes = [Node("value", shape=meta.shape).elements for meta in metas]
        width = getattr(torch, metas[0].dtype or "float32").itemsize
        total = sum(sizes) * width + 4 * sizes[0] // ((metas[0].shape or (1,))[-1] or 1)
        main = main_node(nodes)
        for live, index in zip(nodes, self._values.ops[call], strict=True):
            if (node := self._graph.nodes[index]).saved_bytes is not None:
                self._graph.nodes[index] = node._replace(saved_bytes=total * (live is main))

    def _link(
        self,
        value: TensorValue,
        target: int,
        slot: int,
        label: str | None,
        user: TorchCall | None = None,
    ) -> None:
        source, result = self._values.source(value)
        node = self._graph.nodes[source]
        is_unknown = value.call is None and (node.kind, node.role, node.name) == _UNNAMED_INPUT
        if is_unknown and user and user.site.call:
            self._unexplained[value] = self._graph.nodes[target].module or "the model"
        self._graph.links.append(Edge(source, target, slot, "forward", False, label, result))


def _shown_inputs(call: TorchCall) -> list[tuple[TensorValue, bool]]:
    """Return the inputs of a call, without the running statistics of a norm."""
    if call.op not in ("aten::batch_norm", "aten::instance_norm"):
        return call.inputs
    return [(x, grad) for x, grad in call.inputs if not (x.kept_as and x.kept_as[1] in _STATISTICS)]
