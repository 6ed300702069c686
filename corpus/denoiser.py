"""A diffusion transformer: every block takes the time's embedding, and attends to a text."""

import torch
from torch import nn


def sinusoids(time, width):
    angles = time[:, None] * 1e-4 ** torch.linspace(0, 1, width // 2)
    return torch.cat([angles.sin(), angles.cos()], -1)


def modulate(x, shift, scale):
    return x * (1 + scale[:, None]) + shift[:, None]


class Block(nn.Module):
    def __init__(self, width, heads=8, norm_first=True):
        super().__init__()
        self.norm_first = norm_first
        self.modulation = nn.Linear(width, 2 * width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.MultiheadAttention(width, heads, batch_first=True)
        self.cross = nn.MultiheadAttention(width, heads, batch_first=True)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x, c, text):
        h = modulate(self.norm1(x), *self.modulation(c).chunk(2, -1))
        x = x + self.attn(h, h, h, need_weights=False)[0]
        x = x + self.cross(x, text, text, need_weights=False)[0]
        return x + self.mlp(self.norm2(x)) if self.norm_first else self.norm2(x + self.mlp(x))


class Denoiser(nn.Module):
    def __init__(self, blocks=6, width=64, norm_first=True):
        super().__init__()
        self.width = width
        self.patches = nn.Conv2d(4, width, 2, stride=2)
        self.positions = nn.Parameter(torch.zeros(1, 16, width))
        self.time_mlp = nn.Sequential(nn.Linear(width, width), nn.SiLU())
        self.blocks = nn.ModuleList(Block(width, norm_first=norm_first) for _ in range(blocks))
        self.unpatch = nn.ConvTranspose2d(width, 4, 2, stride=2)

    def forward(self, latent, time, text):
        x = self.patches(latent).flatten(2).mT + self.positions
        c = self.time_mlp(sinusoids(time, self.width))
        for block in self.blocks:
            x = block(x, c, text)
        noise = self.unpatch(x.mT.unflatten(2, (4, 4)))
        return noise  # noqa: RET504 (the figure shows the name)


example_inputs = (torch.randn(2, 4, 8, 8), torch.rand(2), torch.randn(2, 5, 64))
