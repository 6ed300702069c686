"""Stopping a file's code before it trains, downloads, writes or waits.

This protects a user from an ordinary script. It is no sandbox against a hostile one.
"""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from types import FrameType
from typing import Any

import torch
from torch import nn

from dotgrad.producer.frames import callers, is_installed
from dotgrad.producer.interpreter import patched

_WRITES, _STARTS, _CONNECTS = "change files", "start a program", "use the network"
_EVENTS = {
    **dict.fromkeys(("os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.truncate"), _WRITES),
    **dict.fromkeys(("open", "os.link", "os.symlink", "sqlite3.connect"), _WRITES),
    **dict.fromkeys(("os.system", "os.exec", "os.fork", "subprocess.Popen"), _STARTS),
    **dict.fromkeys(("socket.connect", "socket.getaddrinfo"), _CONNECTS),
    "builtins.input": "wait for input",
}
_FUNCTIONS = (
    (torch.autograd, "backward", "train"),
    (torch, "save", _WRITES),  # These open their files in C++.
    (torch.jit, "save", _WRITES),
)
_SET_UP_LIBRARIES = ("tempfile", "torch._dynamo", "torch._inductor", "torch.utils.cpp_extension")
_FETCH_MODELS = ("torch.hub", "huggingface_hub", "transformers.utils.hub")

_state = threading.local()


class Refused(BaseException):
    """The code was about to do what the message says. `except Exception` does not swallow it."""


@contextmanager
def effects_refused(*, but_for_models: bool) -> Iterator[None]:
    """With `but_for_models`, a module's constructor and the fetching of weights are left alone."""
    _add_hook()
    with ExitStack() as stack:
        stack.enter_context(patched(_state, "but_for_models", but_for_models))
        for owner, name, effect in _FUNCTIONS:
            stack.enter_context(patched(owner, name, _refusing(getattr(owner, name), effect)))
        yield


def _refusing(function: Callable[..., Any], effect: str) -> Callable[..., Any]:
    @wraps(function)
    def refusing(*args: Any, **kwargs: Any) -> Any:
        _refuse(effect)
        return function(*args, **kwargs)

    return refusing


@cache
def _add_hook() -> None:
    """Python cannot remove an audit hook, so one serves the whole process."""
    sys.addaudithook(_audit)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event == "open":
        is_file = not isinstance(args[0], int) and args[0] != os.devnull
        if not (is_file and args[2] & (os.O_WRONLY | os.O_RDWR)):
            return
    if event in _EVENTS:
        _refuse(_EVENTS[event])


def _refuse(effect: str) -> None:
    if not hasattr(_state, "but_for_models"):
        return
    # As far as the place where dotgrad ran the user's code.
    frames = list(callers(sys._getframe(2)))
    if not (_sets_up_library(frames) or (_state.but_for_models and _makes_model(frames))):
        raise Refused(effect)


def _sets_up_library(frames: list[FrameType]) -> bool:
    """An import writes caches and asks the system for libraries. So does a compiler."""
    files = [one.f_code.co_filename for one in frames if one.f_code.co_name == "<module>"]
    modules = _modules(frames)
    writes_bytecode = any(module.startswith("importlib.") for module in modules[:1])
    is_import = bool(files) and is_installed(files[0])
    return writes_bytecode or is_import or any(one.startswith(_SET_UP_LIBRARIES) for one in modules)


def _makes_model(frames: list[FrameType]) -> bool:
    modules = _modules(frames)
    if any("dataset" in module for module in modules):
        return False
    loads = any(re.search("download|from_pretrained|^load", one.f_code.co_name) for one in frames)
    return (loads and any(module.startswith(_FETCH_MODELS) for module in modules)) or any(
        one.f_code.co_name == "__init__" and isinstance(one.f_locals.get("self"), nn.Module)
        for one in frames
    )


def _modules(frames: list[FrameType]) -> list[str]:
    return [str(frame.f_globals.get("__name__")) for frame in frames]
