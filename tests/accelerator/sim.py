"""A simulated accelerator, the device `sim`, which counts memory, kernels and waits.

Importing this changes torch for good, and must come before the first backward pass. So it runs only
in the process that `tests.accelerator.on_device` starts. As on a GPU, backward has its own thread.
Streams, asynchrony, cached blocks and the workspaces of kernels are not simulated.
"""

import ctypes
import hashlib
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.utils import cpp_extension


class Counters(ctypes.Structure):
    """Once `has_failed` is set, as by a label out of range, every wait raises."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("bytes", "peak_bytes", "kernels", "waits", "is_capturing", "has_failed")
    )


def _library():
    source = Path(__file__).with_name("backend.cpp")
    digest = hashlib.sha256(source.read_bytes() + torch.__file__.encode()).hexdigest()[:16]
    built = source.parent / "__pycache__" / f"backend-{torch.__version__}-{digest}.so"
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        unfinished = f"{built}.{os.getpid()}"
        command = ["g++", "-std=c++20", "-shared", "-fPIC", source, "-o", unfinished]
        command += [f"-isystem{path}" for path in cpp_extension.include_paths()]
        command += [f"-L{path}" for path in cpp_extension.library_paths()]
        subprocess.run([*command, "-ltorch_cpu", "-lc10"], check=True)
        Path(unfinished).replace(built)
    return ctypes.CDLL(built)


counters = Counters.in_dll(_library(), "counters")


@contextmanager
def graph_capture():
    """Like `torch.cuda.graph`, in that the host must not wait, even if it catches the error."""
    waits, counters.is_capturing = counters.waits, True
    try:
        yield
    finally:
        counters.is_capturing = False
    assert counters.waits == waits, "the host waited during graph capture"


# The rest is this device's counterpart of `torch.cuda`.


def is_current_stream_capturing():
    return bool(counters.is_capturing)


def is_available():
    return True


def device_count():
    return 1


def current_device():
    return 0


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


def _is_in_bad_fork():
    return False


def manual_seed_all(_seed):
    """The CPU draws the random numbers."""


def get_rng_state(_device=None):
    return torch.get_rng_state()


def set_rng_state(state, _device=None):
    torch.set_rng_state(state)


device = torch.accelerator.device_index

torch.utils.rename_privateuse1_backend("sim")
torch._register_device_module("sim", sys.modules[__name__])
