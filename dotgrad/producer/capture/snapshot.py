"""Undoing what dotgrad's own forward or backward pass does to a model and its inputs.

Where it can, the pass gets something else to change: copies of the buffers, and an empty `.grad`.
Everything else is noted beforehand, and written back only where the pass has changed it.
"""

from __future__ import annotations

import argparse
import dataclasses
import threading
from collections import OrderedDict, UserDict, UserList
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from dotgrad.producer.capture import containers, tensor_state
from dotgrad.producer.frames import is_installed, is_own_class
from dotgrad.producer.internals import (
    gradient_hooks,
    own_buffers,
    own_parameters,
    sharding,
    without_torch_function,
)
from dotgrad.producer.internals.compilers import is_compiling
from dotgrad.producer.internals.hooks import module_hooks
from dotgrad.producer.tensors import dense_values, storage_key

# A longer container is a vocabulary or a data set. It is restored, but its items are not.
_LONGEST_SEARCHED = 1024
_IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes})
_PLAIN_CONTAINERS = frozenset({dict, OrderedDict, list, set})
_RECORDS = (SimpleNamespace, argparse.Namespace, UserDict, UserList)
# An object that holds something of these may be changed by another thread, or mirror a file.
_CONCURRENT = ("threading", "_thread", "queue", "multiprocessing", "concurrent", "asyncio", "_io")
# FSDP2 adds such hooks in its first forward pass, and never again.
_HOOKS_THAT_STAY = ("_state_dict_pre_hooks", "_load_state_dict_pre_hooks")


