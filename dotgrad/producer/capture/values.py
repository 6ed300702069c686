"""Which value each live tensor holds, also after a write through another view of its memory.

    out = torch.zeros(2, 4)
    out[0].copy_(h)              `out` now holds a value made of its old one and of `h`

Tensors are known by their storage, to which a weak reference is kept. One to the tensor itself
would make `torch.utils.swap_tensors` fail, and with it `Module.to` on some models.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from dotgrad.producer.capture.records import Value
from dotgrad.producer.internals import base_of, outside_transforms, sequence_number
from dotgrad.producer.tensors import is_parameter, local_part, meta_of, storage_key


class Region(NamedTuple):
    """The bytes of a storage that a tensor covers: a start, and each (stride, size)."""

    start: int
    steps: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Region | None:
        if tensor.layout != torch.strided or tensor.is_nested or nn.parameter.is_lazy(tensor):
            return None
        width = tensor.element_size()
        steps = zip([stride * width for stride in tensor.stride()], tensor.shape, strict=True)
        return cls(int(tensor.storage_offset()) * width, (*steps, (1, width)))

    def may_overlap(self, other: Region) -> bool:
        """No, if they lie apart: as wholes, or within each row, as the parts of a `chunk` do."""
        for period in {2**63, *(stride for stride, _ in self.steps + other.steps)} - {0}:
            (_, end), (start, last) = sorted([self.span(period), other.span(period)])
            if end < start and last < period:
                return False
        return True

    def span(self, period: int) -> tuple[int, int]:
        start = self.start % period
        length = sum(stride * (size - 1) for stride, size in self.steps if stride % period)
        return start, start + length


@dataclass(slots=True)
class _Memory:
    """By the id of each tensor on it: the value, and how many of the `writes` that includes."""

    is_freed: Callable[[], bool]
    values: dict[int, tuple[Value, int]] = field(default_factory=dict)
    writes: list[tuple[Value, Region | None]] = field(default_factory=list)


class Values:
    """
    Args:
        merge: Makes the value of a tensor from its old one and from one written into a part.
    """

    def __init__(self, merge: Callable[[torch.Tensor, Value, Value], Value]) -> None:
        self._merge = merge
        self._parameters: dict[int, Value] = {}
        self._memories: dict[int, _Memory] = {}
        self._sweep_at = 1024

    def is_computed(self, tensor: torch.Tensor) -> bool:
        """Whether a recorded call made or changed it."""
        memory = self._memories.get(_key(tensor))
        if memory is None or is_parameter(tensor):
            return False
        value, _ = memory.values.get(id(tensor), (None, 0))
        return bool(memory.writes or (value and value.call)) and not memory.is_freed()

    def of(self, tensor: torch.Tensor) -> Value:
        """A parameter is always itself, whatever is written to it."""
        tensor = outside_transforms(tensor)
        if is_parameter(tensor):
            if id(tensor) not in self._parameters:
                value = Value(meta_of(tensor), tensor.requires_grad, parameter=id(tensor))
                self._parameters[id(tensor)] = value
            return self._parameters[id(tensor)]
        memory = self._memory(tensor)
        value, seen = memory.values.get(id(tensor)) or (_unseen(tensor, memory), 0)
        if seen < len(memory.writes):
            region = Region.of(tensor)
            for written, part in memory.writes[seen:]:
                if part is None or region is None or part.may_overlap(region):
                    value = written if part == region else self._merge(tensor, value, written)
        memory.values[id(tensor)] = value, len(memory.writes)
        return value

    def set(self, tensor: torch.Tensor, value: Value, written: torch.Tensor | None = None) -> None:
        """`written` is the part of the tensor that was overwritten, if any."""
        if is_parameter(tensor):
            return
        memory = self._memory(tensor)
        if written is not None:
            for earlier, _ in () if memory.writes else memory.values.values():
                earlier.is_constant &= earlier.call is not None  # A buffer that changes is data.
            memory.writes.append((value, Region.of(written)))
        memory.values[id(tensor)] = value, len(memory.writes)

    def _memory(self, tensor: torch.Tensor) -> _Memory:
        key = _key(tensor)
        memory = self._memories.get(key)
        # The weak reference to a storage keeps its address from being used again.
        if memory is None or (key < 0 and memory.is_freed()):
            if len(self._memories) > self._sweep_at:
                self._memories = {k: one for k, one in self._memories.items() if not one.is_freed()}
                self._sweep_at = 2 * len(self._memories) + 1024
            memory = self._memories[key] = _Memory(_watch(tensor, key))
        return memory


def _key(tensor: torch.Tensor) -> int:
    """Negative for a tensor without a storage, such as a sparse one."""
    return storage_key(tensor) or -id(tensor)


def _watch(tensor: torch.Tensor, key: int) -> Callable[[], bool]:
    if key > 0:
        return StorageWeakRef(local_part(tensor).untyped_storage()).expired  # type: ignore[no-untyped-call]
    reference = weakref.ref(tensor)
    return lambda: reference() is None


def _unseen(tensor: torch.Tensor, memory: _Memory) -> Value:
    """The value of a tensor that no recorded call returned. It may be an alias of one."""
    meta = meta_of(tensor)
    # Asking a stale view for its node makes a new one, or raises.
    with suppress(RuntimeError):
        if (
            not (memory.writes and base_of(tensor) is not tensor)
            and (node := tensor.grad_fn) is not None
        ):
            return Value(meta, True, None, tensor.output_nr, node=sequence_number(node))
    made = (value for value, _ in reversed(memory.values.values()) if value.call)
    return next((one for one in made if one.meta == meta), None) or Value(
        meta, tensor.requires_grad, is_constant=not (tensor.requires_grad or memory.writes)
    )
