"""The tensors among the arguments or results of one torch call. These run for every call."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from dotgrad.producer.tensors import storage_key, tensors_in


def flat(values: Iterable[Any]) -> list[Any]:
    return [one for each in values for one in (each if isinstance(each, tuple | list) else [each])]


def with_each(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(with_each(change, part) for part in value)
    return change(value) if isinstance(value, torch.Tensor) else value


def new_bytes(result: Any, operands: Iterable[torch.Tensor]) -> int:
    """The memory that a result does not share with its operands."""
    old = {None, *map(storage_key, operands)}
    new = [one for one in tensors_in([result]) if storage_key(one) not in old]
    return sum(one.untyped_storage().nbytes() for one in new)
