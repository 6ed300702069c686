"""The node that stands for each recorded value. Inputs and buffers get theirs here."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

from torch import nn

from dotgrad.model.node import Constant, Node
from dotgrad.producer.capture.autograd_part import AutogradPart
from dotgrad.producer.capture.flow import is_learned, kept_tensors
from dotgrad.producer.capture.names import joined, positional_names
from dotgrad.producer.capture.reach import Reach
from dotgrad.producer.capture.records import Call, Value
from dotgrad.producer.internals import without_torch_function


class TensorNodes:
    """
    Args:
        forward: The node of each call that needs no gradient.
    """

    def __init__(self, draft: AutogradPart, reach: Reach, forward: Mapping[Call, int]) -> None:
        self._draft, self._reach, self._forward = draft, reach, forward
        self._nodes = draft.builder.graph.nodes
        self.shown = {value: draft.leaves[key] for value, key in reach.leaves.items()}
        self._parameters = {id(tensor): index for index, tensor in draft.tensors.items()}
        self._parameters |= draft.leaves
        self._kept_by: dict[nn.Module, dict[Value, str]] = {}
        self._constant_names: dict[Value, str | None] = {}

    def source(self, value: Value) -> tuple[int, int]:
        """The node of a value, made if need be, and which of its results that is."""
        if found := self.op_behind(value):
            return found
        if (node := self.known(value)) is None:
            node = self.shown[value] = self._draft.builder.add(self._tensor(value))
        return node, 0

    def op_behind(self, value: Value) -> tuple[int, int] | None:
        reach, draft = self._reach, self._draft
        call = reach.maker(value)
        if call and call in self._forward:
            return self._forward[call], value.position
        if call and call in reach.nodes:
            nodes = [draft.ops[node] for node in reach.nodes[call]]
            if len(nodes) == 1:
                return nodes[0], value.position if call.site.function is None else 0
            alike = (at for at in reversed(nodes) if self._nodes[at].shape == value.meta.shape)
            return next(alike, nodes[-1]), 0
        if value.node in reach.by_number and value not in self.shown:
            return draft.ops[reach.by_number[value.node]], value.position
        return None

    def known(self, value: Value) -> int | None:
        """The node of a tensor that no op made, if it has one."""
        return self.shown.get(value, self._parameters.get(value.parameter or 0))

    def constant_name(self, value: Value) -> str | None:
        """That of a buffer or an attribute which neither this pass nor training changes."""
        if value not in self._constant_names:
            name = None
            if value.is_constant and (kept := value.kept_as or self._kept.get(value)):
                holder = kept[0]
                if holder is None or (value in self._kept_now(holder) and not is_learned(*kept)):
                    name = self._tensor(value).name
            self._constant_names[value] = name
        return self._constant_names[value]

    def describe_constant(self, value: Value) -> str:
        """Give a buffer's node its content. Returns its name."""
        node, content = self.shown.get(value), value.content
        if node is not None and content is not None and not self._nodes[node].constants:
            if isinstance(content, str):
                content = Constant((), value.meta.dtype, recipe=content)
            self._nodes[node] = self._nodes[node]._replace(constants=(("", content),))
        return self.constant_name(value) or ""

    def _tensor(self, value: Value) -> Node:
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
        module = self._draft.names.modules.get(id(holder))
        name = name and joined(module or "", name)
        return Node("value", None, name, *value.meta, module=module, role="buffer")

    def _kept_now(self, module: nn.Module) -> dict[Value, str]:
        if module not in self._kept_by:
            with without_torch_function():
                value_of = self._reach.flow.values.of
                self._kept_by[module] = {value_of(one): name for name, one in kept_tensors(module)}
        return self._kept_by[module]

    @cached_property
    def _kept(self) -> dict[Value, tuple[nn.Module, str]]:
        return {
            value: (module, name)
            for module in reversed(self._draft.names.members)
            for value, name in self._kept_now(module).items()
        }

    @cached_property
    def _variables(self) -> dict[Value, str]:
        with without_torch_function():
            return {
                self._reach.flow.values.of(tensor): name
                for name, tensor in reversed(self._draft.names.variables.items())
            }
