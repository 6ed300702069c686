"""Switches `torch.compile` and TorchScript's optimiser off, so that each op has its own node.

Two things would change a model's results if compilation were simply off:

- `torch.cond`, `flex_attention` and the like call `torch.compile` themselves, to find the tensors
  that their functions close over. Those calls stay compiled.
- A checkpoint runs its segment again in the backward pass, which may come after compilation is back
  on. A segment that first ran op by op is made to do so every time.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch.utils import checkpoint

from dotgrad.producer.frames import callers, is_control_flow
from dotgrad.producer.internals import Function
from dotgrad.producer.interpreter import patched, warning_filter

is_compiling: Callable[[], bool] = torch.compiler.is_compiling


class EagerSwitch:
    """Turns compilation off and on again.

    Args:
        around_compiled: Is entered around each call that stays compiled, with its caller.
    """

    def __init__(
        self, around_compiled: Callable[[FrameType], AbstractContextManager[None]]
    ) -> None:
        self._around_compiled = around_compiled
        self._undo: ExitStack | None = None
        self._dynamo_is_off = False

    @contextmanager
    def eager(self, enabled: bool = True) -> Iterator[None]:
        """Run op by op, or with `enabled=False` as the user has set things up."""
        was_enabled = self._undo is not None
        self._set(enabled)
        try:
            yield
        finally:
            self._set(was_enabled)

    def _set(self, enabled: bool) -> None:
        if self._undo is not None and not enabled:
            undo, self._undo, self._dynamo_is_off = self._undo, None, False
            undo.close()
        elif self._undo is None and enabled:
            undo = self._undo = ExitStack()
            undo.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
            # The user may well have compiled it.
            undo.enter_context(warning_filter("ignore", message="flex_attention called without"))
            undo.enter_context(patched(torch, "compile", self._compiler(torch.compile)))
            reentrant = checkpoint.CheckpointFunction
            for owner, name in ((checkpoint, "_CheckpointFrame"), (reentrant, "apply")):
                undo.enter_context(patched(owner, name, self._checkpointer(getattr(owner, name))))
            self._turn_dynamo_off()

    def _turn_dynamo_off(self) -> None:
        # Without this module nothing has been compiled, and importing it takes a second.
        if self._undo is not None and not self._dynamo_is_off and "torch._dynamo" in sys.modules:
            self._undo.enter_context(_dynamo_off())
            self._dynamo_is_off = True

    def _compiler(self, original: Function) -> Function:
        @functools.wraps(original)
        def compile(*args: Any, **kwargs: Any) -> Any:
            caller = next(callers(sys._getframe(1)), None)
            if caller is None or not is_control_flow(caller.f_code.co_filename):
                compiled = original(*args, **kwargs)
                self._turn_dynamo_off()
                return compiled
            with self.eager(False):
                return self._kept_compiled(original(*args, **kwargs))

        return compile

    def _kept_compiled(self, compiled: Function) -> Function:
        def run(*args: Any, **kwargs: Any) -> Any:
            with self._around_compiled(sys._getframe(1)), self.eager(False):
                return compiled(*args, **kwargs)

        return run

    def _checkpointer(self, original: Function) -> Function:
        """Both kinds of checkpoint take the function to run again as their first argument."""

        def start(segment: Function, *args: Any, **kwargs: Any) -> Any:
            def run(*args: Any, **kwargs: Any) -> Any:
                with self.eager():
                    return segment(*args, **kwargs)

            run.__wrapped__ = segment  # type: ignore[attr-defined]
            return original(run, *args, **kwargs)

        return start


def without_importing_dynamo() -> AbstractContextManager[None]:
    """Keep the kernels of `meta` from importing dynamo, which takes a second.

    They do so only to hide themselves from it, and look the result up as `__dynamo_disable`.
    """

    def look_up(function: Any, name: str, *default: Any) -> Any:
        is_needless = name == "__dynamo_disable" and "torch._dynamo" not in sys.modules
        return function if is_needless else getattr(function, name, *default)

    return patched(torch._compile, "getattr", look_up)


@contextmanager
def _dynamo_off() -> Iterator[None]:
    setting = torch.compiler.set_stance("force_eager")
    try:
        yield
    finally:
        if torch._dynamo.eval_frame._stance is setting.stance:  # The script may have set its own.
            setting.__exit__(None, None, None)
