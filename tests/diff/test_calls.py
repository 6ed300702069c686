"""Two exports are compared by their calls, and torch says whether an edit changes anything."""

import json
from dataclasses import replace

import pytest

import dotgrad
from tests.accelerator import on_device
from tests.diff.models import Decoder, eager, exported, functional, kernel, nn, torch
from tests.diff.test_exports import Applied
from tests.diff.test_sentences import told

X = torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(0))
SDPA = "F.scaled_dot_product_attention(h, h.sin(), h.cos()"
SCORES = "h @ h.sin().mT / 2"
TRUE = "torch.ones(4, 4).bool()"
FILLED = f"({SCORES}).masked_fill({{}}, -1e9).softmax(-1) @ h.cos()"
RMS = "h * torch.rsqrt({}.pow(2).mean(-1, keepdim=True) + 1e-3) * w"


class Coded(nn.Module):
    def __init__(self, code):
        super().__init__()
        torch.manual_seed(0)
        self.fc, self.code = nn.Linear(4, 4), code
        self.W, self.w = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(4))
        self.register_buffer("keep", torch.ones(4, 4).tril().triu(-1).bool())

    def forward(self, x):
        names = {"h": self.fc(x), "x": x, "W": self.W, "w": self.w, "keep": self.keep}
        ids = x.argmax(1)
        return eval(self.code, {"torch": torch, "F": functional, "ids": ids, **names})


def coded(code, **options):
    return dotgrad.capture(Coded(code), X, **options)


def behaviour(code):
    model = Coded(code)
    result = model(X).flatten()
    (gradient,) = torch.autograd.grad(result.sin().sum(), model.fc.weight, materialize_grads=True)
    return torch.cat([result, gradient.flatten()])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("F.linear(h, W, w)", "h @ W.T + w"),
        ("F.linear(h, W, w)", "w + F.linear(h, W)"),
        ("F.linear(h, W, w)", "F.linear(h, W) + w[:, None]"),
        ("F.linear(h, W, w)", "F.linear(h, W).add(w, alpha=2)"),
        ("F.linear(h, W, w)", "h @ W + w"),
        ("torch.addmm(w, h[0], W)", "h[0] @ W + w"),
        ("F.conv1d(h, W[..., None], w)", "F.conv1d(h, W[..., None]) + w[:, None]"),
        ("F.conv1d(h, W[..., None], w)", "F.conv1d(h, W[..., None]) + w[None]"),
        ("F.cross_entropy(h, ids)", "F.nll_loss(h.log_softmax(1), ids)"),
        ("F.cross_entropy(h, ids)", "F.nll_loss(h.log_softmax(2), ids)"),
        ("F.cross_entropy(h, ids, label_smoothing=0.5)", "F.nll_loss(h.log_softmax(1), ids)"),
        ("F.rms_norm(h, (4,), w, 1e-3)", RMS.format("h")),
        ("F.rms_norm(h, (4,), w, 1e-2)", RMS.format("h")),
        ("F.rms_norm(h, (4,), w, 1e-3)", RMS.format("h.detach()")),
        ("F.rms_norm(h, (4,), w, 1e-3)", RMS.replace(") +", ").bfloat16().float() +").format("h")),
        ("F.adaptive_avg_pool2d(h, 1)", "h.mean((-1, -2), keepdim=True)"),
        ("F.adaptive_avg_pool1d(h, 1)", "h.mean(1, keepdim=True).mT"),
        ("F.relu6(9 * h)", "F.hardtanh(9 * h, 0, 6)"),
        ("F.relu6(9 * h)", "F.hardtanh(9 * h, 0, 1)"),
        ("h.norm(dim=-1)", "torch.linalg.vector_norm(h, dim=2)"),
        ("h.norm(1, (1, 2))", "torch.linalg.norm(h, 1, (1, 2))"),
        ("torch.hstack([h, x])", "torch.cat([h, x], 1)"),
        ("torch.vstack([h, x])", "torch.cat([h, x])"),
        ("torch.max(h, x)", "torch.maximum(h, x)"),
        ("h[:, -1]", "h[:, 3]"),
        ("h + x", "h + x.detach()"),
        ("h * h", "h * h.detach()"),
        (f"{SDPA})", f"({SCORES}).softmax(-1) @ h.cos()"),
        (f"{SDPA})", f"({SCORES}).softmax(-1).detach() @ h.cos()"),
        (f"{SDPA})", f"({SCORES}).bfloat16().float().softmax(-1) @ h.cos()"),
        (f"{SDPA})", f"({SCORES} * torch.arange(4)).softmax(-1) @ h.cos()"),
        (f"{SDPA}, W)", f"(W + {SCORES}).softmax(-1) @ h.cos()"),
        (f"{SDPA}, keep)", f"({SCORES}).masked_fill(keep == 0, -1e9).softmax(-1) @ h.cos()"),
        (f"{SDPA}, keep)", f"({SCORES}).masked_fill(keep == 0, 0).softmax(-1) @ h.cos()"),
        (f"{SDPA}, keep)", f"torch.where(keep, {SCORES}, -1e9).softmax(-1) @ h.cos()"),
        (f"{SDPA}, keep)", f"({SCORES} + keep).softmax(-1) @ h.cos()"),
        (f"{SDPA}, x < 1)", f"({SCORES}).masked_fill(~(x < 1), -1e9).softmax(-1) @ h.cos()"),
        (f"{SDPA}, x < 1)", f"({SCORES}).masked_fill(x < 1, -1e9).softmax(-1) @ h.cos()"),
        (f"{SDPA}, x < 1)", f"({SCORES} + torch.where(x < 1, 0, -1e9)).softmax(-1) @ h.cos()"),
        (f"{SDPA}, x < 1)", f"{SDPA}, (x < 1).float())"),
        (f"{SDPA}, {TRUE}.tril(1))", FILLED.format(f"{TRUE}.triu(2)")),
        (f"{SDPA}, {TRUE}.tril(2))", FILLED.format(f"{TRUE}.triu(2)")),
        (f"{SDPA}, {TRUE}.triu())", FILLED.format(f"{TRUE}.tril(-1)")),
    ],
)
def test_equal_just_where_torch_gives_the_same_results_and_gradients(before, after):
    expected = torch.allclose(behaviour(before), behaviour(after), atol=1e-5)
    graphs = coded(before), coded(after)
    assert dotgrad.diff(*graphs).equal == dotgrad.diff(*graphs[::-1]).equal == expected


