"""Layers, in exports and in torchviz's files, against the modules that really ran."""

import json
import math
from collections import Counter

import pytest

import dotgrad
from tests.support import need_module

torch = need_module("torch")
torchviz = need_module("torchviz")
nn, functional = torch.nn, torch.nn.functional

WIDTH = 8
ROOT = math.sqrt(2 / math.pi)


class Spelled(nn.Module):
    """One class for all: `function` gets the input, a vector, another and a matrix."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight, self.bias = (nn.Parameter(torch.rand(WIDTH)) for _ in range(2))
        self.matrix = nn.Parameter(torch.rand(WIDTH, WIDTH))

    def forward(self, x):
        return self.function(x, self.weight, self.bias, self.matrix)


class Around(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.start, self.inner = nn.Parameter(torch.rand(2, 4, WIDTH)), inner

    def forward(self, _):
        return self.inner(self.start.sin()).cos()


def graph_of(model, source):
    x = torch.zeros(1)
    if source == "export":
        return dotgrad.capture(model, x)
    names = dict(model.named_parameters()) if source == "named" else None
    return dotgrad.read(torchviz.make_dot(model(x), names))


def layers(graph):
    data = json.loads(dotgrad.render(dotgrad.collapse(graph), "json"))
    ops = [node["id"] for node in data["nodes"] if "op" in node]
    assert sorted(op for layer in data["layers"] for op in layer["nodes"]) == ops
    return data["layers"]


def types(inner, source):
    return [layer["type"] for layer in layers(graph_of(Around(inner), source))][1:-1]


def mean(x):
    return x.mean(-1, keepdim=True)


def heads(x):
    return x.view(2, 4, 2, WIDTH // 2).transpose(1, 2)


def attend(x, scores=lambda s: s / 2, weights=lambda p: p, repeat=lambda k: k):
    q, k = heads(x), repeat(heads(x))
    return weights(scores(q @ k.transpose(-1, -2)).softmax(-1)) @ k


def angles(x):
    return torch.arange(4.0)[:, None] * torch.linspace(1, 0.1, x.shape[-1])


def cos(x):
    return angles(x).cos()


def sin(x):
    return angles(x).sin()


def swapped(x):
    return torch.cat([-x[..., WIDTH // 2 :], x[..., : WIDTH // 2]], -1)


def paired(x):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos(a) - b * sin(a), b * cos(a) + a * sin(a)], -1)


def as_complex(x):
    turned = torch.view_as_complex(x.view(2, 4, -1, 2)) * torch.polar(
        torch.ones(()), angles(x)[:, ::2]
    )
    return torch.view_as_real(turned).flatten(2)


def autocast(x, w, b, m):
    with torch.autocast("cpu"):
        return functional.linear(x, m, b)


MASK = torch.ones(4, 4).triu(1).bool()
SPELLINGS = {
    "Linear": [
        lambda x, w, b, m: functional.linear(x, m, b),
        lambda x, w, b, m: functional.linear(x, m),
        lambda x, w, b, m: functional.linear(x.transpose(0, 1), m, b),
        lambda x, w, b, m: torch.addmm(b, x.view(-1, WIDTH), m).view(x.shape),
        lambda x, w, b, m: x @ m.T + b,
        lambda x, w, b, m: torch.einsum("btd,ed->bte", x, m),
        autocast,
    ],
    "RMSNorm": [
        lambda x, w, b, m: w * (x * torch.rsqrt(mean(x.pow(2)) + 1e-6)),
        lambda x, w, b, m: (x.double() * torch.rsqrt(mean(x.double() ** 2) + 1e-6)).float() * w,
        lambda x, w, b, m: x / torch.sqrt(mean(x * x) + 1e-6) * (1 + w),
        lambda x, w, b, m: w * x * (mean(x**2) + 1e-6) ** -0.5,
        lambda x, w, b, m: functional.rms_norm(x, [WIDTH], w),
    ],
    "LayerNorm": [
        lambda x, w, b, m: w * ((x - mean(x)) / (mean((x - mean(x)) ** 2) + 1e-6).sqrt()) + b,
        lambda x, w, b, m: w * (x - mean(x)) / (x.std(-1, keepdim=True) + 1e-6) + b,
        lambda x, w, b, m: (x - mean(x)) * (x.var(-1, keepdim=True) + 1e-6).rsqrt() * w,
        lambda x, w, b, m: functional.layer_norm(x, [WIDTH], w, b),
    ],
    "GELU": [
        lambda x, *_: 0.5 * x * (1 + torch.tanh(ROOT * (x + 0.044715 * x**3))),
        lambda x, *_: 0.5 * x * (1 + torch.tanh(x * ROOT * (1 + 0.044715 * x * x))),
        lambda x, *_: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))),
    ],
    "RoPE": [
        lambda x, *_: x * cos(x) + swapped(x) * sin(x),
        lambda x, *_: (
            x * cos(x) + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin(x)
        ),
        lambda x, *_: torch.cat([paired(x[..., :4]), x[..., 4:]], -1),
        lambda x, *_: paired(x),
        lambda x, *_: x * cos(x) + torch.cat([x[..., 4:], -x[..., :4]], -1) * sin(x),
        lambda x, *_: as_complex(x),
    ],
    "Attention": [
        lambda x, *_: functional.scaled_dot_product_attention(*[heads(x)] * 3),
        lambda x, *_: functional.scaled_dot_product_attention(*[heads(x)] * 3, dropout_p=0.5),
        lambda x, *_: attend(x),
        lambda x, *_: attend(x, lambda s: (s * 0.5).masked_fill(MASK, -math.inf)),
        lambda x, *_: attend(x, lambda s: 30 * torch.tanh(s * 0.5 / 30) - 1e4 * MASK),
        lambda x, *_: attend(x, weights=lambda p: functional.dropout(p, 0.5)),
        lambda x, *_: attend(
            x, repeat=lambda k: k[:, :1, None].expand(2, 1, 2, 4, 4).flatten(1, 2)
        ),
    ],
}
LOOKALIKES = [
    lambda x, w, b, m: x @ x.transpose(1, 2),
    lambda x, w, b, m: x + (m @ m).sum(),
    lambda x, w, b, m: w * x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True)),
    lambda x, w, b, m: w * x * torch.rsqrt(mean(x.exp().pow(2)) + 1e-6),
    lambda x, w, b, m: w * x * torch.rsqrt(x.pow(2).mean() + 1e-6),
    lambda x, *_: x * torch.tanh(functional.softplus(x)),
    lambda x, *_: 0.5 * x * (1 + torch.tanh(x)),
    lambda x, *_: x * cos(x) + torch.cat([x[..., 4:], x[..., :4]], -1) * sin(x),
    lambda x, *_: x * cos(x) + swapped(x.exp()) * sin(x),
    lambda x, *_: (x @ x.transpose(1, 2)).sigmoid() @ x,
    lambda x, *_: x * 0.5,
    lambda x, *_: functional.threshold(x * 1, 0.5, 3, inplace=True),
]
# Only an export records what tells these from the real thing.
OTHER_SETTINGS = [
    lambda x, w, b, m: w * x * torch.rsqrt(mean(x.pow(4)) + 1e-6),
    lambda x, w, b, m: w * x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6),
    lambda x, *_: 0.5 * x * (1 + torch.tanh(ROOT * (x + 0.044715 * x**2))),
    lambda x, *_: (x @ x.transpose(1, 2)).softmax(0) @ x,
    lambda x, *_: (x @ x.mT).softmax(-1).mT @ x,
    lambda x, *_: (1 / (x @ x.mT)).softmax(-1) @ x,
    lambda x, *_: torch.einsum("bqk,bqd->bkd", (x @ x.mT).softmax(-1), x),
    lambda x, *_: x * 0.5 * (1 + torch.erf(x / 2)),
    lambda x, *_: x * 0.5 * (2 + torch.erf(x / math.sqrt(2))),
    lambda x, *_: 0.5 * x * (1 + torch.tanh(ROOT * (x + 0.05 * x**3))),
    lambda x, w, b, m: w * x * torch.rsqrt(mean(x.pow(2)) + 1),
    lambda x, w, b, m: w * x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6),
    lambda x, w, b, m: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6),
    lambda x, w, b, m: w * x * torch.rsqrt(mean(x.mT.reshape(x.shape).pow(2)) + 1e-6),
    lambda x, w, b, m: (x - x.mean(1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6),
    lambda x, *_: x * 0.6 + swapped(x) * 0.8,
    lambda x, *_: x * cos(x) + swapped(x) * cos(x),
    lambda x, *_: x * cos(x) + torch.cat([-x[..., :4], x[..., 4:]], -1) * sin(x),
    lambda x, *_: x * cos(x) + torch.cat([-x[..., 4:], x[..., 4:]], -1) * sin(x),
    lambda x, *_: x * cos(x) + torch.cat([-x[:, 2:], x[:, :2]], 1) * sin(x),
    lambda x, w, b, m: torch.einsum("btd,ed->btde", x, m),
    lambda x, *_: ((e := (x @ x.mT).exp()) / e.sum(-2, keepdim=True)) @ x,
]
SOURCES = pytest.mark.parametrize("source", ["export", "named", "nameless"])


@SOURCES
@pytest.mark.parametrize("kind", SPELLINGS)
def test_every_spelling_is_one_layer(kind, source):
    found = [types(Spelled(function), source) for function in SPELLINGS[kind]]
    assert found == [[kind]] * len(found)


@SOURCES
def test_a_lookalike_is_not_given_the_name(source):
    found = [
        {*SPELLINGS, "Dropout", "ReLU"}.intersection(types(Spelled(function), source))
        for function in LOOKALIKES + OTHER_SETTINGS * (source == "export")
    ]
    assert found == [set()] * len(found)


def test_a_scaled_summand_is_no_bias():
    model = Around(Spelled(lambda x, w, b, m: torch.add(x @ m, b, alpha=2).sin() @ m))
    found = [each["type"] for each in layers(graph_of(model, "export"))]
    assert found[1:-1] == ["Linear", "Add", "Sin", "Linear"]


def test_attention_is_followed_along_any_axes():
    for function in (
        lambda x, *_: (x @ x.mT).softmax(-2).mT @ x,
        lambda x, *_: ((e := (x @ x.mT).exp()) / e.sum(-1, keepdim=True)) @ x,
        lambda x, *_: x.mT @ (x @ x.mT).softmax(-1).mT,
        lambda x, *_: torch.einsum(
            "bkq,bkd->bqd", torch.einsum("bkd,bqd->bkq", x, x).softmax(1), x
        ),
    ):
        assert types(Spelled(function), "export") == ["Attention"]


def test_a_value_that_is_used_elsewhere_is_not_hidden_in_a_layer():
    def leaking(x, w, b, m):
        variance = mean(x.pow(2))
        return w * x * torch.rsqrt(variance + 1e-6) + variance

    assert "RMSNorm" not in types(Spelled(leaking), "named")


class Adapted(nn.Module):
    def __init__(self, rank):
        super().__init__()
        self.base, self.drop = nn.Linear(WIDTH, WIDTH).requires_grad_(False), nn.Dropout()
        self.down, self.up = nn.Linear(WIDTH, rank, False), nn.Linear(rank, WIDTH, False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(self.drop(x))) * 2


@SOURCES
def test_only_a_narrow_adapter_is_lora(source):
    assert types(Adapted(2), source) == ["LoRA"]
    assert types(Adapted(WIDTH), source).count("Linear") == 3


def test_what_only_the_wiring_implies_is_inferred():
    model = Around(nn.Sequential(Spelled(SPELLINGS["RMSNorm"][0]), nn.LayerNorm(WIDTH)))
    for source, expected in (("export", [False, False]), ("named", [True, False])):
        found = layers(graph_of(model, source))[1:-1]
        assert [(each["name"], each["inferred"]) for each in found] == [
            *zip(["inner.0", "inner.1"], expected, strict=True)
        ]


def test_a_small_module_is_one_layer_and_a_large_one_is_not():
    def large(x, w, b, m):
        return functional.linear(functional.linear(x, m).relu(), m)

    inner = nn.Sequential(
        nn.InstanceNorm1d(4, affine=True),
        nn.Dropout(),
        Spelled(lambda x, *_: x * x.sigmoid()),
        nn.Flatten(0, 1),
        nn.GRUCell(WIDTH, WIDTH),
        Spelled(large),
    )
    expected = ["InstanceNorm1d", "Dropout", "Spelled", "GRUCell", "Linear", "ReLU", "Linear"]
    assert types(inner, "export") == expected


def test_an_activation_of_many_steps_is_one_layer():
    def activation(x, *_):
        return torch.where(x > 0, x * x * 0.8 + x / 2, (x.clamp(max=-1).expm1() - x) * 0.8 + x / 2)

    assert types(nn.Sequential(Spelled(activation)), "export") == ["Spelled"]
    longer = Spelled(lambda x, *_: activation(x).mean(-1))
    assert len(types(nn.Sequential(longer), "export")) > 8


def test_a_model_of_one_class_is_never_one_layer():
    model = Spelled(lambda x, w, b, m: (w * b).sigmoid().exp())
    assert [each["type"] for each in layers(graph_of(model, "export"))] == ["Mul", "Sigmoid", "Exp"]


@SOURCES
def test_torchs_own_transformer(source):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, activation="gelu", batch_first=True)
    found = Counter(types(nn.TransformerEncoder(layer, 3), source))
    expected = {"Attention": 3, "Linear": 12, "LayerNorm": 6, "GELU": 3, "Add": 6}
    assert found == expected | {"Dropout" if source == "export" else "Mul": 9}
