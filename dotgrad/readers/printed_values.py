"""Sizes, norms and whole tensors, as each torch version prints them."""

from __future__ import annotations

import math
import re
from decimal import Decimal

from dotgrad.base.errors import DotgradError
from dotgrad.base.wording import clipped
from dotgrad.model.node import Gradient, Shape
from dotgrad.readers.brackets import shape_of

_NUMBER = r"[-+]?(?:(?:\d{1,40}\.?\d{0,40}|\.\d{1,40})(?:[eE][-+]?\d{1,3})?|nan\b|inf\b)"
# Until torch 0.4 a common factor stood on a line of its own: `1.00000e-10 *`.
_FACTOR = r"(?:(?P<factor>1\.0{1,9}e[-+]\d{1,3}) \*\s+)?"
_SIZES = r"(?:\d{1,18}L?, ?)*(?:\d{1,18}L?)?"
_TUPLE = r"[(\[]?\s?"

_NORM = re.compile(
    rf"{_TUPLE}(?:tensor\(\[? ?|np\.float\d\d\(|Variable containing:\s)?"
    rf"{_FACTOR}(?P<number>{_NUMBER})(?![\w.]|,\d| \*)"
)
_TORCH_SIZE = re.compile(rf"{_TUPLE}torch\.Size\(\[({_SIZES})\]\)")
_PLAIN_SIZE = re.compile(rf"{_TUPLE}[(\[]({_SIZES})[)\]]")
_TENSOR = re.compile(rf"{_TUPLE}tensor\({_FACTOR}(?P<body>(?:[\s\[\],]|\.\.\.|{_NUMBER}(?!\d))+)")
_TENSOR_PART = re.compile(rf"[\[\]]|\.\.\.|{_NUMBER}")
_NONE = re.compile(rf"{_TUPLE}None\b")
# What a log gives for a gradient that is None.
NO_GRADIENT = Gradient()
NUMERIC = re.compile(r"[^\w\n]{0,3}(?:\w{1,20}[.(]\W{0,3}){0,3}\d")


def norm_at(text: str, position: int, line: int) -> tuple[Gradient, int] | None:
    """As `value_at`, but an unreadable number is an error: a log without norms passes any check."""
    value = value_at(text, position, "norm")
    if value is None and NUMERIC.match(text, position):
        shown = clipped(text[position : position + 80].partition("\n")[0], 40)
        raise DotgradError(
            f"cannot read the norm in {shown!r}; is it cut short? "
            "It takes a decimal point, as in 0.25 or 1.5e-07",
            line=line,
        )
    return value


def value_at(text: str, position: int, aspect: str | None) -> tuple[Gradient, int] | None:
    r"""What the text says of the first tensor, and where that ends. None if it is no value.

    >>> value_at("tensor(1.00000e-10 *\n1.3390, device='cuda:0')", 0, "norm")[0].norm
    1.339e-10
    """
    if found := _NONE.match(text, position):
        return NO_GRADIENT, found.end()
    if aspect == "norm":
        found = _NORM.match(text, position)
        return found and (with_norm(_scaled(found["number"], found["factor"])), found.end())
    found = _TORCH_SIZE.match(text, position)
    if found := found or (_PLAIN_SIZE.match(text, position) if aspect else None):
        return Gradient(shape=shape_of(found[1])), found.end()
    found = _TENSOR.match(text, position)
    return found and (_tensor(found["body"], found["factor"]), found.end())


def _scaled(number: str, factor: str | None) -> float:
    return float(Decimal(number) * Decimal(factor)) if factor else float(number)


def with_norm(norm: float, shape: Shape | None = None) -> Gradient:
    return Gradient(abs(norm), shape) if math.isfinite(norm) else Gradient(None, shape, False)


def _tensor(body: str, factor: str | None) -> Gradient:
    """The norm and shape of a printed tensor. With `...`, the norm and some sizes are unknown."""
    numbers = []
    sizes: list[int | None] = []
    depth = 0
    measured = math.inf  # The first list at each depth gives that dimension.
    for part in _TENSOR_PART.findall(body):
        if part == "]":
            measured = min(measured, depth)
            depth -= 1
            if depth <= 0:
                break
            continue
        if 0 < depth < measured and (size := sizes[depth - 1]) is not None:
            sizes[depth - 1] = None if part == "..." else size + 1
        if part == "[":
            depth += 1
            sizes += [0] * (depth - len(sizes))
        elif part != "...":
            numbers.append(_scaled(part, factor))
    if depth > 0:
        return Gradient(finite=all(map(math.isfinite, numbers)))
    gradient = with_norm(math.hypot(*numbers), tuple(sizes))
    return gradient._replace(norm=None) if None in sizes else gradient
