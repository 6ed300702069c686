"""Modules that only wrap a model: for compilation, checkpoints, or training on several ranks."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dotgrad.model.names import WRAPPER_ATTRIBUTES
from dotgrad.producer.internals import own_modules
from dotgrad.producer.internals.sharding import unsharded_class


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """The module inside `module`, if that is a wrapper."""
    if isinstance(module, nn.DataParallel | DistributedDataParallel):
        inner: nn.Module = module.module
        return inner
    children = own_modules(module).items()
    return next((child for name, child in children if name in WRAPPER_ATTRIBUTES), None)


def unwrapped(module: nn.Module) -> nn.Module:
    while (inner := wrapped_module(module)) is not None:
        module = inner
    return module


def class_name(module: nn.Module) -> str:
    """The class that the user wrote. TorchScript and FSDP2 replace it with one of their own."""
    name = unsharded_class(module).__name__
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    return str(getattr(module, "original_name", name)) if is_scripted else name
