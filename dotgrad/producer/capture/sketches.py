"""Reduces a tensor to a few numbers, from which its distance to another can be estimated.

A sketch is the norm, and eight projections on fixed random directions. A norm alone would not
notice a permutation. The tensor is read as rows of a prime length, which no model's own shapes
share, and a weighted sum of the rows brings it down to one in a single pass.

Only the values and their order count: not the shape, the strides or the device.
"""

from __future__ import annotations

import math
import random
from collections.abc import Hashable
from functools import cache

import torch

from dotgrad.model.node import Sketch
from dotgrad.model.sketches import PROJECTIONS
from dotgrad.producer.internals import unobserved
from dotgrad.producer.tensors import dense_values, is_distributed

# Stored sketches depend on these two, and on `PROJECTIONS`.
_ROW = 1021
_ROWS_AT_ONCE = 1024
# For a small tensor a torch call costs more than its arithmetic, so it is copied for a batch.
_SMALL = 2**15
_BATCH = 2**18
_DIGITS = {torch.float32: "%.7g ", torch.float64: "%.15g "}


class Sketcher:
    """Computes sketches on the tensors' own device, and waits for that only in `fetch`."""

    def __init__(self) -> None:
        self._count = 0
        self._waiting: dict[Hashable, dict[int, torch.Tensor]] = {}
        self._batches: list[tuple[list[int], torch.Tensor]] = []
        self._fetched: dict[int, Sketch] = {}

    def add(self, tensor: torch.Tensor, *, may_change: bool = True) -> int | None:
        """Return the number to `fetch` the sketch by, or None if the values cannot be read."""
        with unobserved():
            if is_distributed(tensor) or tensor.is_quantized or dense_values(tensor) is None:
                return None
            self._count += 1
            values, size = tensor.detach(), tensor.numel()
            if size > _SMALL:
                self._batches.append(([self._count], _sketches(values[None])))
                return self._count
            key = values.shape, values.dtype, values.device
            alike = self._waiting.setdefault(key, {})
            alike[self._count] = values.clone() if may_change else values
            if len(alike) * size > _BATCH:
                self._flush(key)
            return self._count

    def of(self, tensor: torch.Tensor) -> Sketch | None:
        number = self.add(tensor, may_change=False)
        return None if number is None else self.fetch(number)

    def of_partly_finite(self, tensor: torch.Tensor) -> Sketch:
        """Sketch it with a number in place of each of NaN, inf and -inf. Empty if none is finite.

        Together those numbers weigh about as much as the finite values, so neither hides the other.
        """
        with unobserved():
            values = tensor.detach().to("cpu", torch.promote_types(tensor.dtype, torch.float32))
            finite = values[values.isfinite()]
            if not 0 < finite.numel() < values.numel():
                return ()
            size = (float(finite.norm()) or 1) / math.sqrt(values.numel() - finite.numel())
            return self.of(values.nan_to_num(2 * size, size, -size)) or ()

    def fetch(self, number: int, divisor: float = 1) -> Sketch:
        if number not in self._fetched:
            with unobserved():
                for key in list(self._waiting):
                    self._flush(key)
                for numbers, batch in self._batches:
                    form = _DIGITS[batch.dtype] * batch.shape[1]
                    rows = batch.nan_to_num(math.inf, math.inf, math.inf).tolist()
                    for each, row in zip(numbers, rows, strict=True):
                        self._fetched[each] = tuple(map(float, (form % tuple(row)).split()))
                self._batches.clear()
        sketch = self._fetched[number]
        return sketch if divisor == 1 else tuple(value / divisor for value in sketch)

    def _flush(self, key: Hashable) -> None:
        alike = self._waiting.pop(key)
        self._batches.append(([*alike], _sketches(torch.stack([*alike.values()]))))


def _sketches(batch: torch.Tensor) -> torch.Tensor:
    """Sketch each `batch[i]`. No two matrices are multiplied, since that might run in TF32."""
    if batch.is_complex():
        batch = torch.view_as_real(batch.resolve_conj())
    is_exact = batch.dtype == torch.float64 or not (batch.is_floating_point() or batch.is_mps)
    dtype, count = torch.float64 if is_exact else torch.float32, len(batch)
    weights, directions = _tables(batch.device, dtype)
    sums, squares = batch.new_zeros(count, _ROW, dtype=dtype), batch.new_zeros(count, dtype=dtype)
    pieces = batch.reshape(count, -1).split(_ROW * _ROWS_AT_ONCE, 1)  # type: ignore[no-untyped-call]
    for number, piece in enumerate(pieces):
        part = piece.to(dtype)
        (rows, rest), first = divmod(part.shape[1], _ROW), number % _ROWS_AT_ONCE
        whole, factors = part[:, : rows * _ROW].view(count, rows, _ROW), weights[first:][:rows]
        if count == 1:  # These make no copy.
            sums[0].addmv_(whole[0].T, factors)
            # A float32 sum of many squares drifts, so each row has its own.
            squares += torch.linalg.vector_norm(whole[0], dim=1).square().sum()
            squares += part[0, rows * _ROW :].square().sum()
        else:
            sums += (whole * factors[:, None]).sum(1)
            squares += torch.linalg.vector_norm(part, dim=1).square()
        sums[:, :rest] += part[:, rows * _ROW :]
    return torch.stack([squares.sqrt(), *map(sums.mv, directions)], 1)


@cache
def _tables(device: torch.device, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the weights of rows, and the directions.

    Their mean square is 1, and none is small. `random()` is the one generator that is promised
    to stay the same in every version.
    """
    draw, scale = random.Random(0).random, math.sqrt(12 / 13)
    count = 2 * _ROWS_AT_ONCE + PROJECTIONS * _ROW
    numbers = [math.copysign(scale * (0.5 + draw()), draw() - 0.5) for _ in range(count)]
    with torch.inference_mode(False):
        table = torch.tensor(numbers, dtype=dtype, device=device)
    return table[: 2 * _ROWS_AT_ONCE], table[2 * _ROWS_AT_ONCE :].view(PROJECTIONS, _ROW)
