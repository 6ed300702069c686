"""Records what each torch call takes and returns, whether or not it needs a gradient.

A call refers to the values that it took, and each value to the call that made it. So the record of
work that leads nowhere is freed with its tensors, and no tensor is kept alive.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch import nn, overrides

from dotgrad.model import ops
from dotgrad.model.paths import reached
from dotgrad.producer import internals
from dotgrad.producer.capture import functions
from dotgrad.producer.capture.constants import Contents
from dotgrad.producer.capture.data_numbers import TO_PYTHON, DataNumbers
from dotgrad.producer.capture.pending import PendingCall
from dotgrad.producer.capture.records import ModuleCall, Site, TensorValue, TorchCall
from dotgrad.producer.capture.sketches import Sketcher
from dotgrad.producer.capture.timing import Timer
from dotgrad.producer.capture.values import LiveValues
from dotgrad.producer.internals import next_number, outside_transforms, without_torch_function
from dotgrad.producer.internals.hooks import Application
from dotgrad.producer.tensors import (
    any_class,
    has_parameters,
    is_parameter,
    meta_of,
    named_tensors,
    storage_of,
    tensors_in,
)

# These only ask about a tensor, and are most of some models' calls.
QUERIES = frozenset(
    {getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")}
    | {torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel}
)
# These return a tensor, but compute none.
_NO_OPS = frozenset({"requires_grad_", "share_memory_", "retain_grad", "grad", "_grad", "_base"})
_LEGACY = re.compile("(Float|Double|Half|BFloat16|Long|Int|Short|Char|Byte|Bool)?Tensor")
_IS_CONSTANT, _REQUIRES_GRAD = attrgetter("is_constant"), attrgetter("requires_grad")


class DataFlow:
    """The data flow of a run. `Trace` explains the arguments.

    Call the methods for modules and custom Functions with torch function modes switched off.

    Attributes:
        roots: The calls that made an autograd node, or ran inside a custom Function.
        custom_calls: The calls of custom Functions, by the sequence number of their node.
        floats: By step and line, the floats that `.item()` took from computed tensors.
        first_export: The first call that turned data into a list or an array, with its line.
        saw_transform: Whether a call ran inside `vmap` or another transform of `torch.func`.
        count: How many calls were recorded. `starts` has the count before each outermost module.
        step: How many backward calls the script has made. Whoever runs the script advances it.
    """

    def __init__(
        self,
        inputs: Sequence[tuple[str, torch.Tensor]] | None,
        given: Any,
        sketched_step: int | None,
        timer: Timer | None,
        is_passive: bool,
    ) -> None:
        self.roots: list[TorchCall] = []
        self.custom_calls: dict[int | None, TorchCall] = {}
        self.floats: dict[int, dict[str, list[float]]] = {}
        self.first_export: str | None = None
        self.saw_transform = False
        self.count = self.step = 0
        self.starts: dict[ModuleCall, int] = {}
        self.is_script = inputs is None
        self.values = LiveValues(self.roots)
        self.sketcher = None if sketched_step is None else Sketcher()
        self._sketched_step, self._timer, self._is_passive = sketched_step, timer, is_passive
        self._contents = Contents()
        self._data = DataNumbers(given)
        self._records_all = not self.is_script
        self._python_holds_data = self.is_script
        self._scripted: list[tuple[list[tuple[TensorValue, bool]], int]] = []
        self._passed_through: dict[int, tuple[TorchCall, int]] = {}
        with without_torch_function():
            self.inputs = [self._passed(None, name, tensor) for name, tensor in inputs or ()]

    def enter(self, call: ModuleCall, args: Sequence[Any], frame: FrameType) -> None:
        """Note the arguments of a module. `frame` is torch's, which knows the keywords."""
        module = call.module
        if self._data.are_in(call.parent):
            self._data.note((args, frame.f_locals.get("kwargs")), call, is_new=not call.parent)
        if call.parent is None and self.is_script:
            self._records_all = has_parameters(module)
            arguments = {**dict(enumerate(args)), **frame.f_locals.get("kwargs", {})}
            given = named_tensors(arguments, objects=any_class)
            if self._records_all or any(self.values.is_computed(one) for _, one in given):
                self.starts[call] = self.count
                for path, tensor in given:
                    self._passed(module, path, tensor)
        if isinstance(module, torch.jit.ScriptModule):
            given = named_tensors([args, frame.f_locals.get("kwargs"), [*module.parameters()]])
            inputs = [(self.values.of(one), one.requires_grad) for _, one in given]
            self._scripted.append((inputs, next_number()))

    def leave(self, call: ModuleCall, output: Any) -> None:
        if call.has_data:
            self._data.note(output, call.parent, is_new=False)
        if call.parent is None and self.is_script:
            self._records_all = False

    def leave_script(self, output: Any, site: Site) -> None:
        """Record a TorchScript module as one call, since those inside it cannot be seen."""
        inputs, first = self._scripted.pop()
        if results := [one for _, one in named_tensors(output)]:
            call = TorchCall.unseen("prim::CallMethod", inputs, site, self.step)
            call.mode = _mode(site)
            self._add(call, first, results)

    def enter_function(self, use: Application, site: Site, frame: FrameType) -> None:
        """The `forward` of a custom Function is about to run."""
        function = functions.torch_function(use.function)
        if call := self._new_call(PendingCall(function, use.args, {}, site, frame)):
            call.mode = None if use.with_grad else call.mode
            self.custom_calls[use.number] = call

    def leave_function(self, number: int, result: Any) -> None:
        """Give each result a value of its own, since calls inside may have taken it too."""
        if (call := self.custom_calls.get(number)) is None:
            return
        results = list(map(outside_transforms, tensors_in((result,))))
        values = list(map(self.values.of, results))
        for position, (tensor, value) in enumerate(zip(results, values, strict=True)):
            if value in call.operands:
                self._passed_through[id(tensor)] = call, position
            else:
                self._set_returned(tensor, call, position)
        call.results = tuple(value.meta for value in values)
        made = (value for value in values if value not in call.operands)
        call.returned = tuple(one for one in made if one.call and one.call.mode is None)

    def _set_returned(self, tensor: torch.Tensor, call: TorchCall, position: int) -> None:
        value = replace(self.values.of(tensor), returned_by=call, result=position)
        value.is_constant = False
        self.values.set(tensor, value)
        self._sketch(value, tensor)

    def record(self, pending: PendingCall, types: Sequence[type]) -> None:
        """Run an outermost call. `types` are those of its tensors that override torch functions."""
        spelling = pending.function.spelling
        if pending.function.is_composed and not self._is_passive and {*types} <= {torch.Tensor}:
            call = self._record_parts(pending, types)
        else:
            call = self._record(pending)
        if call and self._passed_through:
            # Autograd next takes a view of each argument that a Function returned unchanged.
            if spelling == "view_as" and (key := id(pending.args[0])) in self._passed_through:
                with without_torch_function():
                    self._set_returned(pending.result, *self._passed_through.pop(key))
            else:
                self._passed_through.clear()
        if spelling in TO_PYTHON:
            self._note_export(pending)

    def _record_parts(self, pending: PendingCall, types: Sequence[type]) -> TorchCall | None:
        """Run a function that is written in Python, and record each torch call inside it."""
        if (outer := self._new_call(pending)) is None:
            pending.run()
            return None
        inside = _Inside(partial(self._record, outer=outer), pending)
        pending.result = inside.run(pending.function.func, types, pending.args, pending.kwargs)
        self._note_results(outer, pending.result)
        return outer

    def _record(self, pending: PendingCall, outer: TorchCall | None = None) -> TorchCall | None:
        spelling, func = pending.function.spelling, pending.function.func
        # The property `.grad` shares its name with a function, which cuts unless it makes a graph.
        is_cut = func is torch.autograd.grad and not pending.kwargs.get("create_graph")
        if spelling in _NO_OPS and not is_cut:
            pending.run(self._timer)
            return None
        if spelling == "__set__" and func.__self__.__name__ == "data":
            pending.written = [pending.args[0]]
        if pending.written:
            return self._record_write(pending, outer)
        first = next_number()
        pending.run(self._timer)
        # Many calls return no tensor, or their own argument, so those are read only now.
        made = results = tensors_in((pending.result,))
        if not (taken := {*map(id, pending.inputs)}).isdisjoint(map(id, results)):
            made = [one for one in results if id(one) not in taken]
        if not made or (call := self._new_call(pending, outer)) is None:
            return None
        self._add(call, first, made)
        if len(made) < len(results) and outer is None:
            self._note_results(call, pending.result)
        return call

    def _record_write(self, pending: PendingCall, outer: TorchCall | None) -> TorchCall | None:
        call, written = self._new_call(pending, outer), pending.written
        with without_torch_function():
            for value in map(self.values.of, written if call else ()):
                value.is_scratch = value.call is None
        first = next_number()
        pending.run(self._timer)
        if call and not _changes_no_data(call, written[0]):
            self._add(call, first, written, _overwritten_parts(pending))
            call.results = call.results[:1]
        return call

    def _new_call(self, pending: PendingCall, outer: TorchCall | None = None) -> TorchCall | None:
        """Read the arguments of a call. Return None if it is not to be recorded."""
        function, site, taken = pending.function, pending.site, pending.inputs
        with without_torch_function():
            if not (self._records_all or self._concerns_model(taken, pending.written)):
                return None
            values = [*map(self.values.of, taken)]
            # A tensor inside `vmap` never says that it needs a gradient.
            gradients = map(_REQUIRES_GRAD, map(outside_transforms, taken))
            inputs = [*zip(values, gradients, strict=True)]
            op = function.op_for(pending.args)
            scalars = functions.scalars_of(pending.args, pending.kwargs)
            call = TorchCall(function, op, scalars, inputs, site, self.step, _mode(site), outer)
            if outer is None:
                given, tensors = pending.frozen()
                call.given = self._data.marked(pending, given, tensors)
                is_same = len(tensors) == len(taken)
                call.operands = values if is_same else [*map(self.values.of, tensors)]
                self._describe_operands(pending, tensors, call.operands)
            if self.sketcher and not isinstance(function.func, type):
                for value, tensor in zip(values, taken, strict=True):
                    if not value.parameter and _is_sketched_on_use(value, site, self.step):
                        self._sketch(value, tensor)
        call.is_constant = all(map(_IS_CONSTANT, values))
        if function.spelling in ("__rsub__", "__rmatmul__", "__rpow__"):
            inputs.reverse()  # Into the order of autograd's edges.
        return call

    def _concerns_model(self, taken: list[torch.Tensor], written: list[torch.Tensor]) -> bool:
        """Whether a script's call is neither work on data nor an update of parameters."""
        if not written and any(map(is_parameter, taken)):
            return True
        return any(
            (torch.is_grad_enabled() and (one.requires_grad or is_parameter(one)))
            or self.values.is_computed(one)
            for one in (*taken, *written)
        )

    def _describe_operands(
        self, pending: PendingCall, tensors: list[torch.Tensor], values: list[TensorValue]
    ) -> None:
        """Note who holds each tensor and what the constants contain, since both may change."""
        constants = []
        for at, value in enumerate(values):
            if not (value.call or value.parameter):
                self._find_holder(tensors[at], value, pending)
            if value.is_constant:
                constants.append((tensors[at], value))
        if constants and not self._is_passive and (pending.site.call or not self.is_script):
            meets_data = len(constants) < len(values) or isinstance(pending.function.func, type)
            for tensor, value in constants:
                if value.content is None and (meets_data or not value.call):
                    value.content = self._contents.of(outside_transforms(tensor))

    def _find_holder(self, tensor: torch.Tensor, value: TensorValue, user: PendingCall) -> None:
        """Find out where a tensor comes from that no recorded call made."""
        if value.passed_as or value.kept_as:
            return
        call, names = user.site.call, user.frame.f_code.co_names
        value.is_foreign = _is_from_numpy(tensor)
        if call is None:
            return
        buffers = internals.own_buffers(call.module).items()
        is_buffer = any(kept is tensor for _, kept in buffers)  # Then skip the slow search.
        for name, kept in buffers if is_buffer else kept_tensors(call.module):
            if kept is tensor:
                value.kept_as = call.module, name
                value.is_constant &= not is_learned(call.module, name)
                return
        for name in () if self.is_script else names:
            if user.frame.f_globals.get(name) is tensor and value.is_constant:
                value.kept_as = None, name
        # No mode sees `torch.from_numpy(table)` or `torch.Tensor([0.5])`.
        if value.is_foreign or any(map(_LEGACY.fullmatch, names)):
            self._data.note_draws(call)
            value.is_literal = not (self._python_holds_data or self._data.are_in(call))

    def _add(
        self,
        call: TorchCall,
        first: int,
        made: list[torch.Tensor],
        parts: Sequence[torch.Tensor] = (),
    ) -> None:
        """Complete the record of a call that has run. `parts` are what it overwrote of `made`."""
        call.numbers, call.serial = range(first, next_number()), self.count
        call.interval = self._timer.latest if self._timer else None
        self.count += 1
        self.saw_transform |= internals.is_inside_transform()
        if call.numbers or call.site.custom is not None:
            self.roots.append(call)
        if call.is_constant and functions.is_random(call.op):
            call.is_constant, (call.outer or call).is_random = False, True
        metas = []
        with without_torch_function():
            for at, tensor in enumerate(map(outside_transforms, made)):
                meta, has_gradient = meta_of(tensor), tensor.requires_grad
                is_constant = call.is_constant and not has_gradient
                value = TensorValue(meta, has_gradient, call, at, at, is_constant)
                metas.append(meta)
                call.is_differentiable |= has_gradient
                if self.sketcher and not (at or ops.is_move(call.op) or _is_unfinished(call)):
                    self._sketch(value, tensor)
                self.values.set(tensor, value, parts[at] if parts else None)
        call.meta, call.results = metas[0], tuple(metas)

    def _note_results(self, call: TorchCall, result: Any) -> None:
        """Number the results of an outermost call that returns other tensors than it made."""
        with without_torch_function():
            values = [*map(self.values.of, tensors_in((result,)))]
        call.results = tuple([value.meta for value in values])
        for position, value in enumerate(values):
            if value.call and (value.call.outer or value.call) is call:
                value.result = position

    def _note_export(self, pending: PendingCall) -> None:
        """A call such as `.item()` has handed a tensor's values to Python or NumPy."""
        tensor, result, source = pending.args[0], pending.result, pending.site.source
        with without_torch_function():
            value = self.values.of(tensor)
            if not (value.call or value.parameter):
                self._find_holder(tensor, value, pending)
            if _is_made_of_buffers(value):
                return
            self._python_holds_data = True
            self._data.note(result, pending.site.call)
            if type(result) is float and source and (tensor.requires_grad or value.call):
                self.floats.setdefault(self.step, {}).setdefault(source, []).append(result)
        ways = {"tolist": ".tolist()", "numpy": "NumPy", "__array__": "NumPy"}
        if source and not self.first_export and (way := ways.get(pending.function.spelling)):
            self.first_export = f"{way} at {source}"

    def _passed(self, module: nn.Module | None, path: str, tensor: torch.Tensor) -> TensorValue:
        value = self.values.of(tensor)
        value.passed_as, value.is_constant = value.passed_as or (module, path), False
        self._sketch(value, tensor)
        return value

    def _sketch(self, value: TensorValue, tensor: torch.Tensor) -> None:
        if self.sketcher and self.step == self._sketched_step and value.sketch is None:
            value.sketch = self.sketcher.add(tensor)


