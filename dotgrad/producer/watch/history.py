"""The loss and each layer's gradient size, step by step."""

from __future__ import annotations

import math
from collections import defaultdict

from dotgrad.model.run import Point, Series
from dotgrad.producer.watch.events import Step

_MOST_LOSSES = 8


class History:
    def __init__(self) -> None:
        self._losses: dict[str, Series] = defaultdict(Series)
        self._gradients: dict[str, Series] = defaultdict(Series)

    @property
    def losses(self) -> dict[str, list[Point]]:
        return {line: series.points for line, series in self._losses.items()}

    @property
    def gradients(self) -> dict[str, list[Point]]:
        return {layer: series.points for layer, series in self._gradients.items()}

    def add_step(self, step: Step) -> None:
        if step.loss is not None:
            line = step.line or "loss"
            has_room = line in self._losses or len(self._losses) < _MOST_LOSSES
            self._losses[line if has_room else "others"].add(step.number, step.loss)
        if step.scale > 1 and not step.is_finite and step.finder.is_overflow:
            return
        squares: dict[str, float] = defaultdict(float)
        counts: dict[str, int] = defaultdict(int)
        for parameter in step.reached:
            if (norm := step.after.get(parameter)) is not None:
                squares[parameter.layer] += norm * norm
                counts[parameter.layer] += parameter.elements
        for layer, count in counts.items():
            rms = math.sqrt(squares[layer] / (count or 1)) / step.scale
            self._gradients[layer].add(step.number, rms)

    def has_diverged(self, step: Step) -> bool:
        """Whether the loss had grown a thousandfold before this step."""
        points = self._losses.get(step.line or "loss", Series()).points
        values = [
            abs(value) for number, value in points if number < step.number and value < math.inf
        ]
        return len(values) > 1 and values[-1] > 1e3 * max(values[0], 1)
