"""Gradients that are clipped at the wrong time, or used before a `GradScaler` has unscaled them."""

from __future__ import annotations

from collections import Counter

from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.rules.rule import SURE, CodeLine, Rule
from dotgrad.producer.watch.state import Clip, RunState, Step, Update

_ONLY_MEASURES = 1e5  # With such a limit, a script only wants the norm for its log.


class ScaledGradient(Rule):
    name = "scaled-gradient"

    def on_clip(self, clip: Clip) -> None:
        # A script may scale the limit instead of unscaling the gradients.
        if (factor := self._factor_in(clip.norms)) and clip.limit < factor / 100:
            text = (
                f"{clip.function} gets gradients that the GradScaler has multiplied by "
                f"{factor:,g}. The scaler divides them afterwards, so they are really clipped to "
                f"{clip.limit / factor:.1e}, and the model hardly learns. Call "
                "scaler.unscale_(optimizer) before clipping."
            )
            self.report(clip.step, clip.line, clip.norms, text)

    def on_update(self, update: Update) -> None:
        if (factor := self._factor_in(update.norms)) and not update.may_skip:
            text = (
                f"This step() uses gradients that the GradScaler has multiplied by {factor:,g}, "
                "and it does not skip gradients that overflow. Call scaler.step(optimizer), which "
                "calls unscale_ first."
            )
            self.report(update.step, update.line, update.norms, text)

    def _factor_in(self, norms: dict[Parameter, float]) -> float | None:
        """The scaler's factor, if these gradients are still as the backward pass left them."""
        if (step := self.run.last_step) is None or step.scale < 2 or not step.is_finite:
            return None
        ratios = step.changes_to(norms)
        return step.scale if ratios and all(abs(one - 1) < 0.01 for one in ratios) else None


class IdleClip(Rule):
    """A line clips gradients, but never between a backward pass and its update."""

    name = "idle-clip"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        # By line: its last call, and those of its parameters that no backward has reached since.
        self._clips: dict[CodeLine, tuple[Clip, set[Parameter]]] = {}
        self._misses: Counter[CodeLine] = Counter()
        self._useful_lines: set[CodeLine] = set()

    def on_clip(self, clip: Clip) -> None:
        if clip.line not in self._useful_lines and clip.limit < _ONLY_MEASURES:
            self._clips[clip.line] = clip, set(clip.parameters)

    def on_step(self, step: Step) -> None:
        for _, clipped in self._clips.values():
            clipped.difference_update(step.reached)

    def on_update(self, update: Update) -> None:
        for line, (clip, clipped) in [*self._clips.items()]:
            if used := {one for one in clip.parameters if one.steps and one in update.gradients}:
                del self._clips[line]
                self._misses[line] += 1
                if used & clipped:
                    self._useful_lines.add(line)
                elif self._misses[line] == SURE:
                    text = (
                        f"{clip.function} is called before backward() or after step(), so the "
                        "clipping has no effect. Call it after the last backward() and before "
                        "step()."
                    )
                    self.report(clip.step or 1, line, clip.parameters, text)
