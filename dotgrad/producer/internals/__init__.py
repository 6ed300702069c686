"""Every private name of torch's that dotgrad uses, and every patch that it makes to torch.

`hooks`, `compilers` and `sharding` have those of one subject each. Write each name in full, as
`torch._C.Name`, and read each private attribute of an object in a function or an `attrgetter`.
`tests/producer/test_internals.py` then names whichever one a new torch has dropped.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from operator import attrgetter, methodcaller
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module

from dotgrad.base.errors import DotgradError
from dotgrad.producer.interpreter import patched

Function = Callable[..., Any]

without_torch_function = torch._C.DisableTorchFunction
next_number: Callable[[], int] = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]
schemas_of = torch._C._jit_get_schemas_for_operator
tree_map, tree_leaves = torch.utils._pytree.tree_map, torch.utils._pytree.tree_leaves
# Runs a function past its own check for modes. torch 2.11 lacks it.
redispatch = getattr(torch._C, "_skip_one_hop_torch_function", None)
Conv = torch.nn.modules.conv._ConvNd
to_copy = torch.ops.aten._to_copy.default
is_inside_transform = torch._C._are_functorch_transforms_active
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
BatchNorm = torch.nn.modules.batchnorm._BatchNorm


# Each thread numbers the autograd nodes that it makes, in rising order.
sequence_number: Callable[[Any], int] = methodcaller("_sequence_nr")
# The `shape`, `dtype` and `device` of each result of an autograd node.
result_layouts: Callable[[Any], Sequence[Any]] = attrgetter("_input_metadata")
# A count of the writes to a tensor, apart from those through `.data` or a raw pointer.
version: Callable[[Tensor], int] = attrgetter("_version")
# Unlike `values()`, this does not need the tensor to be coalesced.
sparse_values: Callable[[Tensor], Tensor] = methodcaller("_values")
gradient_hooks: Callable[[Tensor], Any] = attrgetter("_backward_hooks")
accumulate_hooks: Callable[[Tensor], Any] = attrgetter("_post_accumulate_grad_hooks")
local_tensor: Callable[[Any], Any] = attrgetter("_local_tensor")
storage_id: Callable[[torch.UntypedStorage], int] = attrgetter("_cdata")
own_parameters: Callable[[Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[Module], dict[str, Any]] = attrgetter("_buffers")
own_modules: Callable[[Module], dict[str, Any]] = attrgetter("_modules")
_MODULE_STATE = frozenset(vars(Module()))


class DispatchMode(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[no-untyped-call]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would import dynamo, which takes a second.


def own_attributes(module: Module) -> dict[str, Any]:
    """Return what a module holds besides its parameters, buffers, children and hooks."""
    return {name: value for name, value in vars(module).items() if name not in _MODULE_STATE}


def writes_values(op: Any) -> bool:
    """Whether an aten op overwrites the values of an argument."""
    return bool(op._schema.is_mutable) and torch.Tag.inplace_view not in op.tags


def shows_saved_tensors() -> bool:
    return hasattr(torch._C._autograd.SavedTensor, "data")


def require_torch_for_measuring() -> None:
    if not shows_saved_tensors():
        raise DotgradError(
            f"measuring gradients needs PyTorch 2.10 or later, since {torch.__version__} hides "
            "what ops save and would give wrong answers; run `pip install --upgrade torch`"
        )


def saved_value(node: Any, name: str) -> Any:
    """Return what a node saved, or None. For a tensor this runs its unpack hook, and may raise."""
    return getattr(node, f"_saved_{name}", None)


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that this is a view of, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order."""
    return tensor.is_contiguous() or bool(torch.ops.aten.is_non_overlapping_and_dense(tensor))


def set_accumulate_hooks(tensor: torch.Tensor, hooks: Any) -> None:
    tensor._post_accumulate_grad_hooks = hooks


