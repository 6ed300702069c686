"""What is known about each torch function: its op, and the names of its scalar arguments.

Python has many spellings for one op. The name here is that of the op which autograd would record:

    x[:, 0]     aten::select          x.float()    aten::_to_copy
    1 - x       aten::rsub            x += y       aten::add
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import FunctionType
from typing import Any

import torch

from dotgrad.model.ops import inverted
from dotgrad.producer.capture.nodes import scalar_text
from dotgrad.producer.internals import redispatch, schemas_of
from dotgrad.producer.tensors import SCALARS

ALIASES = inverted(
    {
        "add": "radd iadd",
        "sub": "isub subtract",
        "mul": "rmul imul multiply",
        "div": "truediv itruediv rdiv rtruediv divide true_divide",
        "floor_divide": "floordiv ifloordiv rfloordiv",
        "remainder": "mod imod rmod",
        "pow": "ipow rpow square",
        "matmul": "rmatmul",
        "clamp": "clip",
        "cat": "concat concatenate",
        "detach": "data",
        "bitwise_and": "and iand",
        "bitwise_or": "or ior ror",
        "bitwise_xor": "xor ixor rxor",
        "lshift": "ilshift",
        "rshift": "irshift",
        "bitwise_not": "invert",
    }
)
CASTS = (
    "to type type_as float double half bfloat16 long int short char byte bool cpu cuda as_tensor "
    "asarray"
)
_OPS = ALIASES | inverted(
    {
        "_to_copy": CASTS,
        "view": "view_as reshape reshape_as flatten unflatten ravel",
        "expand": "expand_as broadcast_to broadcast_tensors meshgrid",
        "permute": "movedim moveaxis",
        "transpose": "swapaxes swapdims",
        "split": "chunk tensor_split",
        "slice": "narrow",
        "clone": "contiguous deepcopy",
        "repeat": "tile",
        "cat": "hstack vstack",
        "mul": "outer",
        "matmul": "tensordot",
        "hardtanh": "relu6",
        "dropout": "feature_dropout dropout1d dropout2d dropout3d",
    }
)
_OPS |= {"T": "permute", "mT": "transpose"}
# These overwrite their first tensor, or take only a shape, a dtype or a device from it.
_IGNORING_FIRST = frozenset(
    {"new", "copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_", "set_"}
    | {"exponential_", "__set__"}
)
# Sizes repeat the shape of the result, and the others do not change its values.
_NO_SETTINGS = frozenset(
    {"size", "sizes", "shape", "device", "inplace", "requires_grad", "non_blocking", "copy"}
    | {"cudnn_enable", "cudnn_enabled", "pin_memory", "data"}
)
_COMPOSED_IN = ("torch.nn.functional", "torch.functional")
_TENSOR = object()

# The arguments and keywords of a call, reduced to what `settings` reads.
Scalars = tuple[list[Any], Mapping[str, Any]]


@dataclass(eq=False, slots=True)
class TorchFunction:
    """
    Attributes:
        func: What `__torch_function__` is given, or the class of a custom Function.
        spelling: Its name, or that of the property which it reads. `add_.Tensor` is `add_`.
        namespace: `torchvision` for `torch.ops.torchvision.nms`, and `aten` for torch's own.
        is_composed: It is written in Python, and the torch calls inside it can be recorded.
        ignores_first: The values of its first tensor do not affect the result.
    """

    func: Any
    spelling: str = ""
    op: str = ""
    namespace: str = "aten"
    is_composed: bool = False
    ignores_first: bool = False

    def op_for(self, args: Sequence[Any]) -> str:
        """Return the op of one call. For a few functions it depends on the arguments."""
        if self.op in ("aten::getitem", "aten::setitem"):
            return f"aten::{_indexing_op(self.spelling, args[1])}"
        if self.op == "aten::pad":
            mode = args[2] if len(args) > 2 else "constant"
            if sized := {"reflect": "reflection_pad", "replicate": "replication_pad"}.get(mode):
                return f"aten::{sized}{len(args[1]) // 2}d"
            return "aten::constant_pad_nd" if mode == "constant" else self.op
        if self.op == "aten::einsum" and isinstance(args[0], str):
            factors, arrow, result = args[0].replace(" ", "").partition("->")
            is_summed = not arrow or bool(set(factors) - set(result) - {","})
            return "aten::" + (("permute", "sum"), ("mul", "bmm"))["," in factors][is_summed]
        return self.op


UNSEEN = TorchFunction(None)  # Stands for work that no torch call showed.


@lru_cache(maxsize=4096)
def torch_function(func: Any) -> TorchFunction:
    if isinstance(func, type):
        return TorchFunction(func, "apply")
    name, module = getattr(func, "__name__", "call"), getattr(func, "__module__", None) or ""
    spelling = func.__self__.__name__ if name == "__get__" else name.partition(".")[0]
    namespace = module.rpartition(".")[2] if module.startswith("torch._ops.") else "aten"
    op = _OPS.get(bare := bare_name(spelling), bare) if namespace == "aten" else spelling
    is_composed = type(func) is FunctionType and (module in _COMPOSED_IN or name == "__rdiv__")
    return TorchFunction(
        func,
        spelling,
        f"{namespace}::{op}",
        namespace,
        is_composed and redispatch is not None,
        spelling in _IGNORING_FIRST or spelling.startswith("new_") or spelling.endswith("_like"),
    )


def bare_name(spelling: str) -> str:
    """Return `add` for `add_` and `__add__`."""
    name = spelling.strip("_") if spelling.startswith("__") else spelling.rstrip("_")
    return {"__rand__": "bitwise_and", "__set__": "copy"}.get(spelling, name)


def is_basic_index(index: Any) -> bool:
    """Whether indexing with it gives a view."""
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is None or part is ... or type(part) in (int, slice) for part in parts)


def _indexing_op(spelling: str, index: Any) -> str:
    if spelling == "__setitem__":
        return "copy_slices" if is_basic_index(index) else "index_put"
    if not is_basic_index(index):
        return "index"
    parts = index if isinstance(index, tuple) else (index,)
    if int in map(type, parts):
        return "select"
    is_cut = any(type(part) is slice and part != slice(None) for part in parts)
    return "unsqueeze" if None in parts and not is_cut else "slice"


@lru_cache(maxsize=4096)
def is_random(op: str) -> bool:
    """Whether the op draws its result at random, or leaves its memory uninitialised."""
    namespace, _, name = op.partition("::")
    packet = getattr(getattr(torch.ops, namespace), name, None) if name.isidentifier() else None
    overloads = (getattr(packet, each) for each in (packet.overloads() if packet else ()))
    is_drawn = any(torch.Tag.nondeterministic_seeded in each.tags for each in overloads)
    return is_drawn or "empty" in name or name in ("new", "uniform", "exponential", "random")


@lru_cache(maxsize=4096)
def may_take(op: str, names: frozenset[str]) -> bool:
    """Whether some overload of the op has an argument with one of these names."""
    return any(one.name in names for schema in schemas_of(op) for one in schema.arguments)


def scalars_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Scalars:
    """Return a shallow copy of a call's arguments that holds no tensor."""
    scalars = [_TENSOR if isinstance(one, torch.Tensor) else _scalar(one) for one in args]
    return scalars, kwargs and {key: _scalar(one) for key, one in kwargs.items()}


