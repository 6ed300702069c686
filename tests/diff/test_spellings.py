"""Other spellings are no change, and what only looks like one is."""

import pytest

import dotgrad
from tests.diff.test_sentences import mlp, told
from tests.nets import Net, parse


def conv(op):
    return lambda net, x: net.op(op, x, net.leaf("c.weight", 8, 8, 3, 3), net.leaf("c.bias", 8))


def conv_then_bias(net, x, also_use_product=False):
    product = net.op("CudnnConvolutionBackward", x, net.leaf("c.weight", 8, 8, 3, 3))
    y = net.op("Add", product, net.op("View", net.leaf("c.bias", 8)))
    return net.op("Sub", y, product if also_use_product else y)


def conv_twice_used(net, x):
    y = conv("Convolution")(net, x)
    return net.op("Sub", y, y)


def old_linear(net, x):
    bias, weight = net.leaf("fc.bias", 8), net.leaf("fc.weight", 8, 8)
    return net.op("ThAddmmBackward", net.op("ExpandBackward", bias), x, net.op("TBackward", weight))


def strided_linear(net, x):
    product = net.op("Mm", net.op("View", x), net.op("T", net.leaf("fc.weight", 8, 8)))
    return net.op("Add", net.op("UnsafeView", product), net.leaf("fc.bias", 8))


def linear(net, x):
    return net.linear(x, "fc")


@pytest.mark.parametrize(
    ("today", "other"),
    [
        ([conv("Convolution")], [conv("MkldnnConvolutionBackward")]),
        ([conv("Convolution")], [conv("CudnnConvolutionTransposeBackward")]),
        ([conv_twice_used], [conv_then_bias]),
        ([linear], [old_linear]),
        (["View", linear, "View"], [strided_linear]),
        ([linear, "Relu"], [old_linear, "ThresholdBackward1"]),
        (["View"], ["Clone", "UnsafeView"]),
        ([linear, "Relu"], [old_linear, "ThresholdBackward0"]),
        (["Mul"], ["NativeDropout"]),
    ],
)
def test_a_spelling_is_counted_and_listed_only_when_strict(today, other):
    before, after = mlp(*today), mlp(*other)
    result = dotgrad.diff(before, after)
    assert result.equal
    assert "written differently" in result.notes[0]
    assert result.added + result.removed + result.changed + result.rewired == []
    assert {change.kind for change in dotgrad.diff(before, after, strict=True).changes} == {
        "respelled"
    }


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([conv("CudnnConvolutionBackward")], [conv("CudnnConvolutionTransposeBackward")]),
        ([conv_twice_used], [lambda net, x: conv_then_bias(net, x, also_use_product=True)]),
        (["Relu"], ["ThresholdBackward0"]),
        (["Relu"], ["ThresholdBackward1"]),
        ([linear, "ThresholdBackward0"], [old_linear, "ThresholdBackward1"]),
        (["Relu", "Relu"], ["Relu", "ThresholdBackward1"]),
        (["NativeDropout", "Mul"], ["NativeDropout", "NativeDropout"]),
        ([lambda net, x: net.op("Mul", x, x)], ["NativeDropout"]),
        (["MaxBackward0"], ["MaxBackward1"]),
        (["UpsampleNearest2D"], ["UpsampleBilinear2D"]),
        (["Sin"], ["Clone", "Sin"]),
    ],
)
def test_a_real_change_is_not_taken_for_a_spelling(before, after):
    assert told(mlp(*before), mlp(*after))
    assert told(mlp(*after), mlp(*before))


def test_a_file_without_output_tensors():
    net = Net()
    net.op("Tanh", net.linear(None, "first"))
    assert told(net.builder.build(), mlp()) == []


def test_a_diagram_has_no_order_of_edges():
    before = parse("digraph { a -> c; b -> c; a -> b }")
    assert told(before, parse("digraph { a -> b; b -> c; a -> c }")) == []
    assert told(before, parse("digraph { a -> b -> c }")) == ["edge removed from a to c"]


def test_constants_of_torchscript():
    def script(value):
        return parse(
            f"graph(%x : Tensor):\n  %1 : int = prim::Constant[value={value}]()\n"
            "  %y : Tensor = aten::softmax(%x, %1)\n  return (%y)\n"
        )

    (text,) = told(script(1), script(2))
    assert text.startswith("Constant value 1 → 2")
