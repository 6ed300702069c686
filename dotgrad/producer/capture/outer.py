"""An outermost torch call, noted with its arguments as it was made.

`F.normalize(x)` is one such call. What torch does inside it differs between versions.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from dotgrad.producer.capture import calls
from dotgrad.producer.capture.arguments import Frozen, frozen
from dotgrad.producer.capture.canonical import Form, form_of, function_form
from dotgrad.producer.internals import base_of
from dotgrad.producer.tensors import TensorMeta

if TYPE_CHECKING:
    from dotgrad.producer.capture.flow import Site
    from dotgrad.producer.capture.values import Value

Given = tuple[tuple[Frozen, ...], tuple[tuple[str, Frozen], ...]]


@dataclass(eq=False, slots=True)
class OuterCall:
    """
    Attributes:
        func: The torch function, or the class of a custom Function, or a finished `Form`.
        given: The frozen arguments and keywords. They refer to `operands` by index.
        mode: `no_grad` or `inference_mode`, if gradients were off.
    """

    func: Any
    given: Given
    operands: list[Value]
    site: Site
    mode: str | None = None
    results: tuple[TensorMeta, ...] = ()
    is_random: bool = False

    def form(self) -> Form:
        if isinstance(self.func, Form):
            return self.func
        if isinstance(self.func, type):
            return _function_form(self.func, self.given[0])
        taken = tuple([value.meta for value in self.operands])
        return form_of(self.func, *self.given, taken, self.results)


def unnamed_form(op: str, count: int) -> Form:
    """For a call of which only the tensors are known."""
    return Form(op, (), (), tuple((f"input[{at}]", at, at) for at in range(count)))


def frozen_call(
    spelling: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Given, list[torch.Tensor]]:
    """The arguments, and the tensors among them whose values play a part."""
    tensors: list[torch.Tensor] = []
    if spelling in ("__getitem__", "__setitem__") and not isinstance(args[1], tuple):
        args = (args[0], (args[1],), *args[2:])
    elif spelling in calls.ONLY_FROM_FIRST:
        args, kwargs = args[:1], {}
    elif calls.ignores_first(spelling) and args and isinstance(args[0], torch.Tensor):
        # Which part of a tensor is overwritten shows only in how the view was made.
        is_part = spelling.endswith("_") and base_of(args[0]) is not args[0]
        args = args if is_part else (0, *args[1:])
    positional = frozen(args, tensors)
    named = [(key, frozen(one, tensors)) for key, one in kwargs.items() if key != "out"]
    return (positional, tuple(named)), tensors


def applied_function(forward: FrameType) -> tuple[type, Sequence[Any]] | None:
    """The class and the arguments of the custom Function whose `forward` runs in this frame."""
    frame = forward.f_back
    while frame is not None and frame.f_code.co_name != "apply":  # A decorator may stand between.
        frame = frame.f_back
    variables = frame.f_locals if frame else {}
    function = variables.get("cls")
    return (function, variables.get("args", ())) if isinstance(function, type) else None


def _function_form(function: Any, args: tuple[Frozen, ...]) -> Form:
    forward: Callable[..., Any] = function.forward
    takes_context = function.setup_context is torch.autograd.Function.setup_context
    if takes_context and inspect.isfunction(forward):
        args = (None, *args)
    return function_form(f"{function.__name__}Backward", forward, args)


@lru_cache(maxsize=4096)
def is_random(op: str) -> bool:
    """Whether the op draws its result, or leaves it to whatever the memory held."""
    namespace, _, name = op.partition("::")
    packet = getattr(getattr(torch.ops, namespace), name, None) if name.isidentifier() else None
    overloads = (getattr(packet, each) for each in (packet.overloads() if packet else ()))
    is_drawn = any(torch.Tag.nondeterministic_seeded in each.tags for each in overloads)
    return is_drawn or "empty" in name or name in ("new", "uniform", "exponential", "random")
