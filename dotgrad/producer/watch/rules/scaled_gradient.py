"""`scaled-gradient`: gradients are clipped or used with a `GradScaler`'s factor still in them."""

from __future__ import annotations

import math

from dotgrad.producer.watch.events import Clip, Step, Update
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.rules.rule import Message, Rule
from dotgrad.producer.watch.state import RunState

_CLIPPED = Message(
    "scaled-gradient",
    "warning",
    "{function} gets gradients that the GradScaler has multiplied by {factor:,g}. The scaler "
    "divides them afterwards, so they are really clipped to {limit:.1e}, and the model hardly "
    "learns. Call scaler.unscale_(optimizer) before clipping.",
)
_USED = Message(
    "scaled-gradient",
    "warning",
    "This step() uses gradients that the GradScaler has multiplied by {factor:,g}, and it does not "
    "skip gradients that overflow. Call scaler.step(optimizer), which calls unscale_ first.",
)


class ScaledGradient(Rule):
    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._step: Step | None = None

    def on_step(self, step: Step) -> None:
        self._step = step

    def on_clip(self, clip: Clip) -> None:
        # A script may scale the limit in place of unscaling the gradients.
        if (factor := self._factor_in(clip.norms)) and clip.limit < factor / 100:
            details = {"function": clip.function, "factor": factor, "limit": clip.limit / factor}
            self.run.judge.add(_CLIPPED.at(clip.step, clip.line, clip.norms, **details))

    def on_update(self, update: Update) -> None:
        if (factor := self._factor_in(update.norms)) and not update.may_skip:
            self.run.judge.add(_USED.at(update.step, update.line, update.norms, factor=factor))

    def _factor_in(self, norms: dict[Parameter, float]) -> float | None:
        """The scaler's factor, if these gradients are still as the backward pass left them."""
        if (step := self._step) is None or step.scale < 2 or not step.is_finite:
            return None
        pairs = [(norm, step.after[one]) for one, norm in norms.items() if step.after.get(one)]
        return (
            step.scale
            if pairs and all(math.isclose(*pair, rel_tol=0.01) for pair in pairs)
            else None
        )
