"""Putting a model back as it was before a forward pass."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from dotgrad.producer.tensors import storage_key


class Snapshot:
    """The state of a model. Parameters are too large to copy, except just before a write."""

    def __init__(self, model: object) -> None:
        modules = model.modules() if isinstance(model, nn.Module) else ()
        # A lazy module cannot be made lazy again.
        self._modules = [
            module for module in modules if not any(map(nn.parameter.is_lazy, _own_tensors(module)))
        ]
        self._parameters = [
            (parameter, parameter.data, parameter.grad)
            for module in self._modules
            for parameter in module._parameters.values()
            if parameter is not None
        ]
        self._unwritten = {storage_key(data): data for _, data, _ in self._parameters}
        self._unwritten.pop(None, None)
        self._written: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []

    @contextmanager
    def restoring(self) -> Iterator[None]:
        # A module keeps its attributes, hooks, parameters, buffers and children in dicts.
        tables = [
            (table, table.copy())
            for module in self._modules
            for table in (vars(module), *vars(module).values())
            if isinstance(table, dict)
        ]
        buffers = [
            (module._buffers, name, buffer)
            for module in self._modules
            for name, buffer in module._buffers.items()
            if buffer is not None and not buffer.requires_grad
        ]
        copies = {id(buffer): buffer.clone() for _, _, buffer in buffers}
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
        try:
            for holder, name, buffer in buffers:
                holder[name] = copies[id(buffer)]
            for parameter, _, _ in self._parameters:
                parameter.grad = None
            with torch.random.fork_rng(gpus):
                yield
        finally:
            for holder, name, buffer in buffers:  # TorchScript's are in no dict.
                holder[name] = buffer
            for table, content in tables:
                table.clear()
                table.update(content)
            self._restore_parameters()

    def before_write(self, targets: list[torch.Tensor]) -> None:
        """Copy the parameters that are about to be overwritten."""
        for target in targets:
            data = self._unwritten.pop(storage_key(target), None)
            if data is not None and not data.is_meta:
                self._written.append((data.untyped_storage(), data.untyped_storage().clone()))  # type: ignore[no-untyped-call]

    def _restore_parameters(self) -> None:
        for storage, content in self._written:
            storage.copy_(content)
        for parameter, data, grad in self._parameters:
            if storage_key(parameter) != storage_key(data) and type(data) is torch.Tensor:
                parameter.data = data
            parameter.grad = grad


def _own_tensors(module: nn.Module) -> list[torch.Tensor]:
    held = (*module._parameters.values(), *module._buffers.values())
    return [tensor for tensor in held if tensor is not None]
