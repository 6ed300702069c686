"""What one layer is."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

# These are called by their type, however they are spelled and whatever their class is.
TYPES = (
    *("Linear", "Conv", "Embedding", "BatchNorm", "LayerNorm", "RMSNorm"),
    *("Attention", "RoPE", "GELU", "Dropout", "LoRA", "ConvTranspose", "Normalize"),
)


class Layer(NamedTuple):
    """
    Attributes:
        type: One of `TYPES`, or else the class of its module, or else its op's short name.
        ops: Each after those that feed it. The last one stands for the layer.
        main: The op that is most typical of it: the product of a Linear, not its reshapes.
        inferred: Only the wiring implies the type.
        formula: The ops that its pattern matched, without the reshapes that it was given later.
        operands: The values that its pattern names, such as `x`, or `query`, `key` and `value`.
    """

    type: str
    ops: list[int]
    main: int
    inferred: bool = False
    formula: tuple[int, ...] = ()
    operands: Mapping[str, int] = MappingProxyType({})
