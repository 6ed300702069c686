"""Notes the arguments of an outermost call as it is made, and later gives it its `Form`.

`F.normalize(x)` is one such call. What torch does inside it differs between versions.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch

from dotgrad.producer.capture import calls
from dotgrad.producer.capture.arguments import Frozen, Given, frozen
from dotgrad.producer.capture.canonical import Form, form_of, function_form
from dotgrad.producer.capture.records import OuterCall
from dotgrad.producer.internals import base_of


def form_of_call(call: OuterCall) -> Form:
    if isinstance(call.func, Form):
        return call.func
    if isinstance(call.func, type):
        return _function_form(call.func, call.given[0])
    return form_of(call.func, *call.given, tuple([one.meta for one in call.operands]), call.results)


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
