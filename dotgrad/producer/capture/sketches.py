"""A few numbers for each tensor, from which the distance between two tensors can be estimated.

A sketch is the norm, and eight projections on fixed random directions. A norm alone would not
notice a permutation. The tensor is read as rows of a prime length, which no model's own shapes
share, and a weighted sum of the rows brings it down to one in a single pass.

Only the values and their order count: not the shape, the strides or the device.
"""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch.nn.utils.rnn import pad_sequence

from dotgrad.model.node import Sketch
from dotgrad.producer.tensors import dense_values, is_distributed

# Stored sketches depend on these three.
_PROJECTIONS = 8
_ROW = 1021
_ROWS_AT_ONCE = 1024
# Small tensors are projected together, since a torch call costs more than their arithmetic.
_BATCH = 256
_DIGITS = {torch.float32: 7, torch.float64: 15}


class Sketcher:
    """Computes where the tensors lie, and makes the host wait only in `fetch`."""

    def __init__(self) -> None:
        self._count = 0
        self._waiting: dict[tuple[torch.device, torch.dtype], list[_Reduced]] = {}
        self._batches: list[tuple[list[int], torch.Tensor]] = []
        self._fetched: dict[int, Sketch] = {}

    def add(self, tensor: torch.Tensor) -> int | None:
        """The number to `fetch` the sketch by; None if the tensor's values cannot be read."""
        with _unobserved():
            is_readable = not (is_distributed(tensor) or tensor.is_quantized)
            values = dense_values(tensor) if is_readable else None
            if values is None:
                return None
            self._count += 1
            row, squares = _reduced(values.detach())
            waiting = self._waiting.setdefault((row.device, row.dtype), [])
            waiting.append((self._count, row, squares))
            if len(waiting) == _BATCH:
                self._project(waiting)
            return self._count

    def fetch(self, number: int, divisor: float = 1) -> Sketch:
        if number not in self._fetched:
            with _unobserved():
                for waiting in filter(None, self._waiting.values()):
                    self._project(waiting)
                for numbers, batch in self._batches:
                    digits = _DIGITS[batch.dtype]
                    for each, row in zip(numbers, batch.tolist(), strict=True):
                        self._fetched[each] = tuple([_stored(value, digits) for value in row])
                self._batches.clear()
        return tuple(value / divisor for value in self._fetched[number])

    def _project(self, waiting: list[_Reduced]) -> None:
        rows = pad_sequence([row for _, row, _ in waiting], batch_first=True)
        directions = _tables(rows.device, rows.dtype)[1][:, : rows.shape[1]]
        squares = rows.square().sum(1)
        if large := [at for at, (_, _, total) in enumerate(waiting) if total is not None]:
            squares[large] = torch.stack([total for _, _, total in waiting if total is not None])
        # A product of two matrices might run in TF32.
        columns = [squares.sqrt(), *[rows.mv(direction) for direction in directions]]
        self._batches.append(([number for number, _, _ in waiting], torch.stack(columns, 1)))
        waiting.clear()


# A tensor's number, its one row, and its sum of squares if that is not the row's.
_Reduced = tuple[int, torch.Tensor, torch.Tensor | None]


def _stored(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}") if math.isfinite(value) else math.inf


def _reduced(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    flat = (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values).ravel()
    is_exact = flat.dtype == torch.float64 or not (flat.is_floating_point() or flat.is_mps)
    dtype = torch.float64 if is_exact else torch.float32
    if len(flat) <= _ROW:
        return flat.to(dtype, copy=True), None
    weights = _tables(flat.device, dtype)[0]
    row, squares = flat.new_zeros(_ROW, dtype=dtype), []
    for number, piece in enumerate(flat.split(_ROW * _ROWS_AT_ONCE)):  # type: ignore[no-untyped-call]
        part = piece.to(dtype)
        (rows, rest), first = divmod(len(part), _ROW), number % _ROWS_AT_ONCE
        row.addmv_(part[: rows * _ROW].view(rows, _ROW).T, weights[first : first + rows])
        row[:rest].add_(part[rows * _ROW :])
        squares.append(part.dot(part))
    return row, squares[0] if len(squares) == 1 else torch.stack(squares).sum()


@cache
def _tables(device: torch.device, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights of rows, and the directions. Their mean square is 1, and none is small.

    `random()` is the one generator that is promised to stay the same in every version.
    """
    draw, scale = random.Random(0).random, math.sqrt(12 / 13)
    count = 2 * _ROWS_AT_ONCE + _PROJECTIONS * _ROW
    numbers = [math.copysign(scale * (0.5 + draw()), draw() - 0.5) for _ in range(count)]
    with torch.inference_mode(False):
        table = torch.tensor(numbers, dtype=dtype, device=device)
    return table[: 2 * _ROWS_AT_ONCE], table[2 * _ROWS_AT_ONCE :].view(_PROJECTIONS, _ROW)


@contextmanager
def _unobserved() -> Iterator[None]:
    """No mode sees the ops inside, so a selective checkpoint does not count them. Nor autocast."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
    ):
        yield
