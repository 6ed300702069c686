"""Undoing what a pass did to a tensor. Each function returns one that restores it."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import torch
from torch.autograd.grad_mode import _unsafe_preserve_version_counter

from dotgrad.producer.capture.containers import Undo


def set_gradient_aside(tensor: Any) -> Undo:
    """Until then, the tensor has no `.grad`, and no hooks on that, which may step an optimizer."""
    was_leaf, required, gradient = tensor.is_leaf, tensor.requires_grad, tensor.grad
    had_hooks = tensor._backward_hooks is not None
    accumulate_hooks = tensor._post_accumulate_grad_hooks
    if gradient is not None:
        tensor.grad = None
    if accumulate_hooks:
        tensor._post_accumulate_grad_hooks = OrderedDict()

    def restore() -> None:
        if was_leaf and not tensor.is_leaf and not tensor._is_view():
            tensor.detach_()
        if tensor.is_leaf and tensor.requires_grad != required:
            tensor.requires_grad = required
        if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not gradient:
            tensor.grad = gradient
        if not had_hooks and tensor._backward_hooks:
            tensor._backward_hooks.clear()
        if accumulate_hooks:
            tensor._post_accumulate_grad_hooks = accumulate_hooks
        elif tensor._post_accumulate_grad_hooks:
            tensor._post_accumulate_grad_hooks.clear()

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
    before = _as_bytes(storage).clone()
    versions = [
        (one, one._version, _unsafe_preserve_version_counter(one))
        for one in tensors
        if not one.is_inference()
    ]

    def restore() -> None:
        now = _as_bytes(storage)
        if now.numel() > before.numel():
            now = now[: before.numel()]
        # Memory that has not changed may be mapped read-only. FSDP2 frees that of its weights.
        if now.numel() == before.numel() and not _are_equal(now, before):
            now.copy_(before)
        for tensor, version, preserved in versions:
            if tensor._version != version:
                preserved.__exit__()

    return restore


def _are_equal(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Of two runs of bytes. `equal` takes one element at a time, so wide ones go faster."""
    wide = torch.uint8 if ours.numel() % 8 else torch.int64
    return ours.view(wide).equal(theirs.view(wide))


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
