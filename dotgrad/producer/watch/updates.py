"""Reading what an optimizer is about to do."""

from __future__ import annotations

import torch

from dotgrad.producer.watch.events import Step, Update
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.state import RunState


def read_update(
    run: RunState, optimizer: torch.optim.Optimizer, line: str | None, running: Step | None
) -> Update:
    """`running` is the step inside whose backward pass the optimizer is called, if it is."""
    run.updates += 1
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
    count = max((one.updates for one in gradients), default=0)
    is_sampled = count <= 8 or count % 64 < 3  # A rule needs three in a row to be sure.
    if running is None:
        norms = run.readings.norms(gradients if is_sampled else {})
    else:  # The gradient will be gone when the pass ends. On an accelerator, each costs a kernel.
        wanted = {
            one: gradient for one, gradient in gradients.items() if is_sampled or gradient.is_cpu
        }
        norms = run.readings.norms(wanted, running.after)
    given = {index: optimizer.param_groups[index].get("lr") for index in groups}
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
    return Update(run.steps, line, type(optimizer), groups, rates, is_same, norms, may_skip)
