"""Predicts one number from a panorama."""

import torch
from torch import nn


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(stage(3, 8), stage(8, 16), stage(16, 16))
        self.head = nn.Linear(16 * 8 * 16, 1)

    def forward(self, image):
        return self.head(self.features(image).flatten(1))


def stage(inputs, outputs):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
    return nn.Sequential(convolution, nn.ReLU(inplace=True), nn.MaxPool2d(2))


example_inputs = (torch.rand(1, 3, 64, 128),)
