"""Reads the facts of a live autograd node.

Tensors are read from `_raw_saved_*` only. Reading `_saved_*` unpacks them, which runs a
checkpointed segment again and raises after a backward pass.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from dotgrad.producer.internals import result_layouts
from dotgrad.producer.interpreter import closure_variables
from dotgrad.producer.tensors import TensorMeta, meta_of, named_tensors

LiveNode = Any

# These repeat the shapes and types of the inputs, so they would differ wherever a shape does.
_OF_THE_INPUTS = re.compile(r"sym_|argsize|_(sizes|numel|strides|scalar_type|layout)(_|$)")
_LONGEST_TUPLE = 8
_COMPILERS = (
    "torch._functorch._aot_autograd",
    "torch._functorch.aot_autograd",
    "torch._higher_order_ops",
)


class NodeType(NamedTuple):
    """
    Attributes:
        scalars: The name and the attribute of each saved scalar. `tensors` has the attributes.
        is_compiled: It stands for a whole function that `torch.compile` has traced.
    """

    name: str
    scalars: list[tuple[str, str]]
    tensors: list[str]
    is_compiled: bool


@lru_cache(maxsize=1024)
def node_type(kind: Any) -> NodeType:
    fields = dir(kind)
    scalars = [
        (field.removeprefix("_saved_"), field)
        for field in fields
        if field.startswith("_saved_")
        and f"_raw{field}" not in fields
        and not _OF_THE_INPUTS.search(field)
    ]
    tensors = [field for field in fields if field.startswith("_raw_saved_")]
    is_compiled = getattr(kind, "_forward_cls", type).__module__.startswith(_COMPILERS)
    return NodeType(kind.__name__, scalars, tensors, is_compiled)


def result_meta(node: LiveNode) -> TensorMeta:
    """Return what the op tells about its first result."""
    try:
        return meta_of(result_layouts(node)[0])
    except (RuntimeError, IndexError):
        return TensorMeta()


def scalar_attributes(node: LiveNode, kind: NodeType) -> tuple[tuple[str, str], ...]:
    if kind.name == "CppFunction":
        return (("name", node.name()),)
    attributes = []
    for name, field in kind.scalars:
        try:
            text = scalar_text(getattr(node, field))
        except RuntimeError:
            continue
        if text is not None:
            attributes.append((name, text))
    return tuple(attributes)


def scalar_text(value: Any) -> str | None:
    """Return the text of a number, a string or a short tuple of those, and else None."""
    if isinstance(value, tuple):
        parts = [scalar_text(part) for part in value] if len(value) <= _LONGEST_TUPLE else [None]
        return None if None in parts else f"({', '.join(map(str, parts))})"
    if type(value) is int and value >= 2**63:
        return str(value - 2**64)  # torch hands out `dim=-1` as an unsigned number.
    return str(value) if isinstance(value, (int, float, complex, str)) else None


def saved_tensors(node: LiveNode) -> Iterator[torch.Tensor]:
    """Yield what the op keeps for its backward, apart from checkpointed and freed tensors."""
    return (tensor for _, tensor in named_saved_tensors(node))


def named_saved_tensors(node: LiveNode) -> Iterator[tuple[str, torch.Tensor]]:
    """The same, each with autograd's name for it, such as `self` or `result`."""
    for name, saved in _saved(node):
        if isinstance(data := getattr(saved, "data", None), torch.Tensor):
            yield name.removeprefix("_raw_saved_"), data


def unpack_hooks(node: LiveNode) -> Iterator[Callable[..., Any]]:
    """Yield the saved-tensor hooks that the op's backward will call, where torch shows them."""
    return filter(None, (getattr(saved, "unpack_hook", None) for _, saved in _saved(node)))


def kept_for_backward(node: LiveNode) -> list[torch.Tensor]:
    """Return the op's saved tensors, and what a checkpoint keeps to compute the others again."""
    kept, frames = [], {}
    for _, saved in _saved(node):
        if isinstance(data := getattr(saved, "data", None), torch.Tensor):
            kept.append(data)
        elif frame := checkpoint_frame(getattr(saved, "unpack_hook", None)):
            frames[id(frame)] = frame
    for frame in frames.values():
        if saver := getattr(getattr(frame, "input_saver", None), "grad_fn", None):
            kept += saved_tensors(saver)
        keywords = closure_variables(inspect.unwrap(frame.recompute_fn)).get("kwargs")
        held = [getattr(each, "data", each) for each in getattr(frame, "saved_args", ())]
        kept += [tensor for _, tensor in named_tensors([held, keywords])]
    return kept


def checkpoint_frame(hook: object) -> Any:
    """Return torch's record of the checkpoint that an unpack hook belongs to, if there is one."""
    is_checkpoints = inspect.isfunction(hook) and hook.__module__ == "torch.utils.checkpoint"
    return closure_variables(hook).get("frame") if is_checkpoints else None


def _saved(node: LiveNode) -> list[tuple[str, Any]]:
    found = []
    for name in node_type(node.__class__).tensors:
        try:
            saved = getattr(node, name)
        except RuntimeError:  # A custom Function, after its backward.
            continue
        for one in saved if isinstance(saved, tuple) else (saved,):
            found.append((name, one))
    return found


def function_class(node: LiveNode) -> type | None:
    """Return the custom Function that made the node, if one did."""
    return getattr(type(node), "_forward_cls", None)


def can_call(node: LiveNode) -> bool:
    """False for a custom op, whose backward may do anything, and for a checkpointed one."""
    is_custom = function_class(node) is not None or type(node).__name__ == "CppFunction"
    return not is_custom and not any(unpack_hooks(node))
