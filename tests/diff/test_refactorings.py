"""Everyday changes between two exports: each is one sentence, and hides no other."""

from dataclasses import replace

import pytest

import dotgrad
from dotgrad.base.wording import rounded
from dotgrad.model.builder import GraphBuilder
from dotgrad.model.graph import PLAIN_EDGE
from dotgrad.view.build import view_of
from tests.diff.models import (
    LENGTH,
    Adapted,
    Decoder,
    Mixture,
    eager,
    exported,
    functional,
    kernel,
    nn,
    torch,
    with_lora,
)
from tests.diff.test_exports import Applied, applied
from tests.diff.test_sentences import told


def between(before, after):
    return told(exported(Decoder(**before)), exported(Decoder(**after)))


def own_mask(module):
    return module.mask


def triangle(diagonal):
    return lambda _: torch.ones(LENGTH, LENGTH).tril(diagonal).bool()


def by_einsum(_, q, k, v):
    return torch.einsum("bhqk,bhkd->bhqd", torch.einsum("bhqd,bhkd->bhqk", q, k).softmax(-1), v)


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (eager(scale=0.35), eager(scale=1), "0.35 → 1 in the Attention of layers.0–2.attn"),
        (kernel(), kernel(scale=1), "Attention scale 0.3536 → 1"),
        (eager(scale=1), kernel(own_mask), "Attention scale 1 → 0.3536"),
        (eager(rate=0.1), eager(rate=0.9), "Dropout p 0.1 → 0.9"),
        (kernel(dropout_p=0.1), kernel(dropout_p=0.9), "p 0.1 → 0.9"),
        (eager(), eager(masked=False), "mask removed in the Attention of layers.0–2.attn"),
        (eager(), kernel(), "Attention loses its causal mask in layers.0–2.attn"),
        (kernel(), kernel(triangle(0)), "Attention gains a causal mask"),
        (kernel(is_causal=True), eager(masked=False), "Attention loses its causal mask"),
        (kernel(is_causal=True), by_einsum, "the attention loses its mask"),
        (kernel(triangle(0)), kernel(triangle(1)), "mask causal → up to diagonal 1"),
        (eager(), kernel(lambda module: ~module.mask), "mask causal → not causal"),
        (eager(), kernel(lambda module: module.mask.float()), "mask causal → 1 where causal"),
        (kernel(is_causal=True), kernel(lambda module: module.mask.triu(-1)), "causal, window 2"),
    ],
)
def test_a_setting_of_attention(before, after, words):
    (text,) = between({"attend": before}, {"attend": after})
    assert words in text


def test_scalars_of_other_layers():
    assert between({"rate": 0.1}, {"rate": 0.9, "eps": 1e-6}) == [
        "in all 3 blocks: LayerNorm eps 1e-05 → 1e-06 in layers.0–2.norm",
        "in all 3 blocks: Dropout p 0.1 → 0.9 in layers.0–2.drop",
    ]
    norms = [
        applied(lambda x, eps=eps: functional.rms_norm(x, (4,), eps=eps)) for eps in (0.1, 0.2)
    ]
    (text,) = told(*norms)
    assert "0.1 → 0.2" in text


def test_a_frozen_part_is_compared_too():
    def probed(**options):
        model = Decoder(**options).requires_grad_(False)
        model.head.requires_grad_()
        return exported(model)

    assert told(probed(), probed()) == []
    assert told(probed(), probed(act=nn.ReLU)) == ["in all 3 blocks: GELU → ReLU in layers.0–2.act"]
    result = dotgrad.diff(probed(), probed(eps=0.1))
    assert {result.after.nodes[b].op for _, b in result.changed} == {"aten::layer_norm"}


def test_freezing_hides_no_other_change():
    frozen = Decoder(act=nn.ReLU, eps=0.1).requires_grad_(False)
    frozen.head.requires_grad_()
    assert told(exported(Decoder()), exported(frozen)) == [
        "in all 3 blocks: GELU → ReLU in layers.0–2.act",
        "in all 3 blocks: LayerNorm eps 1e-05 → 0.1 in layers.0–2.norm",
        "embed and layers frozen (37 parameter tensors)",
    ]


def test_a_block_counts_the_parameters_of_one_side():
    result = dotgrad.diff(exported(Decoder(2)), exported(Decoder(2, fused=True)))
    (run,) = [box for box in view_of(result).boxes() if box.repeats > 1]
    count = sum(parameter.numel() for parameter in Decoder(2).layers.parameters())
    assert f"{rounded(count)} params" in " ".join(run.details)


def test_inputs_that_trade_places():
    fc, pair = nn.Linear(4, 4), (torch.ones(4), torch.zeros(4))
    graphs = [dotgrad.capture(lambda *x, at=at: fc(x[at]) - x[1 - at], *pair) for at in (0, 1)]
    assert told(*graphs)


def test_a_detached_skip_connection():
    (text,) = told(applied(lambda x: x + x.sin()), applied(lambda x: x.detach() + x.sin()))
    assert "detach" in text.lower()


