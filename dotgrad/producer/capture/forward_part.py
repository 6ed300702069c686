"""Adding what needs no gradient to a draft: `forward` nodes and edges, inputs and buffers."""

from __future__ import annotations

from functools import cached_property

import torch

from dotgrad.base.errors import DotgradError
from dotgrad.base.wording import counted, listed
from dotgrad.model import ops
from dotgrad.model.graph import Link
from dotgrad.model.node import Node
from dotgrad.producer.capture import calls
from dotgrad.producer.capture.autograd_part import AutogradPart
from dotgrad.producer.capture.code_runs import invocations_of
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.capture.numbers import note_added_numbers
from dotgrad.producer.capture.outer_graph import add_calls
from dotgrad.producer.capture.reach import Reach
from dotgrad.producer.capture.records import Call, Value
from dotgrad.producer.capture.sketches import Sketcher
from dotgrad.producer.capture.slots import Slots, main_node
from dotgrad.producer.capture.tensor_nodes import TensorNodes

_SCALARS = ops.SCALARS | {"dropout_p"}
_UNNAMED_INPUT = ("value", "input", None)
_STATISTICS = ("running_mean", "running_var")


class ForwardPart:
    def __init__(self, draft: AutogradPart, reach: Reach) -> None:
        self._draft, self._reach = draft, reach
        self._graph = draft.builder.graph
        self._slots = Slots(draft.walk.ops)
        self._forward: dict[Call, int] = {}
        self._tensors = TensorNodes(draft, reach, self._forward)
        self._holds_weights: set[Call] = set()  # Calls with gradients off, behind trainable ones.
        self._unexplained: dict[Value, str] = {}

    def add(self) -> None:
        reach, graph = self._reach, self._graph
        for call in reach.others:
            module, number = self._draft.place_of(call.site.module)
            self._forward[call] = self._draft.builder.add(
                Node(
                    "forward",
                    call.signature.op,
                    None,
                    *call.meta,
                    module=module,
                    call=number,
                    source=call.site.source,
                    attrs=tuple(calls.settings(call.signature).items()),
                )
            )
            self._link_forward_node(call)
            if self._draft.timer and call.site.interval and call.serial is not None:
                self._draft.timer.without_gradient[self._forward[call]] = call.site.interval
        for call, nodes in reach.nodes.items():
            self._link_autograd_nodes(call, nodes)
            self._add_scalars(call, nodes)
            if call.meta.device == "meta" and ops.label(call.signature.op) == "Attention":
                self._save_as_kernel(call, nodes)
        for value, output in zip(reach.outputs, graph.outputs, strict=True):
            if not self._draft.tensors[output].requires_grad:
                self._link(value, output, 0, self._stop_behind(value))
        for value, key in reach.leaves.items():
            leaf = self._draft.leaves[key]
            if reach.maker(value) and graph.nodes[leaf].role == "input":
                self._link(value, leaf, 0, self._stop_behind(value))
        self._add_unused_inputs()
        note_added_numbers(graph, reach.flow.numbers.get(reach.flow.step, {}))
        graph.facts.idle_ops = reach.idle_count()
        if reach.flow.sketcher:
            self._add_sketches(reach.flow.sketcher)
        self._note_unexplained()
        add_calls(self._draft, reach, self._forward, self._tensors)
        self._add_invocations()

    def _add_invocations(self) -> None:
        draft, tensors = self._draft, self._tensors

        def node_of(value: Value) -> tuple[int, int] | None:
            known = tensors.known(value)
            return tensors.op_behind(value) if known is None else (known, 0)

        made = [(op, draft.origin_of(live).run) for live, op in draft.ops.items()]
        made += [(op, call.site.run) for call, op in self._forward.items()]
        self._graph.invocations = invocations_of(made, draft.names.modules, node_of)

    def _add_unused_inputs(self) -> None:
        flow = self._reach.flow
        unused = [value for value in flow.inputs if self._tensors.known(value) is None]
        names = [self._graph.nodes[self._tensors.source(value)[0]].name or "" for value in unused]
        if names and flow.left_torch:
            self._graph.caveats.append(
                f"No torch call leads from {listed(names)} to an output. Data is not followed "
                f"through {flow.left_torch}."
            )

    def _note_unexplained(self) -> None:
        if unexplained := self._unexplained:
            is_numpy = any(value.is_foreign for value in unexplained)
            way = "NumPy" if is_numpy else "torch.Tensor(...), extensions or other threads"
            self._graph.caveats.append(
                f"No torch call that was seen made {counted(len(unexplained), 'tensor')}, drawn as "
                f"input to {listed([*dict.fromkeys(unexplained.values())])}. Data is not followed "
                f"through {way}."
            )

    def _add_sketches(self, sketcher: Sketcher) -> None:
        """What a custom Function computes on the way is no result of its node."""
        reach, nodes = self._reach, self._graph.nodes
        if any(tensor.is_meta for tensor in self._draft.tensors.values()):
            raise DotgradError("tensors on meta have no values to sketch; use --device cpu")
        taken = [
            value
            for call in (*reach.nodes, *reach.others)
            for value, _ in self._inputs(call)
            if call.site.function is None
            or not (value.call and value.call.site.function == call.site.function)
        ]
        values = dict.fromkeys([*reach.flow.inputs, *taken, *reach.outputs])
        numbers = {self._tensors.source(value)[0]: value.sketch for value in values if value.sketch}
        for index, tensor in self._draft.tensors.items():
            is_sketched = index in numbers or nodes[index].values
            if not is_sketched and (number := sketcher.add(tensor, may_change=False)):
                numbers[index] = number
        for index, number in numbers.items():
            nodes[index] = nodes[index]._replace(values=sketcher.fetch(number))

    def _inputs(self, call: Call) -> list[tuple[Value, bool]]:
        if call.signature.op not in ("aten::batch_norm", "aten::instance_norm"):
            return call.inputs
        return [one for one in call.inputs if (one[0].kept_as or "  ")[1] not in _STATISTICS]

    def _link_forward_node(self, call: Call) -> None:
        for slot, (value, has_gradient) in enumerate(self._inputs(call)):
            label = None
            if call.mode and (value.call in self._holds_weights or value.parameter):
                if has_gradient or not value.parameter:
                    self._holds_weights.add(call)
            elif not has_gradient or (value.call and value.call.mode):
                label = None if call.mode else self._stop_behind(value)
            elif call.mode or not (call.is_differentiable or call.site.function is not None):
                label = call.mode or call.signature.spelling.strip("_")
            self._link(value, self._forward[call], slot, label, call)

    def _stop_behind(self, value: Value) -> str | None:
        """What has kept the gradient from a value, if no earlier edge can say so."""
        call = self._reach.maker(value)
        if call is None:
            return None
        if call in self._holds_weights:
            return call.mode
        is_index = call.is_differentiable and not value.has_gradient and call.serial is not None
        return call.signature.spelling.strip("_") or None if is_index else None

    def _link_autograd_nodes(self, call: Call, nodes: list[LiveNode]) -> None:
        if call.signature.op == "aten::grad":  # Its nodes are a whole backward pass.
            return
        inputs = self._inputs(call)
        missing = {
            position: value
            for position, (value, has_gradient) in enumerate(inputs)
            if not self._is_in_graph(value, has_gradient, nodes)
        }
        if not missing:
            return
        if call.site.function is None:
            metas = {at: value.meta for at, value in missing.items()}
            places = self._slots.fill(call.signature.op, nodes, metas)
        else:
            missing = {at: one for at, one in missing.items() if self._is_new(nodes[0], one)}
            places = {at: self._slots.append(nodes[0]) for at in missing}
        for position, (node, slot) in places.items():
            value = missing[position]
            self._link(value, self._draft.ops[node], slot, self._stop_behind(value), call)

    @cached_property
    def _taken_by_functions(self) -> set[tuple[LiveNode, Value]]:
        return set()

    def _is_new(self, function: LiveNode, value: Value) -> bool:
        is_new = (function, value) not in self._taken_by_functions
        self._taken_by_functions.add((function, value))
        return is_new

    def _is_in_graph(self, value: Value, has_gradient: bool, nodes: list[LiveNode]) -> bool:
        """Whether autograd has the edge from a value into `nodes`, or it lies within them."""
        call = self._reach.maker(value)
        if call is None or value in self._reach.leaves:
            return has_gradient
        makers = self._reach.nodes.get(call)
        return makers is not None and (has_gradient or makers == nodes)

    def _add_scalars(self, call: Call, nodes: list[LiveNode]) -> None:
        """In a call that torch spells out, each goes to the op that computes with it."""
        if call.site.function is not None or not calls.may_take(call.signature.op, _SCALARS):
            return
        indexes, op = [self._draft.ops[node] for node in nodes], call.signature.op
        labels = [ops.label(self._graph.nodes[index].op or "") for index in indexes]
        found, main = calls.settings(call.signature), nodes.index(main_node(nodes))
        if op == "aten::dropout" or ops.label(op) == labels[main]:
            self._set_scalars(
                indexes[main], {name: found[name] for name in found.keys() & ops.SCALARS}
            )
        elif op == "aten::rms_norm" and "eps" in found and "Add" in labels:
            self._set_scalars(indexes[labels.index("Add")], {"other": found["eps"]})
        elif ops.label(op) == "Attention" and "Softmax" in labels and "dropout_p" in found:
            for at in range(labels.index("Softmax"), len(labels)):
                if labels[at] in ("Mul", "Dropout"):
                    self._set_scalars(indexes[at], {"p": found["dropout_p"]})

    def _save_as_kernel(self, call: Call, nodes: list[LiveNode]) -> None:
        """On `meta` torch spells attention out, and saves weights that no fused kernel does.

        A kernel saves its operands and a number for each query. The next op saves its result.
        """
        metas = [value.meta for value, _ in call.inputs[:3]]
        sizes = [Node("value", shape=meta.shape).elements for meta in metas]
        width = getattr(torch, metas[0].dtype or "float32").itemsize
        total = sum(sizes) * width + 4 * sizes[0] // ((metas[0].shape or (1,))[-1] or 1)
        main = main_node(nodes)
        for live in nodes:
            index = self._draft.ops[live]
            if (node := self._graph.nodes[index]).saved_bytes is not None:
                self._graph.nodes[index] = node._replace(saved_bytes=total * (live is main))

    def _set_scalars(self, index: int, scalars: dict[str, str]) -> None:
        node = self._graph.nodes[index]
        attrs = tuple(sorted((scalars | dict(node.attrs)).items()))
        self._graph.nodes[index] = node._replace(attrs=attrs)

    def _link(
        self, value: Value, target: int, slot: int, label: str | None, user: Call | None = None
    ) -> None:
        source, result = self._tensors.source(value)
        node = self._graph.nodes[source]
        is_unknown = value.call is None and (node.kind, node.role, node.name) == _UNNAMED_INPUT
        if is_unknown and user and user.site.module:
            self._unexplained[value] = self._graph.nodes[target].module or "the model"
        self._graph.links.append(Link(source, target, "forward", False, slot, label, result))
