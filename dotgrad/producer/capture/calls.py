"""What a torch call is called, which of its arguments are data, and which are settings.

Python has many spellings for one op. The name here is that of the op which autograd would record:

    x[:, 0]     aten::select          x.float()    aten::_to_copy
    1 - x       aten::rsub            x += y       aten::add
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from dotgrad.producer.capture.nodes import scalar_text
from dotgrad.producer.internals import schemas_of

_OPS = {
    spelling: op
    for op, spellings in {
        "_to_copy": "to type type_as float double half bfloat16 long int short char byte bool "
        "cpu cuda as_tensor asarray",
        "view": "view_as reshape reshape_as flatten unflatten ravel",
        "expand": "expand_as broadcast_to broadcast_tensors meshgrid",
        "permute": "T movedim moveaxis",
        "transpose": "mT swapaxes swapdims",
        "split": "chunk tensor_split",
        "slice": "narrow",
        "clone": "contiguous deepcopy",
        "detach": "data",
        "repeat": "tile",
        "cat": "concat concatenate hstack vstack",
        "add": "radd iadd",
        "sub": "isub subtract",
        "mul": "rmul imul multiply outer",
        "div": "truediv itruediv rdiv rtruediv divide true_divide",
        "floor_divide": "floordiv ifloordiv rfloordiv",
        "remainder": "mod imod rmod",
        "pow": "ipow rpow square",
        "matmul": "rmatmul tensordot",
        "clamp": "clip",
        "hardtanh": "relu6",
        "dropout": "feature_dropout dropout1d dropout2d dropout3d",
        "bitwise_and": "and iand",
        "bitwise_or": "or ior ror",
        "bitwise_xor": "xor ixor rxor",
        "bitwise_not": "invert",
    }.items()
    for spelling in spellings.split()
}
# These take only a shape, a dtype or a place from their first tensor, or from all but the first.
_NOT_FROM_FIRST = frozenset(
    {"new", "copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_", "set_"}
    | {"exponential_", "__set__"}
)
ONLY_FROM_FIRST = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as", "resize_as_"})
# Sizes repeat the shape, and the others say how to compute, not what.
_NO_SETTINGS = frozenset(
    {"size", "sizes", "shape", "device", "inplace", "requires_grad", "non_blocking", "copy"}
    | {"cudnn_enable", "cudnn_enabled", "pin_memory", "data"}
)
_SCALARS = frozenset({int, float, bool, str, type(None)})
_TENSOR = object()


class Signature(NamedTuple):
    """A call without its tensors, so that it keeps none alive."""

    spelling: str
    op: str
    args: tuple[Any, ...] = ()
    kwargs: tuple[tuple[str, Any], ...] = ()


def spelling_of(func: Any) -> str:
    """The function's name, or that of the property which it reads. `add_.Tensor` is `add_`."""
    name: str = getattr(func, "__name__", "call")
    return func.__self__.__name__ if name == "__get__" else name.partition(".")[0]


def namespace_of(func: Any) -> str:
    """`torchvision` for `torch.ops.torchvision.nms`, and `aten` for torch's own functions."""
    module = getattr(func, "__module__", None) or ""
    return module.rpartition(".")[2] if module.startswith("torch._ops.") else "aten"


def bare_name(spelling: str) -> str:
    """`add` for `add_` and `__add__`."""
    name = spelling.strip("_") if spelling.startswith("__") else spelling.rstrip("_")
    return {"__rand__": "bitwise_and", "__set__": "copy"}.get(spelling, name)


def signature_of(
    func: Any, spelling: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Signature:
    if spelling in ("__getitem__", "__setitem__"):
        return Signature(spelling, f"aten::{_indexing(spelling, args[1])}")
    namespace = namespace_of(func)
    return Signature(
        spelling,
        f"aten::{_op(spelling, args)}" if namespace == "aten" else f"{namespace}::{spelling}",
        (_TENSOR, 2) if spelling == "square" else tuple(map(_setting, args)),
        tuple([(key, _setting(value)) for key, value in kwargs.items()]) if kwargs else (),
    )


def _op(spelling: str, args: Sequence[Any]) -> str:
    if spelling == "pad":
        mode = args[2] if len(args) > 2 else "constant"
        sized = {"reflect": "reflection_pad", "replicate": "replication_pad"}.get(mode)
        if sized:
            return f"{sized}{len(args[1]) // 2}d"
        return "constant_pad_nd" if mode == "constant" else "pad"
    if spelling == "einsum" and isinstance(args[0], str):
        factors, arrow, result = args[0].replace(" ", "").partition("->")
        is_summed = not arrow or bool(set(factors) - set(result) - {","})
        return (("permute", "sum"), ("mul", "bmm"))["," in factors][is_summed]
    return _plain(spelling)


@lru_cache(maxsize=4096)
def _plain(spelling: str) -> str:
    name = bare_name(spelling)
    return _OPS.get(name, name)


def is_basic_index(index: Any) -> bool:
    """Whether indexing gives a view."""
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is None or part is ... or type(part) in (int, slice) for part in parts)


