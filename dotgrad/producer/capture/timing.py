"""Times each op of a forward and a backward pass, without waiting for the device in between."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from time import perf_counter
from typing import Any

import torch

from dotgrad.base.errors import DotgradError
from dotgrad.model import ops
from dotgrad.model.graph import Graph
from dotgrad.model.node import Time
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.internals import next_number, sequence_number, without_torch_function
from dotgrad.producer.tensors import named_tensors

_ON_HOST = ("cpu", "meta")


class Stopwatch:
    """The time from its creation until `end`. On an accelerator, events measure it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start = self._end = self._now()

    def end(self) -> None:
        self._end = self._now()

    def seconds(self) -> float:
        if isinstance(self._end, float):
            return float(self._end - self._start)
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end)) / 1e3

    def _now(self) -> Any:
        if self._device.type in _ON_HOST:
            return perf_counter()
        if _has_timed_events(self._device):
            return _recorded_event(self._device)
        torch.accelerator.synchronize(self._device)
        return perf_counter()


def _recorded_event(device: torch.device) -> torch.Event:
    event = torch.Event(device, enable_timing=True)
    event.record(torch.accelerator.current_stream(device))
    return event


@cache
def _has_timed_events(device: torch.device) -> bool:
    try:
        start, end = _recorded_event(device), _recorded_event(device)
        end.synchronize()
        start.elapsed_time(end)
    except RuntimeError:
        return False
    return True


def _device_of(values: Any) -> torch.device:
    """Return where an op on these tensors runs. It may take scalars from the CPU as well."""
    with without_torch_function():
        devices = [tensor.device for _, tensor in named_tensors(values)]
    return next((one for one in devices if one.type != "cpu"), torch.device("cpu"))


class Timer:
    """
    Attributes:
        latest: The time of the torch call that has just returned.
        without_gradient: That of each `forward` node, by its index.
    """

    def __init__(self) -> None:
        # Each torch call's time, with the numbers of the nodes that it made or that it is part of.
        self._calls: list[tuple[range, Stopwatch]] = []
        self._backward: dict[int, Stopwatch] = {}
        self.latest: Stopwatch | None = None
        self.without_gradient: dict[int, Stopwatch] = {}

    def call(self, function: partial[Any], inside: int | None) -> Any:
        """Run a torch call. `inside` is the number of the custom Function that makes it, if any."""
        first = next_number()
        interval = self.latest = Stopwatch(_device_of([function.args, function.keywords]))
        result = function()
        interval.end()
        numbers = range(first, next_number()) if inside is None else range(inside, inside + 1)
        self._calls.append((numbers, interval))
        return result

    @contextmanager
    def hooked(self, indexes: Mapping[LiveNode, int]) -> Iterator[None]:
        """Time the backward of these ops, without earlier pre-hooks and later hooks."""
        running: dict[int, Stopwatch] = {}

        def start(index: int, gradients: object) -> None:
            running[index] = Stopwatch(_device_of(gradients))

        def end(index: int, *_: object) -> None:
            running[index].end()
            self._backward[index] = running.pop(index)

        with ExitStack() as hooks:
            for live, index in indexes.items():
                hooks.callback(live.register_prehook(partial(start, index)).remove)
                hooks.callback(live.register_hook(partial(end, index)).remove)
            yield

    def add_times(self, graph: Graph, indexes: Mapping[LiveNode, int]) -> None:
        """Store the times. If a call made several nodes, as `linear` does, the main one has it."""
        nodes, by_number = graph.nodes, {sequence_number(live): at for live, at in indexes.items()}
        forward = dict.fromkeys(indexes.values(), 0.0)
        for numbers, interval in self._calls:
            if made := [by_number[number] for number in numbers if number in by_number]:
                main = min(made, key=lambda at: ops.rank(nodes[at].op or ""))
                forward[main] += interval.seconds()
        forward |= {index: each.seconds() for index, each in self.without_gradient.items()}
        for index, seconds in forward.items():
            backward = self._backward[index].seconds() if index in self._backward else 0.0
            nodes[index] = nodes[index]._replace(time=Time(round(seconds, 9), round(backward, 9)))


def require_timeable(tensors: Mapping[int, torch.Tensor]) -> None:
    if any(tensor.is_meta for tensor in tensors.values()):
        raise DotgradError("ops on meta cannot be timed; use --device cpu or an accelerator")
