"""The parameters of a run: their names, and whether they have changed."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count

import torch
from torch import nn

from dotgrad.producer import internals
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.interpreter import live_objects
from dotgrad.producer.tensors import local_part

_FIRST_LOOKS = 16  # Steps at each of which a parameter is compared, until it has changed.


@dataclass(eq=False, slots=True)
class Parameter:
    """What several rules need to know. It keeps neither the tensor nor its model alive.

    Attributes:
        get: Gives the tensor, or None once it is gone.
        model: The module around it that the script calls, or else the outermost one.
        elements: Those on this rank.
        stray: How it is kept, if no model registers it.
        is_held: An optimizer has it.
        steps: Those that brought it a gradient; `updates` are the optimizer steps that used one.
        has_changed: Its values were seen to change. Until then, `still_steps` and `still_updates`
            say for how long they were seen not to.
    """

    name: str
    get: Callable[[], torch.Tensor | None]
    model: Callable[[], nn.Module | None]
    elements: int
    dtype: torch.dtype
    is_declared: bool
    stray: str | None
    is_held: bool = False
    steps: int = 0
    updates: int = 0
    has_changed: bool = False
    still_steps: int = 0
    still_updates: int = 0
    layer: str = field(init=False)

    def __post_init__(self) -> None:
        self.layer = self.name.rpartition(".")[0] or self.name


class Parameters:
    """
    Attributes:
        by_id: By the id of the tensor, also of one that is gone.
        has_optimizer: The script has made one.
    """

    def __init__(self) -> None:
        self.all: list[Parameter] = []
        self.by_id: dict[int, Parameter] = {}
        self.has_optimizer = self._may_be_held = False
        self._checksums: dict[Parameter, float] = {}

    def of(self, tensor: torch.Tensor) -> Parameter | None:
        found = self.by_id.get(id(tensor))
        return found if found and found.get() is tensor else None

    def forget_dead(self, leaves: Mapping[int, torch.Tensor]) -> list[int]:
        """The ids that these tensors have taken over from parameters that are gone."""
        reused = [key for key in leaves.keys() & self.by_id if self.by_id[key].get() is None]
        for key in reused:
            del self.by_id[key]
        return reused

    def alive(self) -> Iterator[tuple[Parameter, torch.Tensor]]:
        for parameter in self.by_id.values():
            if (tensor := parameter.get()) is not None and tensor.is_leaf:
                yield parameter, tensor

    def register(self, draft: GraphDraft, strays: Mapping[int, str]) -> dict[str, str]:
        """Follow the draft's parameters from now on. Returns the run's name for each of its own."""
        names, known = draft.names, len(self.all)
        called = (one.calls[0].module for one in (draft.trace.passes if draft.trace else ()))
        models = {id(module): module for module in called if any(True for _ in module.children())}
        for module in names.members:  # A module comes before those inside it.
            outer = models.setdefault(id(module), module)
            for child in module.children():
                models.setdefault(id(child), outer)
        found = {}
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
                    strays.get(id(live)),
                )
                self.all.append(parameter)
            found[node.name or parameter.name] = parameter.name
        self._may_be_held |= len(self.all) > known
        return found

    def find_optimizers(self) -> None:
        """Search the heap for those that have not stepped, if new parameters are in no other."""
        loose = (tensor.requires_grad and not one.is_held for one, tensor in self.alive())
        is_needed = self._may_be_held and any(loose)
        for optimizer in live_objects(torch.optim.Optimizer) if is_needed else ():
            self.has_optimizer = True
            for group in vars(optimizer).get("param_groups", ()):
                for parameter in filter(None, map(self.of, group["params"])):
                    parameter.is_held = True
        self._may_be_held = False

    def to_compare(self, step: int | None) -> dict[Parameter, torch.Tensor]:
        """Those that may change unseen, as by a write through `.data`, and are due at this step.

        A script's models may be gone by its end, so a look at the end alone would not do.
        """

        def is_due(one: Parameter) -> bool:
            if step is None or one not in self._checksums or step & (step - 1) == 0:
                return True
            is_early = one.still_steps < min(one.steps, _FIRST_LOOKS)
            is_by_hand = one.steps > one.still_steps and not one.is_held and step % 8 == 0
            return is_early or is_by_hand or one.still_updates < min(one.updates, 4)

        waiting = ((one, one.get()) for one in self.by_id.values() if not one.has_changed)
        return {
            one: tensor
            for one, tensor in waiting
            if tensor is not None and tensor.requires_grad and is_due(one)
        }

    def compare(
        self, counts: Mapping[Parameter, tuple[int, int]], sums: Mapping[Parameter, float]
    ) -> None:
        """`counts` has the steps and the updates that each had had when it was summed."""
        for parameter, checksum in sums.items():
            if parameter not in self._checksums:
                self._checksums[parameter] = checksum
            elif self._checksums[parameter] == checksum:
                parameter.still_steps, parameter.still_updates = counts[parameter]
            else:
                parameter.has_changed = True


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
        alive = module()
        table = {} if alive is None else internals.own_parameters(alive)
        held = table[key] if key in table else None  # noqa: SIM401 (TorchScript's has no `get`)
        return held if id(held) == identity else None

    return get
