"""Finding the tensors in whatever a model takes or returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from dotgrad.model.node import Shape


class Layout(NamedTuple):
    """The facts of a tensor that a node shows."""

    shape: Shape | None = None
    dtype: str | None = None
    device: str | None = None


def layout_of(tensor: Any) -> Layout:
    """`tensor` may also be autograd's metadata of one, which has no device in older torch."""
    try:
        shape = tuple([size if type(size) is int else None for size in tensor.shape])
    except RuntimeError:  # Nested and uninitialised tensors have no shape.
        shape = None
    device = getattr(tensor, "device", None)
    return Layout(shape, str(tensor.dtype).removeprefix("torch."), device and str(device))


def storage_key(tensor: torch.Tensor) -> int | None:
    """Equal for tensors that share memory, also on `meta`. None for sparse and opaque ones."""
    try:
        return int(tensor.untyped_storage()._cdata)
    except (RuntimeError, ValueError):
        return None


def named_tensors(value: Any, name: str = "") -> list[tuple[str, torch.Tensor]]:
    """Each tensor inside `value` once, in order, with a path such as `hidden_states.2`."""
    found = []
    seen = {}  # Holds what it has seen, or an id could be reused.
    stack = [(name, value)]
    while stack:
        path, item = stack.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, torch.Tensor):
            found.append((path, item))
        else:
            parts = [(f"{path}.{key}" if path else str(key), part) for key, part in _parts(item)]
            stack += reversed(parts)
    return found


def _parts(value: Any) -> Iterable[tuple[str | int, Any]]:
    if isinstance(value, Mapping):
        # The text of any other key could hold a memory address.
        return [
            (key if isinstance(key, str | int) else position, part)
            for position, (key, part) in enumerate(value.items())
        ]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value, strict=True)
    if isinstance(value, tuple | list):
        return enumerate(value)
    if dataclasses.is_dataclass(value):
        return [(part.name, getattr(value, part.name, None)) for part in dataclasses.fields(value)]
    if isinstance(value, SimpleNamespace | torch.distributions.Distribution):
        return vars(value).items()
    return ()


def seeded_noise(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """A normal sample like each tensor, the same on every device and in every run."""
    generator = torch.Generator().manual_seed(0)
    return [
        torch.empty_like(tensor)
        if tensor.is_meta
        else torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor)
        for tensor in tensors
    ]
