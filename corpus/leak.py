"""Trains a language model whose causal mask is off by one."""

import torch
import torch.nn.functional as F
from torch import nn


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(40, 16), nn.Linear(16, 40)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)

    def forward(self, ids):
        is_hidden = torch.ones(ids.shape[1], ids.shape[1]).triu(2).bool()
        return self.head(self.layer(self.embed(ids), is_hidden))


torch.manual_seed(0)
model = Decoder()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(20):
    text = torch.randint(40, (8, 11))
    optimizer.zero_grad()
    F.cross_entropy(model(text[:, :-1]).mT, text[:, 1:]).backward()
    optimizer.step()
