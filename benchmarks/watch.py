"""A training step past the traced ones: under `watch`, under `detect_anomaly`, and plain."""

import io
import statistics
import sys
import time
import warnings
from contextlib import nullcontext, redirect_stderr
from importlib.util import find_spec

import dotgrad
from benchmarks.gradients import resnet50
from benchmarks.measure import Cost, Row

_ROUNDS, _TRACED, _TIMED = 6, 5, 6


def rows(folder):
    if not find_spec("torch"):
        print("left out watch: torch is not installed", file=sys.stderr)
        return
    import torch
    from torch import nn

    torch.set_num_threads(1)  # Idle threads spin, and would count as CPU time.
    warnings.filterwarnings("ignore", "Anomaly Detection has been enabled")
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0, activation="gelu", batch_first=True)
    models = {
        "ResNet-50": (resnet50(), torch.randn(2, 3, 64, 64)),
        "an 8-layer transformer": (nn.TransformerEncoder(layer, 8), torch.randn(6, 64, 128)),
    }
    for name, (model, batch) in models.items():
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)

        def step(model=model, batch=batch, optimizer=optimizer):
            start = time.process_time()
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            return time.process_time() - start

        times = {nullcontext: [], dotgrad.watch: [], torch.autograd.detect_anomaly: []}
        for _ in range(_ROUNDS):  # In turn, so that a slow spell hits all three.
            for around, seconds in times.items():
                skipped = _TRACED if around is dotgrad.watch else 1
                with redirect_stderr(io.StringIO()), around():
                    seconds += [step() for _ in range(skipped + _TIMED)][skipped:]
        plain, watched, anomaly = (Cost(statistics.median(each)) for each in times.values())
        yield Row(f"A step of {name} under `watch`", watched, "a plain step", plain, at_most=1.1)
        yield Row(
            f"A step of {name} under `watch`", watched, "`detect_anomaly`", anomaly, at_most=1
        )
