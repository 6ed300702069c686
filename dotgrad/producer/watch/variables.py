"""Searches the script's variables and the model's attributes, so that findings can name them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from dotgrad.producer.capture.names import ModelNames, joined
from dotgrad.producer.capture.walk import AutogradGraph
from dotgrad.producer.internals import own_attributes
from dotgrad.producer.tensors import attributes_of, first_items

_MOST_ITEMS = 64
_DEEPEST = 4
_LONGEST_CONVERSION = 3  # Ops, as in `(0.1 * weight).to(device)`.


def tensors_in_variables(variables: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors in variables, containers and attributes, each with its dotted name."""
    level = [(name, value) for name, value in variables.items() if not name.startswith("_")]
    seen = set()
    for _ in range(_DEEPEST):
        below: list[tuple[str, Any]] = []
        for name, value in level:
            if issubclass(type(value), torch.Tensor):
                yield name, value
            elif id(value) not in seen:
                seen.add(id(value))
                held = vars(value) if issubclass(type(value), nn.Module) else attributes_of(value)
                below += [(name, item) for _, item in first_items(value, _MOST_ITEMS)]
                below += [(f"{name}.{key}", x) for key, x in first_items(held, 4 * _MOST_ITEMS)]
        level = below


def name_unregistered(
    names: ModelNames, walk: AutogradGraph, variables: Mapping[str, Any]
) -> dict[int, str]:
    """Name the leaves that no model registers, and return how each is kept, by its id.

    That is `unregistered` in a plain attribute or container, or `converted` if what is kept is only
    a tensor made from it, as by `nn.Parameter(...).to(device)`.
    """
    unnamed = walk.leaves.keys() - names.tensors.keys()
    kept = [
        (joined(names.modules[id(module)], name), value)
        for module in (names.members if unnamed else ())
        for name, value in own_attributes(module).items()
    ]
    kept += [(f"{path}.{key}", x) for path, one in kept for key, x in first_items(one, _MOST_ITEMS)]
    kept += [pair for pair in variables.items() if unnamed and type(pair[1]) is torch.Tensor]
    kept_as: dict[int, str] = {}
    for path, value in kept:
        found, how = set(), "unregistered"
        if issubclass(type(value), nn.Module):
            if found := unnamed.intersection(map(id, value.parameters())):
                names.add_model(value, path)
        elif issubclass(type(value), torch.Tensor) and value.requires_grad:
            made = AutogradGraph([value])
            if len(made.leaves) == 1 and len(made.ops) <= _LONGEST_CONVERSION:
                found = unnamed & made.leaves.keys()
            if found:
                how = how if value.is_leaf else "converted"
                names.add_tensor(walk.leaves[min(found)], path)
        kept_as |= dict.fromkeys(found, how)
        unnamed -= found
    return kept_as
