"""`vanishing` and `exploding`, which need two measured steps in a row.

Late in a run, the sizes of the layers' gradients say when to measure again.
"""

from __future__ import annotations

from dotgrad.producer.watch.events import Step
from dotgrad.producer.watch.judge import RunFinding
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.rules.rule import Rule
from dotgrad.producer.watch.state import RunState

_DRIFT = 1e3  # By so much a layer's gradient must have changed since it was last measured,
_LASTING = 6  # and for so many steps.
_SOLVED = 1e-3  # Once the loss has fallen to this share, gradients are rightly tiny.


class Drift(Rule):
    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._first_norms: dict[Parameter, float] = {}
        self._first_losses: dict[str | None, float] = {}
        self._measured_sizes: dict[str, float] = {}
        self._drifting: list[int] = []  # The steps in a row at which some layer has drifted.
        self._unconfirmed: dict[str | None, dict[object, RunFinding]] = {}  # By line.

    def on_step(self, step: Step) -> None:
        if not step.is_finite:
            return
        loss = abs(step.loss or 0)
        is_solved = loss < _SOLVED * self._first_losses.setdefault(step.line, loss)
        sizes, known = step.layer_sizes, self._measured_sizes
        if step.measured is not None:
            self._judge(step, ("exploding",) if is_solved else ("exploding", "vanishing"))
            known.update((layer, size) for layer, size in sizes.items() if size)
        elif is_solved or all(
            1 / _DRIFT < size / known.get(layer, size) < _DRIFT
            for layer, size in sizes.items()
            if size
        ):
            self._drifting.clear()
        else:
            self._drifting = [*self._drifting[: _LASTING - 1], step.number]
            if len(self._drifting) == _LASTING:
                self.run.tracing.measure_again(self.run.steps)

    def at_end(self, *, is_over: bool) -> None:
        """A run of one step has no second."""
        if self.run.steps > len(self._unconfirmed):
            return
        for findings in self._unconfirmed.values():
            for found in findings.values():
                self.run.judge.add(found)

    def _judge(self, step: Step, rules: tuple[str, ...]) -> None:
        assert step.measured is not None
        self._first_norms = step.after | self._first_norms
        # Behind a zero-initialised layer, gradients start tiny on purpose.
        excused = {one.name for one, norm in self._first_norms.items() if norm == 0}
        earlier, self._unconfirmed[step.line] = self._unconfirmed.get(step.line, {}), {}
        for rule in rules:
            for found in self.run.judge.check(rule, step.measured, excused):
                node = step.measured.graph.nodes[found.finding.nodes[0]]
                if self._drifting and node.elements == 1:
                    continue  # A schedule has taken the weight of one term of the loss to nothing.
                key = rule, found.finding.severity, step.line
                first = self._drifting[0] if self._drifting else step.number
                self._unconfirmed[step.line][key] = found.dated(first)._replace(cause=key)
                if key in earlier:
                    self.run.judge.add(earlier[key])
        key = "vanishing", "warning", step.line
        if "vanishing" in rules and key not in self._unconfirmed[step.line]:
            self.run.judge.withdraw(key)  # Training has mended it.