def _scalar(value: Any) -> Any:
    if type(value) in SCALARS:
        return value
    if type(value) in (list, tuple, torch.Size):
        return tuple(value) if len(value) <= 8 and {*map(type, value)} <= {int, float} else None
    return float(value) if isinstance(value, float) else None  # NumPy's float64 is one.


def settings(function: TorchFunction, op: str, scalars: Scalars) -> dict[str, str]:
    """Return the scalar arguments of a call as text, under the names that autograd has for them."""
    args, named = [_TENSOR, 2] if function.spelling == "square" else scalars[0], dict(scalars[1])
    only_tensors = not named and args.count(_TENSOR) == len(args)
    if only_tensors or function.spelling in ("__getitem__", "__setitem__"):
        return {}
    declared = _declared(function, op, tuple([value is _TENSOR for value in args]), tuple(named))
    for (name, length), value in zip(declared, args, strict=False):
        named[name] = (value,) * length if length and type(value) is int else value
    names = sorted(name for name in named.keys() - _NO_SETTINGS if named[name] is not _TENSOR)
    return {name: text for name in names if (text := scalar_text(named[name])) and text != "()"}


@lru_cache(maxsize=4096)
def _declared(
    function: TorchFunction, op: str, is_tensor: tuple[bool, ...], keywords: tuple[str, ...]
) -> list[tuple[str, int | None]]:
    """Return the arguments of the first overload that fits: each name, and length if a list."""
    own = schemas_of(f"aten::{function.spelling}")
    is_alias = function.spelling.startswith("__") or function.spelling == "square" or not own
    for schema in schemas_of(op) if is_alias else own:
        declared = [one for one in schema.arguments if not one.kwarg_only]
        unknown = set(keywords) - _NO_SETTINGS - {one.name for one in schema.arguments}
        kinds = zip(is_tensor, (str(one.type) for one in declared), strict=False)
        fits = all(given == (kind == "Tensor") or "Optional" in kind for given, kind in kinds)
        if fits and len(declared) >= len(is_tensor) and not unknown:
            return [(one.name, one.N) for one in declared]  # type: ignore[attr-defined]
    return []
