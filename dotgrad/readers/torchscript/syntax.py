"""Finds the statements of TorchScript IR in a log, and parses them. Indentation is ignored."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from dotgrad.base import limits
from dotgrad.base.errors import DotgradError
from dotgrad.base.wording import clipped
from dotgrad.model.node import Node
from dotgrad.readers.brackets import arguments, depth_change, outermost, shape_of, without_strings
from dotgrad.readers.dataflow import still_open
from dotgrad.readers.lines import TextLine, file_name, portable
from dotgrad.readers.source import Source

HEADER = re.compile(r"(?<![^\s:])graph\((?=%[^\s,()]{1,500}(?: :|[,)]|$)|\) ?[:{]|$)")
# Enough to start a graph where the header was not copied.
TYPED_NODE = re.compile(r"%[^\s,()]+ : [^#]{1,2000}? = \w+::\w+[\[(]")
VALUE = re.compile(r"%([^\s,()]+)")

_STARTS = re.compile(
    r"(?P<node>%[^\s,()]+(?: :| =|,)|= [^\s\[(]+[\[(])"
    r"|(?P<block>block\d+\()|(?P<yield>-> ?\()|(?P<return>return ?\((?:%|\)|$))"
    r"|(?P<stage>-+ stage \d+ -+$)"
)
_ASSIGNS = re.compile(r"(?<!\S)=(?!\S)")
_CAPTION = re.compile(r"(?:with )?(\w[\w :.,()'+-]{0,100}?) ?[:=]")
_CALL = re.compile(r"(?<!\S)= \^?([^\s\[(]+) ?(\[_*\])? ?(\(_*\))?(\(_*\))")
_SCOPE = re.compile(r", scope: (\S+)")
_POSITION = re.compile(r"(.+?)(?::(\d+):\d+|\((\d+)\): .*|:(\d+))")
_BRACKETED_NAME = re.compile(r"([^\[]*)\[(.*)\]")
_TENSOR = re.compile(r"(\w+)(?:\(([^()]*(?:\(-?\d+\)[^()]*)*)\))?")
_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
# Strides, and the numbers that keep class names apart, can change while the model stays the same.
_INCIDENTAL = re.compile(
    r"(?:, )?(?:strides=\[[^\[\]]*\]|requires_grad=\w+)|(?<=\d)(?:!|:\d+)|___torch_mangle_\d+\."
    r"|-{4,20} stage \d+ -{4,20}"
)


class ScriptStatement(NamedTuple):
    """`kind` is `graph` or a group of `_STARTS`. `remark` is a graph's title or an op's comment."""

    kind: str
    text: str
    remark: str
    line: int
    positions: range


class OpCall(NamedTuple):
    """`results` are names with their types; `classes` are those of the modules around the op."""

    node: Node
    results: list[tuple[str, str]]
    inputs: list[str]
    classes: dict[str, str]


def bodies(source: Source) -> list[list[ScriptStatement]]:
    """The statements of each graph. One that the end of the file cuts short is dropped."""
    lines = source.lines
    found: list[list[ScriptStatement]] = []
    stop = 0
    for line in lines:
        if line.position < stop:
            continue
        is_inside = bool(found) and found[-1][-1].kind != "return"
        opening = _STARTS.match(line.text)
        if opening and (is_inside or TYPED_NODE.match(line.text)):
            statement = _joined(opening.lastgroup or "", lines, line.position, 0)
        elif header := HEADER.search(line.text):
            statement = _joined("graph", lines, line.position, header.start())
            above = lines[line.position - 1].text if line.position > stop else ""
            caption = _CAPTION.fullmatch(line.text[: header.start()].strip() or above)
            statement = statement and statement._replace(remark=caption[1] if caption else "")
        else:
            if line.text == "}" and found:  # It closes a graph or a block of the old dialect.
                source.understood.add(line.position)
            continue
        if statement is None:
            break
        if statement.kind == "graph" or not is_inside:
            found.append([])
        found[-1].append(statement)
        source.understood.update(statement.positions)
        stop = statement.positions.stop
    return found


def _joined(kind: str, lines: list[TextLine], start: int, column: int) -> ScriptStatement | None:
    """Take lines until the brackets close and, for a node, until its call has been seen."""
    pieces: list[str] = []
    depth = 0
    assigned = called = kind != "node"
    for index in range(start, len(lines)):
        text = lines[index].text[0 if pieces else column :]
        code = without_strings(text).partition(" #")[0].rstrip()
        if pieces and _starts_another(text, assigned):
            raise still_open(lines[start], lines[index])
        pieces.append(text[: len(code)])
        depth += depth_change(code)
        if not assigned and (assignment := _ASSIGNS.search(code)):
            assigned, code = True, code[assignment.end() :]
        called = called or (assigned and "(" in code)
        if depth <= 0 and called:
            whole = " ".join(pieces)
            limits.LABEL_LENGTH.enforce(len(whole) if kind == "node" else 0, lines[start].number)
            comment = text[len(pieces[-1]) :].strip(" #")
            return ScriptStatement(
                kind, whole, comment, lines[start].number, range(start, index + 1)
            )
    return None


def _starts_another(text: str, is_past_results: bool) -> bool:
    opening = _STARTS.match(text)
    if opening is None:
        return text.startswith("graph(")
    if opening.lastgroup == "node":
        return is_past_results and _ASSIGNS.search(text) is not None
    return opening.lastgroup != "stage"


def declared_values(text: str) -> list[tuple[str, str]]:
    """
    >>> declared_values("%a : Float(2:3, 3:1), %b.1 : (int, int)")
    [('a', 'Float(2, 3)'), ('b.1', '(int, int)')]
    """
    parts = VALUE.split(text)[1:]
    types = (_INCIDENTAL.sub("", part).strip(" :,") for part in parts[1::2])
    return list(zip(parts[::2], types, strict=True))


@lru_cache(maxsize=1024)
def typed(type_text: str) -> Node:
    """A value of this type. Any type but a tensor's is kept as text.

    >>> node = typed("Double(*, 3, device=cuda:0)")
    >>> node.dtype, node.shape, node.device
    ('float64', (None, 3), 'cuda:0')
    """
    tensor = _TENSOR.fullmatch(type_text)
    if tensor is None or tensor[1] not in (*_DTYPES, "Tensor", "Dynamic"):
        return Node("value", attrs=(("type", type_text),) if type_text else ())
    fields = arguments(tensor[2] or "", "sizes")
    has_rank = tensor[2] is not None and ("sizes" in fields or tensor[1] in _DTYPES)
    shape = shape_of(fields.get("sizes", "")) if has_rank else None
    return Node("value", shape=shape, dtype=_DTYPES.get(tensor[1]), device=fields.get("device"))


def call(statement: ScriptStatement) -> OpCall:
    """Take apart `%results = op[attributes](arguments of a Python function)(inputs), scope: …`."""
    text = statement.text
    found = _CALL.search(outermost(text))
    if found is None:
        raise DotgradError(
            f"expected `%name : type = op(inputs)`, found {clipped(text, 60)!r}",
            line=statement.line,
        )
    settings, python_arguments, inputs = (text[slice(*found.span(at))][1:-1] for at in (2, 3, 4))
    attrs = {key: _unquoted(value) for key, value in arguments(settings, "name").items()}
    if python_arguments:
        attrs["args"] = portable(python_arguments)
    if found[1] == "prim::Constant" and not attrs:
        attrs["value"] = "None"
    results = declared_values(text[: found.start()])
    result = typed(", ".join(type_text for _, type_text in results))
    scope = _SCOPE.search(text, found.end())
    module, classes = _module(scope[1]) if scope else (None, {})
    position = _POSITION.fullmatch(file_name(statement.remark)[:300])
    node = result._replace(
        kind="op",
        op=found[1],
        module=module,
        source=position and f"{position[1]}:{position[2] or position[3] or position[4]}",
        attrs=tuple((attrs | {key: attrs.get(key, value) for key, value in result.attrs}).items()),
    )
    return OpCall(node, results, VALUE.findall(inputs), classes)


def _unquoted(value: str) -> str:
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] == '"' else value


@lru_cache(maxsize=1024)
def _module(scope: str) -> tuple[str, dict[str, str]]:
    """The dotted path that a scope names, and the class of each module along it.

    >>> _module("Net/Sequential[body]/ReLU[1]")
    ('body.1', {'': 'Net', 'body': 'Sequential', 'body.1': 'ReLU'})
    >>> _module("__module.body/__module.body.1")[0], _module("m.Net::/m.Seq::a/m.ReLU::a.1")[0]
    ('body.1', 'a.1')
    """
    steps = scope.split("/")
    limits.NESTING.enforce(len(steps))
    if steps[-1].startswith("__module"):
        return steps[-1].removeprefix("__module").lstrip("."), {}
    path = previous = ""
    classes = {}
    for depth, step in enumerate(steps):
        if bracketed := _BRACKETED_NAME.fullmatch(step):
            class_name, name = bracketed.groups()
        elif "::" in step:
            class_name, _, name = step.partition("::")
        else:
            class_name, name = step, step if depth else ""
        # The ONNX exporter repeats a container's name in those of its numbered children.
        path, previous = f"{path}.{name.removeprefix(f'{previous}.')}".strip("."), name
        classes[path] = class_name.rpartition(".")[2]
    return path, classes
