"""Finds the node that stands for each recorded value. Inputs and buffers get their nodes here."""

from __future__ import annotations

from functools import cached_property

from torch import nn

from dotgrad.model.node import Constant, Node
from dotgrad.producer.capture.autograd_part import AutogradPart
from dotgrad.producer.capture.flow import is_learned, kept_tensors
from dotgrad.producer.capture.names import joined, positional_names
from dotgrad.producer.capture.reach import Reach
from dotgrad.producer.capture.records import TensorValue, TorchCall


class ValueNodes:
    """
    Attributes:
        ops: For each call that is part of autograd's graph, the indexes of its ops, oldest first.
        forward: The index of the node of each other call. `ForwardPart` fills this in.
    """

    def __init__(self, draft: AutogradPart, reach: Reach) -> None:
        self.draft, self.reach, self.graph = draft, reach, draft.builder.graph
        self.ops = {call: [*map(draft.ops.__getitem__, own)] for call, own in reach.nodes.items()}
        self.forward: dict[TorchCall, int] = {}
        self._tensors = {value: draft.leaves[key] for value, key in reach.leaves.items()}
        self._parameters = {id(one): index for index, one in draft.tensors.items()} | draft.leaves
        self._kept_by: dict[nn.Module, dict[TensorValue, str]] = {}
        self._constant_names: dict[TensorValue, str | None] = {}

    def source(self, value: TensorValue) -> tuple[int, int]:
        """Return the node of a value and which of its results the value is. Make one if need be."""
        if found := self.op_behind(value):
            return found
        if (node := self.tensor_node(value)) is None:
            node = self._tensors[value] = self.draft.builder.add(self._described(value))
        return node, 0

    def find(self, value: TensorValue) -> tuple[int, int] | None:
        """The same without making a node. A tensor's own node comes before the op that made it."""
        node = self.tensor_node(value)
        return self.op_behind(value) if node is None else (node, 0)

    def op_behind(self, value: TensorValue) -> tuple[int, int] | None:
        call = self.reach.maker(value)
        if call and call in self.forward:
            return self.forward[call], value.position
        if call and (ops := self.ops.get(call)):
            if len(ops) == 1:
                return ops[0], value.position if call.site.custom is None else 0
            alike = (at for at in reversed(ops) if self.graph.nodes[at].shape == value.meta.shape)
            return next(alike, ops[-1]), 0
        if value.node in self.reach.by_number and value not in self._tensors:
            return self.draft.ops[self.reach.by_number[value.node]], value.position
        return None

    def tensor_node(self, value: TensorValue) -> int | None:
        """Return the node of a parameter, input or buffer, if it has one."""
        if value.parameter:
            return self._parameters.get(value.parameter)
        return self._tensors.get(value)

    def constant_name(self, value: TensorValue) -> str | None:
        """Return the name of a buffer or attribute that neither this pass nor training changes."""
        if value not in self._constant_names:
            name = None
            if value.is_constant and (kept := value.kept_as or self._kept.get(value)):
                holder = kept[0]
                if holder is None or (value in self._kept_now(holder) and not is_learned(*kept)):
                    name = self._described(value).name
            self._constant_names[value] = name
        return self._constant_names[value]

    def store_content(self, value: TensorValue) -> None:
        """Give the node of a constant buffer its content."""
        nodes, node, content = self.graph.nodes, self._tensors.get(value), value.content
        if node is not None and content is not None and not nodes[node].constants:
            if isinstance(content, str):
                content = Constant((), value.meta.dtype, recipe=content)
            nodes[node] = nodes[node]._replace(constants=(("", content),))

    def _described(self, value: TensorValue) -> Node:
        if value.passed_as:
            model, path = value.passed_as
            position, dot, rest = path.partition(".")
            if model is not None and position.isdigit():
                path = positional_names(model, int(position) + 1)[int(position)] + dot + rest
            return Node("value", None, path, *value.meta, role="input")
        holder, name = value.kept_as or self._kept.get(value) or (None, None)
        if name is None and value.parameter is None:
            name = self._variables.get(value)
            is_input = name is not None or not (value.is_scratch or value.is_literal)
            return Node("value", None, name, *value.meta, role="input" if is_input else None)
        module = self.draft.names.modules.get(id(holder))
        name = name and joined(module or "", name)
        return Node("value", None, name, *value.meta, module, role="buffer")

    def _kept_now(self, module: nn.Module) -> dict[TensorValue, str]:
        """Return the values that a module holds after the pass, with their names."""
        if module not in self._kept_by:
            value_of = self.reach.flow.values.of
            self._kept_by[module] = {value_of(one): name for name, one in kept_tensors(module)}
        return self._kept_by[module]

    @cached_property
    def _kept(self) -> dict[TensorValue, tuple[nn.Module, str]]:
        modules = reversed(self.draft.names.members)
        return {
            value: (one, name) for one in modules for value, name in self._kept_now(one).items()
        }

    @cached_property
    def _variables(self) -> dict[TensorValue, str]:
        variables = reversed(self.draft.names.variables.items())
        return {self.reach.flow.values.of(tensor): name for name, tensor in variables}
