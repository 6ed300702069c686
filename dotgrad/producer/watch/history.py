"""The values that a run's report plots.

The size of an update is estimated from a few values of each tensor, compared before and after it in
a few steps. A copy of the weights would double their memory.
"""

from __future__ import annotations

import math
from collections import defaultdict
from functools import partial

import torch

from dotgrad.model.run import Run, Series
from dotgrad.producer import internals
from dotgrad.producer.measure.readings import readable_values
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.state import RunState, Step, Update

_MOST_LINES = 12  # In the plots of losses and rates.
_FEWEST_VALUES, _MOST_VALUES, _SHARE = 4, 256, 256  # One value in `_SHARE` is sampled.
_STEPS_BETWEEN = 33  # Between samples, early on fewer. Odd, so alternating models both get one.


class History:
    def __init__(self, run: RunState) -> None:
        self._run = run
        # By the attribute of `Run`, and by the name of the line in that plot.
        self._plots: dict[str, dict[str, Series]] = defaultdict(lambda: defaultdict(Series))
        self._losses: dict[str | None, tuple[float, float]] = {}  # The first and latest, by line.
        self._samples: dict[Parameter, torch.Tensor] = {}
        self._counts: dict[Parameter, int] = {}  # Each one's `updates` when it was sampled.
        self._updates = self._next_step = 0

    def fill(self, run: Run) -> None:
        for name, plot in self._plots.items():
            setattr(run, name, {key: series.points for key, series in plot.items()})

    def add_step(self, step: Step) -> None:
        step.first_loss, step.previous_loss = self._losses.get(step.line, (0, 0))
        if (loss := step.loss) is not None:
            self._add("losses", step.line or "loss", step.number, loss)
            if math.isfinite(loss):
                self._losses[step.line] = step.first_loss or abs(loss), abs(loss)
        if step.is_finite or not step.is_scaler_overflow:
            plot = self._plots["gradients"]
            for layer, size in step.layer_sizes.items():
                plot[layer].add(step.number, size)

    def add_update(self, update: Update) -> None:
        for index, rate in update.rates.items():
            group = f", group {index}" if len(update.rates) > 1 else ""
            name = f"{update.kind.__name__}{group} ({update.line})"
            self._add("rates", name, max(update.step, 1), rate)

    def sample_weights(self) -> None:
        """Call this before each backward pass."""
        run = self._run
        are_updates_seen = run.parameters.has_optimizer and not run.tracing.is_compiled
        if self._samples and (run.updates > self._updates or not are_updates_seen):
            self._compare_samples(run.steps - 1)
        if not self._samples and run.steps >= self._next_step:
            pause = min(run.steps // 4, max(_STEPS_BETWEEN, run.steps // 128))
            self._next_step, self._updates = run.steps + (pause | 1), run.updates
            self._samples = _copied(self._views())
            self._counts = {one: one.updates for one in self._samples}

    def _add(self, name: str, line: str, step: int, value: float) -> None:
        plot = self._plots[name]
        plot[line if line in plot or len(plot) < _MOST_LINES else "others"].add(step, value)

    def _views(self) -> dict[Parameter, torch.Tensor]:
        """Views of values that are spread evenly over each trained tensor."""
        views = {}
        for one, tensor in self._run.parameters.alive().items():
            values = readable_values(tensor) if tensor.requires_grad else None
            if values is not None and internals.is_dense(values):
                size = values.numel()
                count = min(max(size // _SHARE, _FEWEST_VALUES), _MOST_VALUES, size)
                # An odd stride does not keep to one column of a matrix.
                views[one] = values.as_strided((count,), ((size // count - 1) | 1,))
        return views

    def _compare_samples(self, step: int) -> None:
        before, self._samples = self._samples, {}
        # With several optimizers, not all have had their turn. A model may also have been moved.
        now = {
            one: view
            for one, view in self._views().items()
            if one in before and not (0 < one.updates == self._counts[one])
            if (view.shape, view.device) == (before[one].shape, before[one].device)
        }
        if now:
            changes = internals.foreach_sub([*_copied(now).values()], [before[one] for one in now])
            parts = {(one, False): before[one] for one in now}
            parts |= {(one, True): change for one, change in zip(now, changes, strict=True)}
            readings = self._run.readings
            readings.when_read(partial(self._add_update_sizes, step, readings.norms(parts)))

    def _add_update_sizes(self, step: int, norms: dict[tuple[Parameter, bool], float]) -> None:
        squares: dict[str, list[float]] = defaultdict(lambda: [0, 0])
        for (parameter, is_change), norm in norms.items():
            squares[parameter.layer][is_change] += norm * norm
        for layer, (weights, change) in squares.items():
            if weights:
                self._plots["updates"][layer].add(step, (change / weights) ** 0.5)


def _copied(views: dict[Parameter, torch.Tensor]) -> dict[Parameter, torch.Tensor]:
    """Copy the views, with one kernel and one block of memory on each device."""
    copies = dict(views)
    for device in {view.device for view in views.values()}:
        group = {one: view for one, view in views.items() if view.device == device}
        parts = torch.split(torch.cat([*group.values()]), [one.numel() for one in group.values()])
        copies.update(zip(group, parts, strict=True))
    return copies
