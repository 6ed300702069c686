"""The values that a run's report plots."""

from __future__ import annotations

import math
from collections import defaultdict

from dotgrad.model.run import Run, Series
from dotgrad.producer.watch.events import Step, Update

_MOST_LINES = 12


class History:
    """Each attribute is that of `Run`."""

    def __init__(self) -> None:
        self.losses: dict[str, Series] = defaultdict(Series)
        self.gradients: dict[str, Series] = defaultdict(Series)
        self.updates: dict[str, Series] = defaultdict(Series)
        self.rates: dict[str, Series] = defaultdict(Series)

    def fill(self, run: Run) -> None:
        for name, table in vars(self).items():
            setattr(run, name, {key: series.points for key, series in table.items()})

    def add_step(self, step: Step) -> None:
        if step.loss is not None:
            _add(self.losses, step.line or "loss", step.number, step.loss)
        if step.is_finite or not (step.scale > 1 and step.finder.is_overflow):
            for layer, size in step.layer_sizes.items():
                self.gradients[layer].add(step.number, size)

    def add_update(self, update: Update) -> None:
        for index, rate in update.rates.items():
            group = f", group {index}" if len(update.rates) > 1 else ""
            _add(
                self.rates,
                f"{update.kind.__name__}{group} ({update.line})",
                max(update.step, 1),
                rate,
            )

    def has_diverged(self, step: Step) -> bool:
        """Whether the loss had grown a thousandfold before this step."""
        points = self.losses.get(step.line or "loss", Series()).points
        values = [abs(value) for at, value in points if at < step.number and value < math.inf]
        return len(values) > 1 and values[-1] > 1e3 * max(values[0], 1)


def _add(table: dict[str, Series], name: str, step: int, value: float) -> None:
    table[name if name in table or len(table) < _MOST_LINES else "others"].add(step, value)
