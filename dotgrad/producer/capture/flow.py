"""Recording what each torch call takes and gives, whether or not it needs a gradient.

A call refers to the values that it took, and each value to the call that made it. So the record of
work that leads nowhere is freed with its tensors, and no tensor is kept alive.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn, overrides

from dotgrad.model import ops
from dotgrad.model.paths import reached
from dotgrad.producer.capture import calls
from dotgrad.producer.capture.calls import Signature
from dotgrad.producer.capture.constants import Contents
from dotgrad.producer.capture.data_numbers import TO_PYTHON, DataNumbers
from dotgrad.producer.capture.outer import frozen_call, is_random, unnamed_form
from dotgrad.producer.capture.records import Call, ModuleCall, OuterCall, Site, Value
from dotgrad.producer.capture.sketches import Sketcher
from dotgrad.producer.capture.values import Values
from dotgrad.producer.internals import (
    BatchNorm,
    next_number,
    outside_transforms,
    own_buffers,
    redispatch,
    without_torch_function,
)
from dotgrad.producer.internals.hooks import Application
from dotgrad.producer.tensors import (
    TensorMeta,
    any_class,
    is_from_numpy,
    is_parameter,
    meta_of,
    named_tensors,
    written_by,
)

_COMPOSED_IN = ("torch.nn.functional", "torch.functional")
# These return a tensor, but compute none.
_NO_OPS = frozenset({"requires_grad_", "share_memory_", "retain_grad", "grad", "_grad", "_base"})
_LEGACY = re.compile("(Float|Double|Half|BFloat16|Long|Int|Short|Char|Byte|Bool)?Tensor")
_IS_CONSTANT = attrgetter("is_constant")
Runner = Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]
_MERGE, _SCRIPT = Signature("", "aten::copy_slices"), Signature("", "prim::CallMethod")


class _Open(NamedTuple):
    """The outermost call that is running."""

    func: Any
    spelling: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    frame: FrameType


class Flow:
    """The data flow of a run.

    Args:
        inputs: Those of the run, by name. Without them it is a script, whose work on data alone
            is not recorded: the flow starts at the arguments of each model.
        sketched_step: The step whose values are sketched, if any.
        given: The run's arguments, with whatever they hold beside tensors.
        reads_constants: Without this, recording launches no kernel and never waits for a device.
        looks_inside: Also record the calls that a function of torch's makes in Python.

    Attributes:
        roots: The calls that made an autograd node, or ran inside a custom Function.
        functions: The calls of custom Functions, by the number of their node.
        numbers: By step and line, the floats that `.item()` took from computed tensors.
        left_torch: The first call by which data left torch as a list or an array, and its line.
        count: How many calls were recorded.
        starts: The count at the start of each outermost module call.
        step: How many backward calls the script has made. Its runner advances this.
    """

    def __init__(
        self,
        inputs: Sequence[tuple[str, torch.Tensor]] | None = None,
        sketched_step: int | None = None,
        *,
        given: Any = None,
        reads_constants: bool = False,
        looks_inside: bool = True,
    ) -> None:
        self.roots: list[Call] = []
        self.values = Values(partial(_merged, self.roots))
        self.sketcher = None if sketched_step is None else Sketcher()
        self._sketched_step = sketched_step
        self._contents = Contents() if reads_constants else None
        self._data = DataNumbers(given)
        self._looks_inside = looks_inside
        self.functions: dict[int | None, OuterCall] = {}
        self.count = self.step = 0
        self.numbers: dict[int, dict[str, list[float]]] = {}
        self.left_torch: str | None = None
        self.starts: dict[ModuleCall, int] = {}
        self.is_script = inputs is None
        self._in_model = self._has_left_torch = False
        self._scripted: list[tuple[list[tuple[Value, bool]], int]] = []
        self._passed_through: dict[int, tuple[OuterCall, int]] = {}
        self._open: _Open | None = None
        self._outer: OuterCall | None = None
        with without_torch_function():
            self.inputs = [self._passed(None, name, tensor) for name, tensor in inputs or ()]

    def enter(self, call: ModuleCall, args: Any, frame: FrameType) -> None:
        """A global hook is not given the keyword arguments, so they are read from its caller."""
        module = call.module
        if self._data.are_in(call.parent):
            self._data.note((args, frame.f_locals.get("kwargs")), call, is_new=not call.parent)
        if call.parent is None and self.is_script:
            self._in_model = any(True for _ in module.parameters())
            with without_torch_function():
                arguments = {**dict(enumerate(args)), **frame.f_locals.get("kwargs", {})}
                given = named_tensors(arguments, objects=any_class)
                if self._in_model or any(self.values.is_computed(one) for _, one in given):
                    self.starts[call] = self.count
                    for path, tensor in given:
                        self._passed(module, path, tensor)
        if isinstance(module, torch.jit.ScriptModule):
            with without_torch_function():
                given = named_tensors([args, frame.f_locals.get("kwargs"), [*module.parameters()]])
                inputs = [(self.values.of(one), one.requires_grad) for _, one in given]
            self._scripted.append((inputs, next_number()))

    def leave(self, call: ModuleCall, output: Any, site: Callable[[], Site]) -> None:
        """The torch calls of TorchScript cannot be seen, so they count as one."""
        if isinstance(call.module, torch.jit.ScriptModule):
            inputs, first = self._scripted.pop()
            with without_torch_function():
                if results := [one for _, one in named_tensors(output)]:
                    outer = _unnamed(_SCRIPT, inputs, site(), *map(meta_of, results))
                    self._add(_SCRIPT, inputs, outer.site, first, results, outer)
        if call.has_data:
            self._data.note(output, call.parent, is_new=False)
        self._in_model &= call.parent is not None

    def enter_function(self, use: Application, site: Site, frame: FrameType) -> None:
        """A custom Function's `forward` is about to run."""
        with without_torch_function():
            if self._is_recorded(calls.tensors_in(use.args), []):
                call = self._outer_call(_Open(use.function, "apply", use.args, {}, frame), site)
                call.mode = None if use.with_grad else call.mode
                self.functions[use.number] = call

    def leave_function(self, number: int, result: Any) -> None:
        """Each result gets a value of its own, since calls inside may have taken it too."""
        if (function := self.functions.get(number)) is None:
            return
        with without_torch_function():
            results = list(map(outside_transforms, calls.tensors_in((result,))))
            values = list(map(self.values.of, results))
            for position, (tensor, value) in enumerate(zip(results, values, strict=True)):
                if value in function.operands:
                    self._passed_through[id(tensor)] = function, position
                else:
                    self._set_returned(tensor, function, position)
        function.results = tuple(value.meta for value in values)
        made = (value for value in values if value.call and value not in function.operands)
        function.returned = tuple(one for one in made if one.call and one.call.mode is None)

    def _set_returned(self, tensor: torch.Tensor, function: OuterCall, position: int) -> None:
        value = replace(
            self.values.of(tensor), function=function, result=position, is_constant=False
        )
        self.values.set(tensor, value)
        self._sketch(value, tensor)

    def record(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        run: Runner,
        site: Callable[[], Site],
        frame: FrameType,
    ) -> Any:
        """Have `run` make an outermost call."""
        spelling = calls.spelling_of(func)
        self._open, self._outer = _Open(func, spelling, args, kwargs, frame), None
        try:
            result = self._record(func, types, args, kwargs, run, site)
        finally:
            outer, self._open, self._outer = self._outer, None, None
        if self._passed_through and outer is not None:
            # Autograd next takes a view of each argument that a Function returned as it was.
            if spelling == "view_as" and id(args[0]) in self._passed_through:
                with without_torch_function():
                    self._set_returned(result, *self._passed_through.pop(id(args[0])))
            else:
                self._passed_through.clear()
        if spelling in TO_PYTHON:
            self._note_exit(spelling, result, args[0], site(), frame)
        elif outer is not None and not outer.results:
            with without_torch_function():
                values = list(map(self.values.of, calls.tensors_in((result,))))
            outer.results = tuple([value.meta for value in values])
            for position, value in enumerate(values):
                if value.call and value.call.outer is outer:
                    value.result = position
        return result

    def _record(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        run: Runner,
        site: Callable[[], Site],
    ) -> Any:
        """Make the call, or each of those that it is composed of."""
        if self._looks_inside and _is_composed(func, types):
            with _Inside(partial(self._record, run=run, site=site)):
                return redispatch(func, types, tuple(args), kwargs)  # type: ignore[misc]
        spelling = calls.spelling_of(func)
        # The property `.grad` shares its name with a function, which cuts unless it makes a graph.
        if spelling in _NO_OPS and (func is not torch.autograd.grad or kwargs.get("create_graph")):
            return run(func, args, kwargs)
        assigns = spelling == "__set__" and func.__self__.__name__ == "data"
        written = [args[0]] if assigns else written_by(spelling, args, kwargs)
        # What is written to must be read first. Most other calls only ask for a size or the like.
        taken = calls.operands(spelling, args, kwargs) if written else []
        inputs = self._read(taken, written, site()) if written else None
        first = next_number()
        result = run(func, args, kwargs)
        results = written or calls.tensors_in((result,))
        if results and not written:
            taken = calls.operands(spelling, args, kwargs)
            given = set(map(id, taken))
            results = [one for one in results if id(one) not in given]
        if not results:
            return result
        where = site()
        inputs = inputs if written else self._read(taken, written, where)
        if inputs is None or (outer := self._outer) is None:
            return result
        with without_torch_function():
            signature = calls.signature_of(func, spelling, args, kwargs)
            if not (written and _changes_no_data(signature, where, written[0])):
                parts = _parts(spelling, args, written) if written else ()
                call = self._add(signature, inputs, where, first, results, outer, parts)
                if func is outer.func and (written or result is results[0]):
                    outer.results = (call.meta,)
        return result

    def _note_exit(
        self, spelling: str, result: Any, tensor: torch.Tensor, site: Site, frame: FrameType
    ) -> None:
        """A tensor's values have become Python's or NumPy's."""
        with without_torch_function():
            value = self.values.of(tensor)
            if not (value.call or value.parameter or value.passed_as or value.kept_as):
                self._find_keeper(tensor, value, site.module, frame)
            if _is_known_constant(value):
                return
            self._has_left_torch = True
            self._data.note(result, site.module)
            if type(result) is float and site.source and (tensor.requires_grad or value.call):
                self.numbers.setdefault(self.step, {}).setdefault(site.source, []).append(result)
        if spelling in ("tolist", "numpy", "__array__") and site.source and not self.left_torch:
            self.left_torch = f"{'.tolist()' if spelling == 'tolist' else 'NumPy'} at {site.source}"

    def _passed(self, module: nn.Module | None, path: str, tensor: torch.Tensor) -> Value:
        value = self.values.of(tensor)
        value.passed_as, value.is_constant = value.passed_as or (module, path), False
        self._sketch(value, tensor)
        return value

    def _sketch(self, value: Value, tensor: torch.Tensor) -> None:
        if self.sketcher and self.step == self._sketched_step and value.sketch is None:
            value.sketch = self.sketcher.add(tensor)

    def _read(
        self, taken: list[torch.Tensor], written: list[torch.Tensor], site: Site
    ) -> list[tuple[Value, bool]] | None:
        """None for a call that is not recorded."""
        with without_torch_function():
            if not self._is_recorded(taken, written):
                return None
            if self._outer is None and self._open is not None:
                self._outer = self._outer_call(self._open, site)
                for value in map(self.values.of, written):
                    value.is_scratch = value.call is None
            inputs = [(self.values.of(one), one.requires_grad) for one in taken]
            for tensor, (value, _) in zip(taken, inputs, strict=True) if self.sketcher else ():
                if not value.parameter and _is_sketched_on_use(value, site, self.step):
                    self._sketch(value, tensor)
        return inputs

    def _outer_call(self, call: _Open, site: Site) -> OuterCall:
        given, tensors = frozen_call(call.spelling, call.args, call.kwargs)
        given = self._data.marked(call.spelling, given, tensors, site.module, call.frame)
        values = list(map(self.values.of, tensors))
        for tensor, value in zip(tensors, values, strict=True):
            if not (value.call or value.parameter or value.passed_as or value.kept_as):
                self._find_keeper(tensor, value, site.module, call.frame)
        is_mixed = isinstance(call.func, type) or not all(map(_IS_CONSTANT, values))
        if self._contents and (site.module or not self.is_script):
            for tensor, value in zip(tensors, values, strict=True):
                if value.is_constant and value.content is None and (is_mixed or not value.call):
                    value.content = self._contents.of(outside_transforms(tensor))
        return OuterCall(call.func, given, values, site, _mode(site))

    def _find_keeper(
        self, tensor: torch.Tensor, value: Value, call: ModuleCall | None, frame: FrameType
    ) -> None:
        """Now, since the module may soon keep another tensor under that name."""
        value.is_foreign = is_from_numpy(tensor)
        if call is None:
            return
        for name, kept in kept_tensors(call.module):
            if kept is tensor:
                value.kept_as = call.module, name
                value.is_constant &= not is_learned(call.module, name)
                return
        for name in () if self.is_script else frame.f_code.co_names:
            if frame.f_globals.get(name) is tensor and value.is_constant:
                value.kept_as = None, name
        # No mode sees `torch.from_numpy(table)` or `torch.Tensor([0.5])`.
        if value.is_foreign or any(map(_LEGACY.fullmatch, frame.f_code.co_names)):
            self._data.note_draws(call)
            value.is_literal = not (
                self.is_script or self._has_left_torch or self._data.are_in(call)
            )

    def _is_recorded(self, taken: list[torch.Tensor], written: list[torch.Tensor]) -> bool:
        if self._in_model or not self.is_script or (not written and any(map(is_parameter, taken))):
            return True
        return any(map(self._belongs_to_model, (*taken, *written)))

    def _belongs_to_model(self, tensor: torch.Tensor) -> bool:
        """Initialisers and optimizers write to parameters, but with gradients off."""
        is_weight = tensor.requires_grad or is_parameter(tensor)
        return (is_weight and torch.is_grad_enabled()) or self.values.is_computed(tensor)

    def _add(
        self,
        signature: Signature,
        inputs: list[tuple[Value, bool]],
        site: Site,
        first: int,
        results: list[torch.Tensor],
        outer: OuterCall,
        written: Sequence[torch.Tensor] = (),
    ) -> Call:
        results = list(map(outside_transforms, results))
        numbers, metas = range(first, next_number()), list(map(meta_of, results))
        call = Call(
            signature, inputs, site, numbers, _mode(site), self.count, self.step, metas[0], outer
        )
        self.count += 1
        if numbers or site.function is not None:
            self.roots.append(call)
        is_constant = all(value.is_constant for value, _ in inputs)
        if is_constant and is_random(signature.op):
            is_constant, outer.is_random = False, True
        for position, tensor in enumerate(results):
            value = Value(metas[position], tensor.requires_grad, call, position)
            value.result, value.is_constant = position, is_constant and not value.has_gradient
            call.is_differentiable |= value.has_gradient
            if self.sketcher and not (
                position or ops.is_move(signature.op) or _is_unfinished(call)
            ):
                self._sketch(value, tensor)
            self.values.set(
                tensor, value, outside_transforms(written[position]) if written else None
            )
        return call


