"""What becomes of each parameter's gradient, across backward calls and optimizer steps."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count

import torch
from torch import nn

from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.interpreter import live_objects
from dotgrad.producer.tensors import local_part
from dotgrad.producer.watch.readings import Readings

_CHECKED_UPDATES = 4  # So many are checked for a gradient that was zeroed in place.
# A rate this far below its peak is as good as 0. A decay that is stepped too often gets there.
_NO_RATE = torch.finfo(torch.float32).eps / 2

Mark = tuple[int, int] | None


@dataclass(eq=False, slots=True)
class Parameter:
    """The history of one parameter. It keeps neither the parameter nor its model alive.

    Attributes:
        get: Gives the tensor, or None once it is gone.
        model: The module around it that the script calls, or else the outermost one.
        stray: How it is kept, if no model registers it.
        is_held: An optimizer has it. `was_stepped` once that has taken a step.
        has_changed: Its values have been seen to change. Until then, `still_steps` and
            `still_updates` say for how long they have been seen not to.
        was_reached: The last step brought it a gradient.
        steps: Those that did so. `nonzero_steps` brought one that is not zero,
            `zero_streak` counts the zero ones at the end, and `size` is the latest RMS.
        updates: The optimizer steps that came after a gradient.
        is_fresh: It has a gradient that no update has used yet.
        is_used: An update has used what `.grad` holds.
        discarded: How often a fresh gradient was cleared without an update.
        mark: The identity and version of `.grad` after the last step.
    """

    name: str
    get: Callable[[], torch.Tensor | None]
    model: Callable[[], nn.Module | None]
    elements: int
    dtype: torch.dtype
    is_declared: bool
    first_step: int
    stray: str | None = None
    is_held: bool = False
    was_stepped: bool = False
    checksum: float | None = None
    has_changed: bool = False
    still_steps: int = 0
    still_updates: int = 0
    was_reached: bool = False
    steps: int = 0
    nonzero_steps: int = 0
    zero_streak: int = 0
    started_at_zero: bool = False
    size: float = 0
    rate: float | None = None
    peak_rate: float = 0
    rate_has_risen: bool = False
    zero_rate_streak: int = 0
    updates: int = 0
    is_fresh: bool = False
    is_used: bool = False
    is_stale: bool = False
    stale_updates: int = 0
    carried_steps: int = 0
    erased_streak: int = 0
    discarded: int = 0
    is_in_eval: bool = False
    was_trained_in_training_mode: bool = False
    eval_streak: int = 0
    update_line: str | None = None
    mark: Mark = None


class Ledger:
    """
    Attributes:
        updates: How many optimizer steps there have been.
    """

    def __init__(self, readings: Readings) -> None:
        self.all: list[Parameter] = []
        self.updates = 0
        self._readings = readings
        self._by_id: dict[int, Parameter] = {}

    def of(self, tensor: torch.Tensor) -> Parameter | None:
        found = self._by_id.get(id(tensor))
        return found if found and found.get() is tensor else None

    def iteration(self, step: int) -> int:
        """A count that rises with each update, also where those are made by hand."""
        return self.updates or step * any(one.has_changed for one in self.all)

    def register(
        self, draft: GraphDraft, strays: Mapping[int, str], step: int
    ) -> dict[str, Parameter]:
        """Follow the draft's trainable parameters from now on. They are returned by name."""
        names, known = draft.names, len(self.all)
        passes = draft.trace.passes if draft.trace else []
        called = (one.calls[0].module for one in passes)
        models = {id(module): module for module in called if any(True for _ in module.children())}
        for module in names.members:  # A module comes before those inside it.
            outer = models.setdefault(id(module), module)
            for child in module.children():
                models.setdefault(id(child), outer)
        found = {}
        order = dict(zip(names.parameters, count()))  # The model's own.
        for index, live in sorted(draft.tensors.items(), key=lambda one: order.get(id(one[1]), -1)):
            node = draft.builder.graph.nodes[index]
            if node.kind != "leaf" or not node.is_parameter or nn.parameter.is_lazy(live):
                continue
            tensor = names.sharded.get(id(live), live)
            _, holder = names.parameters.get(id(live), (None, None))
            parameter = self._by_id.get(id(tensor))
            if parameter is None or parameter.get() is None:
                parameter = self._by_id[id(tensor)] = Parameter(
                    node.name or f"a tensor of shape {tuple(tensor.shape)}",
                    _reference(tensor, holder),
                    weakref.ref(models[id(holder)]) if holder is not None else lambda: None,
                    tensor.numel(),
                    tensor.dtype,
                    isinstance(tensor, nn.Parameter),
                    step,
                    strays.get(id(live)),
                )
                self.all.append(parameter)
            found[node.name or parameter.name] = parameter
        for optimizer in live_objects(torch.optim.Optimizer) if len(self.all) > known else ():
            for group in vars(optimizer).get("param_groups", ()):
                for key in self._by_id.keys() & map(id, group["params"]):
                    self._by_id[key].is_held = True
        return found

    def before_step(self, step: int) -> None:
        left_over = []
        for parameter, tensor in self._alive():
            if not parameter.has_changed and _is_due(parameter, step):
                self._compare(parameter, tensor)
            gradient, mark = tensor.grad, _mark(tensor.grad)
            if parameter.is_fresh and mark != parameter.mark:
                parameter.discarded += 1
                parameter.is_fresh = gradient is not None
            if gradient is None:
                parameter.is_used = parameter.is_stale = False
            elif parameter.is_used:
                left_over.append((gradient, partial(_note_left_over, parameter)))
            elif (
                parameter.has_changed
                and not self.updates
                and parameter.steps <= 2 * _CHECKED_UPDATES
            ):
                left_over.append((gradient, partial(_note_carried, parameter, parameter.size)))
            parameter.mark = mark
        self._readings.sizes(left_over)

    def after_step(self, leaves: Mapping[int, torch.Tensor]) -> list[Parameter]:
        """The parameters that the step reached. Their `size` comes with the next readings."""
        reached, wanted = [], []
        for parameter, tensor in self._alive():
            gradient, mark = tensor.grad, _mark(tensor.grad)
            # A reentrant checkpoint hides its leaves, and FSDP2 has others in the graph.
            parameter.was_reached = id(tensor) in leaves or mark not in (None, parameter.mark)
            if parameter.was_reached:
                parameter.steps += 1
                model = parameter.model()
                was_in_eval = parameter.is_in_eval or not parameter.is_fresh
                parameter.is_in_eval = was_in_eval and model is not None and not model.training
                if gradient is not None:
                    reached.append(parameter)
                    wanted.append((gradient, partial(_note_size, parameter)))
            parameter.mark = mark
        self._readings.sizes(wanted)
        return reached

    def note_update(self, optimizer: torch.optim.Optimizer, line: str | None) -> None:
        """The optimizer is about to use the gradients as they are now."""
        self.updates += 1
        fresh = []
        for group in optimizer.param_groups:
            rate = group.get("lr")
            for tensor in group["params"]:
                if parameter := self.of(tensor):
                    parameter.is_held = parameter.was_stepped = True
                    parameter.update_line = line
                    if parameter.is_fresh:
                        _count_update(
                            parameter, tensor, rate if type(rate) in (int, float) else None
                        )
                        fresh.append((parameter, tensor.grad))
                    parameter.is_used = tensor.grad is not None
                    parameter.is_fresh = parameter.is_stale = False
        doubtful = []
        for parameter, gradient in fresh:
            is_checked = parameter.updates <= _CHECKED_UPDATES or parameter.erased_streak
            if gradient is not None and is_checked:
                doubtful.append((gradient, partial(_note_size_at_update, parameter)))
            else:
                _note_size_at_update(parameter, float(gradient is not None))
        self._readings.sizes(doubtful)

    def compare_all(self) -> None:
        for parameter, tensor in self._alive():
            if not parameter.has_changed:
                self._compare(parameter, tensor)

    def _compare(self, parameter: Parameter, tensor: torch.Tensor) -> None:
        """A write through `.data` leaves no other trace."""
        steps, updates = parameter.steps, parameter.updates

        def receive(checksum: float) -> None:
            if parameter.checksum is None:
                parameter.checksum = checksum
            elif parameter.checksum == checksum:
                parameter.still_steps, parameter.still_updates = steps, updates
            else:
                parameter.has_changed = True

        self._readings.checksum(tensor, receive)

    def _alive(self) -> Iterator[tuple[Parameter, torch.Tensor]]:
        for parameter in self._by_id.values():
            if (tensor := parameter.get()) is not None and tensor.is_leaf:
                yield parameter, tensor


