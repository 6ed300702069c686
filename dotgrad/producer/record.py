"""Taking the graph out of a training script, at one of its backward calls."""

from __future__ import annotations

import importlib
import os
import runpy
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import distributed

from dotgrad.errors import DotgradError
from dotgrad.model.graph import Graph
from dotgrad.producer.draft import Draft
from dotgrad.producer.frames import callers, is_users
from dotgrad.producer.live import differentiable_outputs, names_in_run
from dotgrad.producer.trace import Trace, next_number
from dotgrad.producer.user_code import as_program, reported
from dotgrad.producer.walk import Walk
from dotgrad.progress import working_on
from dotgrad.wording import counted

# A graph can reach back past a backward call, as a GAN's does. Older ops lose their modules.
_STEPS_REMEMBERED = 16
_WAIT_FOR_RANKS = timedelta(seconds=30)


class _Stop(BaseException):
    """Unwinds the script, past its `except Exception`."""


def record(
    script: str, args: Sequence[str], *, step: int, go_on: bool, save: Callable[[Graph], None]
) -> None:
    """Run `script` as `__main__`, and `save` the graph of its `step`th backward call."""
    if not Path(script).is_file():
        raise DotgradError("there is no such script", file=script)
    importlib.import_module("torch._dynamo")  # So that the trace can turn `torch.compile` off.
    working_on("")
    recorder = _Recorder(step, go_on, save)
    try:
        with (
            as_program([script, *args], [str(Path(script).resolve().parent)]),
            recorder.installed(),
            reported(f"running {script}"),
        ):
            runpy.run_path(os.path.abspath(script), run_name="__main__")  # noqa: PTH100
    except _Stop:
        if _is_distributed():
            distributed.destroy_process_group()
    except SystemExit as stop:
        if stop.code and recorder.steps < step:
            raise DotgradError(f"exited early with status {stop.code}", file=script) from stop
        if stop.code and go_on:
            raise
    if recorder.failure is not None:
        raise recorder.failure
    if recorder.steps < step:
        advice = (
            "lower --step"
            if recorder.steps
            else "those of other threads and processes are not seen; `dotgrad export` needs none"
        )
        calls = counted(recorder.steps, "backward call")
        raise DotgradError(f"ended after {calls}; {advice}", file=script)


def rank() -> int:
    return distributed.get_rank() if _is_distributed() else int(os.environ.get("RANK", "0"))


class _Recorder:
    def __init__(self, step: int, go_on: bool, save: Callable[[Graph], None]) -> None:
        self.steps = 0
        self.failure: Exception | None = None
        self._wanted = step
        self._go_on = go_on
        self._save = save
        self._trace = Trace()
        self._watch = ExitStack()
        self._thread = threading.get_ident()
        self._step_ends: deque[int] = deque(maxlen=_STEPS_REMEMBERED)
        self._in_backward = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as patches, self._watch:
            for owner in (torch.Tensor, torch.autograd):
                original = vars(owner)["backward"]
                patches.callback(setattr, owner, "backward", original)
                setattr(owner, "backward", self._counting(original))  # noqa: B010
            self._watch.enter_context(self._trace.watching())
            yield

    def _counting(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            # `Tensor.backward` and reentrant checkpoints call backward again themselves.
            if self._in_backward or threading.get_ident() != self._thread:
                return original(tensors, *args, **kwargs)
            self._before_backward(tensors, sys._getframe(1))
            self._in_backward = True
            try:
                return original(tensors, *args, **kwargs)
            finally:
                self._in_backward = False

        return backward

    def _before_backward(self, loss: Any, caller: FrameType) -> None:
        self.steps += 1
        if self.steps < self._wanted:
            self._step_ends.append(next_number())
            if len(self._step_ends) == _STEPS_REMEMBERED:
                self._trace.forget_before(self._step_ends[0])
            return
        if self.steps == self._wanted:
            self._watch.close()
            try:
                self._save(self._graph(loss, caller))
            except Exception as failure:  # Raised later, where the script cannot swallow it.
                self.failure = failure
            working_on("")
            if not self._go_on:
                _wait_for_other_ranks()
        if self.failure is not None or not self._go_on:
            raise _Stop

    def _graph(self, loss: Any, caller: FrameType) -> Graph:
        outputs = differentiable_outputs(loss, None, self._trace)
        walk = Walk([tensor for _, tensor in outputs])
        names = names_in_run(self._trace, walk, _variables(caller))
        return Draft(outputs, walk, names, self._trace).finish()


def _variables(caller: FrameType) -> dict[str, Any]:
    """The variables of the script's open frames. Of two with one name, the inner one is kept."""
    variables: dict[str, Any] = {}
    for frame in callers(caller):
        if is_users(frame.f_code.co_filename):
            for name, value in frame.f_locals.items():
                variables.setdefault(name, value)
    return variables


def _is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _wait_for_other_ranks() -> None:
    """A rank that left now could break a collective in another rank's forward pass."""
    if _is_distributed():
        with suppress(RuntimeError):
            distributed.barrier(async_op=True).wait(_WAIT_FOR_RANKS)