def _indexing(spelling: str, index: Any) -> str:
    if spelling == "__setitem__":
        return "copy_slices" if is_basic_index(index) else "index_put"
    if not is_basic_index(index):
        return "index"
    parts = index if isinstance(index, tuple) else (index,)
    if any(type(part) is int for part in parts):
        return "select"
    is_cut = any(type(part) is slice and part != slice(None) for part in parts)
    return "unsqueeze" if None in parts and not is_cut else "slice"


def _setting(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, torch.Tensor):
        return _TENSOR
    if type(value) in (list, tuple, torch.Size):
        is_short = len(value) <= 8 and all(type(part) in (int, float) for part in value)
        return tuple(value) if is_short else None
    return float(value) if isinstance(value, float) else None  # NumPy's is one.


def tensors_in(values: Sequence[Any]) -> list[torch.Tensor]:
    """Those among the values, and in those that are lists or tuples."""
    found = []
    for value in values:
        if type(value) in _SCALARS:
            continue
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [part for part in value if isinstance(part, torch.Tensor)]
    return found


@lru_cache(maxsize=4096)
def ignores_first(spelling: str) -> bool:
    return spelling in _NOT_FROM_FIRST or spelling.startswith("new_") or spelling.endswith("_like")


def operands(spelling: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The tensors whose values the result depends on, in the order of autograd's inputs."""
    tensors = tensors_in(args)
    if kwargs:
        tensors += tensors_in([value for key, value in kwargs.items() if key != "out"])
    if ignores_first(spelling):
        return tensors[1:]
    if spelling in ONLY_FROM_FIRST:
        return tensors[:1]
    return tensors[::-1] if spelling in ("__rsub__", "__rmatmul__", "__rpow__") else tensors


@lru_cache(maxsize=4096)
def may_take(op: str, names: frozenset[str]) -> bool:
    """Whether some overload of the op has an argument with one of these names."""
    schemas = schemas_of(op)
    return any(one.name in names for schema in schemas for one in schema.arguments)


def settings(signature: Signature) -> dict[str, str]:
    """The scalar arguments, by the names that ATen and autograd have for them."""
    named = dict(signature.kwargs)
    kinds = tuple([value is _TENSOR for value in signature.args])
    declared = _declared(signature.spelling, signature.op, kinds, tuple(named))
    for (name, length), value in zip(declared, signature.args, strict=False):
        named[name] = (value,) * length if length and type(value) is int else value
    texts = {name: scalar_text(named[name]) for name in sorted(named.keys() - _NO_SETTINGS)}
    return {name: text for name, text in texts.items() if text and text != "()"}


@lru_cache(maxsize=4096)
def _declared(
    spelling: str, op: str, is_tensor: tuple[bool, ...], keywords: tuple[str, ...]
) -> list[tuple[str, int | None]]:
    """The names of the first fitting overload's arguments, with the lengths of fixed lists."""
    own = schemas_of(f"aten::{spelling}")
    is_alias = spelling.startswith("__") or spelling == "square" or not own
    for schema in schemas_of(op) if is_alias else own:
        declared = [one for one in schema.arguments if not one.kwarg_only]
        takes_tensor = [str(one.type) in ("Tensor", "Optional[Tensor]") for one in declared]
        if len(declared) >= len(is_tensor) and {one.name for one in schema.arguments} >= (
            set(keywords) - _NO_SETTINGS
        ):
            pairs = zip(is_tensor, takes_tensor, declared, strict=False)
            if all(given == taken or "Optional" in str(one.type) for given, taken, one in pairs):
                return [(one.name, one.N) for one in declared]  # type: ignore[attr-defined]
    return []
