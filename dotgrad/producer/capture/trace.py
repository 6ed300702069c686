"""Watches a forward pass: each module call, each torch call, and where each autograd node is made.

A node does not know its module or its line, but it has a sequence number, and torch tells the
number that the next node will get. Reading that counter around every call places each node:

    enter block        7
      conv(x)          7 to 8     node 7: block.conv, model.py:12
      y + x            8 to 9     node 8: block, model.py:13

Nothing is added to the graph, and no node is kept alive.
"""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn, overrides
from torch.nn.modules.lazy import LazyModuleMixin

from dotgrad.producer.capture.call_stack import CallStack
from dotgrad.producer.capture.cuts import CutDetector
from dotgrad.producer.capture.flow import QUERIES, DataFlow
from dotgrad.producer.capture.functions import torch_function
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.capture.pending import NOT_RUN, RUNNING, PendingCall
from dotgrad.producer.capture.records import ForwardPass, Site
from dotgrad.producer.capture.snapshot import Snapshot
from dotgrad.producer.capture.timing import Timer
from dotgrad.producer.frames import SourceLines, callers, is_loss_scaler, is_own_work
from dotgrad.producer.internals import hooks, next_number, sequence_number, without_torch_function
from dotgrad.producer.internals.compilers import EagerSwitch, is_compiling
from dotgrad.producer.tensors import has_parameters, named_tensors, storage_key, tensors_in


