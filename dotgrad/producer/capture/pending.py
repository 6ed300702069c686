"""A torch call that is being made. It holds the real arguments, and lives only that long."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch

from dotgrad.producer.capture.arguments import Given, frozen_items
from dotgrad.producer.capture.functions import TorchFunction
from dotgrad.producer.capture.records import Site
from dotgrad.producer.capture.timing import Timer
from dotgrad.producer.internals import base_of
from dotgrad.producer.tensors import tensors_in, written_by

NOT_RUN, RUNNING = object(), object()
# These take only a shape, a dtype or a device from their other tensors.
_READING_ONLY_FIRST = frozenset(
    {"to", "type_as", "view_as", "reshape_as", "expand_as", "resize_as_"}
)


class PendingCall:
    """
    Attributes:
        tensors: All among its arguments. `written` are those that it may overwrite.
        inputs: Those whose values the result depends on.
        result: `NOT_RUN` at first. It stays `RUNNING` if the call raises.
    """

    def __init__(
        self,
        function: TorchFunction,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        site: Site,
        frame: FrameType,
    ) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.site, self.frame = site, frame
        self.tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        self.written = written_by(function.spelling, args, kwargs)
        self.result: Any = NOT_RUN
        inputs = self.tensors
        if "out" in kwargs:
            inputs = tensors_in([*args, *_without_out(kwargs).values()])
        if function.ignores_first:
            inputs = inputs[1:]
        self.inputs = inputs[:1] if function.spelling in _READING_ONLY_FIRST else inputs

    def run(self, timer: Timer | None = None) -> None:
        func, self.result = self.function.func, RUNNING
        if timer is None:
            self.result = func(*self.args, **self.kwargs)
        else:
            self.result = timer.call(partial(func, *self.args, **self.kwargs), self.site.custom)

    def frozen(self) -> tuple[Given, list[torch.Tensor]]:
        """Return the frozen arguments, and the tensors that they refer to.

        Those are the `inputs`, and any that lie deeper, such as the end of a slice.
        """
        spelling, args, kwargs = self.function.spelling, self.args, self.kwargs
        if spelling in ("__getitem__", "__setitem__") and not isinstance(args[1], tuple):
            args = (args[0], (args[1],), *args[2:])
        elif spelling in _READING_ONLY_FIRST:
            args, kwargs = args[:1], {}
        elif self.function.ignores_first and args and isinstance(args[0], torch.Tensor):
            # Which part of a tensor is overwritten shows only in how the view was made.
            is_part = spelling.endswith("_") and base_of(args[0]) is not args[0]
            args = args if is_part else (0, *args[1:])
        tensors: list[torch.Tensor] = []
        positional = frozen_items(args, tensors)
        named = frozen_items(_without_out(kwargs).items(), tensors) if kwargs else ()
        return (positional, named), tensors


def _without_out(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in kwargs.items() if key != "out"}
