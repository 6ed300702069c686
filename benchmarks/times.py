"""The sum of the times that are recorded for ops, beside an unmeasured step and torch.profiler."""

import sys
import time
from importlib.util import find_spec

import dotgrad
from benchmarks.gradients import resnet50
from benchmarks.measure import Cost, Row

RUNS = 5


def rows(folder):
    if not find_spec("torch"):
        print("left out times: torch is not installed", file=sys.stderr)
        return
    import torch

    torch.set_num_threads(1)
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    for name, model, x in (
        ("ResNet-50", resnet50(), torch.randn(2, 3, 128, 128)),
        ("a 6-layer encoder", torch.nn.TransformerEncoder(layer, 6), torch.randn(4, 64, 256)),
    ):
        runs = [(step(model, x), recorded(model, x), profiled(model, x)) for _ in range(RUNS)]
        plain, ours, theirs = (Cost(min(each)) for each in zip(*runs, strict=True))
        work = f"Sum of `--time`, {name}"
        yield Row(work, ours, "an unmeasured step", plain, at_most=1.15, at_least=0.85)
        yield Row(work, ours, "the sum of `torch.profiler`", theirs, at_most=1.15, at_least=0.85)


def step(model, x):
    model.zero_grad()
    start = time.perf_counter()
    model(x).square().mean().backward()
    return time.perf_counter() - start


def recorded(model, x):
    graph = dotgrad.capture(model, x, loss=lambda output: output.square().mean(), time=True)
    return dotgrad.top(graph, by="time").total


def profiled(model, x):
    from torch.profiler import profile

    with profile() as trace:
        step(model, x)
    return sum(event.self_cpu_time_total for event in trace.key_averages()) / 1e6
