"""What op names mean, across torch versions, devices and dump formats.

`ThnnConv2DBackward`, `CudnnConvolutionBackward0` and `aten::conv2d` are all a convolution:

>>> label("ThnnConv2DBackward"), label("CudnnConvolutionBackward0"), label("aten::conv2d")
('Conv', 'Conv', 'Conv')
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

Category = Literal[
    "linear", "attention", "norm", "activation", "pool", "arithmetic", "shape", "loss", "other"
]

_ATTRIBUTE, _LIST = "prim::GetAttr", "prim::ListConstruct"
_BACKWARD = re.compile(r"(?<=.)Backward(\d*)$")
_NAMESPACE = re.compile(r"^(?:\w+::)+")
_DIMENSIONS = re.compile(r"(?<=[a-z])[123][dD](?=$|[A-Z])")


def _inverted(table: dict[str, str]) -> dict[str, str]:
    return {word.lower(): key for key, words in table.items() for word in words.split()}


# Kernels and old spellings, by the name that a person uses. `2d` and its like are left out.
_LABELS = _inverted(
    {
        "Conv": "Conv Convolution ConvNd ThnnConv ThnnConvDilated ThnnConvDepthwise SlowConv "
        "SlowConvDilated ConvDepthwise MkldnnConvolution CudnnConvolution MiopenConvolution "
        "MiopenDepthwiseConvolution MpsConvolution ConvolutionOverrideable "
        "NnpackSpatialConvolution",
        "ConvTranspose": "ConvTranspose ThnnConvTranspose SlowConvTranspose "
        "CudnnConvolutionTranspose MiopenConvolutionTranspose MpsConvolutionTranspose",
        "Linear": "Linear Addmm ThAddmm MkldnnLinear MpsLinear Gemm Dense",
        "MatMul": "Mm Bmm Matmul Mv",
        "BatchNorm": "BatchNorm NativeBatchNorm ThnnBatchNorm CudnnBatchNorm MiopenBatchNorm "
        "NativeBatchNormLegit NativeBatchNormLegitNoTraining NativeBatchNormLegitNoStats "
        "BatchNormWithUpdate BatchNormNoUpdate BatchNormalization",
        "LayerNorm": "LayerNorm NativeLayerNorm",
        "GroupNorm": "GroupNorm NativeGroupNorm",
        "RMSNorm": "RmsNorm FusedRmsNorm",
        "Attention": "ScaledDotProductAttention ScaledDotProductFlashAttention "
        "ScaledDotProductFlashAttentionForCpu ScaledDotProductEfficientAttention "
        "ScaledDotProductCudnnAttention ScaledDotProductFusedAttentionOverrideable "
        "ScaledDotProductAttentionMathForMps FlashAttention EfficientAttention CudnnAttention",
        "RNN": "CudnnRnn MkldnnRnnLayer MiopenRnn LstmMps",
        "LSTMCell": "ThnnFusedLstmCell",
        "GRUCell": "ThnnFusedGruCell",
        "ReLU": "Relu",
        "LeakyReLU": "LeakyRelu",
        "PReLU": "Prelu PreluKernel",
        "GELU": "Gelu",
        "SiLU": "Silu",
        "ELU": "Elu",
        "Softmax": "Softmax SafeSoftmax",
        "MaxPool": "MaxPool MaxPoolWithIndices MkldnnMaxPool",
        "AvgPool": "AvgPool MkldnnAvgPool AveragePool",
        "AdaptiveAvgPool": "AdaptiveAvgPool MkldnnAdaptiveAvgPool",
        "AdaptiveMaxPool": "AdaptiveMaxPool",
        "Upsample": "Upsample UpsampleBilinear UpsampleNearest UpsampleBicubic UpsampleLinear "
        "UpsampleTrilinear",
        "Dropout": "Dropout NativeDropout FusedDropout",
        "Add": "Add ThAdd",
        "Sub": "Sub ThSub",
        "Mul": "Mul ThMul",
        "Div": "Div ThDiv",
        "View": "View UnsafeView",
        "Reshape": "Reshape ReshapeAlias MkldnnReshape",
        "Split": "Split UnsafeSplit SplitWithSizes UnsafeSplitWithSizes",
        "Transpose": "T Transpose",
        "Cat": "Cat Concat Concatenate",
        "Cast": "ToCopy",
        "GridSampler": "GridSampler CudnnGridSampler",
        "AffineGrid": "AffineGridGenerator CudnnAffineGridGenerator",
        "CTCLoss": "CtcLoss CudnnCtcLoss MiopenCtcLoss",
        "NLLLoss": "NllLoss",
        "MSELoss": "MseLoss",
    }
)

# Before version 1, torch ran ReLU as a threshold. `ThresholdBackward0` is today's `F.threshold`.
_OLD_RELUS = frozenset({"ThresholdBackward", "ThresholdBackward1"})

# Labels that cover ops which compute different things, such as nearest and bilinear upsampling.
_LOOSE_LABELS = frozenset({"MatMul", "Upsample", "Transpose", "Split", "Linear"})
_SIZED_LABELS = frozenset({"MaxPool", "AvgPool", "AdaptiveAvgPool", "AdaptiveMaxPool"})

# Where the family is not the label. Today's `Convolution` is also the transposed one, a CPU
# records dropout as the product with a mask, and an old file's threshold may be a ReLU.
_FAMILIES = _inverted(
    {
        "Conv": "ConvTranspose",
        "Mul": "Dropout",
        "ReLU": "Threshold",
        "Reshape": "View",
        "Addmm": "Addmm ThAddmm",
        "Linear": "Linear MkldnnLinear MpsLinear",
        "Split": "Split UnsafeSplit",
        "SplitWithSizes": "SplitWithSizes UnsafeSplitWithSizes",
    }
)

# Their overload 1 only tells in-place from out-of-place, or a scalar operand from a tensor.
_SECOND_OVERLOAD_IS_ALIKE = re.compile(
    "Add|Sub|Rsub|Mul|Div|Conv|BatchNorm|ReLU|LeakyReLU|ELU|Celu|Hardtanh|Clamp(Min|Max)?"
    "|MaskedFill|Upsample|Transpose|Unsqueeze|CTCLoss"
)

_CATEGORIES = _inverted(
    {
        "linear": "Conv ConvTranspose Linear LazyLinear MatMul Baddbmm Addmv Dot Embedding "
        "EmbeddingBag Einsum Bilinear RNN LSTM GRU LSTMCell GRUCell",
        "attention": "Attention MultiheadAttention",
        "norm": "BatchNorm LayerNorm GroupNorm InstanceNorm RMSNorm",
        "activation": "ReLU ReLU6 LeakyReLU PReLU GELU SiLU ELU SELU CELU Mish GLU Sigmoid Tanh "
        "Hardtanh Hardswish Hardsigmoid Softplus Softmax LogSoftmax LogSigmoid Threshold",
        "pool": "MaxPool AvgPool AdaptiveAvgPool AdaptiveMaxPool Upsample Mean Sum Max Min Amax "
        "Std Var Logsumexp",
        "arithmetic": "Add Sub Rsub Mul Div Neg Pow Sqrt Rsqrt Exp Log Abs Sin Cos Erf Clamp "
        "Where MaskedFill Addcmul Reciprocal Dropout AutogradAdd",
        "shape": "View Reshape Transpose Permute Expand Squeeze Unsqueeze Flatten Clone Alias "
        "Contiguous Cast AsStrided Select Slice Split Chunk Unbind Cat Stack Index IndexSelect "
        "Gather CopySlices Repeat Roll ConstantPadNd",
        "loss": "NLLLoss MSELoss L1Loss SmoothL1Loss HuberLoss CrossEntropyLoss KlDiv CtcLoss "
        "BinaryCrossEntropy BinaryCrossEntropyWithLogits",
    }
)


@lru_cache(maxsize=4096)
def stem(op: str) -> str:
    """The name without its namespace and its last `Backward`.

    >>> stem("MaxBackward1"), stem("aten::log_softmax"), stem("ReluBackwardBackward0")
    ('Max', 'LogSoftmax', 'ReluBackward')
    """
    bare = _NAMESPACE.sub("", op)
    if bare != op and bare.islower():
        return bare.title().replace("_", "") or op
    return _BACKWARD.sub("", bare) or op


@lru_cache(maxsize=4096)
def label(op: str) -> str:
    """The short name that pictures and messages use."""
    name = "ReLU" if op in _OLD_RELUS else stem(op)
    return _LABELS.get(_DIMENSIONS.sub("", name).replace("_", "").lower(), name)


@lru_cache(maxsize=4096)
def category(op: str) -> Category:
    """The broad class of an op, which sets its colour."""
    key = _DIMENSIONS.sub("", label(op)).replace("_", "").lower()
    return _CATEGORIES.get(key, "other")  # type: ignore[return-value]


@lru_cache(maxsize=4096)
def family(op: str) -> str:
    """A key that is the same for all spellings of one computation.

    >>> family("ThnnConv2DBackward") == family("CudnnConvolutionBackward0")
    True
    >>> family("MaxBackward0"), family("MaxBackward1"), family("MkldnnMaxPool2DBackward0")
    ('Max', 'Max/1', 'MaxPool2D')
    """
    name = label(op)
    key = stem(op) if name in _LOOSE_LABELS else name
    key = _FAMILIES.get(key.lower(), key)
    if key == name and (name in _SIZED_LABELS or name == "NLLLoss"):
        key += dimensions(op)
    key = _DIMENSIONS.sub(lambda match: match[0].upper(), key)
    suffix = _BACKWARD.search(op)
    overload = suffix[1] if suffix else ""
    if overload in ("", "0") or (overload == "1" and _SECOND_OVERLOAD_IS_ALIKE.fullmatch(name)):
        return key
    return f"{key}/{overload}"


def dimensions(op: str) -> str:
    """
    >>> dimensions("aten::conv1d"), dimensions("ConvolutionBackward0")
    ('1D', '')
    """
    found = _DIMENSIONS.search(stem(op))
    return found[0].upper() if found else ""


def is_commutative(op: str) -> bool:
    """Whether the order of the op's inputs is of no consequence."""
    return label(op) in ("Add", "Mul", "Maximum", "Minimum", "Dot", "AutogradAdd")


def is_concat(op: str) -> bool:
    """Whether the op gathers any number of like inputs."""
    return label(op) in ("Cat", "Stack")


def is_constant(op: str) -> bool:
    return op in ("prim::Constant", "onnx::Constant", "Constant")


def literals(names: Sequence[str | None], inputs: Sequence[Sequence[int]]) -> set[int]:
    """The ops that only name a value: constants, lists of them, and attributes of `self`.

    `names` has each node's op, or None for a tensor.
    """
    found: set[int] = set()
    if not any(is_constant(name) or name == _ATTRIBUTE for name in set(names) if name):
        return found
    for node, (name, sources) in enumerate(zip(names, inputs, strict=True)):
        if name == _ATTRIBUTE:
            sources = [source for source in sources if names[source] is not None]
        if (
            name
            and (is_constant(name) or name in (_ATTRIBUTE, _LIST))
            and found.issuperset(sources)
        ):
            found.add(node)
    return found
