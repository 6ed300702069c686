"""Records the graph of a training script at one of its backward calls."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn

from dotgrad.base.errors import TROUBLE, DotgradError
from dotgrad.base.progress import log, working_on
from dotgrad.base.wording import counted
from dotgrad.model.graph import Graph
from dotgrad.producer import internals, ranks
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.capture.trace import Trace
from dotgrad.producer.capture.walk import AutogradGraph
from dotgrad.producer.internals.hooks import module_hooks
from dotgrad.producer.interpreter import warnings_at_callers
from dotgrad.producer.launch.script import Script, stop
from dotgrad.producer.launch.user_code import reported
from dotgrad.producer.live import differentiable_outputs, named_inputs, names_in_run
from dotgrad.producer.measure.backward import GradientReceiver
from dotgrad.producer.measure.failure import warn_of
from dotgrad.producer.measure.meter import GradientMeter
from dotgrad.producer.steps import script_variables, steps_handled
from dotgrad.producer.tensors import differentiable

# A graph can reach back past a backward call, as a GAN's does, so tracing starts this many steps
# before the recorded one. Until then the script runs untouched, and compiled if it asks for that.
_STEPS_TRACED = 16
_NO_CALL = "calls in other threads and processes are not seen. `dotgrad export` needs no such call"
_FIRST_STEP = "The times are of the first step, which is slower than the rest; try --step 3."


@dataclass
class Recorder:
    """Runs a script as `__main__`, and saves the graph of one of its backward calls.

    Attributes:
        save_gradients: Is given the gradients of the inputs, which are made to require them.
        step: Which backward call to record, from 1.
        keep_running: Let the script run on after that call.
        grads, values, time: What to measure, in the script's own forward and backward pass.
    """

    save: Callable[[Graph], None]
    save_gradients: GradientReceiver | None
    step: int
    keep_running: bool
    grads: bool
    values: bool
    time: bool

    def __post_init__(self) -> None:
        self._calls = 0  # Of `backward`, so far.
        self._failure: Exception | None = None
        self._is_saved = False
        self._inputs: list[tuple[str, torch.Tensor]] = []
        sketched_step = self.step - 1 if self.values else None
        self._trace = Trace(sketched_step=sketched_step, timed=self.time)
        self._patches, self._tracing = ExitStack(), ExitStack()

    def run(self, script: Script) -> None:
        script.require()
        if self.grads:
            internals.require_torch_for_measuring()
        try:
            with warnings_at_callers(), self._patches, self._tracing:
                self._patches.enter_context(steps_handled(self._on_backward))
                if self.step <= _STEPS_TRACED:
                    self._start_tracing()
                with reported(f"running {script.name}"):
                    script.run()
        except SystemExit as end:
            if end.code and self._calls < self.step:
                cause = f"exited early with status {end.code}"
                raise DotgradError(cause, file=script.name) from end
            if end.code and self.keep_running:
                raise
        if self._calls < self.step:
            calls = counted(self._calls, "backward call")
            advice = "lower --step" if self._calls else _NO_CALL
            raise DotgradError(f"ended after {calls}; {advice}", file=script.name)

    def _start_tracing(self) -> None:
        if self.save_gradients is not None:
            self._tracing.enter_context(module_hooks(self._require_input_gradients))
        self._tracing.enter_context(self._trace.watching())

    def _on_backward(self, loss: Any, caller: FrameType, run: Callable[[], None]) -> None:
        self._calls += 1
        remaining = self.step - self._calls
        if remaining > 0:
            try:
                with self._trace.paused(caller):
                    run()
            finally:
                self._trace.flow.step += 1
                if remaining == _STEPS_TRACED:
                    self._start_tracing()
        elif remaining == 0:
            self._record(loss, caller, run)
        else:
            run()

    def _require_input_gradients(self, module: nn.Module, args: Any) -> Any:
        """In the recorded step, make the inputs of each model need a gradient."""
        is_due = self._calls + 1 == self.step and not internals.is_in_backward()
        if not is_due or self._trace.in_module or not torch.is_grad_enabled():
            return None
        if any(one.requires_grad for one in module.parameters()):
            args = differentiable(args)
            self._inputs += named_inputs(module, args, {})
        return args

    def _record(self, loss: Any, caller: FrameType, run: Callable[[], None]) -> None:
        self._tracing.close()
        is_measured, error = self.grads or self.time, None
        try:
            draft = self._draft(loss, caller)
            if is_measured:
                error = self._measure(draft, run)
            else:
                self._save(draft.finish)
        except Exception as failure:
            self._failure = failure
            ranks.wait_for_other_ranks()
        self._stop_if_due()
        self._patches.close()
        if error is not None:
            raise error
        if not is_measured:
            run()

    def _measure(self, draft: GraphDraft, run: Callable[[], None]) -> Exception | None:
        """Run the script's backward pass, and return what it raises."""
        meter = GradientMeter(draft, gradients=self.grads)
        with internals.without_dispatch_modes():
            meter.probe(is_own_pass=False)

        def before_ranks_sync() -> None:
            self._save(partial(meter.finish, "loss"), meter.input_gradients)
            self._stop_if_due()

        error = meter.watch(run, before_ranks_sync if ranks.has_other_ranks() else None)
        if error is not None:
            warn_of(error)
        if not self._is_saved:
            self._save(partial(meter.finish, "loss", error), meter.input_gradients)
        return error

    def _save(self, finish: Callable[[], Graph], gradients: dict[str, Any] | None = None) -> None:
        self._is_saved = True
        try:
            self.save(finish())
            if self.save_gradients is not None and gradients is not None:
                self.save_gradients(gradients)
        except Exception as failure:
            self._failure = failure
        working_on("")
        ranks.wait_for_other_ranks()

    def _stop_if_due(self) -> None:
        """End the process after a failure or the recording. The script could catch an error."""
        if (failure := self._failure) is not None:
            is_known = isinstance(failure, DotgradError)
            log.error(str(failure) if is_known else f"dotgrad has a bug ({failure!r})")
            stop(lambda: TROUBLE)
        if not self.keep_running:
            stop(lambda: 0)

    def _draft(self, loss: Any, caller: FrameType) -> GraphDraft:
        outputs = differentiable_outputs(loss, None, self._trace)
        walk = AutogradGraph([tensor for _, tensor in outputs])
        names = names_in_run(self._trace, walk, script_variables(caller), self._inputs)
        self._inputs.clear()
        draft = GraphDraft(outputs, walk, names, self._trace)
        if self.time and self._calls == 1:
            draft.builder.graph.caveats.append(_FIRST_STEP)
        draft.builder.graph.facts.recorded = True
        return draft
