import pytest

from dotgrad.model import ops

SPELLINGS = [
    "ConvolutionBackward0 ThnnConv2DBackward ConvNdBackward MkldnnConvolutionBackward "
    "CudnnConvolutionBackward0 MpsConvolutionBackward0 ThnnConvDilated2DBackward aten::conv2d",
    "NativeBatchNormBackward0 ThnnBatchNormBackward BatchNormBackward CudnnBatchNormBackward0 "
    "MiopenBatchNormBackward0",
    "ScaledDotProductFlashAttentionForCpuBackward0 ScaledDotProductFlashAttentionBackward0 "
    "ScaledDotProductEfficientAttentionBackward0 ScaledDotProductCudnnAttentionBackward0",
    "ReluBackward0 ReluBackward1 ThresholdBackward ThresholdBackward1",
    "AddBackward AddBackward0 AddBackward1 ThAddBackward",
    "AddmmBackward AddmmBackward0 ThAddmmBackward",
    "ViewBackward0 UnsafeViewBackward0 ReshapeAliasBackward0",
    "MaxPool2dBackward MaxPool2DWithIndicesBackward0 MkldnnMaxPool2DBackward0",
    "UpsampleBilinear2DBackward0 UpsampleBilinear2DBackward1",
    "GridSampler2DBackward0 CudnnGridSamplerBackward0",
    "CtcLossBackward0 CudnnCtcLossBackward1",
]
DISTINCT = [
    "MaxBackward0",
    "MaxBackward1",
    "MeanBackward0",
    "MeanBackward1",
    "SumBackward0",
    "SumBackward1",
    "PowBackward0",
    "PowBackward1",
    "PowBackward2",
    "DivBackward0",
    "DivBackward2",
    "SubBackward0",
    "RsubBackward1",
    "UpsampleNearest2DBackward0",
    "UpsampleNearestExact2DBackward0",
    "UpsampleBilinear2DAaBackward0",
    "MaxPool3DWithIndicesBackward0",
    "AvgPool2DBackward0",
    "MmBackward0",
    "BmmBackward0",
    "TBackward0",
    "TransposeBackward0",
    "SoftmaxBackward0",
    "LogSoftmaxBackward0",
    "Log1PBackward0",
    "Log2Backward0",
    "Log10Backward0",
    "ThresholdBackwardBackward0",
    "CatBackward0",
    "StackBackward0",
]


@pytest.mark.parametrize("spellings", SPELLINGS)
def test_spellings_of_one_computation_share_a_family(spellings):
    assert len(set(map(ops.family, spellings.split()))) == 1


def test_different_computations_do_not():
    names = DISTINCT + [spellings.split()[0] for spellings in SPELLINGS]
    assert len(set(map(ops.family, names))) == len(names)


def test_only_symmetric_ops_are_commutative():
    assert all(map(ops.is_commutative, ["AddBackward0", "ThAddBackward", "aten::mul"]))
    assert not any(map(ops.is_commutative, ["SubBackward0", "MmBackward0", "CatBackward0"]))


@pytest.mark.parametrize(
    ("op", "label", "category"),
    [
        ("CudnnConvolutionBackward0", "Conv", "linear"),
        ("aten::log_softmax", "LogSoftmax", "activation"),
        ("CudnnCtcLossBackward0", "CTCLoss", "loss"),
        ("ThresholdBackward1", "Threshold", "activation"),
        ("GroupedMmBackward0", "GroupedMm", "linear"),
        ("TopkBackward0", "Topk", "pool"),
        ("UpsampleNearestExact2DBackward0", "Upsample", "pool"),
        ("UpsampleBilinear2DAaBackward0", "Upsample", "pool"),
        ("ReflectionPad2DBackward0", "ReflectionPad2D", "shape"),
        ("ClampMinBackward0", "ClampMin", "arithmetic"),
        ("ThresholdBackward0", "Threshold", "activation"),
        ("aten::threshold", "Threshold", "activation"),
        ("MyFunctionBackward", "MyFunction", "other"),
    ],
)
def test_labels_and_categories(op, label, category):
    assert (ops.label(op), ops.category(op)) == (label, category)
