"""How far an update moves each layer, relative to its weights.

A copy of the weights would double their memory. So a few values of each tensor are compared before
and after an update, in a few steps.
"""

from __future__ import annotations

from collections import defaultdict
from functools import partial

import torch

from dotgrad.producer import internals
from dotgrad.producer.measure.readings import readable_values
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.state import RunState

_FEWEST_VALUES, _MOST_VALUES, _SHARE = 4, 256, 256
_STEPS_BETWEEN = 33  # At least, but for the first steps. It is odd, for models that take turns.


class UpdateSizes:
    def __init__(self, run: RunState) -> None:
        self._run = run
        self._before: dict[Parameter, torch.Tensor] = {}
        self._counts: dict[Parameter, int] = {}  # Their updates then.
        self._updates = self._next_step = 0

    def before_backward(self) -> None:
        run = self._run
        are_seen = run.parameters.has_optimizer and not run.tracing.is_compiled
        if self._before and (run.updates > self._updates or not are_seen):
            self._compare(run.steps - 1)
        if not self._before and run.steps >= self._next_step:
            pause = min(run.steps // 4, max(_STEPS_BETWEEN, run.steps // 128))
            self._next_step, self._updates = run.steps + (pause | 1), run.updates
            self._before = _copied(self._samples())
            self._counts = {one: one.updates for one in self._before}

    def _samples(self) -> dict[Parameter, torch.Tensor]:
        """Views of values that are spread evenly over each trained tensor."""
        samples = {}
        for one, tensor in self._run.parameters.alive():
            values = readable_values(tensor) if tensor.requires_grad else None
            if values is not None and values.numel() and internals.is_dense(values):
                size = values.numel()
                count = min(max(size // _SHARE, _FEWEST_VALUES), _MOST_VALUES, size)
                # An odd stride does not keep to one column of a matrix.
                samples[one] = values.as_strided((count,), (max((size // count - 1) | 1, 1),))
        return samples

    def _compare(self, step: int) -> None:
        before, self._before = self._before, {}
        # With several optimizers, not all have had their turn. A model may also have been moved.
        now = {
            one: sample
            for one, sample in self._samples().items()
            if one in before and not (0 < one.updates == self._counts[one])
            if (sample.shape, sample.device) == (before[one].shape, before[one].device)
        }
        if now:
            old = [before[one] for one in now]
            changes = internals.foreach_sub([*_copied(now).values()], old)
            parts = {(one, False): before[one] for one in now}
            parts |= {(one, True): change for one, change in zip(now, changes, strict=True)}
            self._run.when_read(partial(self._note, step, self._run.readings.norms(parts)))

    def _note(self, step: int, norms: dict[tuple[Parameter, bool], float]) -> None:
        squares: dict[str, list[float]] = defaultdict(lambda: [0, 0])
        for (parameter, is_change), norm in norms.items():
            squares[parameter.layer][is_change] += norm * norm
        for layer, (weights, change) in squares.items():
            if weights:
                self._run.history.updates[layer].add(step, (change / weights) ** 0.5)


def _copied(samples: dict[Parameter, torch.Tensor]) -> dict[Parameter, torch.Tensor]:
    """With one kernel and one block of memory for each device."""
    copies = dict(samples)
    for device in {sample.device for sample in samples.values()}:
        group = {one: sample for one, sample in samples.items() if sample.device == device}
        parts = torch.split(torch.cat([*group.values()]), [*map(len, group.values())])
        copies.update(zip(group, parts, strict=True))
    return copies
