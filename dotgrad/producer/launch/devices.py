"""Finds the device that the user asked for, and keeps the model on it and within its memory."""

from __future__ import annotations

import math
import re
from typing import Any

import torch
from torch.backends import mps
from torch.overrides import TorchFunctionMode

from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import log
from dotgrad.base.wording import counted
from dotgrad.producer.tensors import storage_key

META = torch.device("meta")

_INSTEAD = "use --device cpu, or meta for a model that is too large"
_ALLOCATORS = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)


def find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if mps.is_available() else "cpu"
        log.info(f"--device auto chose {name}")
    if not re.fullmatch(r"cpu|meta|mps|cuda(:(0|[1-9][0-9]?))?", name):
        raise DotgradError(f"--device {name}: choose cpu, cuda, cuda:N, mps, meta or auto")
    device = torch.device(name)
    if device.type == "mps" and not mps.is_available():
        raise DotgradError(f"--device mps: torch finds no Apple GPU; {_INSTEAD}")
    if device.type == "cuda":
        if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
            raise DotgradError(f"--device {name}: this torch was built without CUDA; {_INSTEAD}")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (device.index or 0) >= count:
            found = counted(count, "CUDA device")
            raise DotgradError(f"--device {name}: torch finds {found}; {_INSTEAD}")
    return device


def weight_bytes(model: torch.nn.Module) -> int:
    weights = (one for one in model.parameters() if not torch.nn.parameter.is_lazy(one))
    return sum(one.numel() * one.element_size() for one in weights)


class WithoutCuda(TorchFunctionMode):
    """Code that names a GPU, as in `.cuda()` or `device="cuda:0"`, gets `device` instead."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda:
            return args[0].to(self._device)
        kwargs = {key: self._replaced(value) for key, value in (kwargs or {}).items()}
        return func(*(args if func is torch.device else map(self._replaced, args)), **kwargs)

    def _replaced(self, value: Any) -> Any:
        is_cuda = type(value) in (str, torch.device) and re.fullmatch(r"cuda(:\d+)?", str(value))
        return self._device if is_cuda else value


class TooLarge(BaseException):
    """More memory would be needed than was allowed. `except Exception` does not catch it."""


class MemoryLimit(TorchFunctionMode):
    """Raises `TooLarge` after `most` bytes of new tensors, or so many `writes` of items."""

    def __init__(self, most: float, writes: float = math.inf) -> None:
        super().__init__()
        self._most, self._writes = most, writes
        self._sizes: dict[int | None, int] = {}  # By storage. The key of a freed one is reused.
        self._total = 0

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._writes -= func is torch.Tensor.__setitem__
        if func in _ALLOCATORS:
            shape = kwargs.get("size", args[0] if args and not isinstance(args[0], int) else args)
            if isinstance(shape, tuple | list) and all(type(size) is int for size in shape):
                self._require(math.prod(shape) * (kwargs.get("dtype") or torch.float32).itemsize)
        result = func(*args, **kwargs)
        is_plain = type(result) in (torch.Tensor, torch.nn.Parameter)
        if is_plain and (key := storage_key(result)):
            size = result.untyped_storage().nbytes()
            self._total += size - self._sizes.get(key, 0)
            self._sizes[key] = size
        self._require(0)
        return result

    def _require(self, more: int) -> None:
        if self._total + more > self._most or self._writes < 0:
            raise TooLarge
