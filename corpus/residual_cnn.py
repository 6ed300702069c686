"""An image classifier with three stages of residual blocks."""

import torch
from torch import nn


class ResidualBlock(nn.Module):
    def __init__(self, inputs, outputs, stride=1, skip=True):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.skip = skip
        self.projection = None
        if skip and (stride != 1 or inputs != outputs):
            self.projection = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
            )

    def forward(self, x):
        y = self.relu(self.bn1(self.conv1(x)))
        y = self.bn2(self.conv2(y))
        if self.skip:
            y = y + (x if self.projection is None else self.projection(x))
        return self.relu(y)


class ResidualCNN(nn.Module):
    """`depths` counts the blocks of each stage. The block named by `no_skip` has no shortcut."""

    def __init__(self, depths=(3, 4, 6), no_skip=None, classes=10):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True)
        )
        self.layer1 = stage("layer1", 16, 16, depths[0], no_skip)
        self.layer2 = stage("layer2", 16, 32, depths[1], no_skip)
        self.layer3 = stage("layer3", 32, 64, depths[2], no_skip)
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(64, classes)

    def forward(self, x):
        x = self.stem(x)
        x = self.layer1(x)
        x = self.layer2(x)
        x = self.layer3(x)
        return self.fc(self.pool(x).flatten(1))


def stage(name, inputs, outputs, depth, no_skip):
    blocks = [ResidualBlock(inputs, outputs, outputs // inputs, no_skip != f"{name}.0")]
    for index in range(1, depth):
        blocks.append(ResidualBlock(outputs, outputs, skip=no_skip != f"{name}.{index}"))
    return nn.Sequential(*blocks)


example_inputs = (torch.randn(2, 3, 32, 32),)
