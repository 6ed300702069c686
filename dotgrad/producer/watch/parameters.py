"""The parameters of a run: their names, and whether they have changed."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count

import torch
from torch import nn

from dotgrad.producer import internals
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.capture.names import optimized_tensors
from dotgrad.producer.measure.readings import Readings
from dotgrad.producer.tensors import local_part

_FIRST_LOOKS = 16  # A parameter that has not changed is checked in each of so many first steps.


@dataclass(eq=False, slots=True)
class Parameter:
    """The record of one parameter. It keeps neither the tensor nor its model alive.

    Attributes:
        get: Returns the tensor, or None once it is gone.
        model: Returns the module around it that the script calls, or else the outermost one.
        elements: How many of its elements this rank holds.
        kept_as: `unregistered` or `converted`, if no model registers it.
        steps: How many backward calls gave it a gradient.
        updates: How many optimizer steps used its gradient.
        update_line: The line of the last of those optimizer steps.
        gradient_id: The id of its `.grad` after the last backward call that reached it.
        has_changed: Its values were seen to change. Until then, `unchanged_steps` and
            `unchanged_updates` say for how long they were seen to keep their first `checksum`.
    """

    name: str
    get: Callable[[], torch.Tensor | None]
    model: Callable[[], nn.Module | None]
    elements: int
    dtype: torch.dtype
    is_nn_parameter: bool
    kept_as: str | None
    in_optimizer: bool = False
    steps: int = 0
    updates: int = 0
    update_line: str | None = None
    gradient_id: int | None = None
    checksum: float | None = None
    has_changed: bool = False
    unchanged_steps: int = 0
    unchanged_updates: int = 0
    layer: str = field(init=False)

    def __post_init__(self) -> None:
        self.layer = self.name.rpartition(".")[0] or self.name

    def is_due(self, step: int) -> bool:
        """Whether to take a checksum at this step. The script's end alone may be too late."""
        return (
            self.checksum is None
            or step.bit_count() == 1
            or self.unchanged_steps < min(self.steps, _FIRST_LOOKS)
            or self.unchanged_updates < min(self.updates, 4)
            or (step % 8 == 0 and not self.in_optimizer and self.unchanged_steps < self.steps)
        )


class Parameters:
    """
    Attributes:
        by_id: The records by the id of their tensor, even if that tensor has been freed.
        has_optimizer: The script has made an optimizer.
    """

    def __init__(self) -> None:
        self.all: list[Parameter] = []
        self.by_id: dict[int, Parameter] = {}
        self.has_optimizer = self._has_new = False

    def of(self, tensor: torch.Tensor) -> Parameter | None:
        found = self.by_id.get(id(tensor))
        return found if found and found.get() is tensor else None

    def alive(self) -> dict[Parameter, torch.Tensor]:
        pairs = [(one, one.get()) for one in self.by_id.values()]
        return {one: tensor for one, tensor in pairs if tensor is not None and tensor.is_leaf}

    def forget_replaced(self, leaves: Mapping[int, torch.Tensor]) -> list[int]:
        """Forget the freed parameters whose ids these tensors now have, and return the ids."""
        reused = [key for key in leaves.keys() & self.by_id if self.by_id[key].get() is None]
        for key in reused:
            del self.by_id[key]
        return reused

    def register(self, draft: GraphDraft, kept_as: Mapping[int, str]) -> dict[str, str]:
        """Start to follow the draft's parameters. Return a map from its names to the run's."""
        names, found = draft.names, {}
        called = (one.module for one in (draft.trace.passes if draft.trace else ()))
        models = {id(module): module for module in called if any(True for _ in module.children())}
        for module in names.members:  # A module comes before those inside it.
            outer = models.setdefault(id(module), module)
            for child in module.children():
                models.setdefault(id(child), outer)
        order = dict(zip(names.parameters, count()))  # The model's own.
        for index, live in sorted(draft.tensors.items(), key=lambda one: order.get(id(one[1]), -1)):
            node = draft.builder.graph.nodes[index]
            if not node.is_parameter or nn.parameter.is_lazy(live):
                continue
            tensor = names.sharded.get(id(live), live)
            _, holder = names.parameters.get(id(live), (None, None))
            if (parameter := self.of(tensor)) is None:
                parameter = self.by_id[id(tensor)] = Parameter(
                    node.name or f"a tensor of shape {tuple(tensor.shape)}",
                    _reference(tensor, holder),
                    weakref.ref(models[id(holder)]) if holder is not None else lambda: None,
                    local_part(tensor).numel(),
                    tensor.dtype,
                    isinstance(tensor, nn.Parameter),
                    kept_as.get(id(live)),
                )
                self.all.append(parameter)
                self._has_new = True
            found[node.name or parameter.name] = parameter.name
        return found

    def find_optimizers(self) -> None:
        """If a new parameter is in no optimizer that has stepped, search the heap for others."""
        alive, self._has_new = self.alive() if self._has_new else {}, False
        if any(tensor.requires_grad and not one.in_optimizer for one, tensor in alive.items()):
            self.has_optimizer |= bool(tensors := optimized_tensors())
            for parameter in filter(None, map(self.of, tensors)):
                parameter.in_optimizer = True

    def look_for_changes(self, readings: Readings, step: int | None = None) -> None:
        """Compare the checksums that are due at `step`, or all. They show `.data` writes too."""
        unchanged = [one for one in self.by_id.values() if not one.has_changed]
        tensors = {one: one.get() for one in unchanged if step is None or one.is_due(step)}
        due = {one: x for one, x in tensors.items() if x is not None and x.requires_grad}
        counts, sums = {one: (one.steps, one.updates) for one in due}, readings.checksums(due)

        def compare() -> None:
            for one, checksum in sums.items():
                if one.checksum is None:
                    one.checksum = checksum
                elif one.checksum == checksum:
                    one.unchanged_steps, one.unchanged_updates = counts[one]
                else:
                    one.has_changed = True

        readings.when_read(compare)


def _reference(tensor: torch.Tensor, holder: nn.Module | None) -> Callable[[], torch.Tensor | None]:
    """Finds a parameter through its module, which may replace it, as when weights are offloaded.

    A weak reference to the parameter itself would make `Module.to` fail on some models.
    """
    table = internals.own_parameters(holder) if holder is not None else {}
    key = next((key for key, held in table.items() if held is tensor), None)
    if holder is None or key is None:  # FSDP2 may have put its gathered form there.
        return weakref.ref(tensor)
    module, identity = weakref.ref(holder), id(tensor)

    def get() -> torch.Tensor | None:
        table = {} if (alive := module()) is None else internals.own_parameters(alive)
        return held if key in table and id(held := table[key]) == identity else None

    return get
