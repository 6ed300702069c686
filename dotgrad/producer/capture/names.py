"""What the modules and parameters of a run are called."""

from __future__ import annotations

import gc
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from dotgrad.model.node import Role
from dotgrad.producer.capture.wrappers import (
    class_name,
    unwrapped,
    wrapped_module,
)
from dotgrad.producer.internals import own_buffers, own_modules, own_parameters
from dotgrad.producer.internals.sharding import gathered_parameters
from dotgrad.producer.interpreter import live_objects


class ModelNames:
    """Paths, by the id of the module or tensor. Wrappers such as DDP's are left out of them.

    Attributes:
        tensors: All the names of a tensor; a tied parameter has several.
        parameters: Every parameter of the models, with the module that holds it.
        members: Every module of the models.
        gathered: For each parameter that FSDP2 shards, the form that ops use, which has the name.
        sharded: The reverse.
        variables: The tensors that a script's variables hold, by name.
    """

    def __init__(self) -> None:
        self.title: str | None = None
        self.modules: dict[int, str] = {}
        self.classes: dict[str, str] = {}
        self.tensors: dict[int, list[str]] = {}
        self.roles: dict[int, Role] = {}
        self.parameters: dict[int, tuple[torch.Tensor, nn.Module]] = {}
        self.buffers: list[torch.Tensor] = []
        self.members: list[nn.Module] = []
        self.gathered: dict[int, torch.Tensor] = {}
        self.sharded: dict[int, torch.Tensor] = {}
        self.variables: dict[str, torch.Tensor] = {}

    def add_model(self, model: nn.Module, prefix: str = "") -> None:
        stack = [(prefix, model)]
        while stack:
            path, module = stack.pop()
            self.modules.setdefault(id(module), path)
            for sharded, gathered in gathered_parameters(module):
                self.gathered[id(sharded)], self.sharded[id(gathered)] = gathered, sharded
            if (inner := wrapped_module(module)) is not None:
                stack.append((path, inner))
                continue
            self.members.append(module)
            self.classes[path] = class_name(module)
            for name, held in own_parameters(module).items():
                if held is not None:
                    parameter = self.gathered.get(id(held), held)
                    self.add_tensor(parameter, joined(path, name), "parameter")
                    self.parameters.setdefault(id(parameter), (parameter, module))
            self.buffers += [one for one in own_buffers(module).values() if one is not None]
            for name, child in reversed(list(own_modules(module).items())):
                if child is not None and not self._is_above(child, path):
                    stack.append((joined(path, name), child))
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
    trainable = [model for model in models if any(True for _ in model.parameters())]
    names = ModelNames()
    if len(trainable) == 1:
        names.add_model(trainable[0])
    _add_by_variable(names, models, variables)
    names.variables = {
        name: value for name, value in variables.items() if issubclass(type(value), torch.Tensor)
    }
    return names


def add_cut_off(names: ModelNames, called: list[nn.Module], variables: Mapping[str, Any]) -> None:
    """Add the models that only the data flow leads to. All other names stay as they are."""
    if wanted := set(map(id, called)) - names.modules.keys():
        _add_by_variable(names, _owners(wanted), variables)


def _add_by_variable(
    names: ModelNames, models: list[nn.Module], variables: Mapping[str, Any]
) -> None:
    held = _variable_names(variables)
    uses: Counter[str] = Counter(names.classes.keys())
    for model in models:
        if id(model) not in names.modules:
            name = held.get(id(model)) or class_name(model)
            uses[name] += 1
            names.add_model(model, name if uses[name] == 1 else f"{name}_{uses[name]}")


def positional_names(model: Callable[..., Any], least: int) -> list[str]:
    """The names of the model's positional arguments, made up where it has too few."""
    try:
        forward = unwrapped(model).forward if isinstance(model, nn.Module) else model
        declared = inspect.signature(forward).parameters.values()
    except (TypeError, ValueError, AttributeError):  # TorchScript and built-ins have no signature.
        names = []
    else:
        names = [one.name for one in declared if one.kind <= one.POSITIONAL_OR_KEYWORD]
    return names + [f"input{position or ''}" for position in range(len(names), least)]


def _owners(wanted: set[int]) -> list[nn.Module]:
    """Outermost live modules that between them hold the modules and parameters with these ids."""
    owners = _holders(wanted)
    # Any other than a module that was called may be garbage. Collecting that takes a while.
    if not wanted.issuperset(map(id, owners)):
        del owners
        gc.collect()
        owners = _holders(wanted)
    return owners


def _holders(wanted: set[int]) -> list[nn.Module]:
    live = [module for module in live_objects(nn.Module) if "_modules" in vars(module)]
    children = {id(child) for module in live for child in own_modules(module).values()}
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


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
