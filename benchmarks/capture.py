"""Capturing a long chain, and a transformer beside torchviz and, if it is installed, torchlens."""

import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import dotgrad
from benchmarks.measure import Row, calls_in_turn, of_call

MODEL = Path(__file__).resolve().parent.parent / "corpus" / "transformer.py"
WORK = "`capture` of a 32-layer transformer"


def chain(steps, frozen):
    """The cost of capturing a model with two ops in each step."""
    import torch

    class Chain(torch.nn.Linear):
        def forward(self, x):
            x = x if frozen else super().forward(x)
            for _ in range(steps):
                x = x.tanh() * 1.5
            return super().forward(x)

    return of_call(lambda: dotgrad.capture(Chain(4, 4), torch.ones(1, 4)), 1)


def rows(folder):
    if not find_spec("torchviz"):
        print("left out capture: torchviz is not installed", file=sys.stderr)
        return
    import torch
    import torchviz

    torch.set_num_threads(1)  # Idle threads spin, and would count as CPU time.
    namespace = runpy.run_path(str(MODEL))
    model, (tokens,) = namespace["Transformer"](layers=32), namespace["example_inputs"]
    ours, theirs = calls_in_turn(
        lambda: dotgrad.capture(model, tokens),
        lambda: torchviz.make_dot(model(tokens), dict(model.named_parameters())),
        runs=15,
    )
    yield Row(WORK, ours, "forward pass and torchviz", theirs, 2.5)

    for work, frozen in (("", False), (", all but its last step frozen", True)):
        short, long = (chain(steps, frozen) for steps in (5_000, 50_000))
        yield Row(f"`capture` of 100,000 ops{work}", long, "itself at 10,000", short, 12)

    if not find_spec("torchlens"):
        print("left out torchlens: it is not installed", file=sys.stderr)
        return
    import torchlens  # Last, because it wraps torch's functions for good.

    yield Row(WORK, ours, "torchlens", of_call(lambda: torchlens.trace(model, tokens), 2), 1 / 20)
