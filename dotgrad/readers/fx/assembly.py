"""Makes a graph of one program's statements."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from dotgrad.base.wording import counted, listed
from dotgrad.model import ops
from dotgrad.model.builder import GraphBuilder
from dotgrad.model.graph import EdgeDetail, Graph, Link
from dotgrad.model.node import Node
from dotgrad.readers.brackets import split, without_strings
from dotgrad.readers.chains import op_of_module
from dotgrad.readers.fx import tensors
from dotgrad.readers.fx.programs import Program
from dotgrad.readers.fx.statements import Statement
from dotgrad.readers.lines import portable
from dotgrad.readers.mutations import Mutations, NodeResult

_NAME = re.compile(r"(?<![\w.])%?(?!_+\b)([A-Za-z_]\w*)(?![\w.(])(?! ?=(?!=))")
_KEYWORD = re.compile(r"(\w+) ?= ?(?!=)(.*)")
_WORDS = frozenset({"None", "True", "False", "Ellipsis", "inf", "nan", "self"})
_MODULES = ("torch", "operator", "_operator", "builtins", "math")
_QUERIES = frozenset(
    {"size", "dim", "numel", "stride", "shape", "ndim", "dtype", "device", "len", "sym_size"}
)
_SPLITS = ("Split", "Chunk", "Unbind")
_SUBGRAPH = re.compile(r"\w*(?:graph|body|submod|_fn)_?\d+")
# The argument after the tensor, under the name by which the patterns of layers test it.
_FIRST_SETTING = {"Pow": "exponent"} | dict.fromkeys(("Mean", "Sum", "Var", "Softmax"), "dim")


class Operand(NamedTuple):
    """`slot` is the position of the argument that holds it."""

    value: NodeResult
    slot: int
    inferred: bool = False


class Assembler:
    """
    Attributes:
        values: By name, each tensor; None for a size or any other plain value.
        placeholders: The node of each input, in order; None for a plain value.
    """

    def __init__(
        self, program: Program, signature: tensors.Signature, modules: dict[str, Node]
    ) -> None:
        self.program = program
        self.nodes: list[Node] = []
        self.operands: list[list[Operand]] = []
        self.values: dict[str, NodeResult | None] = {}
        self.placeholders: dict[str, int | None] = {}
        self.caveats: list[str] = []
        self._signature, self._modules = signature, modules
        self._mutations = Mutations()
        self._undefined: list[str] = []
        self._tuples: set[int] = set()
        self._calls: Counter[str] = Counter()
        self._subgraphs: list[str] = []
        self._is_exported = any(each.target.startswith("torch.ops.") for each in program.statements)
        for statement in program.statements:
            self.values[statement.name] = self._value(statement)

    def returned(self) -> list[Operand]:
        """The results, without the new values of buffers."""
        returned = self._operands(self.program.returned or "", 0, is_marked=False)
        updates = {self.values.get(name) for name in self._signature.updates}
        return [each for each in returned if each.value not in updates]

    def graph(self, results: list[Operand], *, with_outputs: bool = True) -> Graph:
        """The graph of what the `results` depend on; without any, of everything."""
        self._drop_running_statistics()
        needed = {each.value.node for each in results} or set(range(len(self.nodes)))
        for index in reversed(range(len(self.nodes))):
            if index in needed:
                needed.update(each.value.node for each in self.operands[index])
        builder = GraphBuilder()
        numbers: dict[int, int] = {}
        for index, node in enumerate(self.nodes):
            if index in needed or node.kind == "leaf":
                numbers[index] = _connected(builder, node, self.operands[index], numbers)
        for result in results if with_outputs else ():
            made = self.nodes[result.value.node] if result.value.result == 0 else Node("value")
            output = Node("output", shape=made.shape, dtype=made.dtype)
            _connected(builder, output, [result], numbers)
        graph = builder.graph
        graph.outputs = graph.outputs or list(
            dict.fromkeys(numbers[each.value.node] for each in results)
        )
        idle = [node for at, node in enumerate(self.nodes) if node.op and at not in needed]
        graph.title, graph.caveats = self.program.title, self._all_caveats(idle, graph.nodes)
        return builder.build()

    def _drop_running_statistics(self) -> None:
        """They are part of their BatchNorm, in an export too."""
        for node, operands in zip(self.nodes, self.operands, strict=True):
            if ops.label(node.op or "") == "BatchNorm":
                operands[:] = [
                    each for each in operands if self.nodes[each.value.node].role != "buffer"
                ]

    def _all_caveats(self, idle: list[Node], shown: list[Node]) -> list[str]:
        caveats = list(self.caveats)
        if self.program.returned is None:
            caveats.append("the text stops before the graph's `return`, so ops are missing")
        if self._undefined:
            names = listed(self._undefined)
            caveats.append(f"lines are missing: nothing defines {names} (shown as inputs)")
        if idle:
            names = listed(sorted({ops.label(node.op or "") for node in idle}))
            caveats.append(
                f"left out: {counted(len(idle), 'op')} on which no output depends, such as "
                f"updates of buffers ({names})"
            )
        if any(node.module and node.module not in self._modules for node in shown):
            caveats.append("the text has no classes or parameters, so modules are shown by name")
        if self._subgraphs:
            caveats.append(f"what runs inside {listed(self._subgraphs)} is a separate graph")
        return caveats

    def _value(self, statement: Statement) -> NodeResult | None:
        kind, name, target, _, type_text, _ = statement
        node = tensors.typed(type_text)
        if type_text.strip('"').startswith("Sym("):
            if kind == "placeholder":
                self.placeholders[name] = None
            return None
        if kind == "placeholder":
            node = tensors.placeholder(name, node, self._signature, is_exported=self._is_exported)
            self.placeholders[name] = len(self.nodes)
            return self._add(node)
        if kind == "get_attr":
            if node.shape is None and _SUBGRAPH.fullmatch(target):
                self._subgraphs.append(target)
                return None
            return self._add(tensors.attribute(target, node))
        if kind == "alias":
            found = self._operands(statement.arguments, 0, is_marked=False)
            return found[0].value if found else None
        return self._call(statement, node._replace(kind="op", source=statement.source))

    def _call(self, statement: Statement, node: Node) -> NodeResult | None:
        arguments = list(split(statement.arguments))
        if statement.kind == "call_module":
            space, function = "", ""
        else:
            space, function = self._function(statement, arguments)
        operands = [
            each
            for slot, text in enumerate(arguments)
            for each in self._operands(text, slot, is_marked=self.program.is_listing)
        ]
        is_python = space in ("operator", "builtins", "math", "Tensor")
        if function in _QUERIES or (is_python and not operands):
            return None
        if function == "getitem" and operands and (picked := self._pick(operands, arguments, node)):
            return picked
        if statement.kind == "call_module":
            node = self._module(statement.target, node)
        else:
            op = f"{space}::{function}"
            node = node._replace(op=op, attrs=self._settings(op, arguments))
        value = self._add(node, operands)
        # An aten graph indexes tensors with `select`, so there `getitem` always picks a result.
        if statement.target.startswith("torch.ops.") or ops.label(node.op or "") in _SPLITS:
            self._tuples.add(value.node)
        if operands and operands[0].slot == 0:
            spelled = "_set_item" if function == "setitem" else function
            self._mutations.note(f"aten::{spelled}", value, operands[0].value)
        return value

    def _function(self, statement: Statement, arguments: list[str]) -> tuple[str, str]:
        """Its namespace and name. A method's tensor is put before the `arguments`."""
        parts = statement.target.split(".")
        if statement.kind == "call_method":
            return "Tensor", statement.target
        if len(parts) == 2 and parts[0] in self.values and parts[0] not in _MODULES:
            arguments.insert(0, parts[0])
            return "Tensor", parts[1]
        if parts[-1] == "getattr" and len(arguments) > 1:
            return "Tensor", arguments.pop(1).strip('"')
        if parts[:2] == ["torch", "ops"] and len(parts) > 3:
            return parts[2], parts[3]
        space = parts[0].lstrip("_") if len(parts) > 1 else "builtins"
        return space if space.isidentifier() else "builtins", portable(parts[-1])

    def _pick(self, operands: list[Operand], arguments: list[str], node: Node) -> NodeResult | None:
        """One result of an op that has several is no op of its own."""
        source, index = operands[0].value.node, arguments[-1]
        if source not in self._tuples or not index.isdecimal() or len(index) > 9:
            return None
        if index == "0":
            made = self.nodes[source]
            self.nodes[source] = made._replace(
                shape=node.shape, dtype=node.dtype, device=node.device
            )
        return NodeResult(source, int(index))

    def _module(self, path: str, node: Node) -> Node:
        printed = self._modules.get(path, Node("op", op_of_module(path)))
        call = self._calls[path]
        self._calls[path] += 1
        return node._replace(op=printed.op, attrs=printed.attrs, module=path, call=call or None)

    def _settings(self, op: str, arguments: list[str]) -> tuple[tuple[str, str], ...]:
        """The arguments that are no tensors. A size is `?`, since its name shifts with any edit."""
        positional, settings = [], {}
        for slot, argument in enumerate(arguments):
            keyword = _KEYWORD.fullmatch(argument)
            text = keyword[2] if keyword else argument
            names = [name for name in _NAME.findall(without_strings(text)) if name in self.values]
            if any(self.values[name] for name in names):
                continue
            text = _NAME.sub(lambda name: "?" if name[1] in self.values else name[0], text)
            text = portable(text.replace('"', ""))
            key = (
                keyword[1] if keyword else _FIRST_SETTING.get(ops.label(op)) if slot == 1 else None
            )
            if key:
                settings[key] = text
            else:
                positional.append(text)
        return tuple((({"args": ", ".join(positional)} if positional else {}) | settings).items())

    def _operands(self, text: str, slot: int, *, is_marked: bool) -> list[Operand]:
        """`is_marked` means that a name without `%` is a string, as in `print(graph)`."""
        operands = []
        for found in _NAME.finditer(without_strings(text)):
            name = found[1]
            if is_marked and found[0][0] != "%":
                continue
            if name not in self.values and name not in _WORDS:
                self._undefined.append(name)
                self.values[name] = self._add(Node("value", name=name, role="input"))
            if value := self.values.get(name):
                current = self._mutations.current(value)
                operands.append(Operand(current, slot, current != value))
        return operands

    def _add(self, node: Node, operands: list[Operand] | None = None) -> NodeResult:
        self.nodes.append(node)
        self.operands.append(operands or [])
        return NodeResult(len(self.nodes) - 1)


def _connected(
    builder: GraphBuilder, node: Node, operands: list[Operand], numbers: dict[int, int]
) -> int:
    """Add a node. As in an export, buffers and saved tensors are beside the flow of data."""
    index, graph = builder.add(node), builder.graph
    for position, ((made, result), _, inferred) in enumerate(operands):
        source = numbers[made]
        if graph.nodes[source].kind == "saved":
            graph.links.append(Link(source, index, "saved"))
        elif graph.nodes[source].role == "buffer":
            graph.links.append(Link(source, index, "forward", slot=position))
        else:
            builder.connect(source, index, EdgeDetail(position, inferred, result=result))
    return index
