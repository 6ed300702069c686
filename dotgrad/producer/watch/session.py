"""One watched run: what happens at each backward call and optimizer step, and at the end."""

from __future__ import annotations

import os
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch
from torch.optim import optimizer as optimizers

from dotgrad.base.errors import DotgradError
from dotgrad.model.graph import Graph
from dotgrad.model.run import Run, Symptom
from dotgrad.producer import ranks
from dotgrad.producer.capture.compilers import is_compiling
from dotgrad.producer.capture.nodes import shows_saved_tensors
from dotgrad.producer.frames import SourceLines
from dotgrad.producer.interpreter import warnings_at_callers
from dotgrad.producer.measure.failure import error_text
from dotgrad.producer.steps import steps_handled
from dotgrad.producer.watch import symptoms
from dotgrad.producer.watch.code import line_matching, own_line
from dotgrad.producer.watch.parameters import Parameter, names_of
from dotgrad.producer.watch.replicas import Replicas
from dotgrad.producer.watch.step import Judge, Observers, Step

_FIRST_REVIEW = 128  # The step at which to say what has not happened yet; then at 4 times each.
# Errors of autograd that no backward call raises, by the cause that explains each.
_ERRORS = {
    "Expected to have finished reduction": "ddp-unused",
    "leaf Variable that requires grad|is a view.* modified inplace": "illegal-write",
    "on Tensor that requires grad": "to-numpy",
    "not have been used in the graph|does not require grad": "grad-of-constant",
    "modified by an inplace operation|through the graph a second time": "grad-failed",
}
_COMPILED = (
    "Code that Inductor compiled was left compiled, so the ops inside it were not seen and no step "
    "was traced. To see them, watch a run with TORCH_COMPILE_DISABLE=1."
)
_OLD_TORCH = (
    "This torch does not show what ops save, so a NaN or a write in place may be blamed on the "
    "wrong op, and some faults in a loss go unseen. torch 2.10 and later show it."
)

_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


class WatchOptions(NamedTuple):
    """
    Attributes:
        steps: Watch only so many.
        keep_running: Let the script run on after an error, or after those steps.
        stop: Leaves the script, which stands at the given frame and may have raised an error.
        after_step: Is told of each step.
    """

    steps: int | None
    keep_running: bool
    stop: Callable[[FrameType, Exception | None], NoReturn]
    after_step: Callable[[], None] = lambda: None


