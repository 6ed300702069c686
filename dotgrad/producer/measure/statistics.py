"""The statistics of gradients, computed where they lie and fetched all at once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from dotgrad.model.node import Gradient, Shape
from dotgrad.producer.tensors import dense_values, gathered, meta_of

_USUAL_TYPES = (torch.float32, torch.bfloat16, torch.float16)


class PendingGradient(NamedTuple):
    """A gradient whose three scalars stand at `position` of a `StatisticsBuffer`."""

    shape: Shape | None
    elements: int
    position: int


class StatisticsBuffer:
    """Scalars on any devices. Reading each at once would make the host wait for the device."""

    def __init__(self) -> None:
        self._scalars: list[torch.Tensor] = []
        self._values: dict[int, float] = {}

    def add(self, gradient: torch.Tensor) -> PendingGradient:
        """Note the largest magnitude, the sum of squares relative to it, and the nonzeros.

        Squares of the values themselves leave float32 at 1e-23 and 1e19, which is just where
        vanishing and exploding gradients are.
        """
        values = _stored_values(gradient)
        if values.numel():
            least, most = torch.aminmax(values)
            peak = torch.maximum(-least, most)
            squares = (values / torch.where(peak > 0, peak, 1)).square_().sum()
            # On a CPU, counting is ten times as fast for booleans as for floats.
            scalars = [peak, squares, values.bool().count_nonzero().to(peak.dtype)]
        else:
            scalars = [values.new_zeros(())] * 3
        self._scalars += scalars
        return PendingGradient(meta_of(gradient).shape, gradient.numel(), len(self._scalars) - 3)

    def add_sum(self, gradient: torch.Tensor) -> int:
        """Note only the sum, which is enough for `is_finite`."""
        return self.add_scalar(_stored_values(gradient).sum())

    def add_scalar(self, scalar: torch.Tensor) -> int:
        self._scalars.append(scalar)
        return len(self._scalars) - 1

    def fetch(self) -> None:
        """Bring everything to the host, in one transfer from each device."""
        by_device: dict[torch.device, list[int]] = {}
        for position, scalar in enumerate(self._scalars):
            by_device.setdefault(scalar.device, []).append(position)
        for positions in by_device.values():
            values = torch.stack([self._scalars[position] for position in positions]).tolist()
            self._values.update(zip(positions, values, strict=True))

    def value(self, position: int) -> float:
        return self._values[position]

    def is_finite(self, position: int) -> bool:
        return math.isfinite(self._values[position])

    def gradient(self, parts: Sequence[PendingGradient], scale: float = 1) -> Gradient:
        """The parts taken as one tensor, divided by `scale`. They are the results of one op."""
        shape = parts[0].shape if len(parts) == 1 else None
        rows = [[self._values[part.position + at] for at in range(3)] for part in parts]
        elements = sum(part.elements for part in parts) or 1
        zero_share = _short(max(1 - sum(nonzeros for _, _, nonzeros in rows) / elements, 0))
        norm = math.hypot(*(peak * math.sqrt(squares) for peak, squares, _ in rows)) / scale
        if not math.isfinite(norm):
            return Gradient(None, shape, False, None, None, zero_share)
        peak = max((peak for peak, _, _ in rows), default=0) / scale
        rms = norm / math.sqrt(elements)
        return Gradient(_short(norm), shape, True, _short(rms), _short(abs(peak)), zero_share)


def floats(tensor: torch.Tensor) -> torch.Tensor | None:
    """Only this rank's values: what is asked of them differs from rank to rank."""
    with torch._C.DisableTorchFunction():
        values = dense_values(tensor.detach()) if tensor.is_floating_point() else None
    return values if values is not None and values.element_size() > 1 else None


def gradient_values(gradient: torch.Tensor | None) -> torch.Tensor | None:
    """The same for a gradient, which may be sparse or complex. This runs for each, in each step."""
    if gradient is None:
        return None
    is_plain = type(gradient) is torch.Tensor and gradient.layout == torch.strided
    if is_plain and gradient.dtype in _USUAL_TYPES and not (gradient.is_nested or gradient.is_meta):
        return gradient.detach() if gradient.requires_grad else gradient
    values = gradient._values() if gradient.is_sparse else gradient
    return floats(values.abs() if values.is_complex() else values)


def total(values: torch.Tensor) -> torch.Tensor:
    """The cheapest number that is finite only if all the values are. float16 would overflow."""
    return values.sum(dtype=torch.float32 if values.dtype == torch.float16 else None)


def _stored_values(gradient: torch.Tensor) -> torch.Tensor:
    """A plain real tensor of at least float32, with all the values that may not be zero."""
    values: torch.Tensor = gathered(gradient.detach())
    if values.is_nested:
        values = torch.cat([part.flatten() for part in values.unbind()])
    elif values.is_sparse:
        values = values.coalesce().values()
    elif values.layout != torch.strided:
        values = values.to_dense()
    if values.is_complex():
        values = values.abs()
    if type(values) is not torch.Tensor:
        values = values.as_subclass(torch.Tensor)
    if type(values).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"a {type(values).__name__} does not hold its own values")
    return values if values.dtype == torch.float64 else values.float()


def _short(value: float) -> float:
    """Rounded to the precision of float32."""
    return float(f"{value:.7g}")
