"""Undoing what dotgrad's own forward or backward pass does to a model and its inputs.

Where it can, the pass gets something else to change: copies of the buffers, and an empty `.grad`.
Everything else is noted beforehand, and written back only where the pass has changed it.
"""

from __future__ import annotations

import argparse
import dataclasses
import sys
import threading
from collections import OrderedDict, UserDict, UserList
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.autograd.grad_mode import _unsafe_preserve_version_counter

from dotgrad.producer.capture import containers, wrappers
from dotgrad.producer.capture.compilers import is_compiling
from dotgrad.producer.capture.hooks import module_hooks
from dotgrad.producer.frames import is_installed
from dotgrad.producer.tensors import dense_values, storage_key

# Kernels such as batch_norm write to running statistics, and no call shows it. Those are small.
_COPIED_AT_ONCE = 2**16  # Bytes.
# A longer container is a vocabulary or a data set. It is restored, but its items are not.
_LONGEST_SEARCHED = 1024
_IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes})
_RECORDS = (SimpleNamespace, argparse.Namespace, UserDict, UserList)
# FSDP2 adds such hooks in its first forward pass, and never again.
_HOOKS_THAT_STAY = ("_state_dict_pre_hooks", "_load_state_dict_pre_hooks")


class Snapshot:
    """The state of some modules, tensors and containers, and of all that they hold.

    Large tensors are copied only just before a write, which `before_write` must announce.
    """

    def __init__(self) -> None:
        self._undo = ExitStack()
        self._wrappers = ExitStack()
        self._seen: dict[int, Any] = {}  # Holds the objects, or an id could be reused.
        self._packages: set[str] = set()
        self._uncopied: dict[int | None, list[torch.Tensor]] = {}
        self._buffer_copies: dict[int, torch.Tensor] = {}
        self._thread = threading.get_ident()

    @contextmanager
    def restoring(self, *values: Any) -> Iterator[None]:
        """On leaving, restore `values`, each module that is called, and the random generators."""
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
        # Wrappers put back their own parameters, which leaves less for `_undo` to change.
        with torch.random.fork_rng(gpus), self._undo, self._wrappers:
            self.keep(*values, *containers.global_generators())
            with module_hooks(self._keep_called):
                yield

    def keep(self, *values: Any, copy_now: bool = False) -> None:
        """Note more values. With `copy_now`, writes to their tensors need not be announced."""
        stack = [*reversed(values)]
        with torch._C.DisableTorchFunction():  # This is no part of the forward pass.
            while stack:
                value = stack.pop()
                if type(value) in _IMMUTABLE or id(value) in self._seen:
                    continue
                if issubclass(type(value), nn.Module):
                    stack += self._keep_model(value)
                    continue
                self._seen[id(value)] = value
                if issubclass(type(value), torch.Tensor):
                    stack += self._keep_tensor(value, copy_now)
                else:
                    stack += self._keep_object(value)

    def before_write(self, targets: list[torch.Tensor]) -> None:
        """Copy the noted tensors that share memory with one of `targets`."""
        for target in targets:
            if tensors := self._uncopied.pop(storage_key(target), None):
                self._undo.enter_context(_content_restored(tensors))

    def _keep_called(self, module: nn.Module, _inputs: Any) -> None:
        if not is_compiling() and threading.get_ident() == self._thread:
            self.keep(module)

    def _keep_model(self, model: nn.Module) -> list[Any]:
        modules = [*model.modules()]
        wrappers.refuse_unsafe_sharding(modules)
        modules = [module for module in modules if id(module) not in self._seen]
        self._seen |= {id(module): module for module in modules}
        self._packages |= {_package(type(module)) for module in modules} - {"torch"}
        held: list[Any] = []
        for module in modules:
            if _is_lazy(module):
                self._keep_once_initialised(module)
            else:
                held += self._keep_module(module)
        # Children first, since closing runs backwards and FSDP2's root resets its children.
        for module in reversed(modules):
            if (undo := wrappers.out_of_training(module)) is not None:
                self._wrappers.enter_context(undo)
        return held

    def _keep_once_initialised(self, module: nn.Module) -> None:
        """A lazy module cannot be made lazy again. Its own hook initialises it, before this one."""

        def keep(*_: Any) -> None:
            hook.remove()
            if not _is_lazy(module):
                del self._seen[id(module)]
                self.keep(module)

        hook = self._undo.enter_context(module.register_forward_pre_hook(keep))

    def _keep_module(self, module: nn.Module) -> list[Any]:
        attributes = vars(module)
        self._undo.callback(_restore_class, module, type(module))
        self._keep_object(attributes)
        self._keep_object(module._buffers)
        held = [*module._parameters.values(), *module._buffers.values()]
        for name, buffer in [*module._buffers.items()]:
            if buffer is not None and not buffer.requires_grad:
                if id(buffer) not in self._buffer_copies:
                    self._buffer_copies[id(buffer)] = buffer.clone()
                if not isinstance(module._buffers, dict):  # As in TorchScript.
                    self._undo.callback(module._buffers.__setitem__, name, buffer)
                module._buffers[name] = self._buffer_copies[id(buffer)]
        held += [
            one for name, one in attributes.items() if name not in (*_HOOKS_THAT_STAY, "_buffers")
        ]
        return [*held, *wrappers.gathered_parameters(module)]

    def _keep_object(self, value: Any) -> list[Any]:
        """Note a container, a record or a generator, and return what it holds."""
        kind = type(value)
        held: Collection[Any] = value if issubclass(kind, tuple) else ()
        if content := containers.saved_content(value):
            held, undo = content
            self._undo.callback(undo)
        elif rewind := containers.saved_generator(value):
            self._undo.callback(rewind)
            return []
        found = [*held] if len(held) <= _LONGEST_SEARCHED else []
        if self._is_part_of_model(kind) or (content and kind not in (dict, OrderedDict, list, set)):
            slots, undo = containers.saved_slots(value)
            self._undo.callback(undo)
            with suppress(AttributeError):
                found.append(object.__getattribute__(value, "__dict__"))
            found += slots
        return found

    def _is_part_of_model(self, kind: type) -> bool:
        """False for the like of a logger or a trainer, whose state is tied to files and threads."""
        if kind.__module__ in ("builtins", "collections") and not issubclass(kind, _RECORDS):
            return False
        if issubclass(kind, _RECORDS) or _package(kind) in self._packages:
            return True
        if dataclasses.is_dataclass(kind):
            return _package(kind) != "torch"
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        return kind.__module__ == "__main__" or (file is not None and not is_installed(file))

    def _keep_tensor(self, tensor: torch.Tensor, copy_now: bool) -> list[Any]:
        if nn.parameter.is_lazy(tensor):
            return []
        if tensor.is_leaf or tensor.retains_grad:
            self._undo.enter_context(_autograd_state_restored(tensor))
        # A write to a result of the caller's graph is an op of that graph, and so must stay.
        if (tensor.is_leaf or copy_now) and (values := dense_values(tensor)) is not None:
            if values is tensor:
                self._undo.callback(_restore_view, tensor, tensor.data)
            self._uncopied.setdefault(storage_key(values), []).append(values)
            if copy_now or values.untyped_storage().nbytes() <= _COPIED_AT_ONCE:
                self.before_write([values])
        return [tensor._backward_hooks]


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_lazy(module: nn.Module) -> bool:
    held = (*module._parameters.values(), *module._buffers.values())
    return any(nn.parameter.is_lazy(one) for one in held if one is not None)


