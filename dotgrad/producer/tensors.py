"""Finds the tensors in whatever a model takes or returns, and reads their basic facts."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from dotgrad.model.node import Node, Shape
from dotgrad.producer.internals import local_tensor, storage_id, tree_map

_PLAIN = (torch.Tensor, torch.nn.Parameter)
# A deeper search through objects would reach a trainer, a data set or the whole program.
_DEEPEST_OBJECT = 3
_SEQUENCES = (list, tuple, deque, set, range)
SCALARS = frozenset({int, float, bool, str, type(None)})
_WRITERS = frozenset(
    {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ifloordiv__"}
    | {"__imod__", "__ipow__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"}
)


class TensorMeta(NamedTuple):
    """The facts of a tensor that a node shows."""

    shape: Shape | None = None
    dtype: str | None = None
    device: str | None = None

    @property
    def is_discrete(self) -> bool:
        return Node("value", dtype=self.dtype).is_discrete


def meta_of(tensor: Any) -> TensorMeta:
    """`tensor` may also be autograd's metadata of one, which has no device in older torch."""
    device = getattr(tensor, "device", None)
    try:
        return _meta(tuple(tensor.shape), tensor.dtype, device)
    except RuntimeError:  # Nested and uninitialised tensors have no shape.
        return _meta(None, tensor.dtype, device)
    except TypeError:  # A symbolic size has no hash.
        return _meta.__wrapped__(tensor.shape, tensor.dtype, device)


@lru_cache(maxsize=4096)
def _meta(shape: Shape | None, dtype: torch.dtype, device: torch.device | None) -> TensorMeta:
    sizes = None if shape is None else tuple(x if type(x) is int else None for x in shape)
    return TensorMeta(sizes, str(dtype).removeprefix("torch."), str(device) if device else None)


def is_distributed(tensor: torch.Tensor) -> bool:
    """Whether this is a DTensor. Importing that class to ask would take a second."""
    return type(tensor) not in _PLAIN and hasattr(type(tensor), "placements")


def is_parameter(tensor: torch.Tensor) -> bool:
    """Like `isinstance(tensor, nn.Parameter)`, which is slow since it runs Python code."""
    kind = type(tensor)
    return kind is not torch.Tensor and (kind in _PLAIN or isinstance(tensor, torch.nn.Parameter))


def local_part(tensor: Any) -> Any:
    """Return the part of a DTensor that this rank holds, and any other tensor unchanged."""
    return local_tensor(tensor) if is_distributed(tensor) else tensor


def gathered(tensor: Any) -> Any:
    """Return a DTensor as one plain tensor, and any other unchanged. Every rank must call it."""
    if is_distributed(tensor):
        tensor = tensor.redistribute(placements=_replicated(tensor)).to_local()
    # The result of a collective that may still be running.
    return tensor.trigger_wait() if hasattr(type(tensor), "trigger_wait") else tensor


def _replicated(tensor: Any) -> list[Any]:
    from torch.distributed.tensor import Replicate

    return [Replicate()] * len(tensor.placements)


