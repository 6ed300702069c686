"""Putting a model back as it was before a forward pass."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from dotgrad.producer.tensors import storage_key

# Kernels such as batch_norm write to running statistics, and no call shows it. Those are small.
_COPIED_AT_ONCE = 2**16  # Bytes.


class Snapshot:
    """The state of a model. Large parameters are copied only just before a write."""

    def __init__(self, model: object) -> None:
        self._modules = list(model.modules()) if isinstance(model, nn.Module) else []
        self._undo = ExitStack()
        self._unwritten: dict[int | None, torch.Tensor] = {}
        self._buffer_copies: dict[int, torch.Tensor] = {}

    @contextmanager
    def restoring(self) -> Iterator[None]:
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
        with torch.random.fork_rng(gpus), self._undo:
            for module in self._modules:
                if _is_lazy(module):
                    self._keep_once_initialised(module)
                else:
                    self._keep(module)
            yield

    def before_write(self, targets: list[torch.Tensor]) -> None:
        """Copy the model's tensors that are about to be overwritten."""
        for target in targets:
            data = self._unwritten.pop(storage_key(target), None)
            if data is not None:
                storage = data.untyped_storage()
                self._undo.callback(_restore_content, storage, storage.clone())  # type: ignore[no-untyped-call]

    def _keep_once_initialised(self, module: nn.Module) -> None:
        """A lazy module cannot be made lazy again. Its own hook initialises it, before this one."""

        def keep(*_: Any) -> None:
            hook.remove()
            if not _is_lazy(module):
                with torch._C.DisableTorchFunction():  # This is no part of the forward pass.
                    self._keep(module)

        hook = self._undo.enter_context(module.register_forward_pre_hook(keep))

    def _keep(self, module: nn.Module) -> None:
        # A module keeps its attributes, hooks, parameters, buffers and children in dicts.
        for held in (vars(module), *vars(module).values()):
            if isinstance(held, dict):
                self._undo.callback(_restore_table, held, held.copy())
            elif type(held) is torch.Tensor:
                self._guard(held.data)
        for name, buffer in [*module._buffers.items()]:
            if buffer is not None and not buffer.requires_grad:
                # TorchScript's are in no dict.
                self._undo.callback(module._buffers.__setitem__, name, buffer)
                module._buffers[name] = self._buffer_copies.setdefault(id(buffer), buffer.clone())
        for parameter in module._parameters.values():
            if parameter is not None:
                self._undo.callback(_restore_parameter, parameter, parameter.data, parameter.grad)
                parameter.grad = None
                self._guard(parameter.data)

    def _guard(self, data: torch.Tensor) -> None:
        key = storage_key(data)
        if key is not None and not data.is_meta:
            self._unwritten[key] = data
            if type(data) is torch.Tensor and data.untyped_storage().nbytes() <= _COPIED_AT_ONCE:
                self.before_write([data])


def _is_lazy(module: nn.Module) -> bool:
    held = (*module._parameters.values(), *module._buffers.values())
    return any(nn.parameter.is_lazy(one) for one in held if one is not None)


def _restore_table(table: dict[Any, Any], content: dict[Any, Any]) -> None:
    table.clear()
    table.update(content)


def _restore_parameter(
    parameter: torch.Tensor, data: torch.Tensor, grad: torch.Tensor | None
) -> None:
    if storage_key(parameter) != storage_key(data) and type(data) is torch.Tensor:
        parameter.data = data
    parameter.grad = grad


def _restore_content(storage: torch.UntypedStorage, content: torch.UntypedStorage) -> None:
    """Memory that has not changed is left alone: it may be mapped read-only."""
    if storage.device.type == "meta":  # That of a fake tensor.
        return
    now, before = (
        torch.empty(0, dtype=torch.uint8, device=one.device).set_(one) for one in (storage, content)
    )
    if not now.equal(before):
        storage.copy_(content)
