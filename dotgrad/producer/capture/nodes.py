"""What a live autograd node tells about itself.

Tensors are read from `_raw_saved_*` only. Reading `_saved_*` unpacks them, which runs a
checkpointed segment again and raises after a backward pass.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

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


def result_meta(node: LiveNode) -> TensorMeta | None:
    """The layout of the op's first result, if it tells."""
    try:
        results = result_layouts(node)
    except RuntimeError:
        return None
    return meta_of(results[0]) if results else None


def scalar_attributes(node: LiveNode) -> tuple[tuple[str, str], ...]:
    if type(node).__name__ == "CppFunction":
        return (("name", node.name()),)
    attributes = []
    for name in _fields(node.__class__)[0]:
        try:
            text = scalar_text(getattr(node, f"_saved_{name}"))
        except RuntimeError:
            continue
        if text is not None:
            attributes.append((name, text))
    return tuple(attributes)


def saved_tensors(node: LiveNode) -> Iterator[torch.Tensor]:
    """What the op keeps for its backward. Checkpointed and freed tensors are not among them."""
    return (tensor for _, tensor in named_saved_tensors(node))


def named_saved_tensors(node: LiveNode) -> Iterator[tuple[str, torch.Tensor]]:
    """The same, each with autograd's name for it, such as `self` or `result`."""
    for name, saved in _saved(node):
        data = getattr(saved, "data", None)
        if isinstance(data, torch.Tensor):
            yield name.removeprefix("_raw_saved_"), data


def unpack_hooks(node: LiveNode) -> Iterator[Callable[..., Any]]:
    """The saved-tensor hooks that the op's backward will call, where torch shows them."""
    return filter(None, (getattr(saved, "unpack_hook", None) for _, saved in _saved(node)))


def kept_for_backward(node: LiveNode) -> Iterator[torch.Tensor]:
    """Its saved tensors, and what a non-reentrant checkpoint keeps to compute the others again."""
    hooks = {}
    for _, saved in _saved(node):
        if isinstance(data := getattr(saved, "data", None), torch.Tensor):
            yield data
        elif hook := getattr(saved, "unpack_hook", None):
            hooks[id(hook)] = hook
    for frame in filter(None, map(checkpoint_frame, hooks.values())):
        if saver := getattr(getattr(frame, "input_saver", None), "grad_fn", None):
            yield from saved_tensors(saver)
        keywords = closure_variables(inspect.unwrap(frame.recompute_fn)).get("kwargs")
        held = [getattr(each, "data", each) for each in getattr(frame, "saved_args", ())]
        yield from (tensor for _, tensor in named_tensors([held, keywords]))


def checkpoint_frame(hook: Callable[..., Any]) -> Any:
    """torch's record of the checkpoint that an unpack hook belongs to, if there is one."""
    is_checkpoints = inspect.isfunction(hook) and hook.__module__ == "torch.utils.checkpoint"
    return closure_variables(hook).get("frame") if is_checkpoints else None


def _saved(node: LiveNode) -> Iterator[tuple[str, Any]]:
    for name in _fields(node.__class__)[1]:
        try:
            saved = getattr(node, name)
        except RuntimeError:  # A custom Function, after its backward.
            continue
        for one in saved if isinstance(saved, tuple) else (saved,):
            yield name, one


def function_class(node: LiveNode) -> type | None:
    """The custom Function that made the node, if one did."""
    return getattr(type(node), "_forward_cls", None)


def is_compiled(node: LiveNode) -> bool:
    """Whether the node stands for a whole function that `torch.compile` has traced."""
    function = function_class(node)
    return function is not None and function.__module__.startswith(_COMPILERS)


def can_call(node: LiveNode) -> bool:
    """The backward of a custom op may do anything, and a checkpoint runs its segment again."""
    is_custom = function_class(node) is not None or type(node).__name__ == "CppFunction"
    return not is_custom and not any(unpack_hooks(node))


@lru_cache(maxsize=1024)
def _fields(kind: type) -> tuple[list[str], list[str]]:
    """The names of a node type's scalars, and the attributes that hold its tensors."""
    names = dir(kind)
    tensors = [name for name in names if name.startswith("_raw_saved_")]
    scalars = [
        name.removeprefix("_saved_")
        for name in names
        if name.startswith("_saved_")
        and f"_raw{name}" not in tensors
        and not _OF_THE_INPUTS.search(name)
    ]
    return scalars, tensors


def scalar_text(value: Any) -> str | None:
    if isinstance(value, tuple):
        if len(value) > _LONGEST_TUPLE:
            return None
        parts = [text for part in value if (text := scalar_text(part)) is not None]
        return f"({', '.join(parts)})" if len(parts) == len(value) else None
    if type(value) is int and value >= 2**63:
        return str(value - 2**64)  # torch hands out `dim=-1` as an unsigned number.
    return str(value) if isinstance(value, int | float | complex | str) else None
