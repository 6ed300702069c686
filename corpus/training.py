"""A training script with a fault of your choice: `nan`, `stale` or `memory`."""

import sys

import torch
from torch import nn

fault = sys.argv[1] if len(sys.argv) > 1 else None
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2))
optimizer = torch.optim.Adam(model.parameters())
total = 0

for step in range(1, 201):
    points = torch.randn(16, 8)
    is_labelled = torch.ones(16, 1)
    if fault == "nan" and step == 150:
        is_labelled[0] = 0
    errors = (model(points) - points[:, :2]) * is_labelled
    loss = errors.square().sum(1).sqrt().mean()
    if fault != "stale":
        optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    total += loss if fault == "memory" else loss.item()
