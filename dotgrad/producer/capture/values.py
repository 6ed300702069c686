"""Which value each live tensor holds, also after a write through another view of its memory.

    out = torch.zeros(2, 4)
    out[0].copy_(h)              `out` now holds a value made of its old one and of `h`

Tensors are found by their storage, through a weak reference. A weak reference to the tensor itself
would make `torch.utils.swap_tensors` fail, and with it `Module.to` on some models.
"""

from __future__ import annotations

import weakref
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from dotgrad.producer.capture.records import TensorValue, TorchCall
from dotgrad.producer.internals import base_of, is_transformed, outside_transforms, sequence_number
from dotgrad.producer.tensors import is_parameter, meta_of, storage_of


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
        """False if the two lie apart, wholly or within each row as the parts of a `chunk` do."""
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
    """One storage. `values` has each tensor's value by id, with how many `writes` it includes."""

    reference: weakref.ref[Any]
    values: dict[int, tuple[TensorValue, int]]
    writes: list[tuple[TensorValue, Region | None]]


class LiveValues:
    """
    Args:
        roots: A merge of two values is added to this list if it has an autograd node.
    """

    def __init__(self, roots: list[TorchCall]) -> None:
        self._roots = roots
        self._parameters: dict[int, TensorValue] = {}
        self._memories: dict[int, _Memory] = {}

    def is_computed(self, tensor: torch.Tensor) -> bool:
        """Whether a recorded call made or changed the tensor."""
        memory = self._memories.get(id(storage_of(tensor)))
        if memory is None or is_parameter(tensor):
            return False
        value, _ = memory.values.get(id(tensor), (None, 0))
        return bool(memory.writes or (value and value.call))

    def of(self, tensor: torch.Tensor) -> TensorValue:
        """Return the tensor's value. A parameter keeps one value, whatever is written to it."""
        key = id(tensor := outside_transforms(tensor) if is_transformed(tensor) else tensor)
        if type(tensor) is not torch.Tensor and is_parameter(tensor):
            if key not in self._parameters:
                meta = meta_of(tensor)
                self._parameters[key] = TensorValue(meta, tensor.requires_grad, parameter=key)
            return self._parameters[key]
        memory = self._memories.get(id(storage := storage_of(tensor))) or self._new_memory(storage)
        if key not in memory.values:
            memory.values[key] = _unseen(tensor, memory), 0
        value, seen = memory.values[key]
        if seen < len(memory.writes):
            region = Region.of(tensor)
            for written, part in memory.writes[seen:]:
                if part is None or region is None or part.may_overlap(region):
                    value = written if part == region else self._merged(tensor, value, written)
            memory.values[key] = value, len(memory.writes)
        return value

    def set(
        self, tensor: torch.Tensor, value: TensorValue, written: torch.Tensor | None = None
    ) -> None:
        """`written` is the part of the tensor that was overwritten, if any."""
        if type(tensor) is not torch.Tensor and is_parameter(tensor):
            return
        memory = self._memories.get(id(storage := storage_of(tensor))) or self._new_memory(storage)
        if written is not None:
            for earlier, _ in () if memory.writes else memory.values.values():
                earlier.is_constant &= earlier.call is not None  # A buffer that changes is data.
            memory.writes.append((value, Region.of(outside_transforms(written))))
        memory.values[id(tensor)] = value, len(memory.writes)

    def _new_memory(self, storage: object) -> _Memory:
        key = id(storage)
        forget = partial(self._memories.pop, key)
        return self._memories.setdefault(key, _Memory(weakref.ref(storage, forget), {}, []))

    def _merged(self, tensor: torch.Tensor, old: TensorValue, written: TensorValue) -> TensorValue:
        """Return the value of a tensor of which a part was overwritten."""
        write = written.call
        assert write is not None
        inputs = [(old, old.has_gradient), (written, written.has_gradient)]
        call = TorchCall.unseen("aten::copy_slices", inputs, write.site, write.step)
        call.meta, call.results, call.is_differentiable = old.meta, (old.meta,), True
        if write.numbers:  # The write made a `CopySlices` node, which the two calls share.
            call.numbers = write.numbers
            self._roots.append(call)
        return TensorValue(old.meta, tensor.requires_grad, call, is_constant=call.is_constant)


def _unseen(tensor: torch.Tensor, memory: _Memory) -> TensorValue:
    """Return the value of a tensor that no recorded call returned. It may be an alias of one."""
    meta = meta_of(tensor)
    # Asking an outdated view for its node makes a new one, or raises.
    is_outdated = memory.writes and base_of(tensor) is not tensor
    with suppress(RuntimeError):
        if not is_outdated and (node := tensor.grad_fn) is not None:
            return TensorValue(meta, True, None, tensor.output_nr, node=sequence_number(node))
    made = (value for value, _ in reversed(memory.values.values()) if value.call)
    alias = next((one for one in made if one.meta == meta), None)
    is_constant = not (tensor.requires_grad or memory.writes)
    return alias or TensorValue(meta, tensor.requires_grad, is_constant=is_constant)
