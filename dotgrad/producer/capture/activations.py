"""Telling activations from parameters, among the leaves that are no `nn.Parameter`.

    h = embed(ids).requires_grad_()            an activation, as transformers makes for LoRA
    w = torch.randn(4, requires_grad=True)     a parameter of a model written by hand

Both are leaves of the graph, and only what holds them tells them apart.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from itertools import islice
from typing import Any

import torch
from torch import nn

from dotgrad.producer.capture.names import ModelNames
from dotgrad.producer.interpreter import live_objects

_MOST_ITEMS = 1024  # A longer list is a data set.


def mark_activations(
    names: ModelNames,
    leaves: Mapping[int, torch.Tensor],
    variables: Mapping[str, Any],
    used_in_modules: Collection[int],
) -> None:
    """Give the role of an input to each leaf that no module, optimizer or variable keeps.

    A variable that is passed to a module holds data, so it does not count.
    """
    plain = {key for key, leaf in leaves.items() if not isinstance(leaf, nn.Parameter)}
    if len(plain) == len(leaves) and not names.parameters:
        return  # The whole model is written by hand.
    unclaimed = (
        plain - names.roles.keys() - _held_by(variables.values()).difference(used_in_modules)
    )
    if unclaimed:
        for module in names.members:
            unclaimed -= _held_by(vars(module).values())
        for optimizer in live_objects(torch.optim.Optimizer):
            for group in vars(optimizer).get("param_groups", ()):
                unclaimed -= set(map(id, group["params"]))
    names.roles |= dict.fromkeys(unclaimed, "input")


def _held_by(values: Iterable[Any]) -> set[int]:
    """The ids of the values, and of the items of those that are lists, tuples or dicts."""
    held = set()
    for value in values:
        held.add(id(value))
        if issubclass(type(value), dict | list | tuple):
            items = value.values() if isinstance(value, dict) else value
            held.update(map(id, islice(items, _MOST_ITEMS)))
    return held
