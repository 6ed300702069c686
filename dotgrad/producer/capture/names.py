"""What the modules and parameters of a run are called."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from dotgrad.model.node import Role


class ModelNames:
    """Paths, by the id of the module or tensor. Wrappers such as DDP's are left out of them.

    Attributes:
        tensors: All the names of a tensor; a tied parameter has several.
        parameters: Every parameter of the models, with the module that holds it.
    """

    def __init__(self) -> None:
        self.title: str | None = None
        self.modules: dict[int, str] = {}
        self.classes: dict[str, str] = {}
        self.tensors: dict[int, list[str]] = {}
        self.roles: dict[int, Role] = {}
        self.parameters: dict[int, tuple[torch.Tensor, nn.Module]] = {}
        self.buffers: list[torch.Tensor] = []

    def add_model(self, model: nn.Module, prefix: str = "") -> None:
        stack = [(prefix, model)]
        while stack:
            path, module = stack.pop()
            self.modules.setdefault(id(module), path)
            if inner := _wrapped(module):
                stack.append((path, inner[0]))
                continue
            self.classes[path] = _class_name(module)
            for name, parameter in module._parameters.items():
                if parameter is not None:
                    self.add_tensor(parameter, _joined(path, name), "parameter")
                    self.parameters.setdefault(id(parameter), (parameter, module))
            self.buffers += [one for one in module._buffers.values() if one is not None]
            for name, child in reversed(list(module._modules.items())):
                if child is not None and not self._is_above(child, path):
                    stack.append((_joined(path, name), child))
        self.title = self.classes.get("")

    def add_tensor(self, tensor: torch.Tensor, name: str, role: Role | None = None) -> None:
        self.tensors.setdefault(id(tensor), []).append(name)
        if role is not None:
            self.roles.setdefault(id(tensor), role)

    def _is_above(self, module: nn.Module, path: str) -> bool:
        """Whether a module has registered one of its own ancestors."""
        above = self.modules.get(id(module))
        return above is not None and (not above or f"{path}.".startswith(f"{above}."))


def discovered(
    called: Iterable[nn.Module], leaves: Iterable[torch.Tensor], variables: Mapping[str, Any]
) -> ModelNames:
    """Names for a run in which nobody said what the model is.

    A lone model has the paths that it gives itself. Several are told apart by the `variables`
    that hold them, as are loss modules.
    """
    models = _owners({id(thing) for thing in (*called, *leaves)})
    held = _variable_names(variables)
    trainable = [model for model in models if any(True for _ in model.parameters())]
    names = ModelNames()
    if len(trainable) == 1:
        names.add_model(trainable[0])
    uses: Counter[str] = Counter(names.classes.keys())
    for model in models:
        if id(model) not in names.modules:
            name = held.get(id(model)) or _class_name(model)
            uses[name] += 1
            names.add_model(model, name if uses[name] == 1 else f"{name}_{uses[name]}")
    return names


def _owners(wanted: set[int]) -> list[nn.Module]:
    """Outermost live modules that between them hold the modules and parameters with these ids."""
    gc.collect()
    # `isinstance` would ask each object for its `__class__`, which lazy proxies act on.
    live = [one for one in gc.get_objects() if issubclass(type(one), nn.Module)]
    live = [module for module in live if "_modules" in vars(module)]
    children = {id(child) for module in live for child in module._modules.values()}
    candidates = [
        (root, {id(part) for part in (*root.modules(), *root.parameters())})
        for root in live
        if id(root) not in children
    ]
    # Of two models that share layers, the one that was itself called is meant.
    candidates.sort(key=lambda one: (id(one[0]) not in wanted, -len(one[1] & wanted), len(one[1])))
    owners = []
    for root, parts in candidates:
        if parts & wanted:
            owners.append(root)
            wanted = wanted - parts
    return owners


def _variable_names(variables: Mapping[str, Any]) -> dict[int, str]:
    """By id, the variable that holds an object, or else the attribute of `self` that does."""
    attributes = getattr(variables.get("self"), "__dict__", {})
    held: dict[int, str] = {}
    for name, value in (*variables.items(), *attributes.items()):
        if name != "self":
            held.setdefault(id(value), name)
    return held


def _wrapped(module: nn.Module) -> list[nn.Module]:
    """The module inside a wrapper for parallelism or compilation, if this is one."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return [module.module]
    return [
        inner
        for name, inner in module._modules.items()
        if name == "_orig_mod" and inner is not None
    ]


def unwrapped(module: nn.Module) -> nn.Module:
    while inner := _wrapped(module):
        module = inner[0]
    return module


def _class_name(module: nn.Module) -> str:
    if isinstance(module, torch.jit.ScriptModule):
        return str(getattr(module, "original_name", type(module).__name__))
    return type(module).__name__


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
