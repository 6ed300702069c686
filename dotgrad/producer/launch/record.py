"""Taking the graph out of a training script, at one of its backward calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import log, working_on
from dotgrad.base.wording import counted
from dotgrad.model.graph import Graph
from dotgrad.producer import internals, ranks
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.capture.flow import Flow
from dotgrad.producer.capture.trace import Trace
from dotgrad.producer.capture.walk import AutogradGraph
from dotgrad.producer.internals.hooks import fast_paths_kept, module_hooks
from dotgrad.producer.interpreter import warnings_at_callers
from dotgrad.producer.launch.script import Script
from dotgrad.producer.launch.stopping import TROUBLE, stop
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
_FIRST_STEP = "The times are of the first step, which is slower than the rest; try --step 3."


class RecordOptions(NamedTuple):
    """What to record, and where it goes.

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
    time: bool = False
    values: bool = False

    @property
    def watches_backward(self) -> bool:
        return self.grads or self.time


def record(script: Script, options: RecordOptions) -> None:
    """Run `script` as `__main__`, and save the graph of one of its backward calls."""
    script.require()
    if options.grads:
        internals.require_torch_for_measuring()
    working_on("")
    recorder = _Recorder(options)
    try:
        with (
            warnings_at_callers(),
            recorder.installed(),
            reported(f"running {script.name}"),
        ):
            script.run()
    except SystemExit as end:
        if end.code and recorder.steps < options.step:
            raise DotgradError(f"exited early with status {end.code}", file=script.name) from end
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
        raise DotgradError(f"ended after {calls}; {advice}", file=script.name)


class _Recorder:
    def __init__(self, options: RecordOptions) -> None:
        self.steps = 0
        self.failure: Exception | None = None
        self._options = options
        self._inputs: list[tuple[str, torch.Tensor]] = []
        self._flow = Flow(
            sketched_step=options.step - 1 if options.values else None, reads_constants=True
        )
        self._trace = Trace(flow=self._flow, timed=options.time)
        self._patches = ExitStack()
        self._tracing = ExitStack()
        self._delivered = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._patches, self._tracing:
            self._patches.enter_context(steps_handled(self._step))
            if self._options.step <= _STEPS_TRACED:
                self._start_tracing()
            yield

    @property
    def _must_stop(self) -> bool:
        return self.failure is not None or not self._options.keep_running

    def _start_tracing(self) -> None:
        if self._options.keep is not None:
            self._tracing.enter_context(module_hooks(self._probe_inputs))
        self._tracing.enter_context(self._trace.watching())
        self._tracing.enter_context(fast_paths_kept(self._trace))

    def _conclude(self) -> int:
        if self.failure is None:
            return 0
        is_known = isinstance(self.failure, DotgradError)
        log.error(str(self.failure) if is_known else f"dotgrad has a bug ({self.failure!r})")
        return TROUBLE

    def _step(self, loss: Any, caller: FrameType, run: Callable[[], None]) -> None:
        self.steps += 1
        remaining = self._options.step - self.steps
        if remaining > 0:
            try:
                with self._trace.paused(caller):
                    run()
            finally:
                self._flow.step += 1
                if remaining == _STEPS_TRACED:
                    self._start_tracing()
        elif remaining == 0:
            self._record(loss, caller, run)
        else:
            run()

    def _probe_inputs(self, module: nn.Module, args: Any) -> Any:
        """In the recorded step, make the inputs of each model need a gradient."""
        is_due = self.steps + 1 == self._options.step and not internals.is_in_backward()
        if not is_due or self._trace.in_module or not torch.is_grad_enabled():
            return None
        if any(one.requires_grad for one in module.parameters()):
            args = differentiable(args)
            self._inputs += named_inputs(module, args, {})
        return args

    def _record(self, loss: Any, caller: FrameType, run: Callable[[], None]) -> None:
        self._tracing.close()
        error = None
        try:
            draft = self._draft(loss, caller)
            if self._options.watches_backward:
                error = self._measure(draft, run)
            else:
                self._deliver(draft.finish)
        except Exception as failure:  # Raised later, where the script cannot swallow it.
            self.failure = failure
            ranks.wait_for_other_ranks()
        if self._must_stop:
            stop(self._conclude)
        self._patches.close()
        if error is not None:
            raise error
        if not self._options.watches_backward:
            run()

    def _measure(self, draft: GraphDraft, run: Callable[[], None]) -> Exception | None:
        """Run the script's backward pass, and return what it raises."""
        meter = GradientMeter(draft, gradients=self._options.grads)
        meter.probe(is_own_pass=False)

        def when_measured() -> None:
            self._deliver(partial(meter.finish, "loss"), meter.input_gradients)
            if self._must_stop:
                stop(self._conclude)

        error = meter.watch(run, when_measured if ranks.has_other_ranks() else None)
        if error is not None:
            warn_of(error)
        if not self._delivered:
            self._deliver(partial(meter.finish, "loss", error), meter.input_gradients)
        return error

    def _deliver(
        self, finish: Callable[[], Graph], gradients: dict[str, torch.Tensor] | None = None
    ) -> None:
        self._delivered = True
        try:
            self._options.save(finish())
            if self._options.keep is not None and gradients is not None:
                self._options.keep(gradients)
        except Exception as failure:
            self.failure = failure
        working_on("")
        ranks.wait_for_other_ranks()

    def _draft(self, loss: Any, caller: FrameType) -> GraphDraft:
        outputs = differentiable_outputs(loss, None, self._trace)
        walk = AutogradGraph([tensor for _, tensor in outputs])
        names = names_in_run(self._trace, walk, script_variables(caller), self._inputs)
        self._inputs.clear()
        draft = GraphDraft(outputs, walk, names, self._trace)
        if self._options.time and self.steps == 1:
            draft.builder.graph.caveats.append(_FIRST_STEP)
        draft.builder.graph.facts.recorded = True
        return draft
