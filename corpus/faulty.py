"""Models that do not train, each for a reason that `dotgrad check` finds."""

import torch
from torch import nn


class Scans(nn.Module):
    """Classifies volumes. Its inputs are scaled up so far that they saturate its Softmax."""

    def __init__(self, intensity=255.0):
        super().__init__()
        self.intensity = intensity
        self.features = nn.Sequential(
            nn.Conv3d(1, 8, 3), nn.ReLU(), nn.Conv3d(8, 16, 3), nn.ReLU(), nn.MaxPool3d(2)
        )
        self.classifier = nn.Sequential(nn.Flatten(), nn.Linear(16 * 4**3, 5), nn.Softmax(dim=1))

    def forward(self, x):
        return self.classifier(self.features(x * self.intensity))


class DeepSigmoid(nn.Module):
    """Each Sigmoid passes on at most a quarter of its gradient."""

    def __init__(self, depth=16):
        super().__init__()
        layers = (nn.Sequential(nn.Linear(32, 32), nn.Sigmoid()) for _ in range(depth))
        self.layers = nn.Sequential(*layers)
        self.head = nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.layers(x))


class CutEncoder(nn.Module):
    """The encoder is cut off from the output, and the auxiliary head is never called."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32))
        self.head = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
        self.aux = nn.Linear(32, 2)

    def forward(self, x):
        self.last_features = self.encoder(x).detach()
        return self.head(self.last_features)


class Distances(nn.Module):
    """The distance of a point from itself is 0, where a square root has no derivative."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(16, 8)

    def forward(self, x):
        points = self.embed(x)
        squares = (points[:, None] - points[None]).square().sum(-1)
        return torch.sqrt(squares)
