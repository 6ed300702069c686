"""Reading what an optimizer or a call that clips is about to do."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from dotgrad.producer.watch.events import Clip, Step, Update
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.state import RunState


def read_update(
    run: RunState, optimizer: torch.optim.Optimizer, line: str | None, running: Step | None
) -> Update:
    """`running` is the step inside whose backward pass the optimizer is called, if it is."""
    run.updates, run.update_line = run.updates + 1, line
    run.parameters.has_optimizer = True
    groups: dict[int, list[Parameter]] = {}
    gradients: dict[Parameter, torch.Tensor] = {}
    for index, group in enumerate(optimizer.param_groups):
        for tensor in group["params"]:
            parameter, gradient = run.parameters.of(tensor), tensor.grad
            if parameter is None:
                run.has_master_weights |= gradient is not None
                continue
            parameter.is_held = True
            groups.setdefault(index, []).append(parameter)
            if gradient is not None:
                parameter.updates += 1
                gradients[parameter] = gradient
    is_sampled = _is_sampled(max((one.updates for one in gradients), default=0))
    if running is None:
        norms = run.readings.norms(gradients if is_sampled else {})
    else:  # The gradient will be gone when the pass ends. On an accelerator, each costs a kernel.
        wanted = {
            one: gradient for one, gradient in gradients.items() if is_sampled or gradient.is_cpu
        }
        norms = run.readings.norms(wanted, running.after)
    given = dict(enumerate(group.get("lr") for group in optimizer.param_groups))
    rates = run.readings.numbers(
        {at: lr for at, lr in given.items() if isinstance(lr, torch.Tensor)}
    )
    rates |= {at: float(lr) for at, lr in given.items() if isinstance(lr, int | float)}
    if any(isinstance(lr, torch.Tensor) for lr in given.values()) and running is None:
        run.readings.pack()  # A scheduler writes the next rate into the same tensor.
    is_same = {
        one: id(gradient) == run.gradient_ids.get(one) for one, gradient in gradients.items()
    }
    may_skip = getattr(optimizer, "found_inf", None) is not None
    return Update(
        run.steps,
        line,
        type(optimizer),
        groups,
        rates,
        is_same,
        norms,
        may_skip,
        bool(optimizer.state),
    )


def read_clip(
    run: RunState, line: str | None, function: str, tensors: Iterable[torch.Tensor], limit: float
) -> Clip:
    gradients = {one: tensor.grad for tensor in tensors if (one := run.parameters.of(tensor))}
    is_sampled = _is_sampled(max((one.updates for one in gradients), default=0))
    norms = run.readings.norms(gradients if is_sampled else {})
    return Clip(run.steps, line, function, limit, [*gradients], norms)


def _is_sampled(updates: int) -> bool:
    """A rule needs three in a row to be sure."""
    return updates <= 8 or updates % 64 < 3
