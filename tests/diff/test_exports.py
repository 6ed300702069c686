"""Diffs of graphs that torch made."""

import copy
from dataclasses import replace

import pytest

import dotgrad
from dotgrad.model.builder import GraphBuilder
from dotgrad.model.node import Node
from tests.diff.test_sentences import told
from tests.support import need_module

torch = need_module("torch")
nn, functional = torch.nn, torch.nn.functional


def cnn(**conv):
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1, **conv),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Conv2d(4, 4, 1),
        nn.Dropout(0.5),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(16, 2),
    )


def encoder(dropout=0.0):
    layer = nn.TransformerEncoderLayer(16, 2, 8, dropout, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.fc, self.function = nn.Linear(4, 4), function

    def forward(self, x):
        return self.function(self.fc(x))


def applied(function):
    return dotgrad.capture(Applied(function), torch.ones(2, 4))


def of_cnn(model):
    return dotgrad.capture(model, torch.ones(2, 3, 8, 8))


def test_an_export_equals_the_torchviz_file_of_the_same_model():
    model = cnn()
    model[3].requires_grad_(False)
    dot = need_module("torchviz").make_dot(
        model(torch.ones(2, 3, 8, 8)), dict(model.named_parameters()), True, True
    )
    assert told(dotgrad.read(dot), of_cnn(model)) == []


def test_an_export_knows_why_there_is_no_gradient():
    model = cnn()
    frozen = copy.deepcopy(model)
    frozen[3].requires_grad_(False)
    assert told(of_cnn(model), of_cnn(frozen)) == ["3 frozen (2 parameter tensors)"]
    assert told(of_cnn(model), of_cnn(cnn(bias=False))) == ["0.bias removed"]
    spare = copy.deepcopy(model)
    spare[2].extra = nn.Parameter(torch.ones(3))
    assert told(of_cnn(model), of_cnn(spare)) == ["1 unused parameter tensor added: 2.extra"]


@pytest.mark.parametrize(
    ("before", "after", "text"),
    [
        (lambda x: x.softmax(0), lambda x: x.softmax(1), "Softmax dim 0 → 1"),
        (lambda x: x.clamp(min=0), lambda x: x.clamp(max=0), "Clamp min 0 → None, max None → 0"),
        (lambda x: x - torch.ones(4), lambda x: torch.ones(4) - x, "operands of Sub swapped"),
        (lambda x: x.chunk(2)[0].sin(), lambda x: x.chunk(2)[1].sin(), "takes result 1 of"),
        (lambda x: (x.sin(), x.cos()), lambda x: (x.cos(), x.sin()), "outputs come in another"),
        (lambda x: x.relu(), lambda x: functional.threshold(x, 1, 0), "ReLU → Threshold"),
        (
            lambda x: x.sin().add(x.cos(), alpha=2),
            lambda x: x.cos().add(x.sin(), alpha=2),
            "operands of Add swapped",
        ),
    ],
)
def test_what_only_an_export_records(before, after, text):
    (found,) = told(applied(before), applied(after))
    assert text in found


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (cnn, (2, 3, 8, 8)),
        (encoder, (2, 5, 16)),
        (lambda: encoder(dropout=0.1), (2, 5, 16)),
        (lambda: nn.LSTM(4, 8, 2), (5, 2, 4)),
        (lambda: nn.GRU(4, 8, 2), (5, 2, 4)),
    ],
)
def test_the_meta_device_gives_the_same_graph(build, shape):
    on_cpu = dotgrad.capture(build(), torch.ones(shape))
    with torch.device("meta"):
        on_meta = dotgrad.capture(build(), torch.ones(shape))
    assert told(on_cpu, on_meta) == []


def test_the_dropout_kernel_equals_a_mask_but_not_a_factor():
    kernel = applied(lambda x: torch.native_dropout(x, 0.5, True)[0])
    assert told(applied(lambda x: functional.dropout(x, 0.5)), kernel) == []
    assert told(applied(lambda x: x * 2), kernel)


def test_another_branch_is_no_renumbering():
    def routed(index):
        model = Applied(lambda x: model.experts[index](x))
        model.experts = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        return dotgrad.capture(model, torch.ones(2, 4))

    assert told(routed(0), routed(1)) == [
        "experts.1 is used in place of experts.0, which is now unused"
    ]


def test_a_longer_sequence():
    graphs = [dotgrad.capture(nn.Sequential(nn.GRU(4, 8)), torch.ones(n, 2, 4)) for n in (10, 14)]
    assert [change.kind for change in dotgrad.diff(*graphs).changes] == ["shape"]


def test_spelled_out_attention_equals_the_kernel_but_keeps_its_differences():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def attention(backend, **options):
        def attend(x):
            q, k, v = (part.view(1, 1, 2, 4) for part in (x.sin(), x.cos(), x.tanh()))
            return functional.scaled_dot_product_attention(q, k, v, **options).exp()

        with sdpa_kernel(backend):
            return applied(attend)

    fused, math = SDPBackend.FLASH_ATTENTION, SDPBackend.MATH
    assert told(attention(fused), attention(math)) == []
    assert told(attention(fused, is_causal=True), attention(math, is_causal=True)) == []
    assert told(attention(fused, is_causal=True), attention(math))
    assert told(attention(fused), attention(math, dropout_p=0.5))
    assert told(attention(math), attention(math, is_causal=True))


def test_one_cudnn_kernel_for_a_whole_recurrent_module():
    def on_cpu(hidden):
        return dotgrad.capture(nn.Sequential(nn.GRU(4, hidden)), torch.ones(5, 2, 4))

    source, builder = on_cpu(8), GraphBuilder()
    on_gpu = [node._replace(device="cuda:0") for node in source.nodes]
    weights = [builder.add(node) for node in on_gpu if node.kind == "leaf"]
    kernel = builder.add(Node("op", "CudnnRnnBackward0", module="0"), *weights)
    for output in source.outputs:
        builder.add(on_gpu[output], kernel)
    fused = replace(builder.build(), classes=source.classes)
    result = dotgrad.diff(source, fused)
    assert result.equal
    assert any("only the weights and the neighbouring layers" in note for note in result.notes)
    assert told(on_cpu(16), fused)
