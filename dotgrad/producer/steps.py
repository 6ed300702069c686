"""The steps of a training script, which are its backward calls."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from types import FrameType
from typing import Any

from dotgrad.producer import internals
from dotgrad.producer.frames import callers, is_user_file

_UNSHARED = 3  # References: the frame's, ours and the call's. A script may hold `locals()` too.

# Is given the loss, the frame that calls backward, and a function that runs that call.
StepHandler = Callable[[Any, FrameType, Callable[[], None]], None]


@contextmanager
def steps_handled(handler: StepHandler) -> Iterator[None]:
    """Hand each backward call of this thread to `handler`, instead of running it."""
    thread, is_inside = threading.get_ident(), False

    def handled(original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def backward(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_inside
            # `Tensor.backward` and reentrant checkpoints call backward again themselves.
            if is_inside or threading.get_ident() != thread:
                return original(*args, **kwargs)
            is_inside = True
            try:
                loss = args[0] if args else kwargs.get("tensors")
                caller = sys._getframe(2)  # Past the wrapper of `never_compiled`.
                return handler(loss, caller, partial(original, *args, **kwargs))
            finally:
                is_inside = False

        return internals.never_compiled(backward)

    with internals.backward_wrapped(handled):
        yield


def script_variables(caller: FrameType) -> dict[str, Any]:
    """The variables of the script's open frames. Of two with one name, the inner one is kept."""
    variables: dict[str, Any] = {}
    for frame in callers(caller):
        if is_user_file(frame.f_code.co_filename):
            variables |= {
                name: value for name, value in _locals_of(frame).items() if name not in variables
            }
    return variables


def _locals_of(frame: FrameType) -> dict[str, Any]:
    """Read `f_locals`, and empty the copy that Python before 3.13 keeps, with its tensors."""
    snapshot, code = frame.f_locals, frame.f_code
    variables = dict(snapshot)
    is_copy = type(snapshot) is dict and code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(snapshot) <= _UNSHARED:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return variables
