"""A port of `decoder.py` with other names and fused projections. Its RoPE has a bug."""

import decoder
import torch
import torch.nn.functional as F
from torch import nn


def rotate(x):
    """Rotates neighbouring features, where the original pairs the two halves."""
    length, half = x.shape[-2], x.shape[-1] // 2
    angles = torch.outer(torch.arange(length), 1e-4 ** (torch.arange(half) / half))
    angles = angles.repeat_interleave(2, -1)
    swapped = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return x * angles.cos() + swapped * angles.sin()


class Block(nn.Module):
    def __init__(self, original):
        super().__init__()
        attention, width = original.attn, original.attn.q.in_features
        self.heads = attention.heads
        self.norm1, self.norm2 = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        weights = [attention.q.weight, attention.k.weight, attention.v.weight]
        self.qkv.weight = nn.Parameter(torch.cat(weights).detach())
        self.proj, self.mlp = attention.out, original.mlp

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x = x + self.proj(y.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class Port(nn.Module):
    def __init__(self):
        super().__init__()
        original = decoder.Decoder()  # Stands for a checkpoint.
        self.embed, self.norm, self.head = original.embed, original.norm, original.head
        self.blocks = nn.Sequential(*map(Block, original.layers))

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens))))


example_inputs = decoder.example_inputs
