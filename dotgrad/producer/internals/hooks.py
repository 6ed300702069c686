"""Hooks on every module call and every torch call, which the watched code must not notice."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn, overrides
from torch.nn.modules import module as torch_module

from dotgrad.producer.internals import next_number
from dotgrad.producer.internals.compilers import is_compiling
from dotgrad.producer.interpreter import patched

_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


class Application(NamedTuple):
    """One use of a custom Function.

    Attributes:
        number: The sequence number of its node, which is made whether or not it needs a gradient.
        with_grad: Gradients were on where it was applied. In its `forward` they are off.
    """

    function: type
    args: Sequence[Any]
    number: int
    with_grad: bool


@contextmanager
def module_hooks(
    enter: Callable[[nn.Module, Any], None],
    leave: Callable[[nn.Module, Any, Any], None] | None = None,
) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch_module.register_module_forward_pre_hook(enter))
        if leave is not None:
            stack.enter_context(torch_module.register_module_forward_hook(leave, always_call=True))
        # A compiled module asks this only to warn about global hooks.
        stack.enter_context(patched(torch_module, "_has_any_global_hook", lambda: False))
        yield


def eval_announced(
    announce: Callable[[nn.Module, FrameType], None],
) -> AbstractContextManager[None]:
    """Call `announce` with each module that is switched to evaluation mode, and the caller."""
    original = nn.Module.train

    @wraps(original)
    def train(self: nn.Module, mode: bool = True) -> nn.Module:
        is_switched = not is_compiling() and mode is False and getattr(self, "training", False)
        # `train` calls itself for each module inside.
        if is_switched and (caller := sys._getframe(1)).f_code is not original.__code__:
            announce(self, caller)
        return original(self, mode)

    return patched(nn.Module, "train", train)


@contextmanager
def functions_announced(
    enter: Callable[[Application], None], leave: Callable[[Any], None]
) -> Iterator[None]:
    """Call `enter` before the `forward` of each custom Function, and `leave` with its result.

    `apply` cannot be wrapped: it is written in C, and may have been looked up earlier. But it makes
    a context object before it looks up `forward`, so the constructor of that object wraps
    `forward` for a single call.
    """
    thread = threading.get_ident()

    def make_context(context: Any) -> None:
        function = getattr(context, "_forward_cls", None)
        if function is None or threading.get_ident() != thread or is_compiling():
            return
        wrapped.close()
        original, context_id, with_grad = function.forward, id(context), torch.is_grad_enabled()

        @wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return original(*args, **kwargs)
            wrapped.close()
            given = args[1:] if args and id(args[0]) == context_id else args
            enter(Application(function, given, next_number() - 1, with_grad))
            result = None
            try:
                result = original(*args, **kwargs)
            finally:
                leave(result)
            return result

        wrapped.enter_context(patched(function, "forward", staticmethod(forward)))

    contexts = torch.autograd.function.BackwardCFunction
    with ExitStack() as wrapped, patched(contexts, "__init__", make_context):
        yield


@contextmanager
def fast_paths_kept(mode: overrides.TorchFunctionMode) -> Iterator[None]:
    """Hide `mode` from torch's transformer layers, which give up their fused kernels under any.

    In evaluation, those kernels round differently and put zeros in padded positions.
    """
    original = overrides.has_torch_function
    outermost: list[nn.Module] = []

    def has_torch_function(values: Any) -> bool:
        had_mode = remove_mode(mode)
        try:
            return bool(original(values))
        finally:
            if had_mode:
                insert_mode(mode)

    def enter(module: nn.Module, _inputs: Any) -> None:
        if not is_compiling() and isinstance(module, _FUSED) and not outermost:
            outermost.append(module)
            patch.enter_context(patched(overrides, "has_torch_function", has_torch_function))

    def leave(module: nn.Module, _inputs: Any, _output: Any) -> None:
        if not is_compiling() and outermost and outermost[0] is module:
            outermost.clear()
            patch.close()

    with ExitStack() as patch, module_hooks(enter, leave):
        yield


def insert_mode(mode: overrides.TorchFunctionMode) -> None:
    """Put `mode` below the user's own, each of which pops the top of the stack when it ends.

    The mode of `torch.set_default_device` must be at the very bottom.
    """
    modes = overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    default_device = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    position = int(bool(modes) and modes[0] is default_device)
    _set_modes([*modes[:position], mode, *modes[position:]])


def remove_mode(mode: overrides.TorchFunctionMode) -> bool:
    """Take `mode` off the stack, wherever it is. It is not there while it handles a call."""
    modes = overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    _set_modes([one for one in modes if one is not mode])
    return any(one is mode for one in modes)


def _set_modes(modes: list[overrides.TorchFunctionMode]) -> None:
    for _ in overrides._get_current_function_mode_stack():  # type: ignore[no-untyped-call]
        overrides._pop_mode()  # type: ignore[no-untyped-call]
    for mode in modes:
        overrides._push_mode(mode)  # type: ignore[no-untyped-call]
