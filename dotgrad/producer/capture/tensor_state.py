"""Undoing what a pass did to a tensor. Each function returns one that restores it."""

from __future__ import annotations

import ctypes
from collections import OrderedDict
from typing import Any

import torch

from dotgrad.producer import internals
from dotgrad.producer.capture.containers import Undo

SMALL = 2**16  # Bytes.


def set_gradient_aside(tensor: Any) -> Undo:
    """Until then, the tensor has no `.grad`, and no hooks on that, which may step an optimizer."""
    was_leaf, required, gradient = tensor.is_leaf, tensor.requires_grad, tensor.grad
    had_hooks = internals.gradient_hooks(tensor) is not None
    accumulate_hooks = internals.accumulate_hooks(tensor)
    if gradient is not None:
        tensor.grad = None
    if accumulate_hooks:
        internals.set_accumulate_hooks(tensor, OrderedDict())

    def restore() -> None:
        if was_leaf and not tensor.is_leaf and internals.base_of(tensor) is tensor:
            tensor.detach_()
        if tensor.is_leaf and tensor.requires_grad != required:
            tensor.requires_grad = required
        if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not gradient:
            tensor.grad = gradient
        if not had_hooks and internals.gradient_hooks(tensor):
            internals.gradient_hooks(tensor).clear()
        if accumulate_hooks:
            internals.set_accumulate_hooks(tensor, accumulate_hooks)
        elif internals.accumulate_hooks(tensor):
            internals.accumulate_hooks(tensor).clear()

    return restore


def saved_laziness(tensor: torch.Tensor) -> Undo:
    """A lazy module's first pass gives its tensors their data and another class."""
    kind, data = type(tensor), tensor.data

    def restore() -> None:
        tensor.grad, tensor.data, tensor.__class__ = None, data, kind

    return restore


def saved_view(tensor: torch.Tensor) -> Undo:
    """Undoes `.data = ...`, `resize_` and the like."""
    before = tensor.data

    def restore() -> None:
        if (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) != (
            before.data_ptr(),
            before.dtype,
            before.shape,
            before.stride(),
        ):
            tensor.data = before

    return restore


def saved_values(tensors: list[torch.Tensor]) -> Undo:
    """Copies the memory that `tensors` share. Their versions, which a graph checks, go back too."""
    storage = tensors[0].untyped_storage()
    is_small = tensors[0].is_cpu and storage.nbytes() <= SMALL
    write_back = _saved_bytes(storage) if is_small else _saved_copy(storage)
    versions = [(one, internals.version(one)) for one in tensors if not one.is_inference()]

    def restore() -> None:
        write_back()
        for tensor, version in versions:
            if internals.version(tensor) != version:
                internals.set_version(tensor, version)

    return restore


def _saved_bytes(storage: torch.UntypedStorage) -> Undo:
    """For a small tensor, a torch call costs ten times what the copy does."""
    before = ctypes.string_at(storage.data_ptr(), size := storage.nbytes())

    def restore() -> None:
        if storage.nbytes() >= size and ctypes.string_at(storage.data_ptr(), size) != before:
            ctypes.memmove(storage.data_ptr(), before, size)

    return restore


def _saved_copy(storage: torch.UntypedStorage) -> Undo:
    before = _as_bytes(storage).clone()

    def restore() -> None:
        now = _as_bytes(storage)[: before.numel()]
        # Memory that has not changed may be mapped read-only. FSDP2 frees that of its weights.
        if now.numel() == before.numel() and not _are_equal(now, before):
            now.copy_(before)

    return restore


def _are_equal(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Of two runs of bytes. `equal` takes one element at a time, so wide ones go faster."""
    wide = torch.uint8 if ours.numel() % 8 else torch.int64
    return ours.view(wide).equal(theirs.view(wide))


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
