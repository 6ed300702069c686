"""`vanishing` and `exploding`, which need two measured steps in a row."""

from __future__ import annotations

from dotgrad.model.run_findings import RunFinding
from dotgrad.producer.watch.events import Step
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.rules.rule import Rule
from dotgrad.producer.watch.state import RunState


class Drift(Rule):
    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._first_norms: dict[Parameter, float] = {}
        self._unconfirmed: dict[str | None, dict[object, RunFinding]] = {}  # By line.

    def on_step(self, step: Step) -> None:
        if step.measured is None:
            return
        self._first_norms = step.after | self._first_norms
        # Behind a zero-initialised layer, gradients start tiny on purpose.
        excused = {one.name for one, norm in self._first_norms.items() if norm == 0}
        earlier, self._unconfirmed[step.line] = self._unconfirmed.get(step.line, {}), {}
        for rule in ("exploding", "vanishing"):
            for found in self.run.judge.check(rule, step.measured, excused):
                key = rule, found.finding.severity, step.line
                self._unconfirmed[step.line][key] = found._replace(cause=key)
                if key in earlier:
                    self.run.judge.add(earlier[key])

    def at_end(self, *, is_over: bool) -> None:
        """A run of one step has no second."""
        for findings in () if self.run.judge.has_found("error") else self._unconfirmed.values():
            for found in findings.values():
                self.run.judge.add(found)
