"""Small models with the variations that people make, and their exports."""

import dotgrad
from tests.support import need_module

torch = need_module("torch")
nn, functional = torch.nn, torch.nn.functional

WIDTH, HEADS, LENGTH = 16, 2, 6


def eager(scale=(WIDTH // HEADS) ** -0.5, rate=0.0, masked=True):
    def attend(module, q, k, v):
        scores = q @ k.transpose(-2, -1) * scale
        if masked:
            scores = scores.masked_fill(~module.mask, float("-inf"))
        return functional.dropout(scores.softmax(-1), rate) @ v

    return attend


def kernel(mask=None, **options):
    def attend(module, q, k, v):
        given = mask and mask(module)
        return functional.scaled_dot_product_attention(q, k, v, given, **options)

    return attend


class Attention(nn.Module):
    def __init__(self, attend, fused):
        super().__init__()
        self.attend, self.fused = attend, fused
        for name, size in {"qkv": 3}.items() if fused else dict.fromkeys("qkv", 1).items():
            self.add_module(name, nn.Linear(WIDTH, size * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("mask", torch.ones(LENGTH, LENGTH).tril().bool())

    def forward(self, x):
        parts = self.qkv(x).chunk(3, -1) if self.fused else (self.q(x), self.k(x), self.v(x))
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        return self.out(self.attend(self, q, k, v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, attend=None, fused=False, eps=1e-5, rate=0.0, act=nn.GELU):
        super().__init__()
        self.norm, self.attn = nn.LayerNorm(WIDTH, eps), Attention(attend or eager(), fused)
        self.fc, self.act, self.drop = nn.Linear(WIDTH, WIDTH), act(), nn.Dropout(rate)

    def forward(self, x):
        x = x + self.attn(self.norm(x))
        return x + self.drop(self.act(self.fc(x)))


class Decoder(nn.Module):
    def __init__(self, depth=3, seed=0, **options):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(20, WIDTH)
        self.layers = nn.Sequential(*[Block(**options) for _ in range(depth)])
        self.head = nn.Linear(WIDTH, 20)

    def forward(self, ids):
        return self.head(self.layers(self.embed(ids)))


class Adapted(nn.Module):
    def __init__(self, base, rank):
        super().__init__()
        self.base = base
        self.down, self.up = nn.Linear(WIDTH, rank, bias=False), nn.Linear(rank, WIDTH, bias=False)

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x.float())) * 2).to(x.dtype)


def with_lora(model, names="qv", rank=4):
    model.requires_grad_(False)
    for block in model.layers:
        for name in names:
            setattr(block.attn, name, Adapted(getattr(block.attn, name), rank))
    return model


class Mixture(nn.Module):
    """A token goes to the expert that its largest feature names."""

    def __init__(self, act=nn.ReLU):
        super().__init__()
        self.router = nn.Linear(6, 6, bias=False)
        nn.init.eye_(self.router.weight)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), act()) for _ in range(6))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(1)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, _ = torch.where(chosen == number)
            if len(rows):
                out = out.index_add(0, rows, expert(x[rows]) * weights[rows])
        return out


def exported(model, shift=0, **options):
    ids = torch.arange(2 * LENGTH).view(2, LENGTH) + shift
    return dotgrad.capture(model, ids, **options)
