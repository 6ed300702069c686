"""Makes the nodes of one torch.fx program, with what its names and types say about its tensors."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter
from functools import lru_cache
from typing import Any

from dotgrad.base.wording import counted, listed
from dotgrad.model import ops
from dotgrad.model.graph import Graph
from dotgrad.model.node import Node, Role
from dotgrad.model.paths import reached
from dotgrad.readers.brackets import shape_of, split, without_strings
from dotgrad.readers.chains import op_of_module
from dotgrad.readers.dataflow import Dataflow, NodeResult, Use
from dotgrad.readers.fx.programs import Program
from dotgrad.readers.fx.statements import FxStatement
from dotgrad.readers.lines import portable

# AOTAutograd's numbers shift with every edit of the model, so they are not used as names.
NUMBERED_INPUT = re.compile(r"primals_\d+|arg\d+_1")

_NAME = re.compile(r"(?<![\w.])(%?)(?!_+\b)([A-Za-z_]\w*)(?![\w.(])(?! ?=(?!=))")
_KEYWORD = re.compile(r"(\w+) ?= ?(?!=)(.*)")
_WORDS = frozenset({"None", "True", "False", "Ellipsis", "inf", "nan", "self"})
_MODULES = ("torch", "operator", "_operator", "builtins", "math")
_QUERIES = ("size", "dim", "numel", "stride", "shape", "ndim", "dtype", "device", "len", "sym_size")
_SUBGRAPH = re.compile(r"\w*(?:graph|body|submod|_fn)_?\d+")
# The argument after the tensor, under the name by which the patterns of layers test it.
_FIRST_SETTING = {"Pow": "exponent"} | dict.fromkeys(("Mean", "Sum", "Var", "Softmax"), "dim")

_TYPE = re.compile(r'"?(bf|f|i|u|c|b)(\d{1,3})(\w{0,20})\[([^\[\]]*)\](?:\[[^\[\]]*\])?([\w:]*)"?')
_DTYPES = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint", "c": "complex"}
_BUFFER = re.compile(r"running_(?:mean|var)$|num_batches_tracked$|_tensor_(?:constant)?\d+$")
# Compilers pass a parameter as an input whose name spells its path. Dynamo writes
# `L_self_modules_fc_parameters_bias_`, and torch.export `p_layer1_0_q_proj_bias`.
_DYNAMO = re.compile(r"[LlGg]_\w{1,99}?_(?=modules_|parameters_|buffers_)(\w+)_")
_DYNAMO_DOT = re.compile(r"(?:^|_)(?:modules|parameters|buffers)_")
_EXPORT_DOT = re.compile(
    r"_(?=\d+_|(?:weight|bias|running_mean|running_var)$)|(?<=_\d)_|(?<=_\d\d)_"
)
_GUESSED_PATHS = "the dots in parameter names are guessed; print the ExportedProgram instead"


class FxGraph(Dataflow):
    """`inputs` has the value of each placeholder, in order; None for one that is no tensor."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program
        self.inputs: dict[str, NodeResult | None] = {}
        self.caveats: list[str] = []
        self._maybe_buffers: dict[str, None] = {}
        self._tuples: set[int] = set()
        self._calls: Counter[str] = Counter()
        is_exported = any(each.target.startswith("torch.ops.") for each in program.statements)
        self._guesses_paths = is_exported and not program.signature
        for statement in program.statements:
            is_size = statement.type.strip('"').startswith("Sym(")
            self.values[statement.name] = None if is_size else self._value(statement)
            if statement.kind == "placeholder":
                self.inputs[statement.name] = self.values[statement.name]
        if self._guesses_paths and any(name.startswith("p_") for name in self.inputs):
            self.caveats.append(_GUESSED_PATHS)
        if names := listed(list(self._maybe_buffers)):
            self.caveats.append(f"these are counted as parameters, but may be buffers: {names}")

    def update_input(self, name: str, /, **fields: Any) -> None:
        if value := self.inputs[name]:
            self.nodes[value.node] = self.nodes[value.node]._replace(**fields)

    def returned(self) -> list[Use]:
        """The results, without the new values of buffers."""
        returned = self._uses_in(self.program.returned or "")
        signature = self.program.signature.items()
        updates = {self.values.get(name) for name, (kind, _) in signature if "MUTATION" in kind}
        return [use for use in returned if use.value not in updates]

    def graph(self, results: list[Use], *, with_outputs: bool) -> Graph:
        """The graph of what the `results` depend on; without any, of everything."""
        nodes, uses = self.nodes, self.uses
        for index, node in enumerate(nodes):
            if ops.label(node.op or "") == "BatchNorm":  # Its running statistics are part of it.
                uses[index] = [use for use in uses[index] if nodes[use.value.node].role != "buffer"]
        ends = [use.value.node for use in results]
        sources = [[use.value.node for use in each] for each in uses]
        needed = set(reached(ends, sources.__getitem__) if ends else range(len(nodes)))
        for use in results if with_outputs else ():
            made = nodes[use.value.node] if use.value.result == 0 else Node("value")
            needed.add(self.add(Node("output", shape=made.shape, dtype=made.dtype), [use]).node)
        kept = [at for at, node in enumerate(nodes) if at in needed or node.kind == "leaf"]
        builder = self.builder(kept, has_return=self.program.returned is not None)
        graph = builder.graph
        graph.title, graph.classes = self.program.title, self.program.classes
        graph.outputs = graph.outputs or [bisect_left(kept, end) for end in dict.fromkeys(ends)]
        graph.caveats[:0] = self.caveats
        if idle := [node.op for at, node in enumerate(nodes) if node.op and at not in needed]:
            graph.caveats.append(
                f"left out: {counted(len(idle), 'op')} on which no output depends, such as "
                f"updates of buffers ({listed(sorted(set(map(ops.label, idle))))})"
            )
        if any(node.module and node.module not in self.program.layers for node in graph.nodes):
            graph.caveats.append(
                "the text has no classes or parameters, so modules are shown by name"
            )
        return builder.build()

    def _value(self, statement: FxStatement) -> NodeResult | None:
        node, target = _typed(statement.type), statement.target
        if statement.kind == "placeholder":
            is_numbered = NUMBERED_INPUT.fullmatch(statement.name)
            return self.add(node if is_numbered else _tensor(node, *self._role(statement.name)))
        if statement.kind == "get_attr":
            if node.shape is None and _SUBGRAPH.fullmatch(target):
                self.subgraphs.append(target)
                return None
            # The text does not say which tensors of the module are buffers, so their names must.
            is_buffer = _BUFFER.search(target) or node.is_discrete
            if not (is_buffer or target.endswith(("weight", "bias"))):
                self._maybe_buffers[target] = None
            return self.add(_tensor(node, "buffer" if is_buffer else "parameter", target))
        if statement.kind == "alias":
            return next((use.value for use in self._uses_in(statement.arguments)), None)
        return self._call(statement, node._replace(kind="op", source=statement.source))

    def _role(self, name: str) -> tuple[Role, str]:
        """The role of a placeholder, and its name in the model."""
        if name in self.program.signature:
            kind, path = self.program.signature[name]
            return "parameter" if kind == "PARAMETER" else "buffer", path
        if found := _DYNAMO.fullmatch(name):
            path = _DYNAMO_DOT.sub(".", found[1]).lstrip(".")
            if "parameters_" in name:
                return "parameter", path
            return "buffer" if "buffers_" in name else "input", path
        if self._guesses_paths and name[:2] in ("p_", "b_", "c_"):
            path = _EXPORT_DOT.sub(".", name[1:]).lstrip("._")
            return "parameter" if name[0] == "p" else "buffer", path
        return "input", re.sub(r"^[Ll]_(\w+)_$", r"\1", name)

    def _call(self, statement: FxStatement, node: Node) -> NodeResult | None:
        arguments, target = list(split(statement.arguments)), statement.target
        is_module = statement.kind == "call_module"
        space, function = ("", "") if is_module else self._function(target, arguments)
        marked = self.program.is_listing
        uses = [use for at, text in enumerate(arguments) for use in self._uses_in(text, at, marked)]
        is_python = space in ("operator", "builtins", "math", "Tensor")
        if function in _QUERIES or (is_python and not uses):
            return None
        if function == "getitem" and uses and (picked := self._pick(uses[0], arguments[-1], node)):
            return picked
        if is_module:
            layer = self.program.layers.get(target, Node("op", op_of_module(target)))
            call = self._calls[target] or None
            node = node._replace(op=layer.op, attrs=layer.attrs, module=target, call=call)
            self._calls[target] += 1
        else:
            op = f"{space}::{function}"
            node = node._replace(op=op, attrs=self._settings(op, arguments))
        value = self.add(node, uses)
        # An aten graph indexes tensors with `select`, so there `getitem` always picks a result.
        is_split = ops.label(node.op or "") in ("Split", "Chunk", "Unbind")
        if is_split or target.startswith("torch.ops."):
            self._tuples.add(value.node)
        if uses and uses[0].slot == 0:
            self.note_effect(function, value, uses[0].value)
        return value

    def _function(self, target: str, arguments: list[str]) -> tuple[str, str]:
        """Its namespace and name. A method's tensor is put before the `arguments`."""
        parts = target.split(".")
        if len(parts) == 2 and parts[0] in self.values and parts[0] not in _MODULES:
            arguments.insert(0, parts[0])
            return "Tensor", parts[1]
        if parts[-1] == "getattr" and len(arguments) > 1:
            return "Tensor", arguments.pop(1).strip('"')
        if parts[:2] == ["torch", "ops"] and len(parts) > 3:
            return parts[2], parts[3]
        space = parts[0].lstrip("_") if len(parts) > 1 else "builtins"
        return space if space.isidentifier() else "builtins", portable(parts[-1])

    def _pick(self, use: Use, index: str, node: Node) -> NodeResult | None:
        """`getitem` is not an op if it only picks one of another op's results."""
        op = use.value.node
        if op not in self._tuples or not index.isdecimal() or len(index) > 9:
            return None
        if index == "0":
            made = self.nodes[op]
            self.nodes[op] = made._replace(shape=node.shape, dtype=node.dtype, device=node.device)
        return NodeResult(op, int(index))

    def _settings(self, op: str, arguments: list[str]) -> tuple[tuple[str, str], ...]:
        """The arguments that are no tensors. A size is `?`, since its name shifts with any edit."""
        positional, settings = [], {}
        for slot, text in enumerate(arguments):
            key = _FIRST_SETTING.get(ops.label(op)) if slot == 1 else None
            if keyword := _KEYWORD.fullmatch(text):
                key, text = keyword.groups()
            if any(self.values.get(name) for _, name in _NAME.findall(without_strings(text))):
                continue
            text = _NAME.sub(lambda name: "?" if name[2] in self.values else name[0], text)
            text = portable(text.replace('"', ""))
            if key:
                settings[key] = text
            else:
                positional.append(text)
        return tuple((({"args": ", ".join(positional)} if positional else {}) | settings).items())

    def _uses_in(self, text: str, slot: int = 0, needs_mark: bool = False) -> list[Use]:
        """The tensors that the text names. In `print(graph)`, a name is marked by `%`."""
        uses = []
        for mark, name in _NAME.findall(without_strings(text)):
            if needs_mark and not mark:
                continue
            if name not in self.values and name not in _WORDS:
                self.undefined.append(name)
                self.values[name] = self.add(Node("value", name=name, role="input"))
            if value := self.values.get(name):
                uses.append(self.use(value, slot))
        return uses


@lru_cache(maxsize=1024)
def _typed(text: str) -> Node:
    """
    >>> node = _typed('"bf16[s0, 3][3, 1]cuda:0"')
    >>> node.dtype, node.shape, node.device
    ('bfloat16', (None, 3), 'cuda:0')
    """
    found = _TYPE.fullmatch(text)
    if found is None:
        return Node("value")
    letter, bits, variant, sizes, device = found.groups()
    dtype = "bool" if letter == "b" else f"{_DTYPES[letter]}{bits}{variant and '_' + variant}"
    return Node("value", shape=shape_of(sizes), dtype=dtype, device=device or None)


def _tensor(node: Node, role: Role, name: str) -> Node:
    return node._replace(kind="leaf" if role == "parameter" else "value", role=role, name=name)
