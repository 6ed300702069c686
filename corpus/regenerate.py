"""Rewrite the DOT files of the corpus. Needs torch and torchviz."""

import itertools
import re
import runpy
from collections import defaultdict
from pathlib import Path

import torchviz

HERE = Path(__file__).resolve().parent
MODELS = {
    "residual_cnn": "ResidualCNN",
    "transformer": "Transformer",
    "unrolled_rnn": "UnrolledRNN",
    "unet": "UNet",
}


def torchviz_source(name):
    """torchviz's own text, with its memory addresses renumbered so that reruns agree."""
    namespace = runpy.run_path(str(HERE / f"{name}.py"))
    model = namespace[MODELS[name]]()
    output = model(*namespace["example_inputs"])
    source = torchviz.make_dot(output, params=dict(model.named_parameters())).source
    addresses = defaultdict(itertools.count(140_000_000_000_000, 48).__next__)
    return re.sub(r"\b\d{9,}\b", lambda match: str(addresses[match[0]]), source)


if __name__ == "__main__":
    for name in MODELS:
        (HERE / "torchviz" / f"{name}.dot").write_text(torchviz_source(name), encoding="utf-8")
