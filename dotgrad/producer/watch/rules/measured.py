"""The rules of `check`, applied to the steps that were measured in full.

One step often proves little: a GAN's generator is detached in one step, and trained in the next.
"""

from __future__ import annotations

from collections.abc import Iterator

from dotgrad.producer.watch.judge import RunFinding, StepGraph
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.rules.rule import CodeLine, Rule
from dotgrad.producer.watch.state import RunState, Step

_ON_THE_LOSS = ("double-softmax", "loss-input", "target-leak", "label-shift", "padding-in-loss")
_PROVED_BY_ONE_STEP = (*_ON_THE_LOSS, "broadcast", "constant-term", "batch-mixing")
_DEAD_STEPS = 8
# The run is measured again if a layer's gradient has changed by this factor for this many steps.
_DRIFT, _LASTING = 1e3, 6
_SOLVED = 1e-3  # Once the loss has fallen to this share, gradients are rightly tiny.


class OneStep(Rule):
    def on_step(self, step: Step) -> None:
        if step.measured is not None:
            for rule in _PROVED_BY_ONE_STEP:
                self.run.judge.add(*step.measured.check(rule))


class NoGradient(Rule):
    """`frozen`, `detached` and `unused`, for parameters that got a gradient in no step."""

    def review(self, *, is_over: bool) -> Iterator[RunFinding]:
        judge, parameters = self.run.judge, self.run.parameters.all
        reached = {one.name for one in parameters if one.steps}
        for step in judge.graphs[:1]:
            yield from step.check("frozen", {*step.names.values()} - reached)
        if judge.has_found("error") and not is_over:  # Their turn may not have come yet.
            return
        # A teacher is not meant to learn. Under FSDP, a rank's share of a parameter may be empty.
        meant = [one for one in parameters if one.in_optimizer] or parameters
        left = {one.name for one in meant if one.elements and not (one.steps or one.has_changed)}
        for rule in ("detached", "unused"):
            for step in judge.graphs:
                for found in step.check(rule, left) if left else ():
                    left.difference_update(map(step.name_of, found.finding.nodes))
                    yield found


class DeadGradients(Rule):
    """`zero`, for gradients that stay zero, and are not just zero in some batch."""

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._zero_steps: dict[Parameter, tuple[int, int]] = {}  # The first one, and their count.

    def on_step(self, step: Step) -> None:
        for one in [one for one in self._zero_steps if step.after.get(one)]:
            del self._zero_steps[one]
        for one in [one for one, norm in step.after.items() if not norm]:
            first, count = self._zero_steps.get(one, (step.number, 0))
            self._zero_steps[one] = first, count + 1
            # Only a traced step can tell why. A loss of 0, as a hinge loss reaches, is no fault.
            if count + 1 == _DEAD_STEPS and step.loss and first > 1:
                self.run.tracing.measure_again(self.run.steps)

    def review(self, *, is_over: bool) -> Iterator[RunFinding]:
        dead = {
            one.name: first
            for one, (first, count) in self._zero_steps.items()
            if count >= min(_DEAD_STEPS, one.steps if one.is_nn_parameter else self.run.steps)
        }
        for step in reversed(self.run.judge.graphs):
            names = {x for x in step.names.values() if x in dead and dead[x] <= step.number}
            for found in step.check("zero", names) if names else ():
                yield found.edited(step=min(dead[name] for name in names))


class Drift(Rule):
    """`vanishing` and `exploding`, if two measured steps in a row show them.

    Late in a run, the sizes of the layers' gradients say when to measure again.
    """

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._first_norms: dict[Parameter, float] = {}
        self._measured_sizes: dict[str, float] = {}
        self._drifting: list[int] = []  # The steps in a row at which some layer has drifted.
        self._unconfirmed: dict[CodeLine, dict[object, RunFinding]] = {}

    def on_step(self, step: Step) -> None:
        if not step.is_finite:
            return
        is_solved = abs(step.loss or 0) < _SOLVED * step.first_loss
        sizes, known = step.layer_sizes.items(), self._measured_sizes
        changes = (size / known.get(layer, size) for layer, size in sizes if size)
        if step.measured is not None:
            self._first_norms = step.after | self._first_norms
            self._judge(step.measured, ["exploding"] if is_solved else ["exploding", "vanishing"])
            known.update((layer, size) for layer, size in sizes if size)
        elif is_solved or all(1 / _DRIFT < change < _DRIFT for change in changes):
            self._drifting.clear()
        else:
            self._drifting = [*self._drifting[: _LASTING - 1], step.number]
            if len(self._drifting) == _LASTING:
                self.run.tracing.measure_again(self.run.steps)

    def at_end(self, *, is_over: bool) -> None:
        if self.run.steps <= len(self._unconfirmed):  # No line had a second step.
            for findings in self._unconfirmed.values():
                self.run.judge.add(*findings.values())

    def _judge(self, step: StepGraph, rules: list[str]) -> None:
        # Before a zero-initialised layer, gradients start tiny on purpose.
        excused = {one.name for one, norm in self._first_norms.items() if norm == 0}
        earlier, now = self._unconfirmed.get(step.line, {}), {}
        for rule in rules:
            for found in step.check(rule, {*step.names.values()} - excused):
                if self._drifting and step.graph.nodes[found.finding.nodes[0]].elements == 1:
                    continue  # A schedule has taken the weight of one term of the loss to nothing.
                cause: object = rule, found.finding.severity, step.line
                first = self._drifting[0] if self._drifting else step.number
                now[cause] = found.edited(step=first)._replace(cause=cause)
                if cause in earlier:
                    self.run.judge.add(earlier[cause])
        self._unconfirmed[step.line] = now
        if "vanishing" in rules and (cause := ("vanishing", "warning", step.line)) not in now:
            self.run.judge.withdraw(cause)  # Training has cured it.
