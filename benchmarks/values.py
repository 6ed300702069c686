"""What `--values` adds to a capture: with many small tensors, and with a few large ones."""

import runpy
from functools import partial
from pathlib import Path

import dotgrad
from benchmarks.measure import Row, of_call

CORPUS = Path(__file__).resolve().parent.parent / "corpus"


def rows(folder):
    import torch

    torch.set_num_threads(1)  # Idle threads spin, and would count as CPU time.
    transformer = runpy.run_path(str(CORPUS / "transformer.py"))
    cnn = runpy.run_path(str(CORPUS / "residual_cnn.py"))
    yield _row(
        "a 32-layer transformer",
        transformer["Transformer"](layers=32),
        *transformer["example_inputs"],
    )
    yield _row("a residual network", cnn["ResidualCNN"](), torch.randn(16, 3, 64, 64))


def _row(name, model, x):
    """In turn, so that a slow spell hits both."""
    calls = [partial(dotgrad.capture, model, x, values=values) for values in (False, True)]
    runs = [[of_call(call, runs=1) for call in calls] for _ in range(7)]
    plain, sketched = map(min, zip(*runs, strict=True))
    return Row(f"`capture` of {name} with `values`", sketched, "without", plain, at_most=1.3)
