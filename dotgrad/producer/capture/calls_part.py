"""Turns the outermost calls behind a draft's outputs into the graph's `calls`.

Calls that only build a constant are left out. The call that takes the constant stores its content.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from dotgrad.base.groups import grouped
from dotgrad.model import graph as model
from dotgrad.model.node import DATA, Constant, Node
from dotgrad.producer.capture.arguments import shortened
from dotgrad.producer.capture.canonical import AXIS, Form, form_of
from dotgrad.producer.capture.constants import Content
from dotgrad.producer.capture.reach import post_order
from dotgrad.producer.capture.records import TensorValue, TorchCall
from dotgrad.producer.capture.value_nodes import ValueNodes
from dotgrad.producer.tensors import TensorMeta

# No torch call showed how the ops of these were made, so each op counts as a call of its own.
_OPAQUE = ("aten::grad", "prim::CallMethod")
_SAME_VALUES = ("aten::view", "aten::expand", "aten::clone", "aten::detach")
_COMMUTATIVE = re.compile("aten::(add|mul|maximum|minimum|eq|ne|(bitwise|logical)_(and|or|xor))")
_SIZES = ("input_size", "sizes")

# A call; or the index of an output, a tensor or an op that no call made.
CallOrNode = TorchCall | int


@dataclass(slots=True)
class _Input:
    """One argument of an item. `source` is None for a tensor that has no node."""

    name: str
    slot: int
    source: CallOrNode | None
    result: int
    value: TensorValue | None = None


class _Recipe(NamedTuple):
    """How a constant is made, and of which buffers."""

    text: str
    buffers: frozenset[TensorValue] = frozenset()


class CallsPart:
    """`final` has the number that each node of the draft will have in the graph."""

    def __init__(self, values: ValueNodes, final: Mapping[int, int]) -> None:
        self._values, self._reach, self._graph = values, values.reach, values.graph
        self._final = final
        self._returned = dict(zip(self._graph.outputs, values.reach.outputs, strict=True))
        self._inputs: dict[TorchCall, tuple[Form, list[_Input]]] = {}
        self._recipes: dict[CallOrNode | None, _Recipe | None] = {}
        self._stored: dict[CallOrNode, tuple[list[_Input], dict[str, Content]]] = {}
        self._ops: dict[TorchCall, list[int]] = {}  # The nodes that each outermost call made.
        self._makers: dict[int, TorchCall] = {}  # The reverse.
        self._shared: dict[TorchCall, list[int]] = {}  # For a call without nodes, that of its user.
        made = {call: ops for call, ops in values.ops.items() if call.op not in _OPAQUE}
        made |= {call: [node] for call, node in values.forward.items()}
        custom = self._reach.flow.custom_calls
        # A call that only stands for a write comes after that write.
        for call in sorted(made, key=lambda call: math.inf if call.serial is None else call.serial):
            self._assign(made[call], call.outer or call)
            if call.site.custom in custom:
                self._assign(made[call], custom[call.site.custom])
        for number, live in self._reach.by_number.items() if custom else ():
            if number in custom:
                self._assign([values.draft.ops[live]], custom[number])

    def _assign(self, nodes: list[int], call: TorchCall) -> None:
        self._ops.setdefault(call, []).extend(nodes)
        for node in nodes:
            self._makers[node] = call

    def calls(self) -> list[model.Call]:
        calls: list[model.Call] = []
        # An operand refers to a tensor by its node, and to call `i` as `~i`.
        numbers: dict[Any, int] = dict(self._final)
        for item in post_order(list[CallOrNode](self._graph.outputs), self._stored_sources):
            inputs, constants = self._stored[item]
            operands = tuple([model.Operand(numbers[x.source], x.slot, x.result) for x in inputs])
            numbers[item] = ~len(calls)
            if isinstance(item, int):
                node = _as_call(self._graph.nodes[item])
                calls.append(model.Call(node, operands, (self._final[item],)))
            else:
                calls.append(self._call(item, operands, constants))
        for call, nodes in self._ops.items():
            self._hide_data(call, nodes)
        return calls

    def _stored_sources(self, item: CallOrNode) -> list[CallOrNode]:
        """Note the operands and constants of an item, and return the items that feed it."""
        constants: dict[str, Content] = {}
        if isinstance(item, TorchCall):
            inputs = self._without_constants(item, constants)
        elif item in self._returned:
            returned = _Input("", 0, *self._source(self._returned[item]))
            inputs = [returned] if returned.source is not None else self._inputs_of_node(item)
        else:
            inputs = self._inputs_of_node(item)
        self._stored[item] = [each for each in inputs if each.source is not None], constants
        sources: list[CallOrNode] = []
        for each in inputs:
            if isinstance(source := each.source, TorchCall):
                sources.append(source)
                if source not in self._ops:  # Autograd has dropped its node.
                    nodes = [item] if isinstance(item, int) else self._nodes_of(item)
                    self._shared.setdefault(source, nodes[-1:])
            elif source is not None and self._graph.nodes[source].op:
                sources.append(source)
        return sources

    def _nodes_of(self, call: TorchCall) -> list[int]:
        return self._ops.get(call) or self._shared[call]

    def _read(self, call: TorchCall) -> tuple[Form, list[_Input]]:
        """Return the stored form of a call, and all its inputs."""
        if call in self._inputs:
            return self._inputs[call]
        taken = tuple([value.meta for value in call.operands])
        form = form_of(call.function, call.op, call.given, taken, call.results)
        inputs, has_gap = [], False
        for name, slot, at in form.operands:
            source, result = self._source(value := call.operands[at])
            inputs.append(_Input(name, slot, source, result, value))
            has_gap |= source is None and value.has_gradient
        for value in call.returned:
            maker, slot = value.call and (value.call.outer or value.call), _next_slot(inputs)
            inputs.append(_Input("result", slot, maker, value.result))
        if has_gap:  # No call was seen to make that tensor, but autograd knows its source.
            known = {call, *(each.source for each in inputs)}
            for op in self._ops.get(call, ()):
                for each in self._inputs_of_node(op):
                    if each.source not in known:
                        inputs.append(replace(each, slot=_next_slot(inputs)))
        self._inputs[call] = form, inputs
        return form, inputs

    def _inputs_of_node(self, node: int) -> list[_Input]:
        return [
            _Input("", at, self._makers.get(edge.source, edge.source), edge.result)
            for at, edge in enumerate(sorted(self._edges.get(node, ()), key=lambda edge: edge.slot))
        ]

    @cached_property
    def _edges(self) -> dict[int, list[model.Edge]]:
        return grouped(self._graph.edges(), lambda edge: edge.target)

    def _source(self, value: TensorValue) -> tuple[CallOrNode | None, int]:
        """Return the item that a value comes from, and which of its results the value is."""
        call = self._reach.maker(value)
        if value.returned_by and (call or not value.call):
            return value.returned_by, value.result
        if call and (call.op not in _OPAQUE or call in self._ops):
            return call.outer or call, value.result
        if call or value.node in self._reach.by_number:
            found = self._values.op_behind(value)
            return (self._makers.get(found[0], found[0]), found[1]) if found else (None, 0)
        return self._values.tensor_node(value), 0

    def _recipe_of_input(self, taken: _Input) -> _Recipe | None:
        """Return None unless the input is a constant."""
        value = taken.value
        if isinstance(taken.source, TorchCall):
            if taken.source not in self._recipes:
                for call in post_order([taken.source], self._sources_without_recipe):
                    self._recipes[call] = self._recipe_of_call(call)
            recipe = self._recipes[taken.source]
        elif value is None or not value.is_constant:
            return None
        elif name := self._values.constant_name(value):
            recipe = _Recipe(name.rpartition(".")[2], frozenset([value]))
        else:
            recipe = _Recipe("tensor()") if value.is_literal else None
        if recipe and taken.result:
            return recipe._replace(text=f"{recipe.text}[{taken.result}]")
        return recipe

    def _sources_without_recipe(self, call: TorchCall) -> list[TorchCall]:
        sources = [each.source for each in self._read(call)[1]]
        return [one for one in sources if isinstance(one, TorchCall) and one not in self._recipes]

    def _recipe_of_call(self, call: TorchCall) -> _Recipe | None:
        """Return None unless the call builds a constant."""
        (form, inputs), parts = self._read(call), []
        for each in inputs:
            if (part := self._recipe_of_input(each)) is None:
                return None
            parts.append(part)
        if call.is_random or form.has_data or isinstance(call.function.func, type):
            return None
        if form.function in _SAME_VALUES and len(parts) == 1:
            return parts[0]
        texts = [shortened(", ".join([part.text for part in parts]))] if parts else []
        texts += [f"{name}={text}" for name, text in form.attrs if name not in _SIZES]
        buffers = frozenset[TensorValue]().union(*[part.buffers for part in parts])
        return _Recipe(f"{form.function.removeprefix('aten::')}({', '.join(texts)})", buffers)

    def _without_constants(self, call: TorchCall, constants: dict[str, Content]) -> list[_Input]:
        """Return the inputs of a call, and put those that are constant into `constants` instead."""
        (form, inputs), others = self._read(call), []
        for each in inputs:
            value = each.value
            if value and not value.has_gradient and (recipe := self._recipe_of_input(each)):
                constants[each.name] = self._content(value, recipe)
            else:
                others.append(each)
        is_first_of_two = constants and len(inputs) == 2 and others == inputs[1:]
        if is_first_of_two and _COMMUTATIVE.fullmatch(form.function) and not form.attrs:
            constants["other"] = constants.popitem()[1]  # `2 * x` is stored as `x * 2`.
            return [replace(others[0], slot=0)]
        return others

    def _content(self, value: TensorValue, recipe: _Recipe) -> Content:
        for buffer in recipe.buffers:
            self._values.store_content(buffer)
        content = value.content or Constant(value.meta.shape or (), value.meta.dtype)
        if isinstance(content, str):
            return content
        names = sorted(self._values.constant_name(buffer) or "" for buffer in recipe.buffers)
        return content._replace(recipe=recipe.text, buffers=tuple(names))

    def _call(
        self, call: TorchCall, operands: tuple[model.Operand, ...], contents: Mapping[str, Any]
    ) -> model.Call:
        op, attrs, defaults, _, _ = self._inputs[call][0]
        results, ops = call.results, self._nodes_of(call)
        meta = results[0] if results else TensorMeta(*self._graph.nodes[ops[-1]][3:6])
        place = self._values.draft.place(call.site)
        node = Node("op", op, None, *meta, *place, attrs=attrs, defaults=defaults)
        if contents:  # A constant that holds one value is stored as that number.
            numbers = [each for each in contents.items() if isinstance(each[1], str)]
            constants = tuple(each for each in contents.items() if each not in numbers)
            node = node._replace(attrs=tuple(sorted([*attrs, *numbers])), constants=constants)
        shapes = tuple([each.shape for each in results]) if len(results) > 1 else ()
        made = tuple(dict.fromkeys(map(self._final.__getitem__, ops)))
        return model.Call(node, operands, made, shapes, call.mode)

    def _hide_data(self, call: TorchCall, ops: list[int]) -> None:
        """Remove numbers that may come from the data from the attributes that autograd keeps."""
        form = self._read(call)[0]
        # An index may have been given as a tensor.
        scalars = [x.meta for x in call.operands if x.meta.shape == () and not x.is_constant]
        if form.has_data or (scalars and any(meta.is_discrete for meta in scalars)):
            own = {text for _, text in (*form.attrs, *form.defaults)}
            for op in ops:
                node = self._graph.nodes[op]
                attrs = [
                    (name, text if AXIS.fullmatch(name) or _is_among(text, own) else DATA)
                    for name, text in node.attrs
                ]
                self._graph.nodes[op] = node._replace(attrs=tuple(attrs))


def _next_slot(inputs: list[_Input]) -> int:
    return inputs[-1].slot + 1 if inputs else 0


def _as_call(node: Node) -> Node:
    """Return the node of the call that stands for an output, or for an op that no call made."""
    if node.kind == "output":
        return Node("output")
    return Node("op", node.op, None, *node[3:9], attrs=node.attrs, defaults=())


def _is_among(text: str, arguments: set[str]) -> bool:
    """Whether an op's attribute holds no number, or only one that its call shows too."""
    with suppress(ValueError):
        return text in arguments or f"{float(text):.15g}" in arguments
    return not re.search("[0-9]", text)