def names_of(parameters: Iterable[Parameter]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(parameter.name for parameter in parameters))


def _reference(tensor: torch.Tensor, holder: nn.Module | None) -> Callable[[], torch.Tensor | None]:
    """Hold a parameter for as long as its module lives.

    A weak reference to the parameter itself would make `Module.to` fail on some models.
    """
    if holder is None:
        return weakref.ref(tensor)
    held = [tensor]
    module = weakref.ref(holder, lambda _: held.clear())
    return lambda: held[0] if module() is not None else None


def _is_due(parameter: Parameter, step: int) -> bool:
    """Whether to look for a change. At the end of a script, its models may be gone.

    An update by hand can come at any step. Otherwise the powers of two will do.
    """
    if parameter.steps and not parameter.is_held:
        return True
    age = step - parameter.first_step
    is_updated = parameter.still_updates < min(parameter.updates, _CHECKED_UPDATES)
    return is_updated or age <= _CHECKED_UPDATES or age & (age - 1) == 0


def _mark(gradient: torch.Tensor | None) -> Mark:
    return (
        None
        if gradient is None
        else (
            id(gradient),
            (gradient if type(gradient) is torch.Tensor else local_part(gradient))._version,
        )
    )


def _count_update(parameter: Parameter, tensor: torch.Tensor, rate: float | None) -> None:
    parameter.updates += 1
    is_same = tensor.grad is not None and parameter.mark and parameter.mark[0] == id(tensor.grad)
    parameter.stale_updates += bool(parameter.is_stale and is_same)
    parameter.rate_has_risen = (rate or 0) > (parameter.rate or 0) and parameter.updates > 1
    parameter.rate = rate
    parameter.peak_rate = max(parameter.peak_rate, rate or 0)
    is_zero = rate is not None and rate <= _NO_RATE * parameter.peak_rate
    parameter.zero_rate_streak = parameter.zero_rate_streak + 1 if is_zero else 0
    parameter.was_trained_in_training_mode |= not parameter.is_in_eval
    is_left = parameter.is_in_eval and parameter.was_trained_in_training_mode
    parameter.eval_streak = parameter.eval_streak + 1 if is_left else 0


def _note_size(parameter: Parameter, size: float) -> None:
    parameter.size = size
    parameter.started_at_zero |= size == 0 and parameter.steps == 1
    parameter.zero_streak = 0 if size else parameter.zero_streak + 1
    parameter.nonzero_steps += size != 0
    parameter.is_fresh = 0 < size < math.inf


def _note_left_over(parameter: Parameter, size: float) -> None:
    parameter.is_used = parameter.is_stale = size != 0


def _note_carried(parameter: Parameter, size_before: float, size: float) -> None:
    """Updates by hand have moved the parameter, and this is what `.grad` still holds."""
    parameter.carried_steps = parameter.carried_steps + 1 if 0 < size == size_before else 0


def _note_size_at_update(parameter: Parameter, size: float) -> None:
    parameter.erased_streak = 0 if size else parameter.erased_streak + 1
