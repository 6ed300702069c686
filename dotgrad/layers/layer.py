"""The type for one layer, and the names of the known kinds of layer."""

from __future__ import annotations

from typing import NamedTuple

# These are called by their type, however they are spelled and whatever their class is.
TYPES = (
    *("Linear", "Conv", "Embedding", "BatchNorm", "LayerNorm", "RMSNorm"),
    *("Attention", "RoPE", "GELU", "Dropout", "LoRA", "ConvTranspose", "Normalize"),
)


class Layer(NamedTuple):
    """The ops that a person would call one layer, such as the six of an RMSNorm.

    Attributes:
        type: One of `TYPES`, or else the class of its module, or else its op's short name.
        ops: Each after those that feed it. The last op is the layer's id.
        main: Its most typical op: the product of a Linear, not its reshapes.
        inferred: Only the wiring implies the type.
    """

    type: str
    ops: list[int]
    main: int
    inferred: bool = False