def test_attention_by_hand_equals_the_kernel_with_the_same_settings():
    assert between({"attend": eager()}, {"attend": kernel(own_mask)}) == []

    def causal(_, q, k, v):
        future = torch.ones(LENGTH, LENGTH).triu(1).bool()
        return (q @ k.transpose(2, 3) / 8**0.5).masked_fill(future, -1e9).softmax(-1) @ v

    assert between({"attend": causal}, {"attend": kernel(is_causal=True)}) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_grouped_queries(dtype):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def attention(backend, repeat=lambda x: x):
        def attend(x):
            q, k, v = (x.to(dtype).exp().view(1, 2, 1, 4) for _ in range(3))
            q, k, v = torch.cat([q, q], 1), repeat(k), repeat(v)
            return functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)

        with sdpa_kernel(backend):
            return applied(attend)

    fused = attention(SDPBackend.FLASH_ATTENTION)
    assert told(fused, attention(SDPBackend.MATH)) == []
    assert told(fused, attention(SDPBackend.MATH, lambda x: x.repeat_interleave(2, 1))) == []
    assert told(
        fused, attention(SDPBackend.MATH, lambda x: x[:, None].expand(1, 2, 2, 1, 4).flatten(1, 2))
    )


def test_the_padding_of_flash_attention():
    def attention(padding, scale):
        def attend(x):
            parts = [part.view(1, 1, 2, 4) for part in (x.sin(), x.cos(), x.tanh())]
            if not padding:
                return functional.scaled_dot_product_attention(*parts)
            parts = [functional.pad(part, (0, padding)) for part in parts]
            return functional.scaled_dot_product_attention(*parts, scale=scale)[..., :4]

        return applied(attend)

    assert told(attention(0, None), attention(4, 0.5)) == []
    assert told(attention(0, None), attention(4, 0.25))
    assert told(attention(0, None), attention(4, None))


def with_kernel(graph, op, module, attrs=()):
    """As another device would record the graph: `module` is one op of its input and weights."""
    builder, numbers = GraphBuilder(), {}
    inside = [at for at, node in enumerate(graph.nodes) if node.op and node.module == module]
    for at, node in enumerate(graph.nodes):
        sources = graph.inputs[at]
        if at == inside[-1]:
            taken = {each for member in inside for each in graph.inputs[member]} - {*inside}
            ranks = {
                each: (bool(graph.nodes[each].name), -graph.nodes[each].elements) for each in taken
            }
            node, sources = node._replace(op=op, attrs=attrs), sorted(taken, key=ranks.get)
        elif at in inside:
            continue
        numbers[at] = builder.add(node._replace(device="mps:0"))
        for position, source in enumerate(sources):
            detail = PLAIN_EDGE if at in inside else graph.details.get((at, position), PLAIN_EDGE)
            builder.connect(numbers[source], numbers[at], detail)
    for link in graph.links:
        builder.graph.links.append(
            link._replace(source=numbers[link.source], target=numbers[link.target])
        )
    return replace(builder.build(), classes=graph.classes, facts=graph.facts)


class Normalise(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return functional.rms_norm(x, (4,), self.gain, 1e-3)


@pytest.mark.parametrize("shape", [(2, 4), (2, 3, 4)])
def test_kernels_of_other_devices(shape):
    def on_cpu(**options):
        model = nn.Sequential(
            nn.Conv1d(shape[-2], shape[-2], 1), nn.Linear(4, 4, **options), Normalise()
        )
        return dotgrad.capture(model, torch.ones(shape))

    on_mps = with_kernel(on_cpu(), "LinearBackward0", "1")
    assert told(on_cpu(), on_mps) == []
    assert told(on_cpu(bias=False), on_mps) == ["1.bias added"]
    for eps, count in (("0.001", 0), ("0.1", 1)):
        on_gpu = with_kernel(on_cpu(), "FusedRmsNormBackward0", "2", (("eps", eps),))
        assert len(told(on_cpu(), on_gpu)) == count


def test_a_constant_that_is_moved_to_the_device():
    def on(device, dtype=torch.float32):
        model = Applied(lambda x: x * torch.ones(4).to(x.device, dtype)).to(device)
        return dotgrad.capture(model, torch.ones(2, 4, device=device))

    assert told(on("cpu"), on("meta")) == []
    assert told(on("cpu"), on("meta", torch.float64))


def mutants(graph):
    """The graph with one fact of one call changed: its function, an argument, or an operand."""
    for at, call in enumerate(graph.calls):
        node, edits = call.node, []
        if node.op:
            edits.append(call._replace(node=node._replace(op="aten::sin")))
        for key, value in node.attrs:
            other = {"True": "False", "False": "True"}.get(value, "5")
            attrs = tuple((dict(node.attrs) | {key: other}).items())
            edits.append(call._replace(node=node._replace(attrs=attrs)))
        for name, constant in node.constants:
            constants = ((name, constant._replace(mask="window ±1")),)
            edits.append(call._replace(node=node._replace(constants=constants)))
        if len(call.operands) > 1:
            first, second, *rest = call.operands
            edits.append(call._replace(operands=(second._replace(slot=first.slot), second, *rest)))
        for edit in edits:
            yield edit, replace(graph, calls=[*graph.calls[:at], edit, *graph.calls[at + 1 :]])


def test_no_respelling_hides_a_recorded_difference():
    by_hand, fused = (exported(Decoder(1, attend=each)) for each in (eager(), kernel(own_mask)))
    assert dotgrad.diff(by_hand, fused).equal
    for graph, other in ((by_hand, fused), (fused, by_hand)):
        for edit, mutant in mutants(graph):
            assert not dotgrad.diff(mutant, other).equal, edit


class Wrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *args):
        return self.model(*args)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_adapters(dtype):
    bare = exported(Decoder(6).to(dtype))
    wrapped = exported(Wrapper(with_lora(Decoder(6).to(dtype))))
    sentence = "LoRA r=4 added to q and v in layers.0–5; the rest is frozen"
    result = dotgrad.diff(bare, wrapped)
    assert [change.text for change in result.changes] == [sentence]
    added = [wrapped.nodes[node].name for node in result.added if wrapped.nodes[node].name]
    assert sorted(added) == sorted(node.name for node in wrapped.nodes if node.kind == "leaf")
    marked = {box.title: box.change for box in view_of(result).boxes() if box.role == "op"}
    assert {title for title, change in marked.items() if change} == {"Linear + LoRA"}