def _restore_class(module: nn.Module, kind: type[nn.Module]) -> None:
    if type(module) is not kind:  # As after `register_parametrization`.
        module.__class__ = kind


@contextmanager
def _autograd_state_restored(tensor: Any) -> Iterator[None]:
    """Meanwhile the tensor has no `.grad`, and no hooks on that, which may step an optimizer."""
    was_leaf, required, gradient = tensor.is_leaf, tensor.requires_grad, tensor.grad
    had_hooks, accumulate_hooks = (
        tensor._backward_hooks is not None,
        tensor._post_accumulate_grad_hooks,
    )
    if gradient is not None:
        tensor.grad = None
    if accumulate_hooks:
        tensor._post_accumulate_grad_hooks = OrderedDict()
    try:
        yield
    finally:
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


def _restore_view(tensor: torch.Tensor, before: torch.Tensor) -> None:
    """Undo `.data = ...`, `resize_` and the like."""
    now, was = (
        (storage_key(one), one.dtype, one.shape, one.stride(), one.storage_offset())
        for one in (tensor, before)
    )
    if now != was:
        tensor.data = before


@contextmanager
def _content_restored(tensors: list[torch.Tensor]) -> Iterator[None]:
    """Restore the memory that `tensors` share, and their versions, which a graph may check."""
    storage = tensors[0].untyped_storage()
    before = _as_bytes(storage).clone()
    with ExitStack() as versions:
        for tensor in tensors:
            if not tensor.is_inference():
                versions.enter_context(_unsafe_preserve_version_counter(tensor))
        try:
            yield
        finally:
            now = _as_bytes(storage)[: len(before)]
            # Memory that has not changed may be mapped read-only. FSDP2 frees that of its weights.
            if len(now) == len(before) and not now.equal(before):
                now.copy_(before)


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
