"""Saves the state of containers, tensors and random generators, and restores it.

Nothing that is unchanged is written to. Containers are written through the built-in type's methods,
since a subclass may refuse a write or react to it.
"""

from __future__ import annotations

import ctypes
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable
from functools import partial
from operator import is_
from typing import Any

import torch

from dotgrad.producer import internals

Undo = Callable[[], object]

SMALL = 2**16  # Bytes.
_MISSING = object()
_CONTAINERS = (OrderedDict, dict, list, deque, set)


def saved_content(value: Any) -> tuple[Collection[Any], Undo] | None:
    """Return what a dict, list, deque or set holds, and a function that restores that."""
    base: Any = type(value)
    if base not in _CONTAINERS:
        base = next((each for each in _CONTAINERS if issubclass(type(value), each)), None)
    if base is None:
        return None
    items = [*base.__iter__(value)]
    if base is dict or base is OrderedDict:
        values = [*base.values(value)]
        return values, partial(_restore_dict, base, value, items, values)
    return items, partial(_restore_items, base, value, items)


def _restore_dict(base: Any, table: Any, keys: list[Any], values: list[Any]) -> None:
    if _are_identical([*base.keys(table), *base.values(table)], keys + values):
        return
    before = dict(zip(keys, values, strict=True))
    for key in [key for key in base.keys(table) if key not in before]:
        base.__delitem__(table, key)
    for key, value in before.items():
        if base.get(table, key, _MISSING) is not value:
            base.__setitem__(table, key, value)
    if not _are_identical(base.keys(table), keys):  # The order of hooks and layers matters.
        for key, value in before.items():
            base.__delitem__(table, key)
            base.__setitem__(table, key, value)


def _restore_items(base: Any, container: Any, items: list[Any]) -> None:
    if not _are_identical([*base.__iter__(container)], items):
        base.clear(container)
        (set.update if base is set else base.extend)(container, items)


def _are_identical(now: Collection[Any], before: Collection[Any]) -> bool:
    return len(now) == len(before) and all(map(is_, now, before))


def saved_fields(fields: Iterable[tuple[Any, Any]]) -> tuple[list[Any], Undo]:
    """The same for slots and the cells of closures, each given as a descriptor and its owner."""

    def read(descriptor: Any, owner: Any) -> Any:
        try:
            return descriptor.__get__(owner)
        except (AttributeError, ValueError):
            return _MISSING

    def restore() -> None:
        for descriptor, owner, value in before:
            if read(descriptor, owner) is value:
                continue
            if value is _MISSING:
                descriptor.__delete__(owner)
            else:
                descriptor.__set__(owner, value)

    before = [(*field, read(*field)) for field in fields]
    return [value for _, _, value in before if value is not _MISSING], restore


def saved_generator(value: Any) -> Undo | None:
    """Return a function that rewinds a random generator of Python, torch or NumPy to now."""
    kind = type(value)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return partial(value.setstate, value.getstate())
    if issubclass(kind, torch.Generator):
        return partial(value.set_state, value.get_state())
    if numpy := sys.modules.get("numpy.random"):
        if issubclass(kind, numpy.RandomState):
            return partial(value.set_state, value.get_state(legacy=False))
        if issubclass(kind, numpy.Generator):
            return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None


def global_generators() -> list[Any]:
    """Return the generators behind the functions of `random` and `numpy.random`."""
    modules = (random, sys.modules.get("numpy.random"))
    return [module.shuffle.__self__ for module in modules if module is not None]


def set_gradient_aside(tensor: Any) -> Undo:
    """Take away the tensor's `.grad`, and the hooks on that, which may step an optimizer."""
    gradient, on_accumulate = tensor.grad, internals.accumulate_hooks(tensor)
    if gradient is not None:
        tensor.grad = None
    if on_accumulate:
        internals.set_accumulate_hooks(tensor, OrderedDict())
    flags = tensor.is_leaf, tensor.requires_grad, internals.gradient_hooks(tensor) is not None
    return partial(_restore_gradient, tensor, gradient, on_accumulate or None, *flags)


def _restore_gradient(
    tensor: Any, gradient: Any, on_accumulate: Any, was_leaf: bool, required: bool, had_hooks: bool
) -> None:
    if was_leaf and not tensor.is_leaf and internals.base_of(tensor) is tensor:
        tensor.detach_()
    if tensor.requires_grad != required and tensor.is_leaf:
        tensor.requires_grad = required
    if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not gradient:
        tensor.grad = gradient
    if not had_hooks and (added := internals.gradient_hooks(tensor)):
        added.clear()
    if on_accumulate:
        internals.set_accumulate_hooks(tensor, on_accumulate)
    elif added := internals.accumulate_hooks(tensor):
        added.clear()


def saved_laziness(tensor: torch.Tensor) -> Undo:
    """Undo a lazy module's first pass, which gives its tensors their data and another class."""
    kind, data = type(tensor), tensor.data

    def restore() -> None:
        tensor.grad, tensor.data, tensor.__class__ = None, data, kind

    return restore


def restore_view(tensor: torch.Tensor, before: torch.Tensor) -> None:
    """Undo `.data = ...`, `resize_` and the like. `before` is the earlier `.data`."""
    now = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    if now != (before.data_ptr(), before.dtype, before.shape, before.stride()):
        tensor.data = before


def saved_values(tensors: list[torch.Tensor]) -> Undo:
    """Copy the memory that `tensors` share, and their versions, which autograd checks."""
    storage = tensors[0].untyped_storage()
    size = storage.nbytes()
    # For a small tensor, a torch call costs ten times what the copy does.
    is_small = size <= SMALL and tensors[0].is_cpu
    copy = ctypes.string_at(storage.data_ptr(), size) if is_small else _as_bytes(storage).clone()
    versions = [(one, internals.version(one)) for one in tensors if not one.is_inference()]
    return partial(_restore_values, storage, copy, versions)


def _restore_values(
    storage: torch.UntypedStorage,
    copy: bytes | torch.Tensor,
    versions: list[tuple[torch.Tensor, int]],
) -> None:
    """Unchanged memory is not written to, since it may be mapped read-only."""
    size = len(copy)
    if storage.nbytes() < size:
        pass  # FSDP2 has freed the memory of its weights.
    elif isinstance(copy, bytes):
        if not copy.startswith((ctypes.c_char * size).from_address(storage.data_ptr())):
            ctypes.memmove(storage.data_ptr(), copy, size)
    else:
        # `equal` takes one element at a time, so wide ones go faster.
        now, wide = _as_bytes(storage)[:size], torch.uint8 if size % 8 else torch.int64
        if not now.view(wide).equal(copy.view(wide)):
            now.copy_(copy)
    for tensor, version in versions:
        if internals.version(tensor) != version:
            internals.set_version(tensor, version)


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