class Trace(overrides.TorchFunctionMode):
    """What a forward pass did, as seen from module hooks and from every torch call.

    Args:
        inputs: The tensors that the run takes, by name, and `given` all its arguments. Without
            them the run is a script, whose data flow is recorded from each model's arguments on.
        snapshot: Is told of each torch call, so that it can save what the call overwrites.
        sketched_step: The step whose values are sketched, if any.
        on_failure: Makes the trace passive, for a run that must go as it would alone. The trace
            then reads no values, leaves compilers and autograd's threads as they are, and passes
            its own errors to this function.

    Attributes:
        origins: Where each node was made, by its sequence number.
        threaded: Another thread made nodes. It has its own counter, so the numbers mean nothing.
        writes: For each storage that was written in place, the number and line of the last write.
        loss_scales: The factor of each multiplication by a `GradScaler`, by its number.
        frozen_ids: The ids that the last frozen embeddings took, since no op has saved them.
    """

    def __init__(
        self,
        inputs: Sequence[tuple[str, torch.Tensor]] | None = None,
        given: Any = None,
        *,
        snapshot: Snapshot | None = None,
        sketched_step: int | None = None,
        timed: bool = False,
        on_failure: Callable[[Exception], None] | None = None,
    ) -> None:
        self.timer = Timer() if timed else None
        self.flow = DataFlow(inputs, given, sketched_step, self.timer, on_failure is not None)
        self.origins: dict[int, Site] = {}
        self.passes: list[ForwardPass] = []
        self.threaded = False
        self.writes: dict[int | None, tuple[int, str | None]] = {}
        self.loss_scales: dict[int, torch.Tensor] = {}
        self.frozen_ids: deque[torch.Tensor] = deque(maxlen=4)
        self._snapshot, self._on_failure = snapshot, on_failure
        self._compilers: EagerSwitch | None = None
        self._hooked = self._has_failed = False
        self._lines = SourceLines()
        self._stack = CallStack(self.flow.values)
        self._cuts = CutDetector(self._lines, self.origins)
        self._functions: list[int] = []  # The nodes of the custom Functions that are running.
        self._thread = threading.get_ident()
        self._placed = next_number()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Trace this thread."""
        self._placed = next_number()
        handlers = (self._enter, self._leave, self._enter_function, self._leave_function)
        guarded = [partial(self._hook, handle) for handle in handlers]
        with ExitStack() as undo:
            undo.enter_context(hooks.module_hooks(*guarded[:2]))
            undo.enter_context(hooks.functions_announced(*guarded[2:]))
            if self._on_failure is None:
                self._compilers = EagerSwitch(self.paused)
                undo.enter_context(self._compilers.eager())
                # Each thread numbers its own nodes, and a backward pass may make nodes.
                undo.enter_context(torch.autograd.set_multithreading_enabled(False))
            if self.flow.is_script:  # A script must compute what it would without dotgrad.
                undo.enter_context(hooks.fast_paths_kept(self))
            hooks.insert_mode(self)
            self._hooked = True
            try:
                yield
                self._place(self._site(None))
            finally:
                # Without the cycle through the switch, the record is freed as soon as it is unused.
                self._hooked, self._compilers = False, None
                hooks.remove_mode(self)

    @contextmanager
    def paused(self, caller: FrameType) -> Iterator[None]:
        """Run something as if there were no trace. Its nodes belong to the line of `caller`."""
        was_hooked, had_mode = self._hooked, hooks.remove_mode(self)
        if was_hooked:
            self._place_unseen(caller)
        self._hooked = False
        try:
            with self._compilers.eager(False) if self._compilers else nullcontext():
                yield
        finally:
            self._hooked = was_hooked
            if was_hooked:
                self._place(self._site(caller))
            if had_mode:
                hooks.insert_mode(self)

    @property
    def in_module(self) -> bool:
        return self._stack.call is not None

    def made(self, node: LiveNode) -> bool:
        """Whether the node was made while this trace watched."""
        return sequence_number(node) in self.origins

    def passes_since(self, number: int) -> list[ForwardPass]:
        """Return the passes that may have fed node `number` or a later one."""
        recent = [one for one in self.passes if one.end >= number]
        # If a model ran both with and without gradients, the latter was a validation.
        trained = {id(one.module) for one in recent if one.with_grad}
        return [one for one in recent if one.with_grad or id(one.module) not in trained]

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, pending = kwargs or {}, None
        if is_compiling() or self._has_failed or func in QUERIES:
            return func(*args, **kwargs)
        frame = sys._getframe(1)
        while frame.f_code.co_name == "__torch_function__" and frame.f_back:  # Another mode's.
            frame = frame.f_back
        try:
            self._stack.follow(frame)
            pending = PendingCall(torch_function(func), args, kwargs, self._site(frame), frame)
            self._follow(pending, types)
        except Exception as error:
            if self._on_failure is None or (pending and pending.result is RUNNING):
                raise
            self._fail(error)
            if pending is None or pending.result is NOT_RUN:
                return func(*args, **kwargs)
        return pending.result

    def _follow(self, pending: PendingCall, types: Any) -> None:
        """Run a torch call, and note all that there is to know about it."""
        site, frame, cuts = pending.site, pending.frame, self._cuts
        self._place_unseen(frame)
        if self._snapshot:
            self._snapshot.before_call(pending.function.spelling, pending.tensors, pending.written)
        if pending.written:
            write = next_number(), site.source
            self.writes |= dict.fromkeys(map(storage_key, pending.written), write)
        cuts.follow_mode(frame, self._functions)
        sources = cuts.before(pending)
        if is_own_work(frame) or _is_initialising(pending):
            pending.run()
        else:
            self.flow.record(pending, types)
        if sources and self.passes:
            cuts.after(pending, sources, self.passes[-1])
        if pending.result is None:  # As of the call that switches gradients.
            cuts.follow_mode(frame, self._functions)
        elif pending.function.func is nn.functional.embedding and not pending.result.requires_grad:
            self.frozen_ids.append(pending.args[0])
        if site.call is not None:
            self._note_use(pending, self.passes[-1])
        elif next_number() > self._placed and is_loss_scaler(frame):
            self.loss_scales[self._placed] = pending.args[-1]
        self._place(site)

    def _note_use(self, pending: PendingCall, latest: ForwardPass) -> None:
        """A call that returns no tensor, such as `weight.stride()`, is no use."""
        if type(pending.result) is torch.Tensor or tensors_in((pending.result,)):
            custom = pending.site.custom
            used = latest.used if custom is None else latest.used_inside.setdefault(custom, set())
            used.update(map(id, pending.tensors))

    def _site(self, frame: FrameType | None) -> Site:
        custom = self._functions[0] if self._functions and not torch.is_grad_enabled() else None
        return Site(self._stack.call, self._lines.nearest(frame), self._stack.caller, custom)

    def _hook(self, handle: Callable[..., None], *given: Any) -> None:
        if is_compiling() or not self._hooked or self._has_failed:
            return
        try:
            with without_torch_function():
                handle(sys._getframe(1), *given)
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        if self._on_failure is None:
            raise error
        self._has_failed = True
        self._on_failure(error)

    def _enter(self, frame: FrameType, module: nn.Module, inputs: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        self._place_unseen(frame)
        self._cuts.follow_mode(frame, self._functions)
        call = self._stack.enter(module, inputs, frame)
        if call.parent is None:
            self.passes.append(ForwardPass(torch.is_grad_enabled()))
        self.passes[-1].calls.append(call)
        self.flow.enter(call, inputs, frame)

    def _leave(self, frame: FrameType, module: nn.Module, _inputs: Any, output: Any) -> None:
        if threading.get_ident() != self._thread:
            self.threaded |= any(tensor.requires_grad for _, tensor in named_tensors(output))
        elif (call := self._stack.call) is not None and call.module is module:
            self._place_unseen(frame)
            if isinstance(module, torch.jit.ScriptModule):
                self.flow.leave_script(output, self._site(frame))
            self.flow.leave(call, output)
            self._stack.leave(call, output)
            if call.parent is None:
                self.passes[-1].end = next_number()
                if self.flow.is_script and not _is_trainable(module, output):
                    self.passes.pop()

    def _enter_function(self, frame: FrameType, use: hooks.Application) -> None:
        self._stack.follow(frame)
        self._place(self._site(None), use.number)
        self._place(site := self._site(frame))
        if not self._functions:
            self.flow.enter_function(use, site, frame)
        self._functions.append(use.number)

    def _leave_function(self, _frame: FrameType, result: Any) -> None:
        if self._functions:
            number = self._functions.pop()
            if not self._functions:
                self.flow.leave_function(number, result)

    def _place(self, site: Site, end: int | None = None) -> None:
        """Assign the nodes that were made since the last assignment to `site`."""
        for number in range(self._placed, next_number() if end is None else end):
            self.origins[number], self._placed = site, number + 1

    def _place_unseen(self, frame: FrameType) -> None:
        """Place the nodes that no torch call made, such as those of TorchScript."""
        if next_number() > self._placed:
            module = self._stack.call and self._stack.call.module
            self._place(self._site(frame if isinstance(module, torch.jit.ScriptModule) else None))


def _is_initialising(pending: PendingCall) -> bool:
    """Whether a lazy module is making its tensors, which is no part of the model."""
    if pending.site.call is None or not isinstance(pending.site.call.module, LazyModuleMixin):
        return False
    return any(each.f_code.co_name == "initialize_parameters" for each in callers(pending.frame))


def _is_trainable(module: nn.Module, output: Any) -> bool:
    """Whether the call can matter to a graph. An image transform, called very often, cannot."""
    return has_parameters(module) or any(
        tensor.requires_grad for _, tensor in named_tensors(output)
    )
