"""Watching a forward pass, to learn where each autograd node is made.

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
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn, overrides
from torch.nn.modules.lazy import LazyModuleMixin

from dotgrad.producer.capture.code_runs import CodeRuns
from dotgrad.producer.capture.cuts import CutDetector, only_reads_parameters
from dotgrad.producer.capture.flow import Flow, Runner
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.capture.reach import Reach
from dotgrad.producer.capture.records import CodeRun, ForwardPass, ModuleCall, Site
from dotgrad.producer.capture.timing import Timer
from dotgrad.producer.capture.walk import AutogradGraph
from dotgrad.producer.frames import SourceLines, callers, is_loss_scaler, is_own_work
from dotgrad.producer.internals import next_number, sequence_number
from dotgrad.producer.internals.compilers import EagerSwitch, is_compiling
from dotgrad.producer.internals.hooks import (
    Application,
    functions_announced,
    insert_mode,
    module_hooks,
    remove_mode,
)
from dotgrad.producer.tensors import (
    first_tensor,
    named_tensors,
    storage_key,
    written_by,
)

Watcher = Callable[[list[torch.Tensor]], None]

_RUNNING = object()
# These only ask about a tensor, and are most of some models' calls.
_QUERIES = frozenset(
    {getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")}
    | {torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel}
)


class OpOrigin(NamedTuple):
    """Where a node was made."""

    call: ModuleCall | None
    source: str | None
    run: CodeRun | None = None


class Trace(overrides.TorchFunctionMode):
    """What a forward pass did, as seen from module hooks and from every torch call.

    Attributes:
        origins: By sequence number.
        threaded: Another thread made nodes. It counts on its own, so numbers mean nothing.
        writes: For each storage that was written in place, the number and line of the last write.
        loss_scales: The factor of each multiplication by a `GradScaler`, by its number.
        frozen_ids: The ids that the last frozen embeddings took, which no op has saved.
        watcher: Is told which tensors a torch call is about to overwrite.
        flow: Records the data flow too, if there is one.

    Args:
        on_failure: Makes the trace passive, for a run that must go as it would alone. Compilers and
            autograd's threads then stay as they are, and an error of the trace's own goes here.
    """

    def __init__(
        self,
        watcher: Watcher | None = None,
        flow: Flow | None = None,
        *,
        timed: bool = False,
        on_failure: Callable[[Exception], None] | None = None,
    ) -> None:
        self.flow = flow
        self.origins: dict[int, OpOrigin] = {}
        self.passes: list[ForwardPass] = []
        self.threaded = False
        self.writes: dict[int | None, tuple[int, str | None]] = {}
        self.loss_scales: dict[int, torch.Tensor] = {}
        self.frozen_ids: deque[torch.Tensor] = deque(maxlen=4)
        self.watcher = watcher
        self.timer = Timer(next_number) if timed else None
        self._compilers = EagerSwitch(self.paused)
        self._compilers.is_retired = on_failure is not None
        self._on_failure = on_failure
        self._hooked = self._has_failed = False
        self._lines = SourceLines()
        self._functions: list[int] = []  # The nodes of the custom Functions that are running.
        self._cuts = CutDetector(self._lines, self._functions)
        self._thread = threading.get_ident()
        self._placed = next_number()
        self._call: ModuleCall | None = None
        self._code = None if flow is None else CodeRuns(flow.values)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Trace this thread, with compilation off."""
        self._placed = next_number()
        with (
            module_hooks(partial(self._hook, self._enter), partial(self._hook, self._leave)),
            functions_announced(
                partial(self._hook, self._enter_function), partial(self._hook, self._leave_function)
            ),
            self._compilers.eager(),
            # Each thread numbers its nodes on its own, and a backward pass may make nodes.
            nullcontext() if self._on_failure else torch.autograd.set_multithreading_enabled(False),
        ):
            insert_mode(self)
            self._hooked = True
            try:
                yield
                self._place(None)
            finally:
                self._hooked = False
                remove_mode(self)

    @contextmanager
    def paused(self, caller: FrameType) -> Iterator[None]:
        """Run something as if there were no trace. Its nodes belong to the line of `caller`."""
        was_hooked, had_mode = self._hooked, remove_mode(self)
        if was_hooked:
            self._place_unseen(caller)
        self._hooked = False
        try:
            with self._compilers.eager(False):
                yield
        finally:
            self._hooked = was_hooked
            if was_hooked:
                self._place(caller)
            if had_mode:
                insert_mode(self)

    @property
    def in_module(self) -> bool:
        return self._call is not None

    def made(self, node: LiveNode) -> bool:
        """Whether the node was made while this trace watched."""
        return sequence_number(node) in self.origins

    def passes_since(self, number: int) -> list[ForwardPass]:
        """The passes that may have fed node `number` or a later one."""
        recent = [one for one in self.passes if one.end >= number]
        # A pass without gradients of a model that also ran with them is a validation.
        trained = {id(one.calls[0].module) for one in recent if one.with_grad}
        return [one for one in recent if one.with_grad or id(one.calls[0].module) not in trained]

    def reach(self, walk: AutogradGraph) -> Reach | None:
        """The recorded data flow behind a graph."""
        return None if self.flow is None or self.threaded else Reach(self.flow, walk)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_compiling() or self._has_failed or func in _QUERIES:
            return func(*args, **kwargs)
        frame = sys._getframe(1)
        while frame.f_code.co_name == "__torch_function__" and frame.f_back:  # Another mode's.
            frame = frame.f_back
        if self._on_failure is None:
            return self._follow(frame, func, types, args, kwargs, self._run)
        results: list[Any] = []

        def run(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            results.append(_RUNNING)
            results[0] = func(*args, **kwargs)
            return results[0]

        try:
            return self._follow(frame, func, types, args, kwargs, run)
        except Exception as error:
            if results and results[0] is _RUNNING:  # The call itself has raised.
                raise
            self._fail(error)
            return results[0] if results else func(*args, **kwargs)
        finally:
            results.clear()

    def _follow(
        self,
        frame: FrameType,
        func: Any,
        types: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        run: Runner,
    ) -> Any:
        if self._code:
            self._code.follow(frame)
        self._place_unseen(frame)
        if targets := written_by(getattr(func, "__name__", ""), args, kwargs):
            self._note_write(targets, frame)
        call = self._cuts.before(func, args, kwargs, frame, in_module=self.in_module)
        if self.flow is None or is_own_work(frame) or self._is_initialising(frame):
            result = run(func, args, kwargs)
        else:
            site = partial(self._site, frame)
            result = self.flow.record(func, types, args, kwargs, run, site, frame)
        self._cuts.follow_mode(frame)
        if (
            call is not None
            and self.passes
            and (self.in_module or not only_reads_parameters(call.nodes, self._made_in_module))
        ):
            self._cuts.after(call, result, frame, self.passes[-1].cuts)
        if self._call is None and next_number() > self._placed and is_loss_scaler(frame):
            self.loss_scales[self._placed] = args[-1]
        if func is nn.functional.embedding and not result.requires_grad:
            self.frozen_ids.append(args[0])
        self._place(frame)
        if self._call is not None and first_tensor(result) is not None:
            self._note_use([*args, *kwargs.values()])
        return result

    def _is_initialising(self, frame: FrameType) -> bool:
        """A lazy module makes its tensors in its first call, which is no part of the model."""
        if self._call is None or not isinstance(self._call.module, LazyModuleMixin):
            return False
        return any(each.f_code.co_name == "initialize_parameters" for each in callers(frame))

    def _run(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self.timer is None:
            return func(*args, **kwargs)
        return self.timer.call(partial(func, *args, **kwargs), self._function())

    def _site(self, frame: FrameType) -> Site:
        interval = self.timer.latest if self.timer else None
        run = self._code.current if self._code else None
        return Site(self._call, self._lines.nearest(frame), self._function(), interval, run)

    def _function(self) -> int | None:
        """The node of the outermost custom Function whose `forward` is running."""
        return self._functions[0] if self._functions and not torch.is_grad_enabled() else None

    def _made_in_module(self, node: LiveNode) -> bool:
        origin = self.origins.get(sequence_number(node))
        return origin is not None and origin.call is not None

    def _hook(self, handle: Callable[..., None], *given: Any) -> None:
        if is_compiling() or not self._hooked or self._has_failed:
            return
        try:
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
        self._cuts.follow_mode(frame)
        if self._call is None:
            self.passes.append(ForwardPass(torch.is_grad_enabled()))
        self._call = ModuleCall(module, self._call)
        self.passes[-1].calls.append(self._call)
        if self.flow is not None:
            self.flow.enter(self._call, inputs, frame)
        if self._code:
            self._code.enter(module, inputs, frame)

    def _leave(self, frame: FrameType, module: nn.Module, _inputs: Any, output: Any) -> None:
        if threading.get_ident() != self._thread:
            self.threaded |= any(tensor.requires_grad for _, tensor in named_tensors(output))
        elif self._call is not None and self._call.module is module:
            self._place_unseen(frame)
            if self.flow is not None:
                self.flow.leave(self._call, output, partial(self._site, frame))
            if self._code:
                self._code.leave(output)
            self._call = self._call.parent
            if self._call is None:
                self.passes[-1].end = next_number()
                is_script = self.flow is None or self.flow.is_script
                if is_script and not _is_trainable(module, output):
                    self.passes.pop()

    def _enter_function(self, frame: FrameType, use: Application) -> None:
        if self._code:
            self._code.follow(frame)
        self._place(None, use.number)
        self._place(frame)
        if self.flow is not None and not self._functions:
            self.flow.enter_function(use, self._site(frame), frame)
        self._functions.append(use.number)

    def _leave_function(self, _frame: FrameType, result: Any) -> None:
        if self._functions:
            number = self._functions.pop()
            if self.flow is not None and not self._functions:
                self.flow.leave_function(number, result)

    def _place(self, frame: FrameType | None, end: int | None = None) -> None:
        """Assign the nodes made since the last assignment to the current call and to `frame`."""
        end = next_number() if end is None else end
        if end > self._placed:
            run = self._code.current if self._code else None
            origin = OpOrigin(self._call, self._lines.nearest(frame), run)
            for number in range(self._placed, end):
                self.origins[number] = origin
            self._placed = end

    def _place_unseen(self, frame: FrameType) -> None:
        """Place the nodes that no torch call made, such as those of TorchScript."""
        if next_number() > self._placed:
            module = self._call and self._call.module
            self._place(frame if isinstance(module, torch.jit.ScriptModule) else None)

    def _note_write(self, targets: list[torch.Tensor], frame: FrameType) -> None:
        if self.watcher is not None:
            self.watcher(targets)
        write = next_number(), self._lines.nearest(frame)
        self.writes.update(dict.fromkeys(map(storage_key, targets), write))

    def _note_use(self, arguments: list[Any]) -> None:
        used = self.passes[-1].used
        if (function := self._function()) is not None:
            used = self.passes[-1].used_inside.setdefault(function, set())
        for argument in arguments:
            if isinstance(argument, list | tuple):
                used.update(map(id, argument))
            else:
                used.add(id(argument))


def _is_trainable(module: nn.Module, output: Any) -> bool:
    """Whether the call can matter to a graph. An image transform, called very often, cannot."""
    return any(True for _ in module.parameters()) or any(
        tensor.requires_grad for _, tensor in named_tensors(output)
    )
