"""A segmentation network whose long skips join each encoder level to its decoder level."""

import torch
from torch import nn


class DoubleConv(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
        )


class Down(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.pool = nn.MaxPool2d(2)
        self.conv = DoubleConv(width, 2 * width)

    def forward(self, x):
        return self.conv(self.pool(x))


class Up(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.upsample = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.conv = DoubleConv(2 * width, width)

    def forward(self, x, skip):
        return self.conv(torch.cat([self.upsample(x), skip], dim=1))


class UNet(nn.Module):
    def __init__(self, widths=(8, 16, 32), classes=2):
        super().__init__()
        self.stem = DoubleConv(3, widths[0])
        self.down = nn.ModuleList(Down(width) for width in widths)
        self.up = nn.ModuleList(Up(width) for width in reversed(widths))
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, image):
        x, skips = self.stem(image), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up in self.up:
            x = up(x, skips.pop())
        return self.head(x)


example_inputs = (torch.randn(2, 3, 32, 32),)
