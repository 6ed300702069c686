"""One decoder written twice, with other names, layers and layouts, and bugs to plant in the port.

Each bug is named in a comment, so a test knows which formula must be blamed.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, DEPTH, WORDS = 32, 4, 3, 50


def angles(steps):
    speeds = 100 ** -torch.linspace(0, 1, WIDTH // HEADS // 2)
    return (torch.arange(steps)[:, None] * speeds).repeat(1, 2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.c_attn, self.c_proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        parts = self.c_attn(self.ln_1(x)).split(WIDTH, -1)
        q, k, v = (one.unflatten(-1, (HEADS, -1)).transpose(1, 2) for one in parts)
        turn = angles(x.shape[1])

        def rotated(t):
            low, high = t.chunk(2, -1)
            return t * turn.cos() + torch.cat([-high, low], -1) * turn.sin()

        y = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + self.c_proj(y.transpose(1, 2).flatten(2))
        return x + self.mlp(self.ln_2(x))


class Reference(nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        self.wte = nn.Embedding(WORDS, WIDTH)
        self.h = nn.Sequential(*[Block() for _ in range(DEPTH)])
        self.ln_f, self.lm_head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        generator = torch.Generator().manual_seed(1)
        for name, weight in self.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            is_gain = "ln_" in name and name.endswith("weight")
            weight.data = is_gain + noise * (0.02 if "wte" in name else 0.2 * scale)

    def forward(self, ids):
        return self.lm_head(self.ln_f(self.h(self.wte(ids))))


class Dense(nn.Module):
    """It keeps its weight the other way round."""

    def __init__(self, weight, bias):
        super().__init__()
        self.w, self.b = nn.Parameter(weight.detach().T.clone()), nn.Parameter(bias.detach())

    def forward(self, x):
        return x @ self.w + self.b  # transposed


class Norm(nn.Module):
    def __init__(self, norm, eps):
        super().__init__()
        self.gain, self.shift, self.eps = norm.weight, norm.bias, eps

    def forward(self, x):
        mean, variance = x.mean(-1, keepdim=True), x.var(-1, keepdim=True, unbiased=False)
        return (x - mean) / torch.sqrt(variance + self.eps) * self.gain + self.shift  # eps


class Mixer(nn.Module):
    def __init__(self, block, bug):
        super().__init__()
        self.bug = bug
        self.norm = Norm(block.ln_1, 1e-3 if bug == "eps" else 1e-5)
        pairs = zip(block.c_attn.weight.chunk(3), block.c_attn.bias.chunk(3), strict=True)
        self.query, self.key, self.value = (Dense(*pair) for pair in pairs)
        weight = block.c_proj.weight
        self.out = Dense(weight.T if bug == "transposed" else weight, block.c_proj.bias)

    def rotated(self, t):
        turn, half = angles(t.shape[1])[:, None], t.shape[-1] // 2
        low, high = t[..., :half], t[..., half:]
        parts = [-low, high] if self.bug == "halves" else [-high, low]
        return t * turn.cos() + torch.cat(parts, -1) * turn.sin()  # halves

    def forward(self, x):
        x, steps = self.norm(x), x.shape[1]
        q, k, v = (one(x).view(-1, steps, HEADS, WIDTH // HEADS) for one in self.projections())
        q, k, v = (one.transpose(1, 2) for one in (self.rotated(q), self.rotated(k), v))
        scores = q @ k.mT / (1 if self.bug == "scale" else math.sqrt(WIDTH // HEADS))
        hidden = torch.ones(steps, steps, dtype=torch.bool).triu(2 if self.bug == "mask" else 1)
        y = scores.masked_fill(hidden, -math.inf).softmax(-1) @ v  # scale mask
        return self.out(y.transpose(1, 2).reshape(x.shape))

    def projections(self):
        if self.bug == "order":
            return self.query, self.value, self.key
        return self.query, self.key, self.value


class Feed(nn.Module):
    def __init__(self, block, bug):
        super().__init__()
        self.norm, self.bug = Norm(block.ln_2, 1e-5), bug
        self.up, self.down = (Dense(one.weight, one.bias) for one in block.mlp[::2])

    def forward(self, x):
        x = self.up(self.norm(x))
        return self.down(F.gelu(x, approximate="none" if self.bug == "gelu" else "tanh"))  # gelu


class Port(nn.Module):
    """The bug is in the block with the index `where`."""

    def __init__(self, bug=None, where=1, scale=1.0):
        super().__init__()
        source = Reference(scale)
        self.tokens = source.wte
        self.steps = nn.ModuleList(
            kind(block, bug if at == where else None)
            for at, block in enumerate(source.h)
            for kind in (Mixer, Feed)
        )
        self.last, self.words = Norm(source.ln_f, 1e-5), source.lm_head

    def forward(self, tokens):
        x = self.tokens(tokens)
        for step in self.steps:
            x = x + step(x)
        return self.words(self.last(x))
