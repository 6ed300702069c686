"""What the process's accelerator is doing. Asking never starts one that is not in use."""

from __future__ import annotations

from typing import Any

import torch


def is_capturing() -> bool:
    """Whether kernels are being recorded into a graph, as under `torch.cuda.graph`."""
    ask = getattr(_module_in_use(), "is_current_stream_capturing", None)
    return ask is not None and bool(ask())


def pending_error() -> Exception | None:
    """The error of a kernel shows at the next wait, whoever waits, and at each one after it."""
    try:
        if _module_in_use() is not None and not is_capturing():
            torch.accelerator.synchronize()
    except RuntimeError as error:
        return error
    return None


def spare_bytes(device: torch.device) -> float:
    """How much may be allocated on a device without raising its peak by more than 2%."""
    if device.type == "cpu":
        return float("inf")
    try:
        peak = torch.accelerator.max_memory_allocated(device)
        return 1.02 * peak - torch.accelerator.memory_allocated(device)
    except RuntimeError:  # Its allocator keeps no count.
        return 0


def _module_in_use() -> Any:
    device = torch.accelerator.current_accelerator()
    module = None if device is None else torch.get_device_module(device)
    return module if getattr(module, "is_initialized", lambda: True)() else None