class Snapshot:
    """The state of some modules, tensors and containers, and of all that they hold.

    Large tensors are copied only just before a write, which `before_write` must announce.
    """

    def __init__(self) -> None:
        self._undo: list[containers.Undo] = []
        self._wrappers = ExitStack()
        self._seen: dict[int, Any] = {}  # Holds the objects, or an id could be reused.
        self._packages: set[str] = set()
        self._uncopied: dict[int | None, list[torch.Tensor]] = {}
        self._buffer_copies: dict[int, torch.Tensor] = {}
        self._empty: list[Any] = []  # Each module has a dozen tables of hooks, so these go fast.
        self._thread = threading.get_ident()

    @contextmanager
    def restoring(self, *values: Any) -> Iterator[None]:
        """On leaving, restore `values`, each module that is called, and the random generators."""
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
        # Wrappers put back their own parameters, which leaves less for `_undo` to change.
        with torch.random.fork_rng(gpus), ExitStack() as stack, self._wrappers:
            stack.callback(_undo_all, self._undo)
            self._undo.append(partial(containers.empty_again, self._empty))
            self.keep(*values, *containers.global_generators())
            with module_hooks(self._keep_called):
                yield

    def keep(self, *values: Any, copy_now: bool = False) -> None:
        """Note more values. With `copy_now`, writes to their tensors need not be announced."""
        stack = [*reversed(values)]
        with without_torch_function():  # This is no part of the forward pass.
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
                self._undo.append(tensor_state.saved_values(tensors))

    def _keep_called(self, module: nn.Module, _inputs: Any) -> None:
        if is_compiling() or id(module) in self._seen:
            return
        if threading.get_ident() == self._thread:
            self.keep(module)

    def _keep_model(self, model: nn.Module) -> list[Any]:
        modules = [*model.modules()]
        sharding.refuse_unsafe_sharding(modules)
        modules = [module for module in modules if id(module) not in self._seen]
        self._seen |= {id(module): module for module in modules}
        self._packages |= {_package(type(module)) for module in modules} - {"torch"}
        held: list[Any] = []
        for module in modules:
            held += self._keep_module(module)
        # Children first, since closing runs backwards and FSDP2's root resets its children.
        for module in reversed(modules):
            if (undo := sharding.out_of_training(module)) is not None:
                self._wrappers.enter_context(undo)
        return held

    def _keep_module(self, module: nn.Module) -> list[Any]:
        attributes = vars(module)
        self._undo.append(partial(_restore_class, module, type(module)))
        self._keep_object(attributes)
        held: list[Any] = [*own_parameters(module).values(), *own_buffers(module).values()]
        is_lazy = any(nn.parameter.is_lazy(one) for one in held if one is not None)
        if id(type(module)) not in self._seen:
            held += self._methods(type(module))
        for name, buffer in [*own_buffers(module).items()]:
            if buffer is not None and not (nn.parameter.is_lazy(buffer) or buffer.requires_grad):
                if id(buffer) not in self._buffer_copies:
                    self._buffer_copies[id(buffer)] = buffer.clone()
                # The table itself is noted later, with the copies in it, and so is restored first.
                self._undo.append(partial(own_buffers(module).__setitem__, name, buffer))
                own_buffers(module)[name] = self._buffer_copies[id(buffer)]
        for name, value in attributes.items():
            if type(value) in _IMMUTABLE or (name in _HOOKS_THAT_STAY and not is_lazy):
                continue
            if type(value) in _PLAIN_CONTAINERS and not value and id(value) not in self._seen:
                self._empty.append(value)
            else:
                held.append(value)
        return [*held, *sharding.gathered_parameters(module)]

    def _methods(self, kind: type) -> list[Any]:
        """Those of a class and its bases. They may keep state in a closure."""
        classes = [each for each in kind.__mro__ if id(each) not in self._seen]
        self._seen |= {id(each): each for each in classes}
        return [one for each in classes for one in vars(each).values() if type(one) is FunctionType]

    def _keep_object(self, value: Any) -> list[Any]:
        """Note a container, a record or a generator, and return what it holds."""
        kind = type(value)
        if kind in (FunctionType, MethodType):
            cells = getattr(value, "__closure__", None)
            if cells and not is_installed(value.__code__.co_filename):
                self._undo.append(containers.saved_cells(cells))
            return []
        held: Collection[Any] = value if issubclass(kind, tuple) else ()
        if content := containers.saved_content(value):
            held, undo = content
            self._undo.append(undo)
        elif rewind := containers.saved_generator(value):
            self._undo.append(rewind)
            return []
        found = [*held] if len(held) <= _LONGEST_SEARCHED else []
        if kind not in _PLAIN_CONTAINERS and (content or self._is_part_of_model(kind)):
            found += self._keep_attributes(value)
        return found

    def _keep_attributes(self, value: Any) -> list[Any]:
        attributes: dict[str, Any] = {}
        with suppress(AttributeError):
            attributes = object.__getattribute__(value, "__dict__")
        slots, undo = containers.saved_slots(value)
        if any(_package(type(one)) in _CONCURRENT for one in (*attributes.values(), *slots)):
            return []
        self._undo.append(undo)
        return [attributes, *slots]

    def _is_part_of_model(self, kind: type) -> bool:
        """False for the classes of other libraries, such as a logger or a trainer."""
        if kind.__module__ in ("builtins", "collections") and not issubclass(kind, _RECORDS):
            return False
        if issubclass(kind, _RECORDS) or _package(kind) in self._packages:
            return True
        if dataclasses.is_dataclass(kind):
            return _package(kind) != "torch"
        return is_own_class(kind)

    def _keep_tensor(self, tensor: torch.Tensor, copy_now: bool) -> list[Any]:
        if nn.parameter.is_lazy(tensor):
            self._undo.append(tensor_state.saved_laziness(tensor))
            return []
        if tensor.is_leaf or tensor.retains_grad:
            self._undo.append(tensor_state.set_gradient_aside(tensor))
        # A write to a result of the caller's graph is an op of that graph, and so must stay.
        if (tensor.is_leaf or copy_now) and (values := dense_values(tensor)) is not None:
            if values is tensor:
                self._undo.append(tensor_state.saved_view(tensor))
            self._uncopied.setdefault(storage_key(values), []).append(values)
            # Kernels such as batch_norm write to small tensors, and no call shows it.
            if copy_now or values.untyped_storage().nbytes() <= tensor_state.SMALL:
                self.before_write([values])
        return [gradient_hooks(tensor)]


def _undo_all(steps: list[containers.Undo]) -> None:
    """Last first. An `ExitStack` would take longer than the steps themselves."""
    errors = []
    while steps:
        try:
            steps.pop()()
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _restore_class(module: nn.Module, kind: type[nn.Module]) -> None:
    if type(module) is not kind:  # As after `register_parametrization`.
        module.__class__ = kind
