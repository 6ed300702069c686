"""What is kept of an optimizer step and of a clipping. Like a `Step`, neither holds a tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import torch

from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.state import RunState, Step


class Update:
    """One call of `optimizer.step()`. `running` is the backward call that it is inside, if any.

    Attributes:
        step: The number of the last backward call.
        groups: The known parameters of each group that has any, by the group's index.
        rates: The learning rate of each group.
        gradients: For each parameter with a `.grad`, whether it is the tensor that backward left.
        norms: Those of these gradients. They are read in a few updates only.
        may_skip: A `GradScaler` has left it to the optimizer to skip gradients that are not finite.
        had_state: The optimizer had a state, such as momentum.
    """

    def __init__(
        self, run: RunState, optimizer: torch.optim.Optimizer, running: Step | None
    ) -> None:
        self.step, self.line, self.kind = run.steps, run.update_line, type(optimizer)
        self.may_skip = getattr(optimizer, "found_inf", None) is not None
        self.had_state = bool(optimizer.state)
        self.groups: dict[int, list[Parameter]] = defaultdict(list)
        gradients = {}
        for index, group in enumerate(optimizer.param_groups):
            for tensor in group["params"]:
                if (one := run.parameters.of(tensor)) is None:
                    run.has_master_weights |= tensor.grad is not None
                    continue
                one.in_optimizer = True
                self.groups[index].append(one)
                if (gradient := tensor.grad) is not None:
                    one.updates += 1
                    gradients[one] = gradient
        self.gradients = {one: id(tensor) == one.gradient_id for one, tensor in gradients.items()}
        if not _are_due(gradients):
            # After a step inside backward they are gone. But on an accelerator each costs a kernel.
            gradients = {one: x for one, x in gradients.items() if x.is_cpu} if running else {}
        self.norms = run.readings.norms(gradients, running.after if running else None)
        rates = dict(enumerate(group.get("lr") for group in optimizer.param_groups))
        tensors = {index: lr for index, lr in rates.items() if isinstance(lr, torch.Tensor)}
        self.rates = run.readings.numbers(tensors)
        self.rates |= {at: float(lr) for at, lr in rates.items() if isinstance(lr, int | float)}
        if tensors and running is None:
            run.readings.pack()  # A scheduler writes the next rate into the same tensor.


class Clip:
    """One call that clips gradients. Their `norms` before it are read in a few calls only."""

    def __init__(
        self, run: RunState, line: str | None, name: str, tensors: list[torch.Tensor], limit: float
    ) -> None:
        self.step, self.line, self.function, self.limit = run.steps, line, name, limit
        gradients = {one: tensor.grad for tensor in tensors if (one := run.parameters.of(tensor))}
        self.parameters = [*gradients]
        self.norms = run.readings.norms(gradients if _are_due(gradients) else {})


def _are_due(parameters: Iterable[Parameter]) -> bool:
    """Whether to read their gradients in this update. A rule needs three in a row to be sure."""
    updates = max([one.updates for one in parameters], default=0)
    return updates <= 8 or updates % 64 < 3
