"""Describes the content of a constant tensor as one number, a mask in words, or a sketch.

    torch.zeros(2, 8)                  0
    torch.ones(8, 8).tril().bool()     causal
    a table of cosines                 its norm and eight projections

The axes along which a tensor only repeats are left out, so the batch size plays no part.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from itertools import dropwhile

import torch

from dotgrad.model.node import ADDED, MASKED, Constant
from dotgrad.producer.capture.arguments import digest, text_of
from dotgrad.producer.capture.sketches import Sketcher
from dotgrad.producer.internals import unobserved
from dotgrad.producer.tensors import dense_values, is_distributed, meta_of

Content = Constant | str

# A model builds the same small table in each layer, and looking it up beats reading it again.
_SMALL = 4096


class Contents:
    def __init__(self) -> None:
        self._known: dict[Hashable, Content] = {}

    def of(self, tensor: torch.Tensor) -> Content | None:
        """Return None if its values cannot be read, as on `meta`."""
        with unobserved():
            if tensor.layout != torch.strided and not (tensor.is_meta or tensor.is_mkldnn):
                return _sparse(tensor)
            if is_distributed(tensor) or tensor.is_quantized or dense_values(tensor) is None:
                return None
            values = tensor.detach()
            if 0 in values.stride():
                values = values[tuple(slice(None if step else 1) for step in values.stride())]
            if values.numel() > _SMALL:
                return _content(values)
            key = values.shape, values.dtype, *values.flatten().tolist()
            if key not in self._known:
                self._known[key] = _content(values)
            return self._known[key]


def _sparse(tensor: torch.Tensor) -> Content:
    entries = tensor.detach().to_sparse().coalesce()
    places = Sketcher().of(entries.indices())
    pattern = f"pattern {digest(str(places))}"
    return Constant(
        tuple(tensor.shape), meta_of(tensor).dtype, Sketcher().of(entries.values()), pattern
    )


def _content(values: torch.Tensor) -> Content:
    if not values.numel():
        return "empty"
    if values.element_size() == 1 and values.is_floating_point():  # Few ops take 8-bit floats.
        values = values.float()
    for axis, size in enumerate(values.shape):
        first = values.narrow(axis, 0, 1) if size > 1 else values
        # The last slice is a cheap first test.
        if size > 1 and first.equal(values.narrow(axis, -1, 1)) and (values == first).all():
            values = first
    if values.numel() == 1:
        number = values.item()
        return text_of(float(f"{number:.7g}")) if type(number) is float else str(number)
    values = values.reshape([*dropwhile((1).__eq__, values.shape)])
    shape, dtype, _ = meta_of(values)
    if values.dtype == torch.bool:
        return Constant(shape or (), dtype, mask=_pattern(values))
    if values.is_complex():
        return Constant(shape or (), dtype, Sketcher().of(values))
    low, high = (each.item() for each in values.aminmax())
    if (low, high) == (0, 1) and values.count_nonzero() == (values == 1).count_nonzero():
        return Constant(shape or (), dtype, mask=_pattern(values.bool()))
    mask = None
    if low <= MASKED and values.is_floating_point():
        hidden = values <= max(low, -1e9)
        mask, values = _pattern(~hidden) + ADDED, values.masked_fill(hidden, 0)
        if not values.any():
            return Constant(shape or (), dtype, mask=mask)
    if not high < math.inf:
        odd = values.isfinite().logical_not()
        mask, values = f"{mask or 'finite'} but for {_pattern(odd)}", values.masked_fill(odd, 0)
    return Constant(shape or (), dtype, Sketcher().of(values), mask)


def _pattern(is_set: torch.Tensor) -> str:
    """Describe a boolean mask. Its rows are queries and its columns keys."""
    if is_set.dim() == 2:
        plain, inverted = _band(is_set), _band(~is_set)
        if inverted and (not plain or ("causal" in inverted and "causal" not in plain)):
            return f"not {inverted}"
        if plain:
            return plain
    # A pattern and its opposite share a digest, since one may hide what the other keeps.
    first = bool(is_set.flatten()[0])
    return f"{'' if first else 'not '}pattern {digest(str(Sketcher().of(is_set == first)))}"


def _band(is_set: torch.Tensor) -> str | None:
    """Describe a matrix in which exactly one range of diagonals is set. Else return None."""
    rows, columns = is_set.shape
    # From the bottom left corner, up the first column and along the first row.
    border = [*is_set[1:, 0].flip(0).tolist(), *is_set[0].tolist()]
    if True not in border or not is_set[1:, 1:].equal(is_set[:-1, :-1]):
        return None
    low = border.index(True) - (rows - 1)
    high = low + border.count(True) - 1
    if False in border[low + rows - 1 : high + rows]:
        return None
    is_open = low == 1 - rows
    if high == 0:
        return "causal" if is_open else f"causal, window {1 - low}"
    if low == -high:
        return f"window ±{high}"
    if is_open or high == columns - 1:
        return f"up to diagonal {high}" if is_open else f"from diagonal {low}"
    return f"diagonals {low} to {high}"