def set_version(tensor: torch.Tensor, number: int) -> None:
    try:
        torch._C._autograd._unsafe_set_version_counter((tensor,), (number,))
    except TypeError:  # torch 2.6 takes one tensor.
        torch._C._autograd._unsafe_set_version_counter(tensor, number)  # type: ignore[arg-type]


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide ops from autocast, `torch.func` and all modes, such as a selective checkpoint's."""
    with (
        without_torch_function(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
    ):
        yield


def without_dispatch_modes() -> AbstractContextManager[Any]:
    """Hide ops from a script's modes, such as a counter of FLOPs. Tensor subclasses still work."""
    has_modes = torch._C._len_torch_dispatch_stack()
    return torch.utils._python_dispatch._disable_current_modes() if has_modes else nullcontext()


def foreach_norm(
    tensors: list[torch.Tensor], dtype: torch.dtype, order: float = 2
) -> Sequence[torch.Tensor]:
    """Compute the norms in one kernel. The tensors must be dense, and of one device and type."""
    return torch._foreach_norm(tensors, order, dtype)


def foreach_sub(first: list[torch.Tensor], second: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    return torch._foreach_sub(first, second)


def scaler_factor(scaler: Any) -> torch.Tensor | None:
    """Like `get_scale()`, but without waiting for the device. None before the first `scale()`."""
    return getattr(scaler, "_scale", None)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def call_after_backward(callback: Callable[[], None]) -> None:
    """From a hook, queue a callback for the end of the backward pass. They run in order."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def default_store() -> Any:
    """Return the key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def never_compiled(function: Function) -> Function:
    """Wrap a function so that compiled code calls it without tracing into it."""
    importlib.import_module("torch._dynamo")
    return cast("Function", torch._dynamo.disable(function))  # type: ignore[no-untyped-call]


@contextmanager
def backward_wrapped(wrap: Callable[[Function], Function]) -> Iterator[None]:
    """Wrap both ways to call backward."""
    with (
        patched(torch.Tensor, "backward", wrap(torch.Tensor.backward)),
        patched(torch.autograd, "backward", wrap(torch.autograd.backward)),
    ):
        yield


def scaling_announced(announce: Callable[[Any], None]) -> AbstractContextManager[None]:
    """Call `announce` with each `GradScaler` that has scaled a loss."""
    original = torch.amp.GradScaler.scale

    @wraps(original)
    def scale(scaler: Any, outputs: Any) -> Any:
        if not torch.compiler.is_compiling():
            announce(scaler)
        return original(scaler, outputs)

    return patched(torch.amp.GradScaler, "scale", scale)


@contextmanager
def clipping_announced(announce: Callable[[str, list[torch.Tensor], Any], None]) -> Iterator[None]:
    """Call `announce` with the function's name, the parameters and the limit, before clipping."""

    def announcing(name: str, original: Function, keyword: str) -> Function:
        @wraps(original)
        def clip(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            tensors = [parameters] if isinstance(parameters, torch.Tensor) else [*parameters]
            if not torch.compiler.is_compiling():
                announce(name, tensors, args[0] if args else kwargs.get(keyword))
            return original(tensors, *args, **kwargs)

        return clip

    # The inner function is reached even by a `clip_grad_norm_` that was imported earlier.
    by_norm = announcing(
        "clip_grad_norm_", torch.nn.utils.clip_grad._clip_grads_with_norm_, "max_norm"
    )
    by_value = announcing("clip_grad_value_", torch.nn.utils.clip_grad_value_, "clip_value")
    with (
        patched(torch.nn.utils.clip_grad, "_clip_grads_with_norm_", by_norm),
        patched(torch.nn.utils, "clip_grad_value_", by_value),
    ):
        yield


def compiled_calls_announced(announce: Callable[[], None]) -> AbstractContextManager[None]:
    """Call `announce` at each call of code under `torch.compile`, before any of it runs."""
    importlib.import_module("torch._dynamo")
    original = torch._dynamo.eval_frame._callback_from_stance

    def callback_from_stance(requested: Any) -> Any:
        if callback := original(requested):
            announce()
        return callback

    return patched(torch._dynamo.eval_frame, "_callback_from_stance", callback_from_stance)


def outside_transforms(tensor: torch.Tensor) -> torch.Tensor:
    """Unwrap a tensor inside `vmap` or another `torch.func` transform. Others are unchanged."""
    while is_transformed(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor
