"""Numbers that are computed on a device, and reach the host together and later.

Each request returns a dict. Numbers of the CPU are in it at once, and those of an accelerator after
the next `fetch`, which is the only call that waits for the device. Nothing here makes a temporary
of a tensor's size on an accelerator.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from dotgrad.producer import internals
from dotgrad.producer.tensors import dense_values

K = TypeVar("K")

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_USUAL_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_PRIME = 2**24 - 3  # The largest that float32 holds exactly.


class _Unread(NamedTuple):
    """The elements of `tensors`, in order, are the values of `keys`."""

    tensors: Sequence[torch.Tensor]
    keys: Sequence[Any]
    into: dict[Any, float]


class Readings:
    """Hooks on any thread may make requests. Call `pack` and `fetch` outside a backward pass."""

    def __init__(self) -> None:
        self._requests: list[_Unread] = []
        self._packs: dict[torch.device, list[torch.Tensor]] = defaultdict(list)
        self._packed: dict[torch.device, list[_Unread]] = defaultdict(list)
        self._waiting: deque[Callable[[], None]] = deque()

    @property
    def waiting_devices(self) -> set[torch.device]:
        return {*self._packs, *(request.tensors[0].device for request in self._requests)}

    def numbers(self, scalars: Mapping[K, torch.Tensor | None]) -> dict[K, float]:
        """The value of each tensor of one element."""
        found: dict[K, float] = {}
        for key, scalar in scalars.items():
            if scalar is not None and scalar.is_cpu:
                found[key] = scalar.item()
            elif scalar is not None:  # A pack has the widest type of its parts.
                wide = torch.promote_types(scalar.dtype, torch.float32)
                self._request([scalar.reshape(()).to(wide)], [key], found)
        return found

    def sizes(self, tensors: Mapping[K, torch.Tensor | None]) -> dict[K, float]:
        """Some norm of each readable tensor: enough to tell zeros, infinity and NaN."""
        return self._norms(tensors, {}, [math.inf])

    def norms(
        self,
        tensors: Mapping[K, torch.Tensor | None],
        into: dict[K, float] | None = None,
        *,
        may_be_huge: bool = False,
    ) -> dict[K, float]:
        """The L2 norm of each readable tensor.

        An accelerator's squares overflow from 1e19 on. With `may_be_huge`, the largest absolute
        value then stands in for the norm, at the cost of a second kernel.
        """
        orders = [2.0, math.inf] if may_be_huge else [2.0]
        return self._norms(tensors, {} if into is None else into, orders)

    def _norms(
        self, tensors: Mapping[K, torch.Tensor | None], found: dict[K, float], orders: list[float]
    ) -> dict[K, float]:
        for (device, dtype), group in _grouped(tensors).items():
            is_cpu, values = device.type == "cpu", [*group.values()]
            # The CPU would copy a tensor to widen it, and only float16 needs that for its range.
            is_kept = dtype == torch.float64 or (is_cpu and dtype == torch.bfloat16)
            for order in [2] if is_cpu else orders:  # The CPU's other norms are 15 times slower.
                norms = internals.foreach_norm(values, dtype if is_kept else torch.float32, order)
                self._request(norms, [*group], found)
            for key in [key for key in group if is_cpu and found[key] == math.inf]:
                found[key] = float(torch.linalg.vector_norm(group[key], dtype=torch.float64))
        return found

    def checksums(self, tensors: Mapping[K, torch.Tensor | None]) -> dict[K, float]:
        """A sum of each tensor's bits, which shows the least change of any value."""
        found: dict[K, float] = {}
        for (_, dtype), group in _grouped(tensors).items():
            kind = _INTEGERS[dtype.itemsize]
            # A sum in a wider type would copy the tensor.
            sums = torch.stack([one.view(kind).sum(dtype=kind) for one in group.values()])
            self._request([(sums.long() % _PRIME).float()], [*group], found)
        return found

    def _request(
        self, tensors: Sequence[torch.Tensor], keys: Sequence[K], into: dict[K, float]
    ) -> None:
        """Put the elements of one vector, or of scalars on one device, under these keys."""
        if tensors[0].is_cpu:
            is_vector = len(keys) > len(tensors)
            values = tensors[0].tolist() if is_vector else map(torch.Tensor.item, tensors)
            into.update(zip(keys, values, strict=True))
        else:
            self._requests.append(_Unread(tensors, keys, into))

    def pack(self) -> None:
        """Copy what was asked for into one tensor on each device, to free the scalars' memory."""
        by_device: dict[torch.device, list[torch.Tensor]] = defaultdict(list)
        for request in self._requests:
            by_device[request.tensors[0].device] += request.tensors
            self._packed[request.tensors[0].device].append(request._replace(tensors=()))
        self._requests = []
        for device, tensors in by_device.items():
            self._packs[device].append(torch.hstack(tensors))

    def fetch(self) -> None:
        """Bring all requested numbers to the host. This waits once for each device."""
        self.pack()
        for device in [*self._packs]:
            values = iter(torch.cat(self._packs.pop(device)).tolist())
            for _, keys, into in self._packed.pop(device):
                for key, value in zip(keys, values, strict=False):
                    if into.get(key, math.inf) == math.inf:  # See `may_be_huge`.
                        into[key] = value

    def when_read(self, work: Callable[[], None]) -> None:
        """Have `catch_up` call this once all numbers so far have arrived, after earlier work."""
        self._waiting.append(work)

    def catch_up(self, *, may_wait: bool) -> None:
        if may_wait:
            self.fetch()
        while self._waiting and not (self._requests or self._packs):
            self._waiting.popleft()()


def are_finite(numbers: Iterable[float]) -> bool:
    return math.isfinite(sum(numbers))


def readable_values(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """This rank's values as a plain real tensor; None if there are none. This runs often."""
    if tensor is None:
        return None
    if type(tensor) in _PLAIN and tensor.dtype in _USUAL_TYPES and tensor.layout is torch.strided:
        # FSDP frees the memory of a gathered weight between its uses.
        if tensor.is_meta or tensor.is_nested or not tensor.untyped_storage().nbytes():
            return None
        values = tensor.detach() if tensor.requires_grad else tensor
        return values if values.numel() else None
    with internals.without_torch_function():
        if torch.nn.parameter.is_lazy(tensor):
            return None
        stored = internals.sparse_values(tensor.detach()) if tensor.is_sparse else tensor.detach()
        dense = dense_values(stored.abs() if stored.is_complex() else stored)
        if dense is None or not dense.is_floating_point() or dense.element_size() == 1:
            return None
        return dense.as_subclass(torch.Tensor) if dense.numel() else None


def _grouped(
    tensors: Mapping[K, torch.Tensor | None],
) -> dict[tuple[torch.device, torch.dtype], dict[K, torch.Tensor]]:
    """Group the tensors by device and dtype, so that one kernel can read each group."""
    groups: dict[tuple[torch.device, torch.dtype], dict[K, torch.Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if (values := readable_values(tensor)) is not None:
            groups[values.device, values.dtype][key] = values
    return groups