@pytest.mark.parametrize(
    ("before", "after", "text"),
    [
        ("h[:, -1]", "h[:, 0]", "index [:, -1] → [:, 0] after fc"),
        ("h @ W", "h @ W.T", "Transpose added"),
        ("F.dropout(h)", "F.dropout1d(h)", "Dropout → Dropout1D"),
        ("h * torch.arange(4)", "h * torch.arange(4).flip(0)", "the constant has other values"),
        ("h, h.sin()", "h, h.sin(), h", "the value of 0 is returned 1 → 2 times"),
        ("h.topk(1)[0].sin()", "h.topk(2)[0].sin()", "Topk k 1 → 2 after fc; so 2 results"),
        (
            "F.nll_loss(h.log_softmax(1), ids)",
            "F.cross_entropy(h, ids, label_smoothing=0.5)",
            "label_smoothing 0 → 0.5",
        ),
        ("h[0] @ W + w", "torch.addmm(w, h[0], W, beta=2)", "beta 1 → 2"),
    ],
)
def test_one_edit_is_one_sentence(before, after, text):
    (found,) = told(coded(before), coded(after))
    assert text in found


@pytest.mark.parametrize(
    "code",
    [
        FILLED.format("~{}"),
        "h.clone().masked_fill_({} == 0, -1e9)",
        "torch.where(~{}, -1e9, h)",
        "torch.where({}, h, -1e9)",
        "F.multi_head_attention_forward(*[h.transpose(0, 1)] * 3, 4, 2, W.repeat(3, 1), None, "
        "None, None, False, 0, W, w, attn_mask=~{})[0]",
    ],
)
@pytest.mark.parametrize(
    ("kept", "words"), [("tril(1)", "up to diagonal 1"), ("triu()", "from diagonal 0")]
)
def test_a_mask_is_described_by_what_it_lets_through(code, kept, words):
    (found,) = told(*[coded(code.format(f"{TRUE}.{each}")) for each in ("tril()", kept)])
    assert f"mask causal → {words}" in found


