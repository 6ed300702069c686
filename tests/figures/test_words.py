"""Boxes say what researchers would, and only where the calls bear it out."""

import pytest

import dotgrad
from tests.figures.drawn import Drawn, exported, figure
from tests.support import need_module

torch = need_module("torch")
nn, F = torch.nn, torch.nn.functional


class Attention(nn.Module):
    def __init__(self, fused, kv_heads=4, causal=False, window=None):
        super().__init__()
        self.fused, self.causal, self.window = fused, causal, window
        self.q, self.kv = nn.Linear(24, 24), nn.Linear(24, 12 * kv_heads)

    def forward(self, x, memory=None):
        q = self.q(x).unflatten(2, (4, 6)).transpose(1, 2)
        k, v = (
            part.unflatten(2, (-1, 6)).transpose(1, 2)
            for part in self.kv(x if memory is None else memory).chunk(2, -1)
        )
        if k.shape[1] < 4:
            k, v = (part.repeat_interleave(4 // part.shape[1], 1) for part in (k, v))
        seen = torch.ones(9, 9, dtype=torch.bool).tril().triu(1 - (self.window or 9))
        if self.fused:
            return F.scaled_dot_product_attention(q, k, v, seen if self.causal else None)
        scores = q @ k.mT / 6**0.5
        if self.causal:
            scores = scores.masked_fill(~seen, float("-inf"))
        return scores.softmax(-1) @ v


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("options", "inputs", "words"),
    [
        ({}, 1, "4 heads"),
        ({"kv_heads": 2}, 1, "4 heads, 2 KV heads"),
        ({"causal": True}, 1, "4 heads, causal"),
        ({"causal": True, "window": 5}, 1, "4 heads, causal, window 5"),
        ({}, 2, "4 heads, cross"),
    ],
)
def test_attention_fused_or_spelled_out(fused, options, inputs, words):
    drawn = figure(Attention(fused, **options), *[torch.randn(2, 9, 24) for _ in range(inputs)])
    [box] = drawn.titled("Attention")
    assert box.lines[1].partition(" →")[0] == words
    assert "split in 2" in drawn.named("kv").text


def test_two_runs_of_one_class_are_told_apart_by_their_words():
    class Layer(nn.Module):
        def __init__(self, window):
            super().__init__()
            self.attn = Attention(fused=True, causal=True, window=window)

        def forward(self, x):
            return x + self.attn(x).transpose(1, 2).flatten(2)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.local = nn.Sequential(*(Layer(3) for _ in range(3)))
            self.whole = nn.Sequential(*(Layer(None) for _ in range(3)))

        def forward(self, x):
            return self.whole(self.local(x))

    runs = figure(Model(), torch.randn(2, 9, 24)).titled("Layer ×3")
    assert ["window 3" in run.text for run in runs] == [True, False]


def test_experts_in_a_loop_and_tied_weights():
    drawn = Drawn(dotgrad.collapse(exported("mixture", "SparseDecoder")))
    assert "4 of 16" in drawn.titled("Experts")[0].text
    assert drawn.titled("Router")
    assert "4 of 16 experts" in drawn.titled("Layer ×4")[0].text
    assert "tied to embed" in drawn.named("head").text


def test_experts_as_batched_products():
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Linear(4, 6)
            self.up, self.down = (nn.Parameter(torch.randn(6, 4, 4)) for _ in range(2))

        def forward(self, x):
            weights, chosen = self.gate(x).softmax(-1).topk(2)
            hidden = torch.einsum("td,tkde->tke", x, self.up[chosen]).relu()
            y = torch.einsum("tke,tked->tkd", hidden, self.down[chosen])
            return (y * weights[..., None]).sum(1)

    [experts] = figure(Mixture(), torch.randn(5, 4)).titled("Experts")
    assert "2 of 6" in experts.text


def test_a_topk_that_routes_nothing_makes_no_experts():
    class Best(nn.Module):
        def __init__(self):
            super().__init__()
            self.score, self.head = nn.Linear(4, 6), nn.Linear(2, 1)

        def forward(self, x):
            return self.head(self.score(x).topk(2).values)

    assert not {"Experts", "Router"} & set(figure(Best(), torch.randn(5, 4)).titles)


def test_lora_has_its_rank():
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = nn.Linear(16, 16).requires_grad_(False)
            self.a, self.b = nn.Linear(16, 4, bias=False), nn.Linear(4, 16, bias=False)

        def forward(self, x):
            return self.base(x) + self.b(self.a(x)) * 2

    [box] = figure(nn.Sequential(Adapted(), nn.ReLU()), torch.ones(2, 16)).titled("Linear + LoRA")
    assert "rank 4" in box.text


@pytest.mark.parametrize(
    ("layer", "title", "words"),
    [
        (lambda: nn.Conv2d(3, 3, (1, 3), stride=2), "Conv", "1×3, stride 2"),
        (lambda: nn.ConvTranspose2d(3, 3, 4, stride=2), "ConvTranspose", "4×4, stride 2"),
        (lambda: nn.MaxPool2d(3, stride=2), "MaxPool2d", "3×3, stride 2"),
        (lambda: nn.AvgPool2d(2), "AvgPool2d", "2×2, stride 2"),
    ],
)
def test_kernel_and_stride(layer, title, words):
    [box] = figure(nn.Sequential(layer()), torch.ones(1, 3, 8, 8)).titled(title)
    assert box.lines[-1].startswith(f"{words} →")


@pytest.mark.parametrize("unit", [F.normalize, lambda x: x / x.norm(dim=-1, keepdim=True)])
def test_normalize_however_it_is_spelled(unit):
    class Embedder(nn.Linear):
        def forward(self, x):
            return unit(super().forward(x))

    assert "Normalize" in figure(Embedder(4, 4), torch.ones(2, 4), depth=2).titles


@pytest.mark.parametrize(("rows", "is_split"), [(3, True), (4, False)])
def test_picking_every_row_of_a_result_is_a_split(rows, is_split):
    class Picking(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = nn.Linear(4, 4 * rows)

        def forward(self, x):
            qkv = self.qkv(x).view(2, rows, 4).transpose(0, 1)
            return qkv[0] * qkv[1] + qkv[2]

    assert ("split in" in figure(Picking(), torch.ones(2, 4)).named("qkv").text) == is_split


class Masked(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.code, self.qkv = code, nn.Linear(12, 36)
        self.own, self.bias = nn.MultiheadAttention(12, 3), nn.Parameter(torch.randn(5, 5))
        self.register_buffer("seen", torch.ones(5, 5).tril().bool())

    def forward(self, x, real):
        q, k, v = self.qkv(x).view(2, 5, 3, 3, 4).permute(2, 0, 3, 1, 4)
        names = {"m": self.seen, "real": real[:, None, None], "b": self.bias, "torch": torch}
        names["kernel"] = lambda mask: F.scaled_dot_product_attention(q, k, v, mask)[:, :, 2]
        names["by_hand"] = lambda edit: (edit(q @ k.mT / 2).softmax(-1) @ v)[:, :, 2]
        names["own"] = lambda mask: self.own(*[x.transpose(0, 1)] * 3, attn_mask=mask)[0][2]
        return eval(self.code, names)


@pytest.mark.parametrize(
    "code",
    [
        *(f"kernel({mask})" for mask in ("m", "m.float()", "m & real", "m | real", "b + m")),
        *(f"kernel({mask})" for mask in ("(m & real).mT", "(m & real) == 0", "~(~m | ~real)")),
        *(f"kernel(b.masked_fill(~m, {fill}))" for fill in (0, -1e9)),
        *(f"own({mask})" for mask in ("~m", "m", "(~m).float()")),
        *(
            f"by_hand(lambda s: {scores})"
            for scores in (
                "s + m",
                "s * m",
                "s.masked_fill(~m, 1e-9)",
                "s.masked_fill(~(m & real), -1e9)",
                "s.masked_fill(m & real, -1e9)",
                "torch.where(m, s, -1e9)",
                "torch.where(m, -1e9, s)",
                "s.masked_fill(torch.where(m & real, 0, -1e9).bool(), -1e9)",
                "s + (1 - (m & real).float()) * -1e9",
            )
        ),
    ],
)
def test_attention_is_called_causal_only_if_no_gradient_comes_from_later_tokens(code):
    model, x, real = Masked(code), torch.randn(2, 5, 12), torch.ones(2, 5).bool()
    outline = dotgrad.render(dotgrad.collapse(dotgrad.capture(model, x, real)), "text").decode()
    (gradient,) = torch.autograd.grad(model(x.requires_grad_(), real).square().sum(), x)
    assert ("causal" in outline) == (not gradient[:, 3:].any())


@pytest.mark.parametrize("scores", ["bhij", "bijh", "bihj"])
def test_the_heads_of_an_einsum_are_found_on_any_axis(scores):
    class Summed(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = nn.Linear(8, 24)

        def forward(self, x):
            q, k, v = self.qkv(x).view(3, 5, 3, 4, 2).unbind(2)
            weights = torch.einsum(f"bihd,bjhd->{scores}", q, k).softmax(scores.index("j"))
            return torch.einsum(f"{scores},bjhd->bihd", weights, v)

    [box] = figure(Summed(), torch.randn(3, 5, 8)).titled("Attention")
    assert box.lines[1].startswith("4 heads →")


def test_a_division_by_one_that_rounds_is_drawn():
    class Floored(nn.Linear):
        def forward(self, x):
            return super().forward(x).div(1, rounding_mode="floor").add(2, alpha=3)

    drawn = figure(Floored(4, 4), torch.randn(2, 4))
    assert drawn.titled("Div")
    assert "+ 2" not in drawn.titled("Add")[0].text


def two_maxima(scores):
    first = F.one_hot(scores.max(-1).indices, 4)
    second = F.one_hot(scores.masked_fill(first == 1, -9).max(-1).indices, 4)
    return (first + second) * scores.softmax(-1)


@pytest.mark.parametrize(
    ("weigh", "is_sparse"),
    [
        (lambda z: F.one_hot(z.argmax(-1), 4) * z.softmax(-1), True),
        (lambda z: F.one_hot(z.max(-1).indices, 4) * z.softmax(-1), True),
        (lambda z: (z == z.max(-1, keepdim=True).values) * z.softmax(-1), True),
        (lambda z: F.one_hot(z.argmax(-1), 4) * z.max(-1, keepdim=True).values, True),
        (two_maxima, True),
        (lambda z: (z - z.max(-1, keepdim=True).values).exp(), False),
        (lambda z: z.topk(2, dim=1).values.mean(1, keepdim=True).expand_as(z), False),
    ],
)
def test_a_mixture_says_how_many_experts_weigh_in_for_a_token(weigh, is_sparse):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Linear(8, 4)
            self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

        def forward(self, x):
            weights = weigh(self.gate(x))
            return sum(weights[..., at, None] * each(x) for at, each in enumerate(self.experts))

    x = torch.randn(2, 5, 8)
    chosen = int(weigh(Mixed().gate(x))[0, 0].count_nonzero())
    assert (chosen < 4) == is_sparse
    outline = dotgrad.render(dotgrad.collapse(dotgrad.capture(Mixed(), x)), "text").decode()
    assert (f"{chosen} of 4" in outline) if is_sparse else (" of 4" not in outline)


def test_positions_that_are_added_to_queries_and_keys_do_not_make_attention_cross():
    class Inner(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v = (nn.Linear(8, 8) for _ in range(3))

        def forward(self, placed, x):
            return F.scaled_dot_product_attention(self.q(placed), self.k(placed), self.v(x))

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.attend = Inner()

        def forward(self, x, positions):
            return self.attend(x + positions, x)

    [box] = figure(Outer(), torch.randn(2, 5, 8), torch.randn(2, 5, 8)).titled("Attention")
    assert "cross" not in box.text


@pytest.mark.parametrize(
    ("key_shape", "words"), [((2, 3, 2, 5, 4), "→"), ((2, 3, 1, 5, 4), "6 heads")]
)
def test_windows_are_not_counted_as_heads_but_groups_are(key_shape, words):
    class Windows(nn.Linear):
        def forward(self, q, k):
            return (super().forward(q) @ k.mT).softmax(-1) @ k.tanh()

    drawn = figure(Windows(4, 4), torch.randn(2, 3, 2, 5, 4), torch.randn(key_shape))
    assert drawn.titled("Attention")[0].lines[1].startswith(words)
