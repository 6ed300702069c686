"""One watched run: what happens at each backward call and optimizer step, and at the end."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch
from torch.optim import optimizer as optimizers

from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import log
from dotgrad.model.findings import Severity
from dotgrad.model.graph import Graph
from dotgrad.model.run import Run
from dotgrad.producer import accelerators, internals
from dotgrad.producer.internals.hooks import eval_announced
from dotgrad.producer.interpreter import warnings_at_callers
from dotgrad.producer.measure.failure import error_text
from dotgrad.producer.measure.hooks import Hooks
from dotgrad.producer.steps import steps_handled
from dotgrad.producer.tensors import storage_of, tensors_in
from dotgrad.producer.watch.backward import BackwardCall
from dotgrad.producer.watch.history import History
from dotgrad.producer.watch.judge import RunJudge
from dotgrad.producer.watch.rules import RULES
from dotgrad.producer.watch.rules.rule import Rule
from dotgrad.producer.watch.state import Clip, RunState, Step, Update
from dotgrad.producer.watch.tracing import Tracing

_STEPS_FOR_A_WAIT = 12
_FIRST_REVIEW = 128  # Faults such as a missing update are reported at step 128, 512, 2,048, ...
_COMPILED = (
    "The script runs compiled code, so no step was traced and the ops inside that code were not "
    "seen. To see them, watch a run with TORCH_COMPILE_DISABLE=1."
)
_FAILED = "was not watched to its end"
_CAPTURED = "A step was captured as a device graph. Neither it nor its replays were seen."

_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


class WatchOptions(NamedTuple):
    """
    Attributes:
        steps: Watch only this many backward calls.
        keep_running: Let the script run on after `steps`.
        stop_on: Stop at the first finding that is this severe.
        stop: Is called to end the script.
        script: The name of what is run.
        after_step: Is called after each step.
    """

    steps: int | None
    keep_running: bool
    stop_on: Severity | None
    stop: Callable[[], NoReturn]
    script: str | None
    after_step: Callable[[], None] = lambda: None


class Session:
    """
    Attributes:
        has_failed: Something went wrong in dotgrad's own work. The script then runs on unwatched.
    """

    def __init__(self, judge: RunJudge, options: WatchOptions) -> None:
        internals.require_torch_for_measuring()
        self.has_failed = False
        self._judge, self._options = judge, options
        self._run = RunState(judge, Tracing(self._fail))
        self._rules, self._history = [rule(self._run) for rule in RULES], History(self._run)
        self._outcome = Run(script=options.script)  # It gets the run's ending and error.
        self._undo = ExitStack()
        self._is_watching = self._was_captured = False
        self._running: Step | None = None  # The step whose backward pass is running.
        self._scaler: Any = None
        self._last_wait, self._next_review = 0, _FIRST_REVIEW

    @contextmanager
    def watching(self) -> Iterator[None]:
        _sessions.add(self)
        with self._undo as undo:
            undo.enter_context(warnings_at_callers())
            undo.enter_context(steps_handled(self._backward))
            undo.enter_context(internals.scaling_announced(partial(setattr, self, "_scaler")))
            undo.enter_context(internals.clipping_announced(self._clip))
            undo.enter_context(eval_announced(self._eval))
            before, after = partial(self._update, False), partial(self._update, True)
            undo.enter_context(optimizers.register_optimizer_step_pre_hook(before))
            undo.enter_context(optimizers.register_optimizer_step_post_hook(after))
            undo.callback(self._run.tracing.stop)
            self._is_watching = True
            self._run.tracing.before_forward(1)
            yield

    def detach(self) -> None:
        self._is_watching = False
        self._undo.close()

    def explain(self, error: BaseException) -> bool:
        """Record the error that ended the script. Return whether a reported finding explains it."""
        is_explained, outcome = False, self._outcome
        with self._guarded():
            outcome.error = error_text(error) if isinstance(error, Exception) else None
            outcome.error_source = self._run.lines.of_error(error)
            is_explained = any(rule.explains(error) for rule in self._rules)
        ending = "ended in an error" if is_explained else f"ended in {type(error).__name__}"
        outcome.ending = "was interrupted" if isinstance(error, KeyboardInterrupt) else ending
        return is_explained and self._judge.has_found("error")

    def finish(self, ending: str | None = None) -> None:
        """Stop watching, and judge the run as a whole."""
        self.detach()
        run, self._outcome.ending = self._run, self._outcome.ending or ending
        is_over = self._outcome.ending is None
        with self._guarded():
            if not self.has_failed and not accelerators.is_capturing():
                run.parameters.find_optimizers()
                run.parameters.look_for_changes(run.readings)
                run.readings.catch_up(may_wait=True)
                for rule in self._rules:
                    rule.at_end(is_over=is_over)
                run.readings.catch_up(may_wait=True)
                self._review(is_over=is_over and not (self._was_captured or run.has_nan_weights))

    def result(self, ending: str | None = None) -> Graph:
        """Return the graph of one step, with the findings and history of the run so far."""
        ending = self._outcome.ending or (_FAILED if self.has_failed else ending)
        run = replace(self._outcome, steps=self._run.steps, ending=ending)
        judged = self._run.last_step.number if self._run.last_step else 0
        caveats = [_COMPILED] * self._run.tracing.is_compiled + [_CAPTURED] * self._was_captured
        with self._guarded():
            self._history.fill(run)
            return self._judge.result(run, judged, caveats)
        return Graph(run=replace(run, ending=_FAILED))

    def require_steps(self) -> None:
        """Raise if nothing was watched, since "no findings" would then mislead."""
        if not (self._run.steps or self.has_failed or self._judge.has_found("error")):
            raise DotgradError(
                "no backward call was seen, so nothing was checked; those of other threads and "
                "processes are not seen"
            )

    def _backward(self, loss: Any, caller: FrameType, backward: Callable[[], None]) -> None:
        run, tracing = self._run, self._run.tracing
        self._stop_if_asked(is_last_step=run.steps == self._options.steps)
        if not self._is_watching:
            self.detach()
            return backward()
        if _has_no_values(loss):  # As in an estimate of memory or FLOPs.
            with tracing.paused(caller):
                return backward()
        run.steps += 1
        if accelerators.is_capturing():  # Even a kernel would become part of every replay.
            self._was_captured = True
            tracing.stop()
            return backward()
        try:
            with tracing.paused(caller), Hooks() as hooks:
                self._observe(loss, caller, backward, hooks)
        finally:
            with self._guarded():
                tracing.before_forward(run.steps + 1)
                self._options.after_step()
            self._stop_if_asked()
        return None

    def _observe(
        self, loss: Any, caller: FrameType, backward: Callable[[], None], hooks: Hooks
    ) -> None:
        run, call = self._run, None
        with self._guarded():
            run.parameters.find_optimizers()
            call = BackwardCall(run, loss, caller, self._scaler)
            self._running, self._scaler = call.step, None
            run.parameters.look_for_changes(run.readings, run.steps)
            self._history.sample_weights()
            for rule in self._rules:
                rule.before_backward(call)
            # An optimizer may step inside the pass, and the rules must see that after this step.
            run.readings.when_read(partial(self._judge_step, call.step))
            call.attach(hooks)
        try:
            backward()
        except Exception as error:
            self._conclude(call, hooks, error)
            raise
        finally:
            self._running = None
        self._conclude(call, hooks, None)

    def _conclude(self, call: BackwardCall | None, hooks: Hooks, error: Exception | None) -> None:
        run = self._run
        with self._guarded():
            hooks.require_success()
            if call is None or self.has_failed:
                return
            if error is None:
                call.conclude()
            for rule in self._rules:
                rule.after_backward(call, error)
            run.readings.pack()
            pause = _STEPS_FOR_A_WAIT * len(run.readings.waiting_devices)
            may_wait = run.steps >= self._last_wait + pause or self._options.stop_on is not None
            self._last_wait = run.steps if may_wait else self._last_wait
            run.readings.catch_up(may_wait=may_wait)
            if may_wait and run.steps >= self._next_review:
                self._next_review *= 4
                self._review(is_over=False)

    def _update(self, is_after: bool, optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or not self._is_watching:
            return
        run, is_done = self._run, is_after and self._running is None
        with self._guarded():
            if accelerators.is_capturing():
                return
            # With a closure, the gradients are computed inside the step.
            if is_after == any(map(callable, (*args[1:], *kwargs.values()))):
                run.updates += 1
                run.update_line = run.lines.in_script(sys._getframe(1))
                run.parameters.has_optimizer = True
                update = Update(run, optimizer, self._running)
                run.readings.when_read(partial(self._judge_update, update))
            if is_done:
                for rule in self._rules:
                    rule.after_update(optimizer)
                run.readings.catch_up(may_wait=self._options.stop_on is not None)
        if is_done:
            self._stop_if_asked()

    def _clip(self, function: str, tensors: list[torch.Tensor], limit: Any) -> None:
        run, is_number = self._run, isinstance(limit, int | float)
        with self._guarded():
            if self._is_watching and is_number and not accelerators.is_capturing():
                clip = Clip(run, run.lines.in_script(sys._getframe(2)), function, tensors, limit)
                run.readings.when_read(partial(self._judge_clip, clip))

    def _eval(self, module: torch.nn.Module, caller: FrameType) -> None:
        with self._guarded():
            for rule in self._rules:
                rule.before_eval(module, caller)

    @property
    def _active_rules(self) -> list[Rule]:
        return [] if self._run.has_nan_weights else self._rules

    def _judge_step(self, step: Step) -> None:
        if step.is_complete:
            self._history.add_step(step)
            if step.measured is not None:
                self._judge.add_graph(step.measured)
            for rule in self._active_rules:
                self._run.last_step = step
                rule.on_step(step)

    def _judge_clip(self, clip: Clip) -> None:
        for rule in self._active_rules:
            rule.on_clip(clip)

    def _judge_update(self, update: Update) -> None:
        self._history.add_update(update)
        for rule in self._active_rules:
            rule.on_update(update)

    def _review(self, *, is_over: bool) -> None:
        self._judge.review([one for rule in self._rules for one in rule.review(is_over=is_over)])

    def _stop_if_asked(self, *, is_last_step: bool = False) -> None:
        stop_on = self._options.stop_on
        if stop_on is not None and self._judge.has_found(stop_on):
            self._outcome.ending = "was stopped at a finding"
            self._options.stop()
        if is_last_step:
            self._outcome.ending = "was watched no further"
            if not self._options.keep_running:
                self._options.stop()
            self._is_watching = False

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Runs dotgrad's own work. The script's modes do not see it, and it raises nothing."""
        try:
            with internals.without_torch_function(), internals.without_dispatch_modes():
                yield
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        if self.has_failed:
            return
        self.has_failed, self._is_watching = True, False
        if device_error := accelerators.pending_error():
            cause = f"the script's work on the device has failed ({error_text(device_error)})"
        elif isinstance(error, torch.OutOfMemoryError | MemoryError):
            cause = "there is no memory left for watching"
        else:
            cause = f"dotgrad has a bug ({error_text(error)})"
        log.error(f"{cause}, so the run is not watched from step {max(self._run.steps, 1)} on")
        log.debug("where it happened", exc_info=error)


def _has_no_values(loss: Any) -> bool:
    """Whether the loss is on `meta`, or is a fake tensor."""
    with internals.without_torch_function():
        return any(storage_of(one).device.type == "meta" for one in tensors_in([loss]))


def _detach_all() -> None:
    """Stop watching in a forked process, such as a worker of a data loader."""
    for session in _sessions:
        session.detach()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_detach_all)