def test_a_mask_that_hides_nothing_is_no_mask():
    causal, full = (coded(FILLED.format(each)) for each in (f"{TRUE}.triu(1)", f"~{TRUE}"))
    assert "loses its causal mask" in told(causal, full)[0]
    assert "gains a causal mask" in told(full, causal)[0]


def test_a_run_marks_a_mask_by_what_it_lets_through():
    masks = [f"{TRUE}.triu({at})" for at in (1, 2, 1, 1, 9, 1)]
    model = nn.Sequential(*[Coded(FILLED.format(mask)) for mask in masks])
    text = dotgrad.render(dotgrad.collapse(dotgrad.capture(model, X)), "text").decode()
    assert "1 differs: mask up to diagonal 1" in text
    assert "4 differs: mask none" in text


class Rotary(nn.Module):
    def __init__(self, base=100.0, scale=1.0):
        super().__init__()
        self.layers, self.scale = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), scale
        self.register_buffer("inv_freq", base ** -torch.linspace(0, 1, 4))

    def forward(self, x):
        table = torch.outer(torch.arange(len(x), device=x.device) * self.scale, self.inv_freq)
        for layer in self.layers:
            x = layer(x) * table.cos()
        return x


def test_a_constant_is_named_by_the_buffer_that_changed():
    def rotary(length=5, **options):
        return dotgrad.capture(Rotary(**options), torch.ones(length, 4))

    (text,) = told(rotary(), rotary(base=500.0))
    assert text.startswith("inv_freq has other values")
    (text,) = told(rotary(), rotary(scale=0.5))
    assert text.startswith("a constant made of inv_freq has other values")
    assert told(rotary(), rotary(base=500.0), ignore=["constants"]) == []
    assert told(rotary(), rotary(9), ignore=["shapes"]) == []
    assert told(rotary(), rotary(9, base=500.0), ignore=["shapes"])


def test_on_meta_constants_are_compared_by_how_they_were_built():
    def on_meta(**options):
        with torch.device("meta"):
            return dotgrad.capture(Rotary(**options), torch.ones(5, 4))

    result = dotgrad.diff(dotgrad.capture(Rotary(), torch.ones(5, 4)), on_meta())
    assert result.equal
    assert "not compared: the values of constants" in result.notes[0]
    assert told(on_meta(), on_meta(scale=0.5))


def test_no_differences_says_what_was_not_compared():
    def notes(*graphs):
        result = dotgrad.diff(*graphs)
        assert result.equal
        return [note for note in result.notes if note.startswith("not compared")]

    graph = coded("h * 2")
    assert notes(graph, graph) == ["not compared: calls whose results reach no output"]
    assert notes(*[coded("h * ids.sum()")] * 2) == []
    assert "come from the data" in notes(graph, coded("h * h.max().item()"))[0]
    (note,) = notes(replace(graph, calls=[]), graph)
    assert "an older export" in note
    assert "make the first file again" in note
    bare = dotgrad.from_tensor(Coded("h * 2")(X))
    assert "a dropout rate" in notes(bare, bare)[0]


def test_ids_are_those_of_the_files():
    before, after = coded("h.sin()"), coded("F.linear(h, W).sin()")
    data = json.loads(dotgrad.render(result := dotgrad.diff(before, after), "json"))
    added = sorted(after.nodes[node["id"]].op for node in data["added"])
    assert added == ["MmBackward0", "TBackward0", "UnsafeViewBackward0", "ViewBackward0"]
    pairs = [(before.nodes[a], after.nodes[b]) for a, b in enumerate(result.partners)]
    assert all((ours.op, ours.name) == (theirs.op, theirs.name) for ours, theirs in pairs)


@pytest.mark.parametrize("is_old", [False, True])
def test_freezing_names_the_layers(is_old):
    model = Decoder()
    trained = exported(model)
    model.embed.requires_grad_(False)
    model.layers[:2].requires_grad_(False)
    graphs = replace(trained, calls=[]) if is_old else trained, exported(model)
    assert told(*graphs) == ["embed and layers.0–1 frozen (25 parameter tensors)"]
    assert told(*graphs[::-1]) == ["embed and layers.0–1 unfrozen (25 parameter tensors)"]
    assert is_old or "→" not in dotgrad.diff(*graphs).summary.partition(",")[0]


