"""The state of a run, and the records of its backward calls, optimizer steps and clippings.

No record holds a tensor or an autograd node, so the rules can be given it some steps later.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import torch

from dotgrad.producer.frames import SourceLines
from dotgrad.producer.measure.non_finite import NanFinder
from dotgrad.producer.measure.readings import Readings, are_finite
from dotgrad.producer.watch.judge import RunJudge, StepGraph
from dotgrad.producer.watch.parameters import Parameter, Parameters
from dotgrad.producer.watch.tracing import Tracing


@dataclass(eq=False)
class Step:
    """The record of one backward call.

    The dicts of numbers come from `Readings`, so they are complete only once the rules get it.

    Attributes:
        losses: The value of each output that is one number.
        factors: The factor of the `GradScaler` that scaled the losses, if one did.
        before: The size of each `.grad` that was there before the call.
        reached: The parameters that got a gradient in this call.
        after: The norm of their `.grad` after it.
        others: The size of `.grad` for the parameters that have no name yet, by id.
        in_eval: The parameters in `reached` whose model was in evaluation mode.
        measured: The graph with all its gradients, if this step was measured in full.
        first_loss: The size of the first finite loss of this line; `previous_loss` is the latest.
        is_complete: The backward pass has ended without an error.
    """

    number: int
    line: str | None
    finder: NanFinder
    losses: dict[int, float]
    factors: dict[int, float]
    before: dict[Parameter, float]
    reached: list[Parameter] = field(default_factory=list)
    after: dict[Parameter, float] = field(default_factory=dict)
    others: dict[int, float] = field(default_factory=dict)
    in_eval: set[Parameter] = field(default_factory=set)
    measured: StepGraph | None = None
    first_loss: float = 0
    previous_loss: float = 0
    is_complete: bool = False

    @property
    def scale(self) -> float:
        return max(self.factors.values(), default=1) or 1

    @property
    def loss(self) -> float | None:
        return sum(self.losses.values()) / self.scale if self.losses else None

    @cached_property
    def is_finite(self) -> bool:
        """Whether every `.grad` is finite."""
        return are_finite(self.after.values()) and are_finite(self.others.values())

    @property
    def is_scaler_overflow(self) -> bool:
        """A `GradScaler` overflows on purpose, to find its factor."""
        return self.scale > 1 and self.finder.is_overflow

    @property
    def starts_from_zero(self) -> bool:
        """Whether the gradients were cleared before the call, so that it adds to none."""
        return not (self.before and any(map(self.before.get, self.reached)))

    def changes_to(self, norms: dict[Parameter, float]) -> list[float]:
        """Return each of these norms divided by the same gradient's norm after this call."""
        return [norm / self.after[one] for one, norm in norms.items() if self.after.get(one)]

    @cached_property
    def layer_sizes(self) -> dict[str, float]:
        """The RMS of each layer's gradients, without a scaler's factor, in the model's order."""
        squares: dict[str, float] = defaultdict(float)
        counts: dict[str, int] = defaultdict(int)
        for one in filter(self.after.__contains__, self.reached):
            squares[one.layer] += self.after[one] * self.after[one]
            counts[one.layer] += one.elements
        scale = self.scale
        return {layer: (squares[layer] / (n or 1)) ** 0.5 / scale for layer, n in counts.items()}

    @cached_property
    def useful(self) -> set[Parameter]:
        """The parameters that got a gradient to learn from, as far as is known."""
        zero = (one for one, norm in self.after.items() if not norm)
        return set(self.reached).difference(zero) if self.is_finite else set()

    @cached_property
    def trained(self) -> set[Parameter]:
        return self.useful - self.in_eval


@dataclass
class RunState:
    """
    Attributes:
        steps: How many backward calls there have been; `updates` counts the optimizer steps.
        update_line: The line of the last optimizer step.
        last_step: The last backward call that the rules were given.
        last_numbers: The sequence numbers of the ops of the last backward call.
        has_master_weights: An optimizer has used gradients of tensors that are in no graph.
        has_nan_weights: NaN has reached the weights. Later faults only follow from that.
    """

    judge: RunJudge
    tracing: Tracing
    readings: Readings = field(default_factory=Readings)
    parameters: Parameters = field(default_factory=Parameters)
    lines: SourceLines = field(default_factory=SourceLines)
    steps: int = 0
    updates: int = 0
    update_line: str | None = None
    last_step: Step | None = None
    last_numbers: set[int] = field(default_factory=set)
    has_master_weights: bool = False
    has_nan_weights: bool = False

    @property
    def last_line(self) -> str | None:
        return self.last_step.line if self.last_step else None


class Update:
    """One call of `optimizer.step()`. `running` is the backward call that it is inside, if any.

    Attributes:
        step: The number of the last backward call.
        groups: The known parameters of each group that has any, by the group's index.
        rates: The learning rate of each group.
        gradients: For each parameter with a `.grad`, whether it is the tensor that backward left.
        norms: The norms of these gradients. They are read in only a few updates.
        may_skip: A `GradScaler` has left it to the optimizer to skip gradients that are not finite.
        had_state: Before the call, the optimizer had a state, such as momentum.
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
                    one.updates, one.update_line = one.updates + 1, self.line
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
