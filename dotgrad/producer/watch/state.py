"""What the parts of `watch` share from step to step."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from dotgrad.producer.frames import SourceLines
from dotgrad.producer.measure.non_finite import NanFinder
from dotgrad.producer.measure.readings import Readings, are_finite
from dotgrad.producer.watch.judge import RunJudge, StepGraph
from dotgrad.producer.watch.parameters import Parameter, Parameters
from dotgrad.producer.watch.tracing import Tracing


@dataclass(eq=False)
class Step:
    """What is kept of one backward call: no tensor and no live op.

    The dicts of numbers come from `Readings`, so they are complete only once the rules get it.

    Attributes:
        losses: The value of each output that is one number.
        factors: That of the `GradScaler` which scaled them, if one did.
        before: The size of each `.grad` that was there before the call.
        reached: The parameters that the call brought a gradient.
        after: The norm of their `.grad` after it.
        others: The size of `.grad` for the parameters that have no name yet, by id.
        in_eval: Those of `reached` whose model was in evaluation mode.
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
        """By what factor these norms differ from those that the call left."""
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
        has_nan_weights: NaN has reached the weights. All that follows is only a result of that.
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