def test_a_cut_is_told_with_the_parameters_behind_it():
    def changed(wrap):
        model = Decoder()
        model.layers[1].forward = wrap(model.layers[1].forward)
        return exported(model)

    plain = exported(Decoder())
    assert told(plain, changed(lambda forward: lambda x: forward(x.detach()))) == [
        "the graph is cut before layers.1 by detach; 13 parameter tensors get no gradient"
    ]
    assert told(changed(torch.no_grad()), plain) == [
        "no_grad removed around layers.1; 25 parameter tensors now get a gradient"
    ]


@pytest.mark.parametrize("depth", [1, 3])
def test_norms_that_move(depth):
    def encoder(norm_first):
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, norm_first=norm_first)
        return dotgrad.capture(nn.TransformerEncoder(layer, depth, enable_nested_tensor=False), X)

    (text,) = told(encoder(True), encoder(False))
    assert text.startswith(f"LayerNorm ×{2 * depth} moved")


def test_biases():
    def stack(*biases):
        return dotgrad.capture(nn.Sequential(*[nn.Linear(4, 4, bias) for bias in biases]), X[0])

    assert told(stack(True, True), stack(True, False)) == ["1.bias removed"]
    assert told(stack(False, False), stack(True, True)) == ["bias added in 0–1 (2 tensors)"]


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return self.a(x) * self.b(x).sigmoid()


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(16))

    def forward(self, x):
        return x.tanh() * self.gain


def test_modules_are_named_by_their_class():
    def with_act(act, blocks=(0, 1, 2)):
        model = Decoder(act=nn.Identity)
        for at in blocks:
            model.layers[at].act = act()
        return exported(model)

    plain, gated = with_act(nn.Identity), with_act(Gate)
    assert told(plain, gated) == ["in all 3 blocks: Gate added in layers.0–2.act (12 calls)"]
    assert told(with_act(Gate, (0, 2)), plain) == [
        "Gate removed in layers.{0,2}.act (2 places, 8 calls)"
    ]
    assert told(gated, with_act(Scaled)) == [
        "in all 3 blocks: Gate → Scaled in layers.0–2.act, 4 → 2 calls"
    ]


def test_a_setting_with_another_value_in_each_layer():
    model = Decoder(rate=0.5)
    before = exported(model)
    for at, block in enumerate(model.layers):
        block.drop.p = (at + 1) / 10
    (change,) = dotgrad.diff(before, exported(model)).changes
    assert change.text == "in all 3 blocks: Dropout p changed in layers.0–2.drop"
    assert change.lines[-1] == (" ", "Dropout p 0.5 → 0.3 in layers.2.drop")


def test_attention_that_becomes_fused_says_so():
    result = dotgrad.diff(*(exported(Decoder(attend=x)) for x in (eager(), kernel(is_causal=True))))
    assert result.equal
    assert result.notes[0].startswith("attention written by hand is now fused in layers.0–2.attn")
    (text,) = told(coded(f"({SCORES}).tanh().softmax(-1) @ h.cos()"), coded(f"{SDPA})"))
    assert text.startswith("attention written by hand is now fused")


def test_a_graph_that_holds_the_other_is_not_unrelated():
    def heads(count):
        model = Applied(lambda x: [head(x).sin() for head in model.heads])
        model.heads = nn.ModuleList(nn.Linear(4, 1) for _ in range(count))
        return dotgrad.capture(model, X)

    for graphs in ((heads(10), heads(2100)), (heads(100), heads(10))):
        (change,) = dotgrad.diff(*graphs).changes
        assert change.kind in ("added", "removed")


@on_device
def test_an_accelerator_gives_the_same_calls(sim):
    model = Coded(f"{SDPA}, W).sin() * keep")
    on_cpu = dotgrad.capture(model, X)
    assert told(on_cpu, dotgrad.capture(model.to("sim"), X.to("sim"))) == []
