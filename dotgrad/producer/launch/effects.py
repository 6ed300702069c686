"""Stops a user's code before it trains, downloads, writes or waits for input.

This protects a user from an ordinary script. It is not a sandbox against a hostile one.
"""

from __future__ import annotations

import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn

from dotgrad.base.errors import DotgradError
from dotgrad.producer.frames import callers, is_installed
from dotgrad.producer.interpreter import patched

_WRITES, _STARTS, _CONNECTS = "change files", "start a program", "use the network"
# Python's audit events, each with how many of its first arguments are files that may be lost.
_LOSES_FILES = {"open": 1, "os.remove": 1, "os.truncate": 1, "shutil.rmtree": 1, "os.rename": 2}
_EFFECTS = {
    **dict.fromkeys((*_LOSES_FILES, "os.mkdir", "os.rmdir", "os.link", "os.symlink"), _WRITES),
    **dict.fromkeys(("os.system", "os.exec", "os.fork", "subprocess.Popen"), _STARTS),
    **dict.fromkeys(("socket.connect", "socket.getaddrinfo"), _CONNECTS),
    "sqlite3.connect": _WRITES,
    "builtins.input": "wait for input",
}
_SET_UP_LIBRARIES = ("tempfile", "torch._dynamo", "torch._inductor", "torch.utils.cpp_extension")
_FETCH_MODELS = ("torch.hub", "huggingface_hub", "transformers.utils.hub")

_state = threading.local()
_new_paths: set[str] = set()  # What the code has made itself, it may also replace.


class Refused(BaseException):
    """The code was about to do what the message says. `except Exception` does not catch it."""


@contextmanager
def files_protected() -> Iterator[None]:
    """Allow the code anything, except to overwrite or delete a file that was there before."""
    _add_hook()
    try:
        with ExitStack() as stack:
            stack.enter_context(patched(_state, "is_allowed", lambda _: True))
            for owner in (torch, torch.jit):  # These open their files in C++.
                stack.enter_context(patched(owner, "save", _checked(owner.save, _WRITES)))
            yield
    except Refused as refused:
        frames = traceback.extract_tb(refused.__traceback__)
        last = next((one for one in frames[::-1] if not is_installed(one.filename)), frames[-1])
        cause = f"this would {refused}, so the export was stopped; move it away or change the code"
        raise DotgradError(cause, file=Path(last.filename).name, line=last.lineno) from None


@contextmanager
def effects_refused(*, except_by_models: bool) -> Iterator[None]:
    """Inside `files_protected`, raise `Refused` at every effect.

    Args:
        except_by_models: Still allow those of a module's constructor, and fetching its weights.
    """
    with (
        patched(_state, "is_allowed", _makes_model if except_by_models else lambda _: False),
        patched(torch.autograd, "backward", _checked(torch.autograd.backward, "train")),
    ):
        yield


def _checked(function: Callable[..., Any], effect: str) -> Callable[..., Any]:
    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        _check(effect, [*args[1:2], kwargs.get("f")])  # `save` takes its file there.
        return function(*args, **kwargs)

    return checked


@cache
def _add_hook() -> None:
    """Python cannot remove an audit hook, so one serves the whole process."""
    sys.addaudithook(_audit)


def _audit(event: str, args: tuple[Any, ...], events: Any = _EFFECTS, state: Any = _state) -> None:
    """This also runs while Python exits and the module's globals are gone, hence the defaults."""
    if event not in events or "is_allowed" not in state.__dict__:
        return
    if event == "open":
        is_file = not isinstance(args[0], int) and args[0] != os.devnull
        if not (is_file and args[2] & (os.O_WRONLY | os.O_RDWR)):
            return
    if event in ("open", "os.mkdir") and not os.path.lexists(args[0]):
        _new_paths.add(os.path.realpath(args[0]))
    _check(_EFFECTS[event], _files_lost(event, args))


def _files_lost(event: str, args: tuple[Any, ...]) -> Sequence[Any]:
    if event == "open":  # A lock file is empty, and is opened again and again.
        path = Path(os.fsdecode(args[0]))
        is_lost = args[2] & os.O_TRUNC and path.is_file() and path.stat().st_size
        return args[:1] if is_lost else ()
    # `rmtree` was checked as a whole. It then names each file relative to its folder.
    return () if event == "os.remove" and args[1] != -1 else args[: _LOSES_FILES.get(event, 0)]


def _check(effect: str, lost: Sequence[Any]) -> None:
    """Raise unless the running code may have this effect, in which the files `lost` are lost."""
    frames = list(callers(sys._getframe(2)))  # As far as the place where dotgrad ran the code.
    if not hasattr(_state, "is_allowed") or _sets_up_library(frames):
        return
    if not _state.is_allowed(frames):
        raise Refused(effect)
    if any(module.startswith(_FETCH_MODELS) for module in _modules(frames)):
        return  # They keep their downloads up to date.
    for name in (os.fsdecode(one) for one in lost if isinstance(one, str | os.PathLike)):
        path = os.path.realpath(name)
        # A project may itself be called `kv-cache`, or lie in such a folder.
        inside = path.removeprefix(f"{Path.cwd()}{os.sep}")
        is_exempt = "cache" in inside.lower() or path.startswith(("/dev/", "/proc/"))
        if not os.path.lexists(path):
            _new_paths.add(path)
        elif not is_exempt and _new_paths.isdisjoint([path, *map(str, Path(path).parents)]):
            raise Refused(f"overwrite or delete {name}")


def _sets_up_library(frames: list[FrameType]) -> bool:
    """Whether a library is being imported or is compiling. Both may write caches."""
    files = [one.f_code.co_filename for one in frames if one.f_code.co_name == "<module>"]
    modules = _modules(frames)
    writes_bytecode = any(module.startswith("importlib.") for module in modules[:1])
    is_import = bool(files) and is_installed(files[0])
    return writes_bytecode or is_import or any(one.startswith(_SET_UP_LIBRARIES) for one in modules)


def _makes_model(frames: list[FrameType]) -> bool:
    """Whether the code is in a module's constructor, or fetches pretrained weights."""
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
