"""Times each op of a forward and a backward pass, without waiting for the device in between."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import torch

from dotgrad.base.errors import DotgradError
from dotgrad.model import ops
from dotgrad.model.graph import Graph
from dotgrad.model.node import Time
from dotgrad.producer.capture.nodes import LiveNode


class Interval:
    """From its making until `end`. CUDA runs ahead of Python, so there it takes events."""

    def __init__(self) -> None:
        self._events = [_recorded_event()] if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
        self._seconds = -perf_counter()

    def end(self) -> None:
        self._seconds += perf_counter()
        if self._events:
            self._events.append(_recorded_event())

    def seconds(self) -> float:
        return (
            self._events[0].elapsed_time(self._events[1]) / 1e3 if self._events else self._seconds
        )


def _recorded_event() -> Any:
    event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    event.record()
    return event


class _Call(NamedTuple):
    """A torch call, with the sequence numbers of the nodes that it made or that it is part of."""

    numbers: range
    interval: Interval


class Timer:
    """
    Attributes:
        latest: The time of the torch call that has just returned.
        without_gradient: That of each `forward` node, by its index.
    """

    def __init__(self, next_number: Callable[[], int]) -> None:
        self._next_number = next_number
        self._calls: list[_Call] = []
        self._backward: dict[int, Interval] = {}
        self.latest: Interval | None = None
        self.without_gradient: dict[int, Interval] = {}

    def call(self, function: Callable[[], Any], inside: int | None) -> Any:
        """Run a torch call. `inside` is the number of the custom Function that makes it, if any."""
        first, count = self._next_number(), len(self._calls)
        interval = Interval()
        result = function()
        interval.end()
        self.latest = interval
        if len(self._calls) == count:  # Otherwise the calls inside it have been timed.
            numbers = (
                range(first, self._next_number()) if inside is None else range(inside, inside + 1)
            )
            self._calls.append(_Call(numbers, interval))
        return result

    @contextmanager
    def hooked(self, indexes: Mapping[LiveNode, int]) -> Iterator[None]:
        """Time the backward of these ops. Pre-hooks of before and hooks of after are left out."""
        running: dict[int, Interval] = {}

        def start(index: int, _: object) -> None:
            running[index] = Interval()

        def end(index: int, *_: object) -> None:
            running[index].end()
            self._backward[index] = running.pop(index)

        with ExitStack() as hooks:
            for live, index in indexes.items():
                hooks.callback(live.register_prehook(partial(start, index)).remove)
                hooks.callback(live.register_hook(partial(end, index)).remove)
            yield

    def add_times(self, graph: Graph, indexes: Mapping[LiveNode, int]) -> None:
        """A call that made several nodes, as `linear` does, gives its time to the telling one."""
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
        nodes, by_number = graph.nodes, {live._sequence_nr(): at for live, at in indexes.items()}
        forward = dict.fromkeys(indexes.values(), 0.0)
        for numbers, interval in self._calls:
            if made := [by_number[number] for number in numbers if number in by_number]:
                forward[min(made, key=lambda at: ops.rank(nodes[at].op or ""))] += (
                    interval.seconds()
                )
        forward |= {index: each.seconds() for index, each in self.without_gradient.items()}
        for index, seconds in forward.items():
            backward = self._backward[index].seconds() if index in self._backward else 0.0
            nodes[index] = nodes[index]._replace(time=Time(round(seconds, 9), round(backward, 9)))


def require_timeable(tensors: Mapping[int, torch.Tensor]) -> None:
    for tensor in tensors.values():
        if tensor.device.type not in ("cpu", "cuda"):
            raise DotgradError(f"ops on {tensor.device.type} cannot be timed; use cpu or cuda")
