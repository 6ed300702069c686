"""What is kept of a backward call and of an optimizer step. It holds no tensor and no live op.

The dicts of numbers come from `Readings`, so they are complete only once the rules get the event.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from dotgrad.producer.measure.non_finite import NanFinder
from dotgrad.producer.measure.readings import are_finite
from dotgrad.producer.watch.judge import StepGraph
from dotgrad.producer.watch.parameters import Parameter


@dataclass(eq=False)
class Step:
    """One backward call.

    Attributes:
        losses: The value of each output that is one number.
        factors: That of the `GradScaler` which scaled them, if one did.
        before: The norm of each `.grad` that was there before the call.
        reached: The parameters that the call brought a gradient.
        after: The norm of their `.grad` after it.
        others: The same for the parameters that have no name yet, by id.
        in_eval: Those of `reached` whose model was in evaluation mode.
        measured: The graph with all its gradients, if this step was measured in full.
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
    is_complete: bool = False

    @cached_property
    def scale(self) -> float:
        return max(self.factors.values(), default=1) or 1

    @cached_property
    def loss(self) -> float | None:
        return sum(self.losses.values()) / self.scale if self.losses else None

    @cached_property
    def is_finite(self) -> bool:
        """Whether every `.grad` is."""
        return are_finite(self.after.values()) and are_finite(self.others.values())

    @cached_property
    def layer_sizes(self) -> dict[str, float]:
        """The RMS of each layer's gradients, without a scaler's factor, in the model's order."""
        squares: dict[str, float] = defaultdict(float)
        counts: dict[str, int] = defaultdict(int)
        for one in self.reached:
            if (norm := self.after.get(one)) is not None:
                squares[one.layer] += norm * norm
                counts[one.layer] += one.elements
        scale = self.scale
        return {layer: (squares[layer] / (n or 1)) ** 0.5 / scale for layer, n in counts.items()}

    @cached_property
    def useful(self) -> set[Parameter]:
        """The parameters that got a gradient to learn from, as far as is known."""
        return (
            {one for one in self.reached if self.after.get(one) != 0} if self.is_finite else set()
        )


class Update(NamedTuple):
    """One call of `optimizer.step()`.

    Attributes:
        step: The number of the last backward call.
        kind: The optimizer's class.
        groups: The known parameters of each group that has any, by the group's index.
        rates: The learning rate of each group.
        gradients: For each parameter with a `.grad`, whether it is the tensor that backward left.
        norms: Those of these gradients. They are read in a few updates only.
        may_skip: A `GradScaler` has left it to the optimizer to skip gradients that are not finite.
        had_state: The optimizer had a state, such as momentum.
    """

    step: int
    line: str | None
    kind: type
    groups: dict[int, list[Parameter]]
    rates: dict[int, float]
    gradients: dict[Parameter, bool]
    norms: dict[Parameter, float]
    may_skip: bool
    had_state: bool


class Clip(NamedTuple):
    """One call that clips gradients. Their `norms` before it are read in a few calls only."""

    step: int
    line: str | None
    function: str
    limit: float
    parameters: list[Parameter]
    norms: dict[Parameter, float]
