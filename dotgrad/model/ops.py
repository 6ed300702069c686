"""What an op's name tells, across torch versions, devices and dump formats.

`ThnnConv2DBackward`, `CudnnConvolutionBackward0` and `aten::conv2d` are all a convolution:

>>> label("ThnnConv2DBackward"), label("CudnnConvolutionBackward0"), label("aten::conv2d")
('Conv', 'Conv', 'Conv')
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, get_args

Category = Literal[
    "linear", "attention", "norm", "activation", "pool", "arithmetic", "shape", "loss", "other"
]

_ATTRIBUTE, _LIST = "prim::GetAttr", "prim::ListConstruct"
_BACKWARD = re.compile(r"(?<=.)Backward(\d*)$")
_NAMESPACE = re.compile(r"^(?:\w+::)+")
_DIMENSIONS = re.compile(r"(?<=[a-z])[123][dD](?=$|[A-Z])")


def inverted(table: dict[str, str]) -> dict[str, str]:
    """Each word of a value, in lower case, with its key."""
    return {word.lower(): key for key, words in table.items() for word in words.split()}


# Kernels and old spellings, by the name that a person uses. `2d` and `3d` are left out.
_LABELS = inverted(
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
        "BatchNormWithUpdate BatchNormNoUpdate BatchNormalization NativeBatchNormLegitFunctional "
        "BatchNormWithUpdateFunctional",
        "LayerNorm": "LayerNorm NativeLayerNorm",
        "GroupNorm": "GroupNorm NativeGroupNorm",
        "RMSNorm": "RmsNorm FusedRmsNorm",
        "Attention": "ScaledDotProductAttention ScaledDotProductFlashAttention "
        "ScaledDotProductFlashAttentionForCpu ScaledDotProductEfficientAttention "
        "ScaledDotProductCudnnAttention ScaledDotProductFusedAttentionOverrideable "
        "ScaledDotProductAttentionMathForMps FlashAttention EfficientAttention CudnnAttention",
        "LSTM": "Lstm",
        "GRU": "Gru",
        "ReLU6": "Relu6",
        "RNN": "RnnTanh RnnRelu CudnnRnn MkldnnRnnLayer MiopenRnn LstmMps",
        "LSTMCell": "LstmCell ThnnFusedLstmCell",
        "GRUCell": "GruCell ThnnFusedGruCell",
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
        "UpsampleTrilinear UpsampleNearestExact UpsampleBilinearAa UpsampleBicubicAa "
        "UpsampleLanczosAa Interpolate",
        "Dropout": "Dropout NativeDropout FusedDropout",
        "Add": "Add ThAdd Iadd",
        "Sub": "Sub ThSub Isub",
        "Mul": "Mul ThMul Imul",
        "Div": "Div ThDiv Truediv Itruediv",
        "View": "View UnsafeView",
        "Reshape": "Reshape ReshapeAlias MkldnnReshape",
        "Split": "Split UnsafeSplit SplitWithSizes UnsafeSplitWithSizes",
        "Transpose": "T Transpose",
        "Cat": "Cat Concat Concatenate",
        "Select": "Getitem",
        "Cast": "To Float Half ConvertElementType ToCopy",
        "GridSampler": "GridSampler CudnnGridSampler",
        "AffineGrid": "AffineGridGenerator CudnnAffineGridGenerator",
        "CTCLoss": "CtcLoss CudnnCtcLoss MiopenCtcLoss",
        "NLLLoss": "NllLoss",
        "MSELoss": "MseLoss",
    }
)

# Today the names of all torch's own ops end in a number.
_OLD_NAMES = re.compile(
    r"(?:T|Addmm|View|Expand|ConvNd|Threshold|(?:Th|Thnn|Cudnn|Mkldnn|Native)[A-Z]\w+)Backward"
    "|ConvNd"
)

# Labels that cover ops which compute different things, such as nearest and bilinear upsampling.
_LOOSE_LABELS = frozenset({"MatMul", "Upsample", "Transpose", "Split", "Linear"})
_SIZED_LABELS = frozenset({"MaxPool", "AvgPool", "AdaptiveAvgPool", "AdaptiveMaxPool"})

# Where the family is not the label. Today's `Convolution` is also the transposed one, a CPU
# records dropout as the product with a mask, and an old file's threshold may be a ReLU.
_FAMILIES = inverted(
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
    "|Threshold|MaskedFill|Upsample|Transpose|Unsqueeze|CTCLoss"
)

# Arguments that autograd's node may not keep. A whole-model export adds these.
SCALARS = frozenset({"other", "eps", "p", "value"})

# Ops that give each value of their one input another place or type, and compute nothing.
RESHAPES = frozenset(
    {"View", "Reshape", "Flatten", "Unflatten", "Squeeze", "Unsqueeze", "AsStrided", "ViewAs"}
    | {"Transpose", "Permute", "Movedim", "Expand", "ExpandAs", "Repeat"}
    | {"Clone", "Alias", "Contiguous", "Cast", "TypeAs", "Detach"}
)
SELECTIONS = frozenset({"Select", "Slice", "Narrow", "Split", "Chunk", "Unbind"})
# These too only pass on values of their inputs. A pad or a scatter brings in others.
_COPIES = frozenset(
    {"Cat", "Stack", "Index", "UnsafeIndex", "IndexSelect", "Gather", "Take", "MaskedSelect"}
    | {"Diagonal", "Roll", "Flip", "Unfold", "PixelShuffle", "PixelUnshuffle", "ChannelShuffle"}
)

_CATEGORIES = inverted(
    {
        "linear": "Conv ConvTranspose ConvTbc Linear LazyLinear MatMul GroupedMm Baddbmm Addbmm "
        "Addmv Addr Dot Vdot Embedding EmbeddingBag Einsum Bilinear Trilinear RNN LSTM GRU RNNCell "
        "LSTMCell GRUCell LoRA",
        "attention": "Attention MultiheadAttention RoPE",
        "norm": "BatchNorm SyncBatchNorm LayerNorm GroupNorm InstanceNorm RMSNorm "
        "LocalResponseNorm WeightNormInterface Normalize",
        "activation": "ReLU ReLU6 LeakyReLU PReLU RReLU RreluWithNoise GELU SiLU ELU SELU CELU "
        "Mish GLU Sigmoid Tanh Hardtanh Hardswish Hardsigmoid Hardshrink Softshrink Softplus "
        "Softmax MaskedSoftmax LogSoftmax LogSigmoid Threshold",
        "pool": "MaxPool AvgPool AdaptiveAvgPool AdaptiveMaxPool FractionalMaxPool LPPool "
        "MaxUnpool Upsample GridSampler Mean Sum Nansum Prod Max Min Amax Amin Median Std Var "
        "StdMean VarMean Norm LinalgVectorNorm Logsumexp Cumsum Cumprod Cummax Logcumsumexp Topk "
        "Kthvalue Sort",
        "arithmetic": "Add Sub Rsub Mul Div Neg Pow Sqrt Rsqrt Exp Exp2 Expm1 Log Log1P Log2 Log10 "
        "Logit Logaddexp Abs Sign Sgn Sin Cos Tan Asin Acos Atan Atan2 Sinh Cosh Erf Erfc Clamp "
        "ClampMin ClampMax Maximum Minimum Round Floor Ceil Trunc Fmod Remainder NanToNum Lerp "
        "Where MaskedFill Tril Triu Addcmul Addcdiv Reciprocal Dropout AutogradAdd",
        "shape": " ".join(RESHAPES | SELECTIONS | _COPIES) + " DiagEmbed CopySlices Scatter "
        "ScatterAdd ScatterReduce SliceScatter SelectScatter MaskedScatter IndexAdd IndexCopy "
        "IndexPut IndexPutImpl Im2Col Col2Im ViewAsReal ViewAsComplex ConstantPadNd ConstantPad "
        "ZeroPad ReflectionPad ReplicationPad CircularPad",
        "loss": "NLLLoss MSELoss L1Loss SmoothL1Loss HuberLoss CrossEntropyLoss KlDiv CtcLoss "
        "BinaryCrossEntropy BinaryCrossEntropyWithLogits BCELoss BCEWithLogitsLoss KLDivLoss "
        "SoftMarginLoss MultiMarginLoss MultilabelMarginLoss",
    }
)

# The length of `next_functions`, for the ops that have more than one input in any torch version.
_MOST_INPUTS = {
    label: count
    for count, labels in {
        2: "Add Sub Rsub Mul Div Pow Atan2 Logaddexp Maximum Minimum ClampMin ClampMax Fmod "
        "Remainder Where MaskedFill AutogradAdd MatMul GroupedMm Dot PReLU GridSampler MSELoss "
        "CopySlices Scatter ScatterAdd ScatterReduce SliceScatter SelectScatter MaskedScatter "
        "IndexAdd IndexCopy IndexPut IndexPutImpl",
        3: "Linear Conv ConvTranspose BatchNorm LayerNorm GroupNorm Clamp Lerp Addcmul Addcdiv",
    }.items()
    for label in labels.split()
}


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
    name = stem(op)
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
    """The number of axes that the op works on, if its name has it.

    >>> dimensions("aten::conv1d"), dimensions("ConvolutionBackward0")
    ('1D', '')
    """
    found = _DIMENSIONS.search(stem(op))
    return found[0].upper() if found else ""


@lru_cache(maxsize=4096)
def rank(op: str) -> int:
    """Lowest for the op that best describes a group of ops, such as a product among reshapes."""
    return get_args(Category).index(category(op))


def most_inputs(op: str) -> int | None:
    """How many of the op's inputs can need a gradient; None if any number, or if not known.

    >>> most_inputs("TanhBackward0"), most_inputs("MulBackward0"), most_inputs("CatBackward0")
    (1, 2, None)
    """
    is_unary = category(op) in ("activation", "pool", "arithmetic", "shape") and not is_concat(op)
    return _MOST_INPUTS.get(label(op), 1 if is_unary else None)


def is_move(op: str) -> bool:
    """Whether the op only moves data: it reshapes, copies or casts a tensor, or takes a part."""
    return label(op) in RESHAPES or label(op) in SELECTIONS


def keeps_values(op: str) -> bool:
    """Whether each value of the op's result is a value of an input: it moves, picks or joins."""
    return is_move(op) or label(op) in _COPIES


def is_from_old_torch(op: str) -> bool:
    """Whether the name is from a torch so old that it recorded ReLU as a threshold."""
    return _OLD_NAMES.fullmatch(op) is not None


@lru_cache(maxsize=4096)
def is_commutative(op: str) -> bool:
    """Whether the order of the op's inputs does not matter."""
    return label(op) in ("Add", "Mul", "Maximum", "Minimum", "Dot", "AutogradAdd")


def is_concat(op: str) -> bool:
    """Whether the op joins any number of tensors."""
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
