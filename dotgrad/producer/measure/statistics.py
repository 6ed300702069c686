"""The statistics of one gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from dotgrad.model.node import Gradient, Shape
from dotgrad.producer.measure.readings import Readings
from dotgrad.producer.tensors import gathered, meta_of

_CHUNK = 2**17  # Elements that the CPU widens at a time.


class PendingGradient(NamedTuple):
    """`numbers` has the `least` and `most` value, the `norm` and the count of `nonzeros`."""

    shape: Shape | None
    elements: int
    numbers: dict[str, float]


def pending_gradient(gradient: torch.Tensor, readings: Readings) -> PendingGradient:
    values = _stored_values(gradient)
    if values.is_cpu or not values.numel():
        numbers = _on_cpu(values)
    else:
        least, most = torch.aminmax(values)
        wide = torch.promote_types(values.dtype, torch.float32)
        # Unlike `count_nonzero`, the norm of order 0 makes no mask.
        norm, nonzeros = (torch.linalg.vector_norm(values, order, dtype=wide) for order in (2, 0))
        numbers = readings.numbers(
            {"least": least, "most": most, "norm": norm, "nonzeros": nonzeros}
        )
    return PendingGradient(meta_of(gradient).shape, gradient.numel(), numbers)


def combined(parts: Sequence[PendingGradient], scale: float = 1) -> Gradient:
    """The results of one op taken as one tensor, divided by `scale`. Fetch the readings first."""
    shape = parts[0].shape if len(parts) == 1 else None
    rows = [part.numbers for part in parts]
    elements = sum(part.elements for part in parts) or 1
    zero_share = _short(max(1 - sum(row["nonzeros"] for row in rows) / elements, 0))
    ends = [abs(row[end]) / scale for row in rows for end in ("least", "most")]
    if not all(map(math.isfinite, ends)):
        return Gradient(None, shape, False, None, None, zero_share)
    peak, norm = max(ends, default=0), math.hypot(*(row["norm"] for row in rows)) / scale
    if not peak / 2 <= norm < math.inf:  # Squares underflow below 1e-23 and overflow at 1e19.
        norm = peak
    rms = norm / math.sqrt(elements)
    return Gradient(_short(norm), shape, True, _short(rms), _short(peak), zero_share)


def _on_cpu(values: torch.Tensor) -> dict[str, float]:
    """Compute in float64. The CPU's float32 norm of a large tensor is off by over 1e-4."""
    least, most = map(float, torch.aminmax(values)) if values.numel() else (0, 0)
    squares = nonzeros = 0.0
    for chunk in torch.split(values.flatten(), _CHUNK) if values.numel() else ():
        wide = chunk.double()
        squares += float(wide.dot(wide))
        nonzeros += int(chunk.bool().count_nonzero())  # Ten times as fast as for floats.
    return {"least": least, "most": most, "norm": math.sqrt(squares), "nonzeros": nonzeros}


def _stored_values(gradient: torch.Tensor) -> torch.Tensor:
    """A plain real tensor with all the values that may not be zero."""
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
    return values if values.element_size() > 1 else values.float()


def _short(value: float) -> float:
    """Round to the precision of float32."""
    return float(f"{value:.7g}")
