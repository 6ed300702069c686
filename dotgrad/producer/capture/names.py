"""Names the modules and tensors of a run, and says which tensors are parameters."""

from __future__ import annotations

import gc
import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dotgrad.model.names import WRAPPER_ATTRIBUTES
from dotgrad.model.node import Role
from dotgrad.producer.internals import own_buffers, own_modules, own_parameters, sharding
from dotgrad.producer.interpreter import live_objects
from dotgrad.producer.tensors import first_items, has_parameters, is_parameter

_MOST_ITEMS = 1024  # A longer list is a data set.


class ModelNames:
    """Paths, by the id of the module or tensor. Wrappers such as DDP are left out of the paths.

    Attributes:
        tensors: All the names of a tensor; a tied parameter has several.
        parameters: Every parameter of the models, with the module that holds it.
        members: Every module of the models but the `wrappers`.
        gathered: For each parameter that FSDP2 shards, the form that ops use, which has the name.
        sharded: The reverse.
        variables: The tensors that a script's variables hold, by name.
    """

    def __init__(self) -> None:
        self.modules: dict[int, str] = {}
        self.classes: dict[str, str] = {}
        self.tensors: dict[int, list[str]] = {}
        self.roles: dict[int, Role] = {}
        self.parameters: dict[int, tuple[torch.Tensor, nn.Module]] = {}
        self.buffers: list[torch.Tensor] = []
        self.members: list[nn.Module] = []
        self.wrappers: set[int] = set()
        self.gathered: dict[int, torch.Tensor] = {}
        self.sharded: dict[int, torch.Tensor] = {}
        self.variables: dict[str, torch.Tensor] = {}

    def add_model(self, model: nn.Module, prefix: str = "") -> None:
        stack = [(prefix, model)]
        while stack:
            path, module = stack.pop()
            self.modules.setdefault(id(module), path)
            for sharded, gathered in sharding.gathered_parameters(module):
                self.gathered[id(sharded)], self.sharded[id(gathered)] = gathered, sharded
            children = own_modules(module)
            if children and (inner := _wrapped_module(module)) is not None:
                self.wrappers.add(id(module))
                stack.append((path, inner))
                continue
            self.members.append(module)
            self.classes[path] = _class_name(module)
            for name, held in own_parameters(module).items():
                if held is not None:
                    parameter = self.gathered.get(id(held), held)
                    self.add_tensor(parameter, joined(path, name), "parameter")
                    self.parameters.setdefault(id(parameter), (parameter, module))
            self.buffers += [one for one in own_buffers(module).values() if one is not None]
            for name, child in reversed([*children.items()]):
                if child is not None and not self._is_above(child, path):
                    stack.append((joined(path, name), child))

    def add_tensor(self, tensor: torch.Tensor, name: str, role: Role | None = None) -> None:
        self.tensors.setdefault(id(tensor), []).append(name)
        if role is not None:
            self.roles.setdefault(id(tensor), role)

    def add_owners(
        self, parts: Iterable[object], variables: Mapping[str, Any], *, is_main: bool
    ) -> None:
        """Add the outermost live modules that hold these modules and parameters.

        If `is_main`, a lone model keeps its own paths. Otherwise each is named after the
        variable that holds it, as loss modules are.
        """
        models = _owners(set(map(id, parts)))
        trainable = [*filter(has_parameters, models)]
        if len(trainable) == 1 and is_main:
            self.add_model(trainable[0])
        held, uses = _variable_names(variables), Counter(self.classes.keys())
        for model in models:
            if id(model) not in self.modules:
                name = held.get(id(model)) or _class_name(model)
                uses[name] += 1
                self.add_model(model, name if uses[name] == 1 else f"{name}_{uses[name]}")

    def mark_activations(
        self,
        leaves: Mapping[int, torch.Tensor],
        variables: Mapping[str, Any],
        used_in_modules: Collection[int] = (),
    ) -> None:
        """Give the role of an input to each leaf that no module, optimizer or variable keeps.

            h = embed(ids).requires_grad_()            an activation, as transformers makes for LoRA
            w = torch.randn(4, requires_grad=True)     a parameter of a model written by hand

        A variable that is passed to a module holds data, so it does not count.
        """
        plain = {key for key, leaf in leaves.items() if not is_parameter(leaf)}
        if len(plain) == len(leaves) and not self.parameters:
            return  # The whole model is written by hand.
        kept = _held_by(variables.values()).difference(used_in_modules)
        if unclaimed := plain - self.roles.keys() - kept:
            for module in self.members:
                unclaimed -= _held_by(vars(module).values())
            unclaimed -= set(map(id, optimized_tensors()))
        self.roles |= dict.fromkeys(unclaimed, "input")

    def _is_above(self, module: nn.Module, path: str) -> bool:
        """Whether `module` is an ancestor of the module at `path`, which has registered it too."""
        above = self.modules.get(id(module))
        return above is not None and (not above or f"{path}.".startswith(f"{above}."))


def optimized_tensors() -> list[torch.Tensor]:
    """Return the parameters of every optimizer in the process. This searches the heap."""
    groups = (vars(one).get("param_groups", ()) for one in live_objects(torch.optim.Optimizer))
    return [tensor for group in chain(*groups) for tensor in group["params"]]


def positional_names(model: Callable[..., Any], least: int) -> list[str]:
    """Return the names of the model's positional arguments, with made-up ones up to `least`."""
    try:
        forward = unwrapped(model).forward if isinstance(model, nn.Module) else model
        declared = inspect.signature(forward).parameters.values()
    except (TypeError, ValueError, AttributeError):  # TorchScript and built-ins have no signature.
        names = []
    else:
        names = [one.name for one in declared if one.kind <= one.POSITIONAL_OR_KEYWORD]
    return names + [f"input{position or ''}" for position in range(len(names), least)]


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the model inside the wrappers for compilation, checkpoints and several ranks."""
    while (inner := _wrapped_module(module)) is not None:
        module = inner
    return module


def _wrapped_module(module: nn.Module) -> nn.Module | None:
    if isinstance(module, (nn.DataParallel, DistributedDataParallel)):
        inner: nn.Module = module.module
        return inner
    children = own_modules(module).items()
    return next((child for name, child in children if name in WRAPPER_ATTRIBUTES), None)


def _class_name(module: nn.Module) -> str:
    """Return the class that the user wrote. TorchScript and FSDP2 replace it with their own."""
    name = sharding.unsharded_class(module).__name__
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    return str(getattr(module, "original_name", name)) if is_scripted else name


def _owners(wanted: set[int]) -> list[nn.Module]:
    """Return the outermost live modules that hold the modules and parameters with these ids."""
    owners = _holders(wanted)
    # A module that was not itself called may be garbage. Collecting that takes a while.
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
    """Return, by id, the variable that holds an object, or else the attribute of `self`."""
    attributes = getattr(variables.get("self"), "__dict__", {})
    named = reversed([*variables.items(), *attributes.items()])
    return {id(value): name for name, value in named if name != "self"}


def _held_by(values: Collection[Any]) -> set[int]:
    """Return the ids of the values, and of the items of those that are containers."""
    items = [item for value in values for _, item in first_items(value, _MOST_ITEMS)]
    return {*map(id, values), *map(id, items)}
