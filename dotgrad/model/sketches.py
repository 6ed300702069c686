"""How far apart two tensors are, as estimated from their sketches, and how far they may be."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dotgrad.model.node import Sketch

# Well above the error that other kernels, or another order of summing, cause in a deep model.
TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}
_EXACT = 1e-11
PROJECTIONS = 8


def tolerance_of(dtype: str | None) -> float:
    """The relative distance that rounding in this dtype can explain."""
    name = {"complex64": "float32", "complex128": "float64"}.get(dtype or "", dtype or "")
    return TOLERANCES.get(name, TOLERANCES["bfloat16"] if "float" in name else _EXACT)


def distance(ours: Sketch, theirs: Sketch) -> float:
    """‖a − b‖ / max(‖a‖, ‖b‖). Infinite if only one is finite, and NaN if neither is.

    An output that is partly finite has a second sketch after its first, which is then used.
    """
    if len(ours) == len(theirs) == 2 * (1 + PROJECTIONS):
        ours, theirs = ours[1 + PROJECTIONS :], theirs[1 + PROJECTIONS :]
    finite = [all(map(math.isfinite, sketch[1:])) for sketch in (ours, theirs)]
    if not all(finite) or len(ours) != len(theirs):
        return math.inf if any(finite) else math.nan
    apart = rms([a - b for a, b in zip(ours[1:], theirs[1:], strict=True)])
    if 0 < ours[0] < math.inf and 0 < theirs[0] < math.inf:
        apart = max(apart, abs(ours[0] - theirs[0]))
    return apart and apart / max(norm(ours), norm(theirs))


def norm(sketch: Sketch) -> float:
    """The stored norm, or an estimate from the projections if it overflowed or underflowed."""
    return sketch[0] if 0 < sketch[0] < math.inf else rms(sketch[1:])


def rms(numbers: Sequence[float]) -> float:
    return math.hypot(*numbers) / math.sqrt(len(numbers) or 1)
