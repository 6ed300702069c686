"""The parts of small training runs."""

import torch
import torch.nn.functional as F
from torch import nn

LATE = 9  # A step that is not traced.


def expect(rule=None, *words):
    def register(run):
        run.expected = rule, words
        return run

    return register


def mlp(inputs=8, outputs=3, *middle):
    return nn.Sequential(nn.Linear(inputs, 16), nn.ReLU(), *middle, nn.Linear(16, outputs))


def data(size=12):
    return torch.randn(size, 8), torch.randint(0, 3, (size,))


def train(model, loss_at, steps=10, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.01)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss_at(step).backward()
        optimizer.step()


def cross_entropy(model):
    x, y = data()
    return F.cross_entropy(model(x), y)


def step_in_backward(model):
    optimizers = {one: torch.optim.Adam([one]) for one in model.parameters()}

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(update)
