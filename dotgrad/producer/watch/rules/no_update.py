"""Parameters that get gradients, but that no optimizer step updates."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

import torch

from dotgrad.producer.watch.judge import RunFinding, StepGraph
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.rules.rule import SURE, CodeLine, Rule, named
from dotgrad.producer.watch.state import RunState, Step, Update

_LONG_ACCUMULATION = 2000  # Steps.
_SCALER_SEARCH = 32  # Skips in a row that a loss scaler may need to find its factor.
_LONG_SKIPPING = 12  # The same once training has begun, with no `GradScaler`.
_LONG_PAUSE = 16  # Steps. It must also be four times as long as any pause that has ended.

_NEVER_CHANGE = "Gradients reach {}, but these parameters are in no optimizer and never change. "
_NOT_OPTIMIZED = {
    "left out": _NEVER_CHANGE + "Pass them to the optimizer, and create it after the model has its "
    "final layers and device. If they should not learn, freeze them with requires_grad_(False).",
    "intended": _NEVER_CHANGE + "That seems intended. requires_grad_(False) would save time.",
    "unregistered": _NEVER_CHANGE + "The model does not register them, so parameters() leaves them "
    "out. Use nn.ModuleList or nn.ModuleDict for layers, and nn.Parameter for tensors.",
    "converted": "{} is not a parameter, but a tensor computed from one, for example by .to() or a "
    "product. The parameter itself is in no optimizer and never changes. Convert first and wrap "
    "last: nn.Parameter(tensor.to(device)).",
}


class NotOptimized(Rule):
    """Parameters that get gradients, but are in no optimizer and never change."""

    name = "not-optimized"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._with_gradient: set[Parameter] = set()
        self._trained: set[Parameter] = set()

    def on_step(self, step: Step) -> None:
        self._with_gradient |= step.useful
        self._trained |= step.trained

    def review(self, *, is_over: bool) -> Iterator[RunFinding]:
        run, groups = self.run, defaultdict(list)
        for one in filter(self._with_gradient.__contains__, run.parameters.all):
            # Half-precision weights rightly stay the same while their float32 copies learn.
            has_master = run.has_master_weights and one.dtype != torch.float32
            is_sure = one.unchanged_steps >= (1 if run.updates and one.is_nn_parameter else SURE)
            if is_sure and not (one.in_optimizer or one.has_changed or has_master):
                is_input = run.updates and not one.is_nn_parameter
                is_intended = is_input or one not in self._trained
                groups[one.kept_as or ("intended" if is_intended else "left out")].append(one)
        for kind, group in groups.items():
            text = _NOT_OPTIMIZED[kind].format(named(group))
            found = self.finding(run.steps, run.last_line, group, text, kind)
            yield found.edited(severity="info") if kind == "intended" else found


class NotStepped(Rule):
    """Parameters that get gradients, but whose optimizer never takes a step."""

    name = "not-updated"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._stepped: set[Parameter] = set()
        self._unused: set[Parameter] = set()  # Those with a gradient that no update has used.
        self._discarded: Counter[Parameter] = Counter()

    def on_step(self, step: Step) -> None:
        cleared = {one for one in self._unused if not step.before.get(one)}
        self._discarded.update(cleared)
        self._unused = (self._unused - cleared) | (step.useful - self._stepped)

    def on_update(self, update: Update) -> None:
        self._stepped.update(*update.groups.values())
        self._unused -= self._stepped

    def review(self, *, is_over: bool) -> Iterator[RunFinding]:
        least = SURE if is_over else _LONG_ACCUMULATION
        if waiting := [
            one
            for one in self.run.parameters.all
            if one.in_optimizer and not (one in self._stepped or one.has_changed)
            if (one.unchanged_steps and self._discarded[one] >= SURE)
            or (one in self._unused and one.unchanged_steps >= least)
        ]:
            text = (
                f"Gradients reach {named(waiting)}, but their optimizer has never taken a step, so "
                "they do not change. Call optimizer.step() after backward()."
            )
            yield self.finding(self.run.steps, self.run.last_line, waiting, text)


class Skipped(Rule):
    """The script, or its loss scaler, skips every update, since the gradients are not finite."""

    name = "not-updated"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        # By line: the first and the last of the skipped steps in a row, and their count.
        self._streaks: dict[CodeLine, tuple[Step, Step, int]] = {}
        self._finite_lines: set[CodeLine] = set()

    def on_step(self, step: Step) -> None:
        if step.is_finite:
            self._finite_lines.add(step.line)
            self._streaks.pop(step.line, None)
        elif step.starts_from_zero:
            first, _, count = self._streaks.get(step.line, (step, step, 0))
            self._streaks[step.line] = first, step, count + 1

    def on_update(self, update: Update) -> None:
        """A script may repair the gradients and go on. A fused optimizer skips inside `step()`."""
        for line, (first, _, _) in [*self._streaks.items()]:
            if not update.may_skip and not update.gradients.keys().isdisjoint(first.reached):
                del self._streaks[line]

    def review(self, *, is_over: bool) -> Iterator[RunFinding]:
        for line, (first, last, count) in () if self.run.has_nan_weights else self._streaks.items():
            if line in self._finite_lines:
                least = _LONG_SKIPPING if last.scale == 1 else _SCALER_SEARCH
            else:
                least = SURE if is_over else _SCALER_SEARCH
            if count >= least and not 1 < last.scale < first.scale:
                text = f"The last {count:,} updates were all skipped, since the gradients are " + (
                    "not finite, so the model does not learn. The GradScaler's factor stays at "
                    f"{last.scale:,g} instead of going down. Create one GradScaler before the "
                    "loop, and call its update() after each step()."
                    if last.scale > 1
                    else "not finite, so the model no longer learns. Fix the NaN or infinity; the "
                    "non-finite finding says where it starts."
                )
                yield self.finding(first.number, line, first.reached, text)


class Stopped(Rule):
    """Updates stop for good: the optimizer no longer steps, or a layer is cut off."""

    name = "not-updated"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        # By parameter: the backward line before its last update, and the steps since then.
        self._lines: dict[Parameter, CodeLine] = {}
        self._waits: dict[Parameter, int] = {}
        self._last_reached: dict[Parameter, int] = {}
        self._longest_pause: Counter[Parameter] = Counter()

    def on_step(self, step: Step) -> None:
        for one in step.reached:
            if one in step.trained and self._lines.get(one) == step.line:
                self._waits[one] = self._waits.get(one, 0) + 1
            if (pause := step.number - self._last_reached.get(one, step.number)) > 1:
                self._longest_pause[one] = max(self._longest_pause[one], pause)
            self._last_reached[one] = step.number
        # Only a traced step tells a cut from a layer that is no longer called.
        for one, last in self._last_reached.items() if step.number % 4 == 0 else ():
            if 0 <= step.number - last - _LONG_PAUSE // 2 < 4 and self._was_steady(one):
                self.run.tracing.measure_again(self.run.steps)

    def on_update(self, update: Update) -> None:
        self._lines |= dict.fromkeys(update.gradients, self.run.last_line)
        for one in update.gradients:
            if (wait := self._waits.pop(one, 0)) > 1:
                self._longest_pause[one] = max(self._longest_pause[one], wait)

    def review(self, *, is_over: bool) -> Iterator[RunFinding]:
        if self.run.last_step is None or self.run.has_nan_weights:
            return
        now, waits = self.run.last_step.number, self._waits
        if waiting := [one for one in waits if one.updates > 1 and self._is_long(one, waits[one])]:
            count = waits[waiting[0]]
            text = (
                f"Gradients still reach {named(waiting)}, but their optimizer has taken no step in "
                f"the last {count:,} backward calls. Check the condition around your call of "
                "step()."
            )
            yield self.finding(now - count + 1, self._lines[waiting[0]], waiting, text)
        for step in self.run.judge.graphs[-1:]:
            if cuts := self._cuts(step, now):
                first, line = next(iter(cuts.items()))
                last, cut = self._last_reached[first], step.graph.facts.cuts.get(line, line)
                text = (
                    f"No gradient has reached {named(cuts)} in the last {now - last:,} steps, "
                    f"although they were trained before and are still used. {cut} stops the "
                    "gradient. Remove that call, or freeze them with requires_grad_(False)."
                )
                yield self.finding(last + 1, line, cuts, text, "cut")

    def _cuts(self, step: StepGraph, now: int) -> dict[Parameter, str]:
        """Find the line that cuts off each parameter that has long had no gradient."""
        idle = {
            one.name: one
            for one, last in self._last_reached.items()
            if one.updates and last < step.number and self._is_long(one, now - last)
        }
        return {
            idle[name]: node.source
            for index, node in enumerate(step.graph.nodes)
            if node.status == "detached" and node.source and (name := step.name_of(index)) in idle
        }

    def _is_long(self, parameter: Parameter, steps: int) -> bool:
        return steps >= max(_LONG_PAUSE, 4 * self._longest_pause[parameter])

    def _was_steady(self, parameter: Parameter) -> bool:
        """Whether it was trained in nearly every step, and has not been frozen since."""
        is_trainable = (tensor := parameter.get()) is not None and tensor.requires_grad
        return is_trainable and parameter.updates > 1 and self._longest_pause[parameter] < 4
