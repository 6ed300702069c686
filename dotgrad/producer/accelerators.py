"""Reads and sets the state of the accelerator, and never starts one that is not in use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


def is_capturing() -> bool:
    """Whether kernels are being recorded into a graph, as under `torch.cuda.graph`."""
    ask = getattr(_module_in_use(), "is_current_stream_capturing", None)
    return ask is not None and bool(ask())


def pending_error() -> Exception | None:
    """Wait for the device and return an earlier kernel's error. Later waits still raise it."""
    try:
        if _module_in_use() is not None and not is_capturing():
            torch.accelerator.synchronize()
    except RuntimeError as error:
        return error
    return None


def spare_bytes(device: torch.device) -> float:
    """Return how much may be allocated on a device without raising its peak by more than 2%."""
    if device.type == "cpu":
        return float("inf")
    try:
        peak = torch.accelerator.max_memory_allocated(device)
        return 1.02 * peak - torch.accelerator.memory_allocated(device)
    except RuntimeError:  # Its allocator keeps no count.
        return 0


@contextmanager
def without_tf32() -> Iterator[None]:
    """Make cuDNN compute in full float32. By default it rounds more than `diff` tolerates."""
    with ExitStack() as undo:
        with suppress(RuntimeError):  # The user has set the precision in another way.
            if torch.cuda.is_initialized() and torch.backends.cudnn.allow_tf32:  # type: ignore[no-untyped-call]
                torch.backends.cudnn.allow_tf32 = False
                undo.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
        yield


def _module_in_use() -> Any:
    device = torch.accelerator.current_accelerator()
    module = None if device is None else torch.get_device_module(device)
    return module if getattr(module, "is_initialized", lambda: True)() else None