def _merged(roots: list[Call], tensor: torch.Tensor, old: Value, written: Value) -> Value:
    """If the write made a `CopySlices`, this call shares that node."""
    write = written.call
    assert write is not None
    inputs = [(old, old.has_gradient), (written, written.has_gradient)]
    site, outer = write.site, _unnamed(_MERGE, inputs, write.site, old.meta)
    call = Call(_MERGE, inputs, site, write.numbers, None, None, write.step, old.meta, outer, True)
    if call.numbers:
        roots.append(call)
    is_constant = old.is_constant and written.is_constant
    return Value(old.meta, tensor.requires_grad, call, is_constant=is_constant)


class _Inside(overrides.TorchFunctionMode):
    """Sees the calls that a function written in Python makes."""

    def __init__(self, record: Callable[..., Any]) -> None:
        self._record = record

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self._record(func, types, args, kwargs or {})


def _unnamed(
    signature: Signature, inputs: list[tuple[Value, bool]], site: Site, *results: TensorMeta
) -> OuterCall:
    form = unnamed_form(signature.op, len(inputs))
    return OuterCall(form, ((), ()), [value for value, _ in inputs], site, None, results)


def _mode(site: Site) -> str | None:
    if torch.is_grad_enabled() or site.function is not None:
        return None
    return "inference_mode" if torch.is_inference_mode_enabled() else "no_grad"