class Session:
    """
    Attributes:
        failure: What went wrong in dotgrad itself. The script then runs on unwatched.
    """

    def __init__(self, judge: Judge, options: WatchOptions) -> None:
        self.steps = 0
        self.failure: Exception | None = None
        self._judge, self._options = judge, options
        self._seen = Observers(SourceLines(), judge)
        self._undo = ExitStack()
        self._replicas: Replicas | None = None
        self._line: str | None = None
        self._ending: str | None = None
        self._next_review = _FIRST_REVIEW
        self._is_in_eval = False
        self._explained: Exception | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        _sessions.add(self)
        with self._undo as undo:
            undo.enter_context(warnings_at_callers())
            undo.enter_context(steps_handled(self._step))
            undo.enter_context(
                optimizers.register_optimizer_step_pre_hook(partial(self._update, False))
            )
            undo.enter_context(
                optimizers.register_optimizer_step_post_hook(partial(self._update, True))
            )
            undo.callback(self._seen.tracing.stop)
            self._seen.tracing.start(0)
            yield

    def detach(self) -> None:
        self._undo.close()

    def explain(self, error: BaseException) -> bool:
        """Take note of what ended the script. True if a finding, not ignored, explains it."""
        if error is not self._explained:
            causes = (cause for sign, cause in _ERRORS.items() if re.search(sign, str(error)))
            if not isinstance(error, RuntimeError) or (cause := next(causes, None)) is None:
                is_interrupt = isinstance(error, KeyboardInterrupt)
                self._ending = (
                    "was interrupted" if is_interrupt else f"ended in {type(error).__name__}"
                )
                return False
            unreached = names_of(one for one in self._seen.ledger.all if not one.was_reached)
            places = unreached if cause == "ddp-unused" else ()
            line = self._seen.lines.of_error(error)
            details = {"error": error_text(error).rstrip(".")}
            self._judge.add(Symptom(cause, self.steps + 1, places or ("autograd",), line, details))
        self._ending = self._ending or "ended in an error"
        return self._judge.has_error

    def finish(self, ending: str | None = None) -> None:
        """Stop watching, and judge the run as a whole."""
        self.detach()
        self._ending = self._ending or ending
        with self._guarded():
            if self._replicas and self._ending is None:
                self._replicas.before_step(self.steps + 1, is_last=True)
            self._seen.ledger.compare_all()
            self._seen.readings.fetch()
            self._add(self._seen.retention.at_end())
            self._add(symptoms.at_once(self._seen.ledger, self.steps, self._line))
            if self._replicas and self._ending is None:
                self._add(self._replicas.symptoms(self._line, is_last=True))
            self._review(is_last=True)

    def result(self, ending: str | None = None) -> Graph:
        """The run so far."""
        history = self._seen.history
        ending = "was not watched to its end" if self.failure else self._ending or ending
        run = Run(self.steps, 0, ending, history.losses, history.gradients)
        caveats = [_COMPILED] * self._seen.tracing.is_compiled
        return self._judge.result(run, caveats + [_OLD_TORCH] * (not shows_saved_tensors()))

    def require_success(self) -> None:
        """Raise unless the run was really watched, since "no findings" would then mislead."""
        if self.failure is not None:
            raise DotgradError(
                f"dotgrad has a bug ({type(self.failure).__name__}: {self.failure}), so the run "
                f"was not watched from step {self.steps} on"
            ) from self.failure
        if not self.steps and not self._judge.has_error:
            raise DotgradError(
                "no backward call was seen, so nothing was checked; those of other threads and "
                "processes are not seen"
            )

    def _step(self, loss: Any, caller: FrameType, run: Callable[[], None]) -> None:
        if self.steps == self._options.steps:
            self._leave(caller, "was watched no further")
        if self._ending is not None or self.failure is not None:
            if self._ending is not None and not self._options.keep_running:
                self._options.stop(caller, None)  # The script caught the first try.
            self._seen.tracing.stop()
            return run()
        self.steps += 1
        tracing, step = self._seen.tracing, None
        with tracing.trace.paused(caller) if tracing.trace else nullcontext():
            tracing.is_paused = True
            try:
                with self._guarded():
                    step = self._prepare(loss, caller)
                if step is None:
                    return run()
                error = step.run(run)
                with self._guarded():
                    self._conclude(step, error, caller)
            finally:
                tracing.is_paused = False
        tracing.after_step(self.steps, step.form)
        if step.needs_closer_look:
            tracing.measure_again(self.steps)
        self._options.after_step()
        self._explained = error if step.is_explained else None
        if self._judge.has_error and not self._options.keep_running:
            self._leave(caller, "was stopped at its first error", error)
        if error is not None:
            raise error
        return None

    def _prepare(self, loss: Any, caller: FrameType) -> Step:
        self._line = own_line(self._seen.lines, caller)
        step = Step(self._seen, self.steps, loss, caller, self._line)
        if self._replicas is None and self._seen.ledger.all and ranks.has_other_ranks():
            self._replicas = Replicas(self._seen.ledger, self._seen.readings)
        if self._replicas:
            self._replicas.before_step(self.steps)
        return step

    def _conclude(self, step: Step, error: Exception | None, caller: FrameType) -> None:
        step.conclude(error)
        self._add(symptoms.at_once(self._seen.ledger, self.steps, self._line))
        if not self._is_in_eval and (left := symptoms.left_in_eval(self._seen.ledger)):
            self._is_in_eval = True
            line = line_matching(self._seen.lines, caller, r"\.eval\(\)|\.train\(False\)")
            first = self.steps - left[0].eval_streak
            self._judge.add(Symptom("eval-mode", first, names_of(left), line or self._line))
        if self._replicas:
            self._add(self._replicas.symptoms(self._line))
        if self.steps == self._next_review:
            self._next_review *= 4
            self._review(is_last=False)

    def _update(self, is_after: bool, optimizer: Any, args: Any, kwargs: Any) -> None:
        """With a closure, the gradients are computed inside the step."""
        if is_compiling() or self.failure is not None:
            return
        if is_after == any(map(callable, (*args[1:], *kwargs.values()))):
            with self._guarded(), torch._C.DisableTorchFunction():
                self._seen.ledger.note_update(
                    optimizer, own_line(self._seen.lines, sys._getframe(1))
                )

    def _review(self, *, is_last: bool) -> None:
        ledger = self._seen.ledger

        def names(test: Callable[[Parameter], bool]) -> set[str]:
            return {one.name for one in ledger.all if test(one)}

        is_over = is_last and self._ending is None
        found = [*symptoms.so_far(ledger, self.steps, self._line, is_over=is_over)]
        # After an error, parameters may only have been waiting for their turn.
        is_cut_short = self._judge.has_error and not is_over
        cut_off = set() if is_cut_short else names(partial(symptoms.is_cut_off, ledger=ledger))
        self._judge.review(found, cut_off, names(symptoms.is_dead), is_last=is_last)

    def _leave(self, caller: FrameType, ending: str, error: Exception | None = None) -> None:
        self._ending = self._ending or ending
        self._seen.tracing.stop()
        if self._options.keep_running:
            self.detach()
        else:
            self._options.stop(caller, error)

    def _add(self, found: Iterable[Symptom]) -> None:
        for symptom in found:
            self._judge.add(symptom)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """A fault of dotgrad's must not end the user's run."""
        try:
            yield
        except Exception as error:
            self.failure = self.failure or error


def _detach_all() -> None:
    """A forked worker of a data loader would otherwise be traced for as long as it lives."""
    for session in _sessions:
        session.detach()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_detach_all)
