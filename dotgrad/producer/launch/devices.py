"""The device that the user asked for, or the reason why it is not there."""

from __future__ import annotations

import re

import torch

from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import log
from dotgrad.base.wording import counted

_INSTEAD = "use --device cpu, or meta for a model that is too large"


def find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if _has_mps() else "cpu"
        log.info(f"--device auto chose {name}")
    if not re.fullmatch(r"cpu|meta|mps|cuda(:(0|[1-9][0-9]?))?", name):
        raise DotgradError(f"--device {name}: choose cpu, cuda, cuda:N, mps, meta or auto")
    device = torch.device(name)
    if device.type == "mps" and not _has_mps():
        raise DotgradError(f"--device mps: torch finds no Apple GPU; {_INSTEAD}")
    if device.type == "cuda":
        if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
            raise DotgradError(f"--device {name}: this torch was built without CUDA; {_INSTEAD}")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (device.index or 0) >= count:
            found = counted(count, "CUDA device")
            raise DotgradError(f"--device {name}: torch finds {found}; {_INSTEAD}")
    return device


def _has_mps() -> bool:
    return torch.backends.mps.is_available()
