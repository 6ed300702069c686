"""A sequence classifier that calls one GRU cell for each step of its input."""

import torch
from torch import nn


class UnrolledRNN(nn.Module):
    def __init__(self, features=8, hidden=32, classes=4):
        super().__init__()
        self.cell = nn.GRUCell(features, hidden)
        self.head = nn.Linear(hidden, classes)

    def forward(self, sequence):
        state = None
        for step in sequence.unbind(1):
            state = self.cell(step, state)
        return self.head(state)


example_inputs = (torch.randn(2, 12, 8),)