def _is_known_constant(value: Value) -> bool:
    """Whether it is made of nothing but buffers that have not changed."""
    behind = reached([value], lambda one: (x for x, _ in one.call.inputs) if one.call else ())
    return all(one.is_constant and (one.call or one.kept_as or one.is_literal) for one in behind)


def _is_unfinished(call: Call) -> bool:
    """Whether a kernel may yet fill the result through a pointer, which no torch call shows."""
    return call.site.function is not None or "empty" in call.signature.op


def _is_sketched_on_use(value: Value, user: Site, step: int) -> bool:
    call = value.call
    if call is None or call.step < step:
        return True
    return _is_unfinished(call) and (user.function is None or user.function != call.site.function)


def _is_composed(func: Any, types: Any) -> bool:
    """Whether the function is made of other torch calls, and no tensor subclass overrides it."""
    return (
        type(func) is FunctionType
        and (func.__module__ in _COMPOSED_IN or func.__name__ == "__rdiv__")
        and redispatch is not None
        and all(kind is torch.Tensor for kind in types)
    )


def _changes_no_data(signature: Signature, site: Site, target: torch.Tensor) -> bool:
    """A dropout that is switched off, or a batch norm that counts its batches."""
    if signature.op == "aten::dropout":
        settings = calls.settings(signature)
        return "False" in settings.values() or float(settings.get("p", 1)) == 0
    module = site.module and site.module.module
    return isinstance(module, BatchNorm) and target is module.num_batches_tracked


def _parts(spelling: str, args: Sequence[Any], written: list[torch.Tensor]) -> list[torch.Tensor]:
    """The part of each tensor that a call overwrites."""
    target = written[0]
    if spelling == "__setitem__" and type(target) is torch.Tensor and calls.is_basic_index(args[1]):
        return [target.detach()[args[1]]]
    return written


def is_learned(module: nn.Module | None, name: str) -> bool:
    """Whether a buffer is a weight or a running statistic, by torch's own names for those."""
    is_norm = module is not None and "running_mean" in own_buffers(module)
    return is_norm or name.startswith(("running_", "weight")) or name in ("_u", "_v")


def kept_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """A module's buffers, and the tensors in its other attributes, each with its path."""
    own = {name: value for name, value in vars(module).items() if name not in _MODULES_OWN}
    yield from named_tensors({**dict(own_buffers(module).items()), **own}, passively=True)


_MODULES_OWN = frozenset(vars(nn.Module()))