def test_adapters_hide_no_other_change():
    bare, adapted = exported(Decoder()), exported(with_lora(Decoder(act=nn.ReLU)))
    assert told(adapted, bare) == [
        "LoRA r=4 removed from q and v in layers.0–2; the rest is trained",
        "in all 3 blocks: ReLU → GELU in layers.0–2.act",
    ]
    (text,) = told(adapted, exported(with_lora(Decoder(act=nn.ReLU), rank=2)))
    assert "4 → 2" in text


def test_fused_and_split_projections():
    assert between({}, {"fused": True}) == ["q, k and v fused into qkv in layers.0–2.attn"]
    assert between({"fused": True}, {"act": nn.ReLU}) == [
        "qkv split into q, k and v in layers.0–2.attn",
        "in all 3 blocks: GELU → ReLU in layers.0–2.act",
    ]


def test_experts_that_write_through_a_mask():
    class Masked(Mixture):
        def forward(self, x):
            scores, out = self.router(x).softmax(-1), torch.zeros_like(x)
            chosen = scores.argmax(-1)
            for number in chosen.unique().tolist():
                rows = chosen == number
                out[rows] += self.experts[number](x[rows]) * scores[rows, number, None]
            return out

    model = nn.Sequential(nn.LayerNorm(6), Masked())
    graphs = [dotgrad.capture(model, torch.eye(6)[each]) for each in ([0, 1, 1, 2], [3, 3, 5, 5])]
    assert told(*graphs) == ["other experts ran in 1"]


def test_an_adapter_of_plain_matrices():
    class Plain(Adapted):
        def forward(self, x):
            return self.base(x) + x @ self.down.weight.T @ self.up.weight.T

    adapted = Decoder()
    adapted.layers[1].fc = Plain(adapted.layers[1].fc, 2)
    assert told(exported(Decoder()), exported(adapted)) == ["LoRA r=2 added to fc in layers.1"]


def test_other_experts():
    def routed(experts, **options):
        model = nn.Sequential(Mixture(**options), nn.Linear(6, 2))
        return dotgrad.capture(model, torch.eye(6)[experts])

    assert told(routed([0, 1, 1, 2]), routed([2, 3, 4, 5])) == ["other experts ran in 0"]
    assert told(routed([0, 1, 1, 2]), routed([0, 1, 2, 2])) == ["the experts of 0 got other tokens"]
    assert told(routed([0, 1, 1, 2]), routed([1, 0, 2, 1])) == []
    assert any("Tanh" in text for text in told(routed([0, 1]), routed([1, 2], act=nn.Tanh)))


def test_a_norm_that_moves_past_the_last_of_several_sums_is_said_to_move():
    class Block(nn.Module):
        def __init__(self, norm_first):
            super().__init__()
            self.norm_first, self.norm = norm_first, nn.LayerNorm(4)
            self.first, self.second, self.third = (nn.Linear(4, 4) for _ in range(3))

        def forward(self, x):
            x = x + self.first(x)
            x = x + self.second(x)
            return x + self.third(self.norm(x)) if self.norm_first else self.norm(x + self.third(x))

    models = (nn.Sequential(*[Block(first) for _ in range(6)]) for first in (True, False))
    result = dotgrad.diff(*(dotgrad.capture(model, torch.ones(2, 4)) for model in models))
    assert [change.kind for change in result.changes] == ["moved"]
