"""The loss and each layer's gradient size, step by step."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable

from dotgrad.model.names import lineage
from dotgrad.model.run import Point, Series

_MOST_LOSSES = 8
_MOST_LAYERS = 48
_OTHERS = "others"


class History:
    def __init__(self) -> None:
        self._losses: dict[str, Series] = defaultdict(Series)
        self._gradients: dict[str, Series] = {}
        self._layers: dict[str, str] = {}

    @property
    def losses(self) -> dict[str, list[Point]]:
        return {line: series.points for line, series in self._losses.items()}

    @property
    def gradients(self) -> dict[str, list[Point]]:
        return {name: points for name, each in self._gradients.items() if (points := each.points)}

    def add_parameters(self, names: Iterable[str]) -> None:
        """A layer is a parameter's module, or in a large model the block that holds it."""
        paths = {name: lineage(name)[:-1] or [name] for name in names if name not in self._layers}
        for depth in range(max(map(len, paths.values()), default=0), 0, -1):
            layers = {name: path[:depth][-1] for name, path in paths.items()}
            if len(set(layers.values())) <= _MOST_LAYERS:
                break
        for name in paths:
            has_room = layers[name] in self._gradients or len(self._gradients) < 2 * _MOST_LAYERS
            self._layers[name] = layers[name] if has_room else _OTHERS
            self._gradients.setdefault(self._layers[name], Series())

    def add_loss(self, step: int, line: str, loss: float) -> None:
        has_room = line in self._losses or len(self._losses) < _MOST_LOSSES
        self._losses[line if has_room else _OTHERS].add(step, _short(loss))

    def add_gradients(self, step: int, sizes: Iterable[tuple[str, int, float]]) -> None:
        """`sizes` has the name, the element count and the gradient's RMS of some parameters."""
        squares: dict[str, float] = defaultdict(float)
        counts: dict[str, int] = defaultdict(int)
        for name, elements, rms in sizes:
            squares[self._layers[name]] += rms * rms * elements
            counts[self._layers[name]] += elements
        for layer, count in counts.items():
            self._gradients[layer].add(step, _short(math.sqrt(squares[layer] / (count or 1))))

    def has_diverged(self, line: str) -> bool:
        """Whether the loss had grown a thousandfold before it ceased to be finite."""
        points = self._losses[line].points if line in self._losses else []
        values = [abs(value) for _, value in points if value < math.inf]
        return len(values) > 1 and values[-1] > 1e3 * max(values[0], 1)


def _short(value: float) -> float:
    return float(f"{value:.4g}")
