"""Measuring every gradient of a ResNet-50, beside a plain forward and backward pass."""

import sys
from importlib.util import find_spec

import dotgrad
from benchmarks.measure import Row, of_call


def rows(folder):
    if not find_spec("torch"):
        print("left out gradients: torch is not installed", file=sys.stderr)
        return
    import torch

    torch.set_num_threads(1)  # Idle threads spin, and would count as CPU time.
    model = resnet50()
    for batch in (1, 8):
        images, cotangent = torch.randn(batch, 3, 224, 224), torch.randn(batch, 1000)

        def plain(images=images, cotangent=cotangent):
            model.zero_grad()
            model(images).backward(cotangent)

        yield Row(
            f"`capture(grads=True)` of ResNet-50, batch of {batch}",
            of_call(lambda images=images: dotgrad.capture(model, images, grads=True)),
            "forward and backward",
            of_call(plain),
            at_most=1.5,
        )


def resnet50():
    """The 50-layer network of He et al. (2015), with 25,557,032 parameters."""
    from torch import nn

    def normed(inputs, outputs, kernel, stride=1):
        convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        return [convolution, nn.BatchNorm2d(outputs)]

    class Bottleneck(nn.Module):
        def __init__(self, inputs, width, stride):
            super().__init__()
            self.body = nn.Sequential(
                *normed(inputs, width, 1),
                nn.ReLU(inplace=True),
                *normed(width, width, 3, stride),
                nn.ReLU(inplace=True),
                *normed(width, 4 * width, 1),
            )
            projection = [] if inputs == 4 * width else normed(inputs, 4 * width, 1, stride)
            self.shortcut = nn.Sequential(*projection)

        def forward(self, x):
            return self.body(x).add_(self.shortcut(x)).relu_()

    layers, inputs = [*normed(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for width, depth in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for index in range(depth):
            layers.append(Bottleneck(inputs, width, 2 if index == 0 and width > 64 else 1))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))
