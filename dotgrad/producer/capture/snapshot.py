"""Undoes what dotgrad's own forward or backward pass does to a model and its inputs.

Where possible, the pass gets something else to change: copies of the buffers, and an empty `.grad`.
Everything else is saved beforehand, and written back only where the pass has changed it.
"""

from __future__ import annotations

import argparse
import dataclasses
from collections import OrderedDict, UserDict, UserList
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import filterfalse
from threading import get_ident
from types import CellType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from dotgrad.producer import internals
from dotgrad.producer.capture import saved_state
from dotgrad.producer.frames import is_installed, is_own_class
from dotgrad.producer.internals import sharding
from dotgrad.producer.internals.compilers import is_compiling
from dotgrad.producer.internals.hooks import module_hooks
from dotgrad.producer.tensors import SCALARS, dense_values, storage_key

# A longer container is a vocabulary or a data set. It is restored, but its items are not.
_LONGEST_SEARCHED = 1024
_MOST_FLAGS = 64
# These update their arguments, or let NumPy do so, though they are not in-place functions.
_WRITE_UNSEEN = frozenset({"numpy", "__array__", "batch_norm", "instance_norm"})
_PLAIN_CONTAINERS = frozenset({dict, OrderedDict, list, set})
_RECORDS = (SimpleNamespace, argparse.Namespace, UserDict, UserList)
# An object that holds something from these may be changed by another thread, or mirror a file.
_CONCURRENT = ("threading", "_thread", "queue", "multiprocessing", "concurrent", "asyncio", "_io")
# Every module has these tables of parameters, children and hooks. Most of them are empty.
_TABLES = {name: None for name, one in vars(nn.Module()).items() if type(one) in _PLAIN_CONTAINERS}
# FSDP2 adds these hooks in its first forward pass, and never again.
_TABLES_TO_RESTORE = [name for name in _TABLES if not name.endswith("state_dict_pre_hooks")]


