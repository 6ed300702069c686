"""The models of the files here, which dotgrad 0.1.0 exported with `--input 2,3:int64`.

That of `sharded.json` needs a process group, and is in `two_ranks.py`. `cut-off.json` is
the third step of a script in `test_record.py`.
"""

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
from torch.nn import functional


def checkpoint_wrapper():
    block = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4).requires_grad_(False))
    return nn.Sequential(
        nn.Embedding(2, 4), wrappers.checkpoint_wrapper(block, wrappers.CheckpointImpl.NO_REENTRANT)
    )


def input_gradients():
    table = nn.Embedding(2, 4).requires_grad_(False)
    table.register_forward_hook(lambda _module, _inputs, output: output.requires_grad_())
    return nn.Sequential(table, nn.Linear(4, 4))


class Extras:
    def __init__(self, scores):
        self.scores = scores


class WithExtras(nn.Sequential):
    def forward(self, ids):
        hidden = self[0](ids)
        return hidden.tanh(), Extras(self[1](hidden).sin())


def object_output():
    return WithExtras(nn.Embedding(2, 4), nn.Linear(4, 4))


class WithTransforms(nn.Sequential):
    def forward(self, ids):
        hidden = self[0](ids)
        _, slope = torch.func.jvp(lambda x: x.sin() * 2, (hidden,), (torch.ones_like(hidden),))
        return self[1](slope) + torch.func.grad(lambda x: self[1](x).tanh().sum())(torch.ones(4))


def transforms():
    return WithTransforms(nn.Embedding(2, 4), nn.Linear(4, 4))


class WithConstants(nn.Module):
    """That of `tests/frozen/calls-2.*`."""

    def __init__(self, base=100.0, window=2):
        super().__init__()
        self.embed, self.window = nn.Embedding(2, 4), window
        self.register_buffer("table", base ** -torch.linspace(0, 1, 4))

    def forward(self, ids):
        hidden = self.embed(ids) * self.table.cos() / ids.sum().item()
        mask = torch.ones(3, 3).tril().triu(1 - self.window).bool()
        attended = functional.scaled_dot_product_attention(hidden, hidden, hidden, mask)
        return attended[:, -1].topk(2, largest=False)
