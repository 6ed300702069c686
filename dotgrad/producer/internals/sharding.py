"""Keeps a pass out of the bookkeeping of DDP and FSDP2.

FSDP2 keeps two objects for each parameter. The sharded one is the model's between passes, and the
gathered one takes its place during a pass, so that is the one in the autograd graph.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dotgrad.base.errors import DotgradError
from dotgrad.producer.interpreter import live_objects


def unsharded_class(module: nn.Module) -> type:
    """Return the class that the module had before FSDP2 replaced it."""
    kind = type(module)
    is_replaced = _is_sharded(module) and kind.__module__.startswith("torch.distributed")
    return kind.__bases__[-1] if is_replaced else kind


def gathered_parameters(module: nn.Module) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Return the sharded and the gathered form of each parameter that FSDP2 has gathered."""
    return [
        (one.sharded_param, one._unsharded_param)
        for group in _parameter_groups(module)
        for one in group.fsdp_params
        if hasattr(one, "_unsharded_param")
    ]


def checked_parallel_modules(modules: Collection[nn.Module]) -> list[nn.Module]:
    """Return those of DDP and FSDP2. Raise if FSDP could not be restored after a pass."""
    if "FullyShardedDataParallel" in {type(module).__name__ for module in modules}:
        raise DotgradError(
            "a pass through FullyShardedDataParallel changes state that cannot be put back; "
            "use `dotgrad record`, or capture the model before it is wrapped"
        )
    parallel = [x for x in modules if _is_sharded(x) or isinstance(x, DistributedDataParallel)]
    # FSDP2 permanently takes the first sharded module that runs for the whole model.
    new = {id(one) for one in parallel if _is_sharded(one) and _state(one)._is_root is None}
    known = set(map(id, modules))
    for outer in live_objects(nn.Module) if new else ():
        if _is_sharded(outer) and id(outer) not in known and new & {*map(id, outer.modules())}:
            name = unsharded_class(outer).__name__
            raise DotgradError(
                f"FSDP2 cannot train this {name} if a part of it runs first; "
                "capture the whole model, or run it once before"
            )
    return parallel


def out_of_training(module: nn.Module) -> ExitStack:
    """Keep a pass out of the bookkeeping of DDP or FSDP2, until the result is closed."""
    undo = ExitStack()
    if isinstance(module, DistributedDataParallel):
        # It then talks to no other rank, so one rank may capture alone.
        _set_aside(undo, module, "reducer", _IdleReducer())
        _set_aside(undo, module, "_lazy_init_ran", True)
        _set_aside(undo, module, "require_backward_grad_sync", False)
        _set_aside(undo, module, "require_forward_param_sync", False)
    else:
        undo.enter_context(_resharding(module))
        for group in _parameter_groups(module):
            for parameter in group.fsdp_params:
                _set_aside(undo, parameter, "unsharded_accumulated_grad", None)
    return undo


class _IdleReducer:
    """Stands in for DDP's reducer, and does nothing."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *_: None


def _set_aside(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    if hasattr(owner, name):
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


@contextmanager
def _resharding(module: Any) -> Iterator[None]:
    """Leave the module's parameters sharded or gathered, as they are now."""
    was_gathered = any(group.is_unsharded for group in _parameter_groups(module))
    try:
        yield
    finally:
        state = _state(module)
        if state._is_root and _was_interrupted(state):
            _end_pass(module)
        if was_gathered:
            module.unshard()
        else:
            module.reshard()


def _was_interrupted(root: Any) -> bool:
    return any(state._training_state.name != "IDLE" for state in root._state_ctx.all_states)


def _end_pass(root: Any) -> None:
    """Reset FSDP2 after an exception, or it skips the next gather. Older torch has no method."""
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
        return
    context = _state(root)._state_ctx
    context.iter_forward_root = None
    groups = [group for module in root.modules() for group in _parameter_groups(module)]
    for each in (*context.all_states, *groups):
        each._training_state = type(each._training_state).IDLE


def _is_sharded(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def _state(module: Any) -> Any:
    return module._get_fsdp_state()


def _parameter_groups(module: nn.Module) -> list[Any]:
    if not _is_sharded(module):
        return []
    state = _state(module)
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []
