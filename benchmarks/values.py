"""What `--values` adds to a capture: with many small tensors, and with a few large ones."""

import runpy
from functools import partial
from pathlib import Path

import dotgrad
from benchmarks.measure import Row, calls_in_turn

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
    calls = [partial(dotgrad.capture, model, x, values=values) for values in (False, True)]
    plain, sketched = calls_in_turn(*calls, runs=7)
    return Row(f"`capture` of {name} with `values`", sketched, "without", plain, at_most=1.3)
