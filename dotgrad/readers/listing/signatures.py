"""Which inputs each op takes, in the order in which torchviz visits them.

Costs say how surprising a departure is: about 1 if unusual, 3 if rare, 6 if nearly impossible.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Literal, NamedTuple

from dotgrad.model import ops

Family = Literal["conv", "matrix", "norm", "concat", "elementwise", "unary", "other"]


class Slot(NamedTuple):
    """One argument.

    Attributes:
        omitted: The cost of leaving it empty. An input that needs no gradient is not drawn.
        misused: The cost of a parameter where data belongs, or the reverse.
    """

    takes: Literal["data", "weight", "bias", "any"]
    omitted: float
    misused: float = 0.0


class OpSignature(NamedTuple):
    """`further` is the cost of each input beyond the slots, or None where there can be none."""

    family: Family
    slots: tuple[Slot, ...]
    further: float | None = None


WEIGHT_NORMS = ("WeightNormInterface", "WeightNormCudaInterface")
# Their further operands hardly ever need a gradient.
_WITH_CONSTANTS = ("Pow", "Rsub", "Clamp", "MaskedFill")

_DATA = Slot("data", 3, 2.5)
_WEIGHT = Slot("weight", 3, 6)
_BIAS = Slot("bias", 0, 6)
_OPERAND = Slot("any", 6)
_OPTIONAL = Slot("any", 0)
_SCALE, _SHIFT = Slot("weight", 1.5, 6), Slot("bias", 1.5, 6)

RESULT = OpSignature("unary", (Slot("any", 3),))
LEAF = OpSignature("other", ())
OUTPUTS = OpSignature("other", (_OPERAND,), further=2)
_UNKNOWN = OpSignature("other", (_OPERAND,), further=1)

_SIGNATURES = {
    label: signature
    for labels, signature in {
        "Conv ConvTranspose": OpSignature("conv", (_DATA, _WEIGHT, _BIAS)),
        "Linear": OpSignature("matrix", (Slot("bias", 1.5, 2), _DATA, Slot("weight", 3, 3))),
        "Mm": OpSignature("matrix", (_DATA, Slot("weight", 3, 1))),
        "Embedding EmbeddingBag": OpSignature("other", (Slot("weight", 6, 3),)),
        "BatchNorm LayerNorm GroupNorm InstanceNorm": OpSignature("norm", (_DATA, _SCALE, _SHIFT)),
        "RMSNorm PReLU": OpSignature("norm", (_DATA, _SCALE)),
        "Add": OpSignature("elementwise", (_OPERAND, Slot("any", 0.3))),
        "Mul Sub Div Where CopySlices": OpSignature("elementwise", (_OPERAND, Slot("any", 0.2))),
        "MatMul Dot": OpSignature("other", (_OPERAND, Slot("any", 1.5))),
        "Addcmul Addcdiv Baddbmm": OpSignature("other", (_OPERAND, Slot("any", 1), Slot("any", 1))),
        "Cat Stack": OpSignature("concat", (_OPERAND, Slot("any", 1)), further=0),
        "PixelShuffle PixelUnshuffle": OpSignature("other", (Slot("data", 6, 2),)),
        " ".join(WEIGHT_NORMS): OpSignature("other", (_OPERAND, _OPERAND)),
        "NoneType": LEAF,
        "Attention": OpSignature("other", (_DATA, _DATA, _DATA, Slot("any", 0))),
        "RNN LSTMCell GRUCell": OpSignature("other", (_OPERAND, Slot("any", 1)), further=0),
    }.items()
    for label in labels.split()
}


@lru_cache(maxsize=4096)
def signature_of(op: str) -> OpSignature:
    label, stem, category = ops.label(op), ops.stem(op), ops.category(op)
    if stem == "Linear":
        return OpSignature("matrix", (_DATA, _WEIGHT, _BIAS))
    if known := _SIGNATURES.get(stem) or _SIGNATURES.get(label):
        return known
    if category == "loss":
        return OpSignature("other", (_OPERAND, _OPTIONAL))
    if ops.most_inputs(op) != 1 and label not in _WITH_CONSTANTS:
        return _UNKNOWN
    takes_any = category == "shape" and (not is_padding(label) or label == "ConstantPadNd")
    return OpSignature("unary", (_OPERAND if takes_any else Slot("data", 6, 2),))


def is_padding(label: str) -> bool:
    return label.endswith(("Pad1D", "Pad2D", "Pad3D", "PadNd"))