class _Inside(overrides.TorchFunctionMode):
    """Has `record` run each torch call that `outer`, a function written in Python, makes."""

    def __init__(self, record: Callable[[PendingCall], object], outer: PendingCall) -> None:
        self._record, self._outer = record, outer

    def run(self, func: Any, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with self:
            return internals.redispatch(func, types, tuple(args), kwargs)  # type: ignore[misc]

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in QUERIES:
            return func(*args, **kwargs)
        function = functions.torch_function(func)
        if function.is_composed and {*types} <= {torch.Tensor}:
            return self.run(func, types, args, kwargs)
        part = PendingCall(function, args, kwargs, self._outer.site, self._outer.frame)
        self._record(part)
        return part.result


def _mode(site: Site) -> str | None:
    if torch.is_grad_enabled() or site.custom is not None:
        return None
    return "inference_mode" if torch.is_inference_mode_enabled() else "no_grad"


def _is_made_of_buffers(value: TensorValue) -> bool:
    """Whether the value depends on nothing but literals and buffers that have not changed."""
    behind = reached([value], lambda one: (x for x, _ in one.call.inputs) if one.call else ())
    return all(one.is_constant and (one.call or one.kept_as or one.is_literal) for one in behind)


def _is_unfinished(call: TorchCall) -> bool:
    """Whether a kernel may still fill the result through a pointer, which no torch call shows."""
    return call.site.custom is not None or "empty" in call.op


def _is_sketched_on_use(value: TensorValue, user: Site, step: int) -> bool:
    """Whether the value could not be sketched when it was made, and can be now."""
    call = value.call
    if call is None or call.step < step:
        return True
    return _is_unfinished(call) and (user.custom is None or user.custom != call.site.custom)


def _changes_no_data(call: TorchCall, target: torch.Tensor) -> bool:
    """True for a dropout that is switched off, and for a batch norm that counts its batches."""
    if call.op == "aten::dropout":
        settings = call.settings()
        return "False" in settings.values() or float(settings.get("p", 1)) == 0
    module = call.site.call and call.site.call.module
    return isinstance(module, internals.BatchNorm) and target is module.num_batches_tracked


def _overwritten_parts(pending: PendingCall) -> list[torch.Tensor]:
    if pending.function.spelling == "__setitem__":
        target, index = pending.args[:2]
        if type(target) is torch.Tensor and functions.is_basic_index(index):
            with without_torch_function():
                return [target.detach()[index]]
    return pending.written


def _is_from_numpy(tensor: torch.Tensor) -> bool:
    """Whether its memory is another library's, which torch cannot resize."""
    storage = storage_of(tensor)
    return type(tensor) is torch.Tensor and storage is not tensor and not storage.resizable()


def is_learned(module: nn.Module | None, name: str) -> bool:
    """Whether a buffer is a weight or a running statistic, judged by torch's names for those."""
    is_norm = module is not None and "running_mean" in internals.own_buffers(module)
    return is_norm or name.startswith(("running_", "weight")) or name in ("_u", "_v")


def kept_tensors(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Return a module's buffers and the tensors in its other attributes, each with its path."""
    held = dict(internals.own_buffers(module).items()) | internals.own_attributes(module)
    return named_tensors(held, passively=True)