def dense_values(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return this rank's part of a tensor, if its values are in memory that can be read."""
    values: torch.Tensor = tensor if type(tensor) in _PLAIN else local_part(tensor)
    if values.layout != torch.strided or values.is_nested or values.is_meta:
        return None
    if type(values).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    # FSDP2 frees the memory of a gathered weight between its uses.
    return values if (storage := storage_of(values)) is not values and storage.nbytes() else None


def storage_of(tensor: torch.Tensor) -> Any:
    """Return the storage of this rank's part, or the tensor itself if it is sparse or opaque."""
    try:
        return (tensor if type(tensor) in _PLAIN else local_part(tensor)).untyped_storage()
    except (RuntimeError, ValueError):
        return tensor


def storage_key(tensor: torch.Tensor) -> int | None:
    """Return a number that tensors with one storage share, also on `meta`, or None without one."""
    storage = storage_of(tensor)
    return None if storage is tensor else storage_id(storage)


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """Return the tensors among the values, and in those that are lists or tuples."""
    found = []
    for value in values:
        if type(value) in SCALARS:
            continue
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [part for part in value if isinstance(part, torch.Tensor)]
    return found


def has_parameters(module: torch.nn.Module) -> bool:
    return any(True for _ in module.parameters())


def named_tensors(
    value: Any,
    *,
    passively: bool = False,
    objects: Callable[[type], bool] | None = None,
    repeats: bool = False,
) -> list[tuple[str, torch.Tensor]]:
    """Return each tensor inside `value`, in order, with a path such as `hidden_states.2`.

    Args:
        passively: Call no method of a mapping, which may load its items when it is asked for them.
        objects: Selects further classes whose attributes are searched.
        repeats: List a tensor under each of its paths, and not only the first.
    """
    if type(value) is torch.Tensor:
        return [("", value)]
    found = []
    seen = {}  # Holds what it has seen, or an id could be reused.
    stack = [("", value, 0)]
    while stack:
        path, item, depth = stack.pop()
        is_tensor = issubclass(type(item), torch.Tensor)
        if id(item) in seen and not (repeats and is_tensor):
            continue
        seen[id(item)] = item
        if is_tensor:
            found.append((path, item))
            continue
        parts = [*_parts(item, passively=passively or depth > 0)]
        if not parts and objects and depth < _DEEPEST_OBJECT and objects(type(item)):
            parts, depth = [*attributes_of(item).items()], depth + 1
        for key, part in reversed(parts):
            if type(part) not in SCALARS:
                stack.append((f"{path}.{key}" if path else str(key), part, depth))
    return found


def any_class(_: type) -> bool:
    return True


def attributes_of(value: Any) -> dict[str, Any]:
    """Return an object's attributes, but none of a module, a class or a function."""
    kind = type(value)
    if issubclass(kind, torch.nn.Module | type | ModuleType | FunctionType):
        return {}
    slots = [name for each in kind.__mro__ for name in vars(each).get("__slots__", ())]
    held = _field(value, "__dict__")
    return {name: _field(value, name) for name in slots if name[:2] != "__"} | dict(held or {})


def first_items(value: Any, most: int) -> list[tuple[Any, Any]]:
    """Return the first keys and items of a built-in container. No method of a subclass is run."""
    if issubclass(kind := type(value), dict):
        return [*islice(dict.items(value), most)]
    base: Any = next((each for each in _SEQUENCES if issubclass(kind, each)), None)
    return [*enumerate(islice(base.__iter__(value), most))] if base else []


def _parts(value: Any, *, passively: bool = False) -> Iterable[tuple[str | int, Any]]:
    """Return the keys and items of a container or a record."""
    kind = type(value)
    if issubclass(kind, dict if passively else Mapping):
        # The text of any other key could hold a memory address.
        return [
            (key if isinstance(key, str | int) else position, part)
            for position, (key, part) in enumerate((dict if passively else kind).items(value))
        ]
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return zip(value._fields, value, strict=True)
    if issubclass(kind, tuple | list):
        return enumerate(value)
    if dataclasses.is_dataclass(kind):
        return [(part.name, _field(value, part.name)) for part in dataclasses.fields(kind)]
    if issubclass(kind, SimpleNamespace | torch.distributions.Distribution):
        return [*vars(value).items()]
    return ()


def _field(record: Any, name: str) -> Any:
    """Read an attribute without the object's own `__getattribute__`, which may raise."""
    try:
        return object.__getattribute__(record, name)
    except AttributeError:
        return None


def with_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Apply `change` to each tensor in `value`. Containers that hold tensors are copied."""
    copies: dict[int, Any] = {}

    def changed(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return change(item)
        is_record = dataclasses.is_dataclass(item) or isinstance(item, SimpleNamespace)
        if not (is_record or isinstance(item, dict | UserDict)) or not named_tensors(item):
            return item
        if id(item) not in copies:
            clone = copies[id(item)] = copy.copy(item)
            if isinstance(item, dict | UserDict):
                for key, part in [*item.items()]:
                    clone[key] = tree_map(changed, part)
            else:
                for name, part in _parts(item):  # A dataclass may be frozen.
                    object.__setattr__(clone, str(name), tree_map(changed, part))
        return copies[id(item)]

    return tree_map(changed, value)


def written_by(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """Return the tensors that a call of the torch function `name` may overwrite."""
    if name in _WRITERS or (name[-1:] == "_" and name[-2:] != "__"):
        targets = args[0] if args else kwargs.get("tensor", kwargs.get("input"))
    elif kwargs.get("max_norm") is not None or kwargs.get("inplace"):
        targets = args
    elif "out" in kwargs:
        targets = kwargs["out"]
    else:
        return []
    return [tensor for _, tensor in named_tensors(targets)]


def differentiable(inputs: Any, *, copied: bool = False) -> Any:
    """Make the floating-point tensors need a gradient. Only if `copied` can they be written to."""
    made: dict[int, torch.Tensor] = {}  # Attention tells self-attention by `query is key`.

    def replaced(one: torch.Tensor) -> torch.Tensor:
        if one.requires_grad or not one.is_floating_point():
            return one
        if id(one) not in made:
            leaf = (one.clone() if one.is_inference() else one.detach()).requires_grad_()
            made[id(one)] = leaf.clone() if copied else leaf
        return made[id(one)]

    return with_tensors(replaced, inputs)


def seeded_noise(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Return normal noise like each tensor, the same on every device and in every run."""
    generator = torch.Generator().manual_seed(0)

    def noise_of(shape: torch.Size) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device="cpu")

    def noise(tensor: Any) -> Any:
        if tensor.is_meta:
            return torch.empty_like(tensor)
        if is_distributed(tensor):
            whole, mesh = noise_of(tensor.shape).to(local_part(tensor)), tensor.device_mesh
            return type(tensor).from_local(whole, mesh, _replicated(tensor), run_check=False)
        if not tensor.is_nested:
            return noise_of(tensor.shape).to(tensor)
        whole = tensor.detach().clone()  # A nested tensor has no one shape.
        for part in whole.unbind():
            part.copy_(noise(part))
        return whole

    return list(map(noise, tensors))
