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
from dotgrad.producer.interpreter import warnings_at_callers
from dotgrad.producer.measure.failure import error_text
from dotgrad.producer.measure.hooks import Hooks
from dotgrad.producer.steps import steps_handled
from dotgrad.producer.watch.backward import BackwardCall
from dotgrad.producer.watch.code import own_line
from dotgrad.producer.watch.events import Clip, Step, Update
from dotgrad.producer.watch.judge import RunJudge
from dotgrad.producer.watch.rules import RULES
from dotgrad.producer.watch.rules.rule import Rule
from dotgrad.producer.watch.state import RunState
from dotgrad.producer.watch.update_sizes import UpdateSizes
from dotgrad.producer.watch.updates import read_clip, read_update

_STEPS_FOR_A_WAIT = 12
_FIRST_REVIEW = 128  # The step at which to say what has not happened yet; then at 4 times each.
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
        steps: Watch only so many.
        keep_running: Let the script run on after those.
        stop_on: Stop at the first finding that is this severe.
        stop: Leaves the script.
        script: The name of what is run.
        after_step: Is told of each step.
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
        self._run = RunState(judge, self._fail)
        self._rules = [rule(self._run) for rule in RULES]
        self._update_sizes = UpdateSizes(self._run)
        self._undo = ExitStack()
        self._ending: str | None = None
        self._error: str | None = None
        self._error_source: str | None = None
        self._is_watching = self._was_captured = False
        self._step: Step | None = None  # The one whose backward pass is running.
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
        """Take note of what ended the script. True if a finding, not ignored, explains it."""
        is_explained = False
        with self._guarded():
            if isinstance(error, Exception):
                self._error = error_text(error)
            self._error_source = self._run.lines.of_error(error)
            is_explained = any(rule.explains(error) for rule in self._rules)
        ending = "ended in an error" if is_explained else f"ended in {type(error).__name__}"
        self._ending = "was interrupted" if isinstance(error, KeyboardInterrupt) else ending
        return is_explained and self._judge.has_found("error")

    def finish(self, ending: str | None = None) -> None:
        """Stop watching, and judge the run as a whole."""
        self.detach()
        self._ending = self._ending or ending
        with self._guarded():
            if not self.has_failed and not accelerators.is_capturing():
                self._run.parameters.find_optimizers()
                self._compare_parameters(None)
                self._run.catch_up(may_wait=True)
                for rule in self._rules:
                    rule.at_end(is_over=self._ending is None)
                self._run.catch_up(may_wait=True)
                self._review(is_over=self._ending is None and not self._was_captured)

    def result(self, ending: str | None = None) -> Graph:
        """The run so far."""
        ending = self._ending or (_FAILED if self.has_failed else ending)
        run = Run(self._run.steps, 0, ending, error=self._error, error_source=self._error_source)
        run.script = self._options.script
        caveats = [_COMPILED] * self._run.tracing.is_compiled + [_CAPTURED] * self._was_captured
        with self._guarded():
            self._run.history.fill(run)
            return self._judge.result(run, self._run.judged_steps, caveats)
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
        if self.has_failed or not self._is_watching:
            self.detach()
            return backward()
        run.steps += 1
        if accelerators.is_capturing():  # Even a kernel would become part of every replay.
            self._was_captured = True
            tracing.stop()
            return backward()
        try:
            with tracing.paused(caller):
                self._observe(loss, caller, backward)
        finally:
            with self._guarded():
                tracing.before_forward(run.steps + 1)
                self._options.after_step()
            self._stop_if_asked()
        return None

    def _observe(self, loss: Any, caller: FrameType, backward: Callable[[], None]) -> None:
        call = None
        with Hooks() as hooks:
            with self._guarded():
                call = self._prepare(loss, caller)
                call.attach(hooks)
            try:
                backward()
            except Exception as error:
                self._conclude(call, hooks, error)
                raise
            finally:
                self._step = None
            self._conclude(call, hooks, None)

    def _prepare(self, loss: Any, caller: FrameType) -> BackwardCall:
        self._run.parameters.find_optimizers()
        call = BackwardCall(self._run, loss, caller, self._scaler)
        self._step, self._scaler = call.step, None
        self._compare_parameters(self._run.steps)
        self._update_sizes.before_backward()
        for rule in self._rules:
            rule.before_backward(call)
        # An optimizer may step inside the pass, and that must come after this.
        self._run.when_read(partial(self._judge_step, call.step))
        return call

    def _conclude(self, call: BackwardCall | None, hooks: Hooks, error: Exception | None) -> None:
        with self._guarded():
            hooks.require_success()
            if call is not None and not self.has_failed:
                if error is None:
                    call.conclude()
                for rule in self._rules:
                    rule.after_backward(call, error)
                self._read_if_due()

    def _read_if_due(self) -> None:
        run = self._run
        run.readings.pack()
        waits = len(run.readings.waiting_devices)
        is_due = run.steps >= self._last_wait + _STEPS_FOR_A_WAIT * waits
        may_wait = is_due or self._options.stop_on is not None
        self._last_wait = run.steps if may_wait else self._last_wait
        run.catch_up(may_wait=may_wait)
        if may_wait and run.steps >= self._next_review:
            self._next_review *= 4
            self._review(is_over=False)

    def _update(self, is_after: bool, optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or not self._is_watching or self.has_failed:
            return
        run = self._run
        with self._guarded():
            if accelerators.is_capturing():
                return
            # With a closure, the gradients are computed inside the step.
            if is_after == any(map(callable, (*args[1:], *kwargs.values()))):
                update = read_update(
                    run, optimizer, own_line(run.lines, sys._getframe(1)), self._step
                )
                run.when_read(partial(self._judge_update, update))
            if is_after and self._step is None:
                for rule in self._rules:
                    rule.after_update(optimizer)
                run.catch_up(may_wait=self._options.stop_on is not None)
        if is_after and self._step is None:
            self._stop_if_asked()

    def _clip(self, function: str, tensors: list[torch.Tensor], limit: Any) -> None:
        with self._guarded():
            is_seen = self._is_watching and not (self.has_failed or accelerators.is_capturing())
            if is_seen and isinstance(limit, int | float):
                line = own_line(self._run.lines, sys._getframe(2))
                clip = read_clip(self._run, line, function, tensors, limit)
                self._run.when_read(partial(self._judge_clip, clip))

    def _compare_parameters(self, step: int | None) -> None:
        run = self._run
        if due := run.parameters.to_compare(step):
            counts = {one: (one.steps, one.updates) for one in due}
            run.when_read(partial(run.parameters.compare, counts, run.readings.checksums(due)))

    @property
    def _active_rules(self) -> list[Rule]:
        """None once a NaN has reached the weights, since all that follows is its effect."""
        return [] if self._run.is_ruined else self._rules

    def _judge_step(self, step: Step) -> None:
        if not step.is_complete:
            return
        self._run.history.add_step(step)
        if step.measured is not None:
            self._judge.add_graph(step.measured)
        for rule in self._active_rules:
            rule.on_step(step)
            self._run.judged_steps = step.number

    def _judge_clip(self, clip: Clip) -> None:
        for rule in self._active_rules:
            rule.on_clip(clip)

    def _judge_update(self, update: Update) -> None:
        self._run.history.add_update(update)
        for rule in self._active_rules:
            rule.on_update(update)

    def _review(self, *, is_over: bool) -> None:
        is_over = is_over and not self._run.is_ruined
        self._judge.review(
            [found for rule in self._rules for found in rule.review(is_over=is_over)]
        )

    def _stop_if_asked(self, *, is_last_step: bool = False) -> None:
        stop_on = self._options.stop_on
        if stop_on is not None and self._judge.has_found(stop_on):
            self._ending = "was stopped at a finding"
            self._options.stop()
        if is_last_step:
            self._ending = "was watched no further"
            if not self._options.keep_running:
                self._options.stop()
            self._is_watching = False

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """For dotgrad's own work, which the script's modes do not see and which must not end it."""
        try:
            with internals.without_torch_function():
                yield
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        if self.has_failed:
            return
        self.has_failed = True
        if device_error := accelerators.pending_error():
            cause = f"the script's work on the device has failed ({error_text(device_error)})"
        elif isinstance(error, torch.OutOfMemoryError | MemoryError):
            cause = "there is no memory left for watching"
        else:
            cause = f"dotgrad has a bug ({error_text(error)})"
        log.error(f"{cause}, so the run is not watched from step {max(self._run.steps, 1)} on")
        log.debug("where it happened", exc_info=error)


def _detach_all() -> None:
    """A forked worker of a data loader would otherwise be traced for as long as it lives."""
    for session in _sessions:
        session.detach()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_detach_all)
