"""The parts of one statement: values and their types, the op, its scope and its source."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from dotgrad.base import limits
from dotgrad.base.errors import DotgradError
from dotgrad.base.wording import clipped
from dotgrad.model.node import Node
from dotgrad.readers.brackets import arguments, outermost
from dotgrad.readers.lines import portable
from dotgrad.readers.torchscript.statements import Statement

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
_VALUE = re.compile(r"%([^\s,()]+)")
_TENSOR = re.compile(r"(\w+)(?:\(([^()]*(?:\(-?\d+\)[^()]*)*)\))?")
_DEVICE = re.compile(r"device=([\w:]+)")
# Layout and the numbers that keep class names apart change with no change to the model.
_INCIDENTAL = re.compile(
    r"(?:, )?(?:strides=\[[^\[\]]*\]|requires_grad=\w+)|(?<=\d)(?:!|:\d+)|___torch_mangle_\d+\."
    r"|-{4,20} stage \d+ -{4,20}"
)
_CALL = re.compile(r"(?<!\S)= \^?([^\s\[(]+) ?(\[_*\])? ?(\(_*\))?(\(_*\))")
_SCOPE = re.compile(r", scope: (\S+)")
_POSITION = re.compile(r"(.+?)(?::(\d+):\d+|\((\d+)\): .*|:(\d+))")
_BRACKETED_NAME = re.compile(r"([^\[]*)\[(.*)\]")


class OpCall(NamedTuple):
    """`results` are names with their types; `classes` are those of the modules around the op."""

    node: Node
    results: list[tuple[str, str]]
    inputs: list[str]
    classes: tuple[tuple[str, str], ...]


def used_values(text: str) -> list[str]:
    return _VALUE.findall(text)


def declared_values(text: str) -> list[tuple[str, str]]:
    """
    >>> declared_values("%a : Float(2:3, 3:1), %b.1 : (int, int)")
    [('a', 'Float(2, 3)'), ('b.1', '(int, int)')]
    """
    parts = _VALUE.split(text)[1:]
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
    device = _DEVICE.search(type_text)
    fields = [field.strip() for field in (tensor[2] or "").split(",")]
    sizes = [field for field in fields if field and "=" not in field]
    shape = tuple(int(size) if size.isdecimal() and len(size) < 19 else None for size in sizes)
    has_rank = tensor[2] is not None and (sizes or tensor[1] in _DTYPES)
    return Node(
        "value",
        shape=shape if has_rank else None,
        dtype=_DTYPES.get(tensor[1]),
        device=device[1] if device else None,
    )


def call(statement: Statement) -> OpCall:
    text = statement.text
    blanked = outermost(text)
    found = _CALL.search(blanked)
    if found is None:
        raise DotgradError(
            f"expected `%name : type = op(inputs)`, found {clipped(text, 60)!r}",
            line=statement.line,
        )

    def inside(group: int) -> str:
        return text[found.start(group) + 1 : found.end(group) - 1] if found[group] else ""

    attrs = {key: _unquoted(value) for key, value in arguments(inside(2), "name").items()}
    if inside(3):
        attrs["args"] = portable(inside(3))
    if found[1] == "prim::Constant" and not attrs:
        attrs["value"] = "None"
    results = declared_values(text[: found.start()])
    result = typed(", ".join(type_text for _, type_text in results))
    scope = _SCOPE.search(text, found.end())
    module, classes = _module(scope[1]) if scope else (None, ())
    node = result._replace(
        kind="op",
        op=found[1],
        module=module,
        source=_source(statement.remark),
        attrs=tuple((attrs | {key: attrs.get(key, value) for key, value in result.attrs}).items()),
    )
    return OpCall(node, results, used_values(inside(4)), classes)


def _unquoted(value: str) -> str:
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] == '"' else value


def _source(comment: str) -> str | None:
    r"""
    >>> _source(r"C:\work\net.py:7:0"), _source("<string>:193:92")
    ('net.py:7', '<string>:193')
    """
    position = _POSITION.fullmatch(comment.replace("\\", "/").rpartition("/")[2][:300])
    return position and f"{position[1]}:{position[2] or position[3] or position[4]}"


@lru_cache(maxsize=1024)
def _module(scope: str) -> tuple[str, tuple[tuple[str, str], ...]]:
    """The dotted path that a scope names, and the class of each module along it.

    >>> _module("Net/Sequential[body]/ReLU[1]")
    ('body.1', (('', 'Net'), ('body', 'Sequential'), ('body.1', 'ReLU')))
    >>> _module("__module.body/__module.body.1")[0], _module("m.Net::/m.Seq::a/m.ReLU::a.1")[0]
    ('body.1', 'a.1')
    """
    steps = scope.split("/")
    limits.NESTING.enforce(len(steps))
    if steps[-1].startswith("__module"):
        return steps[-1].removeprefix("__module").lstrip("."), ()
    names: list[str] = []
    classes = []
    previous = ""
    for depth, step in enumerate(steps):
        if bracketed := _BRACKETED_NAME.fullmatch(step):
            class_name, name = bracketed.groups()
        elif "::" in step:
            class_name, _, name = step.partition("::")
        else:
            class_name, name = step, step if depth else ""
        if name:
            # The ONNX exporter repeats a container's name in those of its numbered children.
            names.append(name.removeprefix(f"{previous}."))
        previous = name
        classes.append((".".join(names), class_name.rpartition(".")[2]))
    return ".".join(names), tuple(classes)
