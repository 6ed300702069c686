"""What the names and types in an fx graph say about its tensors."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from dotgrad.model.node import Node, Role
from dotgrad.readers.brackets import split

_TYPE = re.compile(r'"?(bf|f|i|u|c|b)(\d{1,3})(\w{0,20})\[([^\[\]]*)\](?:\[[^\[\]]*\])?([\w:]*)"?')
_DTYPES = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint", "c": "complex"}
_SIGNATURE = re.compile(
    r"(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^']+)'"
    r"|(PARAMETER|BUFFER|CONSTANT_TENSOR): \d>, arg=\w+\(name='(\w+)'\), target='([^']+)'"
)
_UPDATE = re.compile(r"^(\w+): BUFFER_MUTATION|BUFFER_MUTATION: \d>, arg=\w+\(name='(\w+)'", re.M)
_DYNAMO = re.compile(r"[LlGg]_\w{1,99}?_(?=modules_|parameters_|buffers_)(\w+)_")
_DYNAMO_STEP = re.compile(r"(?:^|_)(?:modules|parameters|buffers)_")
_DYNAMO_INPUT = re.compile(r"[Ll]_(\w+)_")
_EXPORTED_STEP = re.compile(
    r"_(?=\d+_|(?:weight|bias|running_mean|running_var)$)|(?<=_\d)_|(?<=_\d\d)_"
)
_NUMBERED = re.compile(r"(?:primals_\d+|arg\d+_1)")
_BUFFER = re.compile(r"running_(?:mean|var)$|num_batches_tracked$|_tensor_constant\d+$")


class Signature(NamedTuple):
    """What an ExportedProgram prints below its graph.

    Attributes:
        inputs: By placeholder, its role and full name.
        updates: The returned values that are only written to a buffer.
    """

    inputs: dict[str, tuple[Role, str]]
    updates: list[str]


@lru_cache(maxsize=1024)
def typed(text: str) -> Node:
    """
    >>> node = typed('"bf16[s0, 3][3, 1]cuda:0"')
    >>> node.dtype, node.shape, node.device
    ('bfloat16', (None, 3), 'cuda:0')
    """
    found = _TYPE.fullmatch(text)
    if found is None:
        return Node("value")
    letter, bits, variant, sizes, device = found.groups()
    shape = tuple(
        int(size) if size.isdecimal() and len(size) < 19 else None for size in split(sizes)
    )
    dtype = "bool" if letter == "b" else f"{_DTYPES[letter]}{bits}{variant and '_' + variant}"
    return Node("value", shape=shape, dtype=dtype, device=device or None)


def signature_in(text: str) -> Signature:
    entries = (
        (found[1], found[2], found[3]) if found[1] else (found[5], found[4], found[6])
        for found in _SIGNATURE.finditer(text)
    )
    inputs: dict[str, tuple[Role, str]] = {
        name: ("parameter" if kind == "PARAMETER" else "buffer", target)
        for name, kind, target in entries
    }
    return Signature(inputs, [found[1] or found[2] for found in _UPDATE.finditer(text)])


def placeholder(name: str, node: Node, signature: Signature, *, is_exported: bool) -> Node:
    """An input of the graph. Compilers pass parameters in too, under names that spell their path.

    >>> for name in ("L_self_modules_fc_1_parameters_bias_", "p_layer1_0_q_proj_bias"):
    ...     print(placeholder(name, Node("value"), signature_in(""), is_exported=True).name)
    fc_1.bias
    layer1.0.q_proj.bias
    """
    if name in signature.inputs:
        return _with_role(node, *signature.inputs[name])
    if found := _DYNAMO.fullmatch(name):
        role: Role = (
            "parameter" if "parameters_" in name else "buffer" if "buffers_" in name else "input"
        )
        return _with_role(node, role, _DYNAMO_STEP.sub(".", found[1]).lstrip("."))
    if is_exported and not signature.inputs and name[:2] in ("p_", "b_", "c_"):
        role = "parameter" if name[0] == "p" else "buffer"
        return _with_role(node, role, _EXPORTED_STEP.sub(".", name[1:]).lstrip("._"))
    if is_numbered(name):
        return node
    found = _DYNAMO_INPUT.fullmatch(name)
    return _with_role(node, "input", found[1] if found else name)


def is_numbered(name: str) -> bool:
    """AOTAutograd's numbers shift with every edit of the model, so they are no names."""
    return _NUMBERED.fullmatch(name) is not None


def attribute(path: str, node: Node) -> Node:
    """A tensor of the module. The text does not say which are buffers, so their names must."""
    is_buffer = _BUFFER.search(path) or node.is_discrete
    return _with_role(node, "buffer" if is_buffer else "parameter", path)


def _with_role(node: Node, role: Role, name: str) -> Node:
    return node._replace(kind="leaf" if role == "parameter" else "value", role=role, name=name)