class Snapshot:
    """The state of some modules, tensors and containers, and of all that they hold.

    Large tensors are copied only just before a write, which `before_call` must announce.
    """

    def __init__(self) -> None:
        self._undo: list[saved_state.Undo] = []
        self._wrappers = ExitStack()
        self._seen: dict[int, Any] = {}  # Holds the objects, or an id could be reused.
        self._packages: set[str] = set()
        self._uncopied: dict[int | None, list[torch.Tensor]] = {}
        self._buffer_copies: dict[int, torch.Tensor] = {}
        self._empty: list[Any] = []
        self._classes: list[tuple[nn.Module, type[nn.Module]]] = []
        self._thread = get_ident()

    @contextmanager
    def restoring(self, *values: Any) -> Iterator[None]:
        """On leaving, restore `values`, each module that is called, and the random generators."""
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
        # Wrappers put back their own parameters first, which leaves less for `_restore` to change.
        with torch.random.fork_rng(gpus), ExitStack() as stack, self._wrappers:
            stack.callback(self._restore)
            self.keep(*values, *saved_state.global_generators())
            with module_hooks(self._keep_called):
                yield

    def keep(self, *values: Any, copy_now: bool = False) -> None:
        """Save more values. With `copy_now`, writes to their tensors need not be announced."""
        stack, seen = [*reversed(values)], self._seen
        with internals.without_torch_function():  # This is no part of the forward pass.
            while stack:
                kind = type(value := stack.pop())
                if kind in SCALARS or id(value) in seen:
                    continue
                if issubclass(kind, nn.Module):
                    stack += self._keep_model(value)
                elif issubclass(kind, torch.Tensor):
                    stack += self._keep_tensor(value, copy_now)
                else:
                    stack += self._keep_object(value)
                seen[id(value)] = value

    def before_call(
        self, name: str, tensors: list[torch.Tensor], written: list[torch.Tensor]
    ) -> None:
        """Copy the saved tensors that a torch call may change. `tensors` are its arguments."""
        for target in tensors if name in _WRITE_UNSEEN else written:
            if sharing := self._uncopied.pop(storage_key(target), None):
                self._undo.append(saved_state.saved_values(sharing))

    def _restore(self) -> None:
        """Undo the last step first, and go on after an error. An `ExitStack` would be slow."""
        errors = []
        while self._undo:
            try:
                self._undo.pop()()
            except Exception as error:
                errors.append(error)
        for container in filter(None, self._empty):
            container.clear()
        for module, kind in self._classes:
            if type(module) is not kind:  # As after `register_parametrization`.
                module.__class__ = kind
        if errors:
            raise errors[0]

    def _keep_called(self, module: nn.Module, _inputs: Any) -> None:
        if not (is_compiling() or id(module) in self._seen or get_ident() != self._thread):
            self.keep(module)

    def _keep_model(self, model: nn.Module) -> list[Any]:
        """Save a module with those inside it, and return all else that they hold."""
        modules = [*model.modules()]
        parallel = sharding.checked_parallel_modules(modules)
        modules = [module for module in modules if id(module) not in self._seen]
        parallel = [module for module in parallel if id(module) not in self._seen]
        self._seen |= {id(module): module for module in modules}
        self._classes += [(module, type(module)) for module in modules]
        kinds = {*map(type, modules)}
        self._packages |= {*map(_package, kinds)} - {"torch"}
        # Methods may keep state in a closure.
        classes = {base for kind in kinds for base in kind.__mro__} - {nn.Module}
        attributes = [value for one in classes for value in vars(one).values()]
        held: list[Any] = [value for value in attributes if type(value) is FunctionType]
        for module in modules:
            held += self._keep_module(module)
        # Children first, since closing runs backwards and FSDP2's root resets its children.
        for module in reversed(parallel):
            held += sharding.gathered_parameters(module)
            self._wrappers.enter_context(sharding.out_of_training(module))
        return held

    def _keep_module(self, module: nn.Module) -> list[Any]:
        attributes, buffers = vars(module), internals.own_buffers(module)
        self._keep_content(attributes)
        held = [*internals.own_parameters(module).values(), *buffers.values()]
        was_lazy = any(map(is_lazy, held))
        for name, buffer in [*buffers.items()]:
            if buffer is not None and not (is_lazy(buffer) or buffer.requires_grad):
                if id(buffer) not in self._buffer_copies:
                    self._buffer_copies[id(buffer)] = buffer.clone()
                # The table itself is saved below, with the copies in it, and so is restored first.
                self._undo.append(partial(buffers.__setitem__, name, buffer))
                buffers[name] = self._buffer_copies[id(buffer)]
        tables = _TABLES if was_lazy else _TABLES_TO_RESTORE
        self._empty += filterfalse(None, map(attributes.get, tables))
        for name in filter(attributes.get, tables):
            content = self._keep_content(attributes[name])
            held += content if content and "hook" in name else ()
        others = map(attributes.get, filterfalse(_TABLES.__contains__, attributes))
        return [one for one in (*held, *others) if type(one) not in SCALARS]

    def _keep_object(self, value: Any) -> list[Any]:
        """Save a container, a record or a generator, and return what it holds."""
        kind = type(value)
        if kind in (FunctionType, MethodType):
            self._keep_closure(value)
            return []
        content = self._keep_content(value)
        if content is None and (rewind := saved_state.saved_generator(value)):
            self._undo.append(rewind)
            return []
        held = value if issubclass(kind, tuple) else content or ()
        found = [*held] if len(held) <= _LONGEST_SEARCHED else []
        if kind not in _PLAIN_CONTAINERS and (content is not None or self._is_part_of_model(kind)):
            found += self._keep_attributes(value)
        return found

    def _keep_content(self, value: Any) -> Collection[Any] | None:
        if saved := saved_state.saved_content(value):
            self._undo.append(saved[1])
        return saved and saved[0]

    def _keep_closure(self, function: Any) -> None:
        """Save the variables that a function closes over, and flags in their lists and dicts.

        One that has grown is a log or a cache, which the caller may want to read.
        """

        def restore_flags(flags: Any, size: int, undo: saved_state.Undo) -> None:
            if len(flags) == size:
                undo()

        cells = getattr(function, "__closure__", None)
        if cells and not is_installed(function.__code__.co_filename):
            values, undo = saved_state.saved_fields((CellType.cell_contents, x) for x in cells)
            self._undo.append(undo)
            for value in values:
                is_small = type(value) in (list, dict) and len(value) <= _MOST_FLAGS
                if is_small and (saved := saved_state.saved_content(value)):
                    self._undo.append(partial(restore_flags, value, len(value), saved[1]))

    def _keep_attributes(self, value: Any) -> list[Any]:
        attributes: dict[str, Any] = {}
        with suppress(AttributeError):
            attributes = object.__getattribute__(value, "__dict__")
        slots, undo = saved_state.saved_fields(
            (slot, value)
            for kind in type(value).__mro__
            if "__slots__" in vars(kind)
            for slot in vars(kind).values()
            if isinstance(slot, MemberDescriptorType)
        )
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
        if is_lazy(tensor):
            self._undo.append(saved_state.saved_laziness(tensor))
            return []
        if tensor.is_leaf or tensor.retains_grad:
            self._undo.append(saved_state.set_gradient_aside(tensor))
        # A write to a result of the caller's graph is an op of that graph, and so must stay.
        if (tensor.is_leaf or copy_now) and (values := dense_values(tensor)) is not None:
            if values is tensor:
                self._undo.append(partial(saved_state.restore_view, tensor, tensor.data))
            storage = values.untyped_storage()
            self._uncopied.setdefault(key := internals.storage_id(storage), []).append(values)
            # Kernels such as a quantization observer's write to small tensors unannounced.
            if copy_now or storage.nbytes() <= saved_state.SMALL:
                self._undo.append(saved_state.saved_values(self._uncopied.pop(key)))
        return [internals.gradient_hooks(tensor)]


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]
