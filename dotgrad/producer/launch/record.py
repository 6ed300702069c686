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
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import distributed, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from dotgrad.errors import DotgradError
from dotgrad.model.graph import Graph
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.capture.trace import Trace, next_number
from dotgrad.producer.capture.walk import AutogradGraph
from dotgrad.producer.frames import callers, is_user_file
from dotgrad.producer.launch.stopping import StopScript, stop
from dotgrad.producer.launch.user_code import as_program, reported
from dotgrad.producer.live import differentiable_outputs, named_inputs, names_in_run
from dotgrad.producer.measure.backward import GradientReceiver
from dotgrad.producer.measure.meter import GradientMeter
from dotgrad.producer.tensors import differentiable
from dotgrad.progress import working_on
from dotgrad.wording import counted

# A graph can reach back past a backward call, as a GAN's does. Older ops lose their modules.
_STEPS_REMEMBERED = 16
_WAIT_FOR_RANKS = timedelta(seconds=30)


class RecordOptions(NamedTuple):
    """
    Attributes:
        step: Which backward call to record, from 1.
        keep_running: Let the script run on after it.
        grads: Measure the script's own backward pass.
        keep: Is handed the gradients of the inputs, which are made to need them for this.
    """

    step: int
    keep_running: bool
    grads: bool
    save: Callable[[Graph], None]
    keep: GradientReceiver | None


def record(script: str, args: Sequence[str], options: RecordOptions) -> None:
    """Run `script` as `__main__`, and save the graph of one of its backward calls."""
    if not Path(script).is_file():
        raise DotgradError("there is no such script", file=script)
    importlib.import_module("torch._dynamo")  # So that the trace can turn `torch.compile` off.
    working_on("")
    recorder = _Recorder(options)
    try:
        with (
            as_program([script, *args], [str(Path(script).resolve().parent)]),
            recorder.installed(),
            reported(f"running {script}"),
        ):
            runpy.run_path(os.path.abspath(script), run_name="__main__")  # noqa: PTH100
    except StopScript as stopped:
        stopped.arrive()
        if _is_distributed():
            distributed.destroy_process_group()
    except SystemExit as end:
        if end.code and recorder.steps < options.step:
            raise DotgradError(f"exited early with status {end.code}", file=script) from end
        if end.code and options.keep_running:
            raise
    if recorder.failure is not None:
        raise recorder.failure
    if recorder.steps < options.step:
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
    def __init__(self, options: RecordOptions) -> None:
        self.steps = 0
        self.failure: Exception | None = None
        self._options = options
        self._inputs: list[tuple[str, torch.Tensor]] = []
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
            if self._options.keep is not None:
                self._watch.enter_context(register_module_forward_pre_hook(self._probe_inputs))
            self._watch.enter_context(self._trace.watching())
            yield

    def _counting(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            # `Tensor.backward` and reentrant checkpoints call backward again themselves.
            if self._in_backward or threading.get_ident() != self._thread:
                return original(tensors, *args, **kwargs)
            run = partial(original, tensors, *args, **kwargs)
            self.steps += 1
            self._in_backward = True
            try:
                if self.steps == self._options.step:
                    return self._recorded(tensors, sys._getframe(1), run)
                if self.steps < self._options.step:
                    self._end_step()
                else:
                    self._stop_if_done(sys._getframe(1))
                return run()
            finally:
                self._in_backward = False

        return backward

    def _probe_inputs(self, module: nn.Module, args: Any) -> Any:
        """In the recorded step, make the inputs of each model need a gradient."""
        is_due = self.steps + 1 == self._options.step and not self._in_backward
        if not is_due or self._trace.in_module or not torch.is_grad_enabled():
            return None
        if any(one.requires_grad for one in module.parameters()):
            args = differentiable(args)
            self._inputs += named_inputs(module, args, {})
        return args

    def _end_step(self) -> None:
        self._step_ends.append(next_number())
        if len(self._step_ends) == _STEPS_REMEMBERED:
            self._trace.forget_before(self._step_ends[0])

    def _recorded(self, loss: Any, caller: FrameType, run: Callable[[], None]) -> None:
        self._watch.close()
        options, error = self._options, None
        try:
            draft = self._draft(loss, caller)
            if options.grads:
                meter = GradientMeter(draft)
                error = meter.watch(run)
                options.save(meter.finish("loss"))
                if options.keep is not None:
                    options.keep(meter.input_gradients)
            else:
                options.save(draft.finish())
        except Exception as failure:  # Raised later, where the script cannot swallow it.
            self.failure = failure
        working_on("")
        if not options.keep_running:
            _wait_for_other_ranks()
        self._stop_if_done(caller)
        if error is not None:
            raise error
        if not options.grads:
            run()

    def _stop_if_done(self, caller: FrameType) -> None:
        if self.failure is not None or not self._options.keep_running:
            stop(caller, self.failure)

    def _draft(self, loss: Any, caller: FrameType) -> GraphDraft:
        outputs = differentiable_outputs(loss, None, self._trace)
        walk = AutogradGraph([tensor for _, tensor in outputs])
        names = names_in_run(self._trace, walk, _variables(caller))
        for name, tensor in self._inputs:
            names.add_tensor(tensor, name, "input")
        self._inputs.clear()
        return GraphDraft(outputs, walk, names, self._trace)


def _variables(caller: FrameType) -> dict[str, Any]:
    """The variables of the script's open frames. Of two with one name, the inner one is kept."""
    variables: dict[str, Any] = {}
    for frame in callers(caller):
        if is_user_file(frame.f_code.co_filename):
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
