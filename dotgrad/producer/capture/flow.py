"""Recording what each torch call takes and gives, whether or not it needs a gradient.

A call refers to the values that it took, and each value to the call that made it. So the record of
work that leads nowhere is freed with its tensors, and no tensor is kept alive.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import FrameType, FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn, overrides
from torch.nn.modules.batchnorm import _BatchNorm

from dotgrad.model import ops
from dotgrad.producer.capture import calls
from dotgrad.producer.capture.calls import Signature
from dotgrad.producer.capture.nodes import next_number
from dotgrad.producer.capture.sketches import Sketcher
from dotgrad.producer.capture.timing import Interval
from dotgrad.producer.capture.values import Value, Values
from dotgrad.producer.tensors import TensorMeta, is_parameter, meta_of, named_tensors, written_by

if TYPE_CHECKING:
    from dotgrad.producer.capture.trace import ModuleCall

# Runs a function past its own check for modes. Without it, the function counts as one call.
_redispatch = getattr(torch._C, "_skip_one_hop_torch_function", None)
_COMPOSED_IN = ("torch.nn.functional", "torch.functional")
# These return a tensor, but compute none.
_NO_OPS = frozenset({"requires_grad_", "share_memory_", "retain_grad", "grad", "_grad", "_base"})
Runner = Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]
_MERGE = Signature("", "aten::copy_slices")


class Site(NamedTuple):
    """Where a call ran. `function` is the node of the custom Function whose forward made it."""

    module: ModuleCall | None
    source: str | None
    function: int | None = None
    interval: Interval | None = None


@dataclass(eq=False, slots=True)
class Call:
    """One torch call.

    Attributes:
        inputs: Each value that it read, and whether the tensor then needed a gradient.
        numbers: Those of the autograd nodes that it made.
        mode: `no_grad` or `inference_mode`, if gradients were off.
        serial: How many calls were recorded before it; None for one that only stands for a write.
        step: How many backward calls came before it.
        meta: That of its first result.
    """

    signature: Signature
    inputs: list[tuple[Value, bool]]
    site: Site
    numbers: range
    mode: str | None
    serial: int | None
    step: int
    meta: TensorMeta
    is_differentiable: bool = False


class Flow:
    """The data flow of a run.

    Args:
        inputs: Those of the run, by name. Without them it is a script, whose work on data alone
            is not recorded: the flow starts at the arguments of each model.
        sketched_step: The step whose values are sketched, if any.

    Attributes:
        roots: The calls that made an autograd node, or ran inside a custom Function.
        numbers: By step and line, the floats that `.item()` took from computed tensors.
        count: How many calls were recorded.
        starts: The count at the start of each outermost module call.
        step: How many backward calls the script has made. Its runner advances this.
    """

    def __init__(
        self,
        inputs: Sequence[tuple[str, torch.Tensor]] | None = None,
        sketched_step: int | None = None,
    ) -> None:
        self.values = Values(self._merged)
        self.sketcher = None if sketched_step is None else Sketcher()
        self._sketched_step = sketched_step
        self.roots: list[Call] = []
        self.count = self.step = 0
        self.numbers: dict[int, dict[str, list[float]]] = {}
        self.starts: dict[ModuleCall, int] = {}
        self.is_script = inputs is None
        self._in_model = False
        self._opaque: list[tuple[list[tuple[Value, bool]], int]] = []
        with torch._C.DisableTorchFunction():
            self.inputs = [self._passed(None, name, tensor) for name, tensor in inputs or ()]

    def enter(self, call: ModuleCall, args: Any, frame: FrameType) -> None:
        """A global hook is not given the keyword arguments, so they are read from its caller."""
        module = call.module
        if call.parent is None and self.is_script:
            self._in_model = any(True for _ in module.parameters())
            with torch._C.DisableTorchFunction():
                given = named_tensors({**dict(enumerate(args)), **frame.f_locals.get("kwargs", {})})
                if self._in_model or any(self.values.is_computed(one) for _, one in given):
                    self.starts[call] = self.count
                    for path, tensor in given:
                        self._passed(module, path, tensor)
        if isinstance(module, torch.jit.ScriptModule):
            self.begin_unseen([args, frame.f_locals.get("kwargs"), [*module.parameters()]])

    def leave(self, call: ModuleCall, output: Any, site: Callable[[], Site]) -> None:
        if isinstance(call.module, torch.jit.ScriptModule):
            self.end_unseen("prim::CallMethod", output, site())
        self._in_model &= call.parent is not None

    def begin_unseen(self, given: Any) -> None:
        """Code whose torch calls cannot be seen is about to run. It counts as one call."""
        with torch._C.DisableTorchFunction():
            inputs = [(self.values.of(one), one.requires_grad) for _, one in named_tensors(given)]
        self._opaque.append((inputs, next_number()))

    def end_unseen(self, op: str, output: Any, site: Site) -> None:
        inputs, first = self._opaque.pop()
        with torch._C.DisableTorchFunction():
            if results := [one for _, one in named_tensors(output)]:
                self._add(Signature("", op), inputs, site, first, results)

    def record(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        run: Runner,
        site: Callable[[], Site],
    ) -> Any:
        """Have `run` make the call, or each of those that it is composed of."""
        if _is_composed(func, types):
            with _Inside(partial(self.record, run=run, site=site)):
                return _redispatch(func, types, tuple(args), kwargs)  # type: ignore[misc]
        spelling = calls.spelling_of(func)
        # The property `.grad` shares its name with a function, which cuts unless it makes a graph.
        if spelling in _NO_OPS and (func is not torch.autograd.grad or kwargs.get("create_graph")):
            return run(func, args, kwargs)
        assigns = spelling == "__set__" and func.__self__.__name__ == "data"
        written = [args[0]] if assigns else written_by(spelling, args, kwargs)
        taken = calls.operands(spelling, args, kwargs) if written else None
        # What is written to must be read first. Most other calls only ask for a size or the like.
        inputs = None if taken is None else self._read(taken, written, site)
        first = next_number()
        result = run(func, args, kwargs)
        if not written:
            if type(result) is float and spelling in ("item", "__float__"):
                self._note_number(result, args[0], site)
            if not (results := calls.tensors_in((result,))):
                return result
            taken = calls.operands(spelling, args, kwargs)
            given = set(map(id, taken))
            results = [one for one in results if id(one) not in given]
            inputs = self._read(taken, written, site) if results else None
        if inputs is None:
            return result
        with torch._C.DisableTorchFunction():
            signature, where = calls.signature_of(func, spelling, args, kwargs), site()
            if not written:
                self._add(signature, inputs, where, first, results)
            elif not _changes_no_data(signature, where, written[0]):
                self._add(signature, inputs, where, first, written, _parts(spelling, args, written))
        return result

    def _note_number(self, number: float, tensor: torch.Tensor, site: Callable[[], Site]) -> None:
        with torch._C.DisableTorchFunction():
            if (tensor.requires_grad or self.values.is_computed(tensor)) and (
                line := site().source
            ):
                self.numbers.setdefault(self.step, {}).setdefault(line, []).append(number)

    def _passed(self, module: nn.Module | None, path: str, tensor: torch.Tensor) -> Value:
        value = self.values.of(tensor)
        value.passed_as = value.passed_as or (module, path)
        self._sketch(value, tensor)
        return value

    def _sketch(self, value: Value, tensor: torch.Tensor) -> None:
        if self.sketcher and self.step == self._sketched_step and value.sketch is None:
            value.sketch = self.sketcher.add(tensor)

    def _read(
        self, taken: list[torch.Tensor], written: list[torch.Tensor], site: Callable[[], Site]
    ) -> list[tuple[Value, bool]] | None:
        """None for a call that is not recorded."""
        with torch._C.DisableTorchFunction():
            is_wanted = self._in_model or not self.is_script
            is_wanted |= not written and any(map(is_parameter, taken))
            if not (is_wanted or any(map(self._belongs_to_model, (*taken, *written)))):
                return None
            inputs = [(self.values.of(one), one.requires_grad) for one in taken]
        for tensor, (value, _) in zip(taken, inputs, strict=True):
            if not (value.call or value.parameter or value.passed_as or value.kept_as):
                value.kept_as = _keeper(tensor, site().module)  # It may soon keep another.
            if not value.parameter and (value.call is None or value.call.step < self.step):
                self._sketch(value, tensor)
        return inputs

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
        written: Sequence[torch.Tensor] = (),
    ) -> None:
        mode = None
        if not torch.is_grad_enabled() and site.function is None:
            mode = "inference_mode" if torch.is_inference_mode_enabled() else "no_grad"
        numbers = range(first, next_number())
        metas = list(map(meta_of, results))
        call = Call(signature, inputs, site, numbers, mode, self.count, self.step, metas[0])
        self.count += 1
        if numbers or site.function is not None:
            self.roots.append(call)
        for position, tensor in enumerate(results):
            value = Value(metas[position], tensor.requires_grad, call, position)
            call.is_differentiable |= value.has_gradient
            if self.sketcher and not position and not ops.is_move(signature.op):
                self._sketch(value, tensor)
            self.values.set(tensor, value, written[position] if written else None)

    def _merged(self, tensor: torch.Tensor, old: Value, written: Value) -> Value:
        """If the write made a `CopySlices`, this call shares that node."""
        write = written.call
        assert write is not None
        inputs = [(old, old.has_gradient), (written, written.has_gradient)]
        call = Call(
            _MERGE, inputs, write.site, write.numbers, None, None, write.step, old.meta, True
        )
        if call.numbers:
            self.roots.append(call)
        return Value(old.meta, tensor.requires_grad, call)


class _Inside(overrides.TorchFunctionMode):
    """Sees the calls that a function written in Python makes."""

    def __init__(self, record: Callable[..., Any]) -> None:
        self._record = record

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self._record(func, types, args, kwargs or {})


def _is_composed(func: Any, types: Any) -> bool:
    """Whether the function is made of other torch calls, and no tensor subclass overrides it."""
    return (
        type(func) is FunctionType
        and (func.__module__ in _COMPOSED_IN or func.__name__ == "__rdiv__")
        and _redispatch is not None
        and all(kind is torch.Tensor for kind in types)
    )


def _changes_no_data(signature: Signature, site: Site, target: torch.Tensor) -> bool:
    """A dropout that is switched off, or a batch norm that counts its batches."""
    if signature.op == "aten::dropout":
        settings = calls.settings(signature)
        return "False" in settings.values() or float(settings.get("p", 1)) == 0
    module = site.module and site.module.module
    return isinstance(module, _BatchNorm) and target is module.num_batches_tracked


def _parts(spelling: str, args: Sequence[Any], written: list[torch.Tensor]) -> list[torch.Tensor]:
    """The part of each tensor that a call overwrites."""
    target = written[0]
    if spelling == "__setitem__" and type(target) is torch.Tensor and calls.is_basic_index(args[1]):
        return [target.detach()[args[1]]]
    return written


def _keeper(tensor: torch.Tensor, call: ModuleCall | None) -> tuple[nn.Module, str] | None:
    if call is not None:
        for name, kept in kept_tensors(call.module):
            if kept is tensor:
                return call.module, name
    return None


def kept_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """A module's buffers, and the tensors in its other attributes, each with its path."""
    own = {name: value for name, value in vars(module).items() if name not in _MODULES_OWN}
    yield from named_tensors({**dict(module._buffers.items()), **own}, passively=True)


_MODULES_OWN = frozenset(vars(nn.Module()))
