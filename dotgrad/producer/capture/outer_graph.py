"""Turns the outermost calls behind a draft's outputs into the graph's `calls`.

Calls that only build a constant are left out. The call that takes the constant has its content.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from dotgrad.model import graph as model
from dotgrad.model.node import DATA, Constant, Node
from dotgrad.producer.capture.arguments import shortened
from dotgrad.producer.capture.autograd_part import AutogradPart
from dotgrad.producer.capture.canonical import AXIS, Form
from dotgrad.producer.capture.constants import Content
from dotgrad.producer.capture.outer import form_of_call
from dotgrad.producer.capture.reach import Reach
from dotgrad.producer.capture.records import Call, OuterCall, Value
from dotgrad.producer.capture.tensor_nodes import TensorNodes

# The ops of these were made out of sight, so each counts as a call of its own.
_UNSEEN = ("aten::grad", "prim::CallMethod")
_SAME_VALUES = ("aten::view", "aten::expand", "aten::clone", "aten::detach")
_COMMUTATIVE = re.compile("aten::(add|mul|maximum|minimum|eq|ne|(bitwise|logical)_(and|or|xor))")
_SIZES = ("input_size", "sizes")

# A call; or a node of the graph, which is an output, a tensor or an op that no call made.
Item = OuterCall | int


class _Input(NamedTuple):
    """`source` is None for a tensor that has no node."""

    name: str
    slot: int
    source: Item | None
    result: int
    value: Value | None = None


class _Built(NamedTuple):
    """How a constant is made, and of which buffers."""

    recipe: str
    buffers: frozenset[Value]


def add_calls(
    draft: AutogradPart, reach: Reach, forward: Mapping[Call, int], tensors: TensorNodes
) -> None:
    """`forward` has the node of each call that needs no gradient."""
    _CallGraph(draft, reach, forward, tensors).add()


class _CallGraph:
    def __init__(
        self, draft: AutogradPart, reach: Reach, forward: Mapping[Call, int], tensors: TensorNodes
    ) -> None:
        self._draft, self._reach, self._tensors = draft, reach, tensors
        self._graph = draft.builder.graph
        self._functions = reach.flow.functions
        self._forms: dict[OuterCall, Form] = {}
        self._inputs: dict[Item, list[_Input]] = {}
        self._built: dict[Item | None, _Built] = {}
        self._edges: dict[int, list[model.Edge]] = {}
        self._ops: dict[OuterCall, list[int]] = {}
        self._holders: dict[int, OuterCall] = {}
        made = {call: [draft.ops[node] for node in nodes] for call, nodes in reach.nodes.items()}
        made |= {call: [node] for call, node in forward.items()}
        for call in sorted(made, key=_order):
            if call.signature.op not in _UNSEEN or call in forward:
                self._hold(call.outer, made[call])
                if function := self._functions.get(call.site.function):
                    self._hold(function, made[call])
        for number, live in reach.by_number.items() if self._functions else ():
            if number in self._functions:
                self._hold(self._functions[number], [draft.ops[live]])

    def _hold(self, call: OuterCall, nodes: list[int]) -> None:
        self._ops.setdefault(call, []).extend(nodes)
        self._holders |= dict.fromkeys(nodes, call)

    def add(self) -> None:
        order = list(_post_order(self._graph.outputs, self._sources))
        for item in order:
            if isinstance(item, OuterCall) and (built := self._building(item)):
                self._built[item] = built
        needed: dict[Item | None, list[int]] = {output: [output] for output in self._graph.outputs}
        for item in filter(needed.__contains__, reversed(order)):
            for each in self._inputs[item]:
                if each.source not in needed and not self._constant(item, each):
                    # A call whose own node autograd has dropped shares that of its user.
                    own = [each.source] if type(each.source) is int else self._ops.get(each.source)  # type: ignore[arg-type]
                    needed[each.source] = own or needed[item][-1:]
        numbers: dict[Item | None, int] = {}
        for item in filter(needed.__contains__, order):
            if isinstance(item, OuterCall) or self._graph.nodes[item].kind not in ("leaf", "value"):
                self._graph.calls.append(self._call(item, [*dict.fromkeys(needed[item])], numbers))
                numbers[item] = ~(len(self._graph.calls) - 1)
            else:
                numbers[item] = item
        for call, nodes in self._ops.items():
            self._hide_data(call, nodes)

    def _sources(self, item: Item) -> list[Item]:
        if isinstance(item, OuterCall):
            inputs = self._inputs_of_call(item)
        elif self._graph.nodes[item].kind == "output":
            value = self._reach.outputs[self._output_places[item]]
            inputs = [_Input("", 0, *self._source(value))]
            inputs = inputs if inputs[0].source is not None else self._inputs_of_op(item)
        else:
            inputs = self._inputs_of_op(item) if self._graph.nodes[item].op else []
        self._inputs[item] = inputs
        return [each.source for each in inputs if each.source is not None]

    @cached_property
    def _output_places(self) -> dict[int, int]:
        return {output: at for at, output in enumerate(self._graph.outputs)}

    def _form(self, call: OuterCall) -> Form:
        if call not in self._forms:
            self._forms[call] = form_of_call(call)
        return self._forms[call]

    def _inputs_of_call(self, call: OuterCall) -> list[_Input]:
        inputs = [
            _Input(name, slot, *self._source(call.operands[at]), call.operands[at])
            for name, slot, at in self._form(call).operands
        ]
        for value in call.returned:
            assert value.call is not None
            slot = inputs[-1].slot + 1 if inputs else 0
            inputs.append(_Input("result", slot, value.call.outer, value.result))
        if any(each.source is None and each.value and each.value.has_gradient for each in inputs):
            inputs += self._missed_edges(call, inputs)
        return inputs

    def _missed_edges(self, call: OuterCall, inputs: list[_Input]) -> Iterator[_Input]:
        """Autograd knows the source of a tensor that was made out of sight."""
        own, known = self._ops.get(call, []), {each.source for each in inputs}
        edges = (each for op in own for each in self._inputs_of_op(op))
        missed = [each for each in edges if each.source is not call and each.source not in known]
        first = max(each.slot for each in inputs) + 1
        return (each._replace(slot=slot) for slot, each in enumerate(missed, first))

    def _inputs_of_op(self, op: int) -> list[_Input]:
        if not self._edges:
            for edge in self._draft.builder.build(keep_order=True).edges():
                self._edges.setdefault(edge.target, []).append(edge)
        edges = sorted(self._edges.get(op, ()), key=lambda edge: edge.slot)
        return [
            _Input("", at, self._holders.get(edge.source, edge.source), edge.result)
            for at, edge in enumerate(edges)
        ]

    def _source(self, value: Value) -> tuple[Item | None, int]:
        call = self._reach.maker(value)
        if value.function and (call or not value.call):
            return value.function, value.result
        if call and (call.signature.op not in _UNSEEN or call.outer in self._ops):
            return call.outer, value.result
        if call or value.node in self._reach.by_number:
            found = self._tensors.op_behind(value)
            return (self._holders.get(found[0], found[0]), found[1]) if found else (None, 0)
        return self._tensors.known(value), 0

    def _how_built(self, taken: _Input) -> _Built | None:
        if taken.value is None or isinstance(taken.source, OuterCall):
            return self._built.get(taken.source)
        if name := self._tensors.constant_name(taken.value):
            return _Built(name.rpartition(".")[2], frozenset([taken.value]))
        is_literal = taken.value.is_literal and taken.value.is_constant
        return _Built("tensor()", frozenset()) if is_literal else None

    def _building(self, call: OuterCall) -> _Built | None:
        form, parts = self._form(call), []
        if call.is_random or form.has_data or isinstance(call.func, type):
            return None
        buffers: frozenset[Value] = frozenset()
        for each in self._inputs[call]:
            if not (built := self._how_built(each)):
                return None
            parts.append(f"{built.recipe}[{each.result}]" if each.result else built.recipe)
            buffers |= built.buffers
        if form.function in _SAME_VALUES and len(parts) == 1:
            return _Built(parts[0], buffers)
        parts = [shortened(", ".join(parts))] if parts else []
        parts += [f"{name}={text}" for name, text in form.attrs if name not in _SIZES]
        name = form.function.removeprefix("aten::")
        return _Built(f"{name}({', '.join(parts)})", buffers)

    def _constant(self, user: Item, taken: _Input) -> Content | None:
        """What an output or an op takes has no argument to be stored under."""
        built = self._how_built(taken) if isinstance(user, OuterCall) and taken.value else None
        if built is None or taken.value is None or taken.value.has_gradient:
            return None
        content = taken.value.content or Constant(
            taken.value.meta.shape or (), taken.value.meta.dtype
        )
        names = sorted(map(self._tensors.describe_constant, built.buffers))
        if isinstance(content, str):
            return content
        recipe = f"{built.recipe}[{taken.result}]" if taken.result else built.recipe
        return content._replace(recipe=recipe, buffers=tuple(names))

    def _call(self, item: Item, ops: list[int], numbers: Mapping[Item | None, int]) -> model.Call:
        inputs, operands = self._inputs[item], []
        constants = [self._constant(item, each) for each in inputs]
        if isinstance(item, OuterCall) and constants[:1] != [None] and constants[1:] == [None]:
            form = self._form(item)
            if _COMMUTATIVE.fullmatch(form.function) and not form.attrs:
                inputs = [inputs[1]._replace(slot=0), inputs[0]._replace(name="other")]
                constants.reverse()
        taken = {}
        for each, constant in zip(inputs, constants, strict=True):
            if constant is not None:
                taken[each.name] = constant
            elif each.source is not None:
                operands.append(model.Operand(numbers[each.source], each.slot, each.result))
        if isinstance(item, OuterCall):
            results = item.results
            shapes = tuple([each.shape for each in results]) if len(results) > 1 else ()
            node = self._node(item, taken, self._graph.nodes[ops[-1]])
            return model.Call(node, tuple(operands), tuple(ops), shapes, item.mode)
        node = self._graph.nodes[item]
        if node.kind != "output":
            node = Node("op", node.op, None, *node[3:9], attrs=node.attrs, defaults=())
        return model.Call(node if node.op else Node("output"), tuple(operands), (item,))

    def _node(self, call: OuterCall, taken: Mapping[str, Content], last: Node) -> Node:
        form, (module, number) = self._form(call), self._draft.place_of(call.site.module)
        attrs, constants = form.attrs, ()
        if taken:
            numbers = [(name, each) for name, each in taken.items() if isinstance(each, str)]
            attrs = tuple(sorted([*attrs, *numbers]))
            constants = tuple(each for each in taken.items() if not isinstance(each[1], str))  # type: ignore[assignment]
        return Node(
            "op",
            form.function,
            None,
            *(call.results[0] if call.results else (last.shape, last.dtype, last.device)),
            module=module,
            call=number,
            source=call.site.source,
            attrs=attrs,
            defaults=form.defaults,
            constants=constants,
        )

    def _hide_data(self, call: OuterCall, ops: list[int]) -> None:
        """Autograd keeps some arguments too. An index may also have been given as a tensor."""
        form = self._form(call)
        has_number = any(
            value.meta.shape == () and value.meta.is_discrete and not value.is_constant
            for value in call.operands
        )
        if not (form.has_data or has_number):
            return
        own = {text for _, text in (*form.attrs, *form.defaults)}
        for op in ops:
            node = self._graph.nodes[op]
            attrs = [
                (name, text if AXIS.fullmatch(name) or _is_among(text, own) else DATA)
                for name, text in node.attrs
            ]
            self._graph.nodes[op] = node._replace(attrs=tuple(attrs))


def _is_among(text: str, arguments: set[str]) -> bool:
    """Whether an op's attribute holds no number, or only one that its call shows too."""
    with suppress(ValueError):
        return text in arguments or f"{float(text):.15g}" in arguments
    return not re.search("[0-9]", text)


def _order(call: Call) -> float:
    """A call that only stands for a write comes after that write."""
    return math.inf if call.serial is None else call.serial


def _post_order(roots: Iterable[Item], sources: Callable[[Item], list[Item]]) -> Iterator[Item]:
    seen: set[Item] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        item, is_done = stack.pop()
        if is_done:
            yield item
        elif item not in seen:
            seen.add(item)
            stack.append((item, True))
            stack += [(source, False) for source in reversed(sources(item))]
