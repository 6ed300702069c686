"""Tells the user's code from torch's and dotgrad's, in stacks and tracebacks."""

from __future__ import annotations

import os
import runpy
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from types import FrameType

import torch

DOTGRAD_MODULES = r"dotgrad\.producer\."

_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
_DOTGRAD = f"{Path(__file__).parent.parent}{os.sep}"
_INTERNAL = (_TORCH, _DOTGRAD, "<frozen ", "<eval_with_key>")
_LIBRARIES = tuple({f"{sysconfig.get_path(name)}{os.sep}" for name in ("stdlib", "platstdlib")})
_CONTROL_FLOW = (f"{_TORCH}_higher_order_ops{os.sep}", f"{_TORCH}nn{os.sep}attention{os.sep}")
# The wrappers in these files stand between two frames of the user's code.
_PASS_THROUGH = tuple(
    f"{_DOTGRAD}producer{os.sep}internals{os.sep}{name}.py" for name in ("compilers", "hooks")
)
_CALLS_MODEL = f"{_DOTGRAD}producer{os.sep}live.py"
_MODE_DISPATCH = f"{_TORCH}overrides.py"
_DYNAMO_WRAPPER = f"{_TORCH}_dynamo{os.sep}eval_frame.py"
_MODE_SWITCH = f"{_TORCH}autograd{os.sep}grad_mode.py"
MODULE_FILE = f"{_TORCH}nn{os.sep}modules{os.sep}module.py"
_resolved: Callable[[Path], Path] = lru_cache(maxsize=1024)(Path.resolve)


def is_user_file(filename: str) -> bool:
    return not filename.startswith(_INTERNAL)


def is_own_file(filename: str) -> bool:
    """Whether a frame in this file would not be there without dotgrad."""
    return filename.startswith((_DOTGRAD, runpy.run_path.__code__.co_filename))


@lru_cache(maxsize=1024)
def is_installed(filename: str) -> bool:
    """Whether a file belongs to Python, to dotgrad or to an installed package."""
    folders = Path(filename).parts
    in_package = "site-packages" in folders or "dist-packages" in folders
    return in_package or filename.startswith((*_INTERNAL, *_LIBRARIES))


def is_own_class(kind: type) -> bool:
    """Whether the user wrote the class, and did not install it."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or (file is not None and not is_installed(file))


def is_control_flow(filename: str) -> bool:
    """Whether a file implements `torch.cond`, `flex_attention` or another higher-order op."""
    return filename.startswith(_CONTROL_FLOW)


def is_own_work(frame: FrameType) -> bool:
    """Whether a call from this frame is dotgrad's own, as when it copies a buffer."""
    filename = frame.f_code.co_filename
    return filename.startswith(_DOTGRAD) and filename not in (_CALLS_MODEL, *_PASS_THROUGH)


def is_loss_scaler(frame: FrameType) -> bool:
    """Whether the frame is in `GradScaler`, or in FSDP's subclass of it."""
    filename = frame.f_code.co_filename
    return filename.endswith("grad_scaler.py") and filename.startswith(_TORCH)


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield `frame` and its callers, up to the place where dotgrad called the user's code."""
    while frame is not None:
        filename = frame.f_code.co_filename
        if not filename.startswith(_DOTGRAD):
            yield frame
        elif filename not in _PASS_THROUGH:
            return
        frame = frame.f_back


def user_frames(error: BaseException | None) -> traceback.StackSummary:
    """Return the user's frames in the error's traceback, outermost first."""
    frames = traceback.extract_tb(None if error is None else error.__traceback__)
    return traceback.StackSummary(one for one in frames if is_user_file(one.filename))


def plain_caller(frame: FrameType, filename: str, line: int) -> tuple[FrameType, FrameType] | None:
    """Find a line of dotgrad's on the stack. Return its frame and the first caller outside it."""
    if not filename.startswith(_DOTGRAD):
        return None
    stack = (one for one, _ in traceback.walk_stack(frame))
    for blamed in stack:
        if (blamed.f_code.co_filename, blamed.f_lineno) == (filename, line):
            for caller in stack:
                if caller.f_code.co_filename == _MODE_DISPATCH:
                    next(stack, None)  # A function that defers to a mode is then called again.
                elif not caller.f_code.co_filename.startswith((_DOTGRAD, _DYNAMO_WRAPPER)):
                    return blamed, caller
    return None


def switching_call(frame: FrameType) -> str | None:
    """Name the function of torch's that switches gradients off at `frame`, if there is one."""
    inside = [*takewhile(lambda one: not is_user_file(one.f_code.co_filename), callers(frame))]
    if not inside or inside[0].f_code.co_filename != _MODE_SWITCH:
        return None
    for caller in reversed(inside):
        code = caller.f_code
        if code.co_name == "decorate_context":
            decorated = caller.f_locals.get("func")
            return getattr(decorated, "__name__", None)
        if code.co_filename not in (_MODE_SWITCH, MODULE_FILE) and code.co_name != "forward":
            return code.co_name
    return None


class SourceLines:
    """Writes places as `file:line`, with paths that are the same on every machine."""

    def __init__(self) -> None:
        self._paths: dict[str, str] = {}  # Empty for a file that is not the user's.

    def nearest(self, frame: FrameType | None) -> str | None:
        """Return the innermost line of the user's that led to `frame`."""
        # This runs for every torch call, so it does not go through `callers`.
        while frame is not None:
            code = frame.f_code
            if (path := self._paths.get(filename := code.co_filename)) is None:
                if filename.startswith(_DOTGRAD) and filename not in _PASS_THROUGH:
                    return None
                path = _import_path(filename) if is_user_file(filename) else ""
                self._paths[filename] = path
            if path and code.co_name != "__torch_function__":
                return sys.intern(f"{path}:{frame.f_lineno}")
            frame = frame.f_back
        return None

    def in_script(self, caller: FrameType) -> str | None:
        """Like `nearest`, but prefer a line outside installed packages, such as a trainer."""
        own = (frame for frame in callers(caller) if not is_installed(frame.f_code.co_filename))
        return self.nearest(next(own, caller))

    def of_error(self, error: BaseException) -> str | None:
        """Return the innermost line of the user's in the error's traceback."""
        own = user_frames(error)
        return self.spelled(own[-1].filename, own[-1].lineno or 0) if own else None

    def spelled(self, filename: str, line: int) -> str:
        return f"{self._paths.get(filename) or _import_path(filename)}:{line}"


def _import_path(filename: str) -> str:
    """Return the path from the nearest folder on `sys.path`, or else just the file's name."""
    path, *roots = (_resolved(Path(each).absolute()) for each in (filename, *sys.path))
    # Seen from the root of the file system, a path would be absolute in all but name.
    root = next((folder for folder in path.parents[:-1] if folder in roots), path.parent)
    return path.relative_to(root).as_posix()
