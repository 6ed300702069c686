"""Rewrite the DOT files of the corpus. Needs torch and torchviz."""

import itertools
import re
import runpy
from collections import defaultdict
from pathlib import Path

import torchviz

from dotgrad.cli import main

HERE = Path(__file__).resolve().parent
MODELS = {
    "residual_cnn": "ResidualCNN",
    "transformer": "Transformer",
    "decoder": "Decoder",
    "unrolled_rnn": "UnrolledRNN",
    "unet": "UNet",
}
CNN_VARIANTS = {"no_skip": "no_skip='layer3.2'", "deeper": "depths=(3, 4, 8)"}


def export(name, output, *options):
    main(["export", f"{HERE / name}.py", f"{HERE / output}.dot", *options], standalone_mode=False)


def torchviz_source(name):
    """torchviz's own text, with its memory addresses renumbered so that reruns agree."""
    namespace = runpy.run_path(str(HERE / f"{name}.py"))
    model = namespace[MODELS[name]]()
    output = model(*namespace["example_inputs"])
    source = torchviz.make_dot(output, params=dict(model.named_parameters())).source
    addresses = defaultdict(itertools.count(140_000_000_000_000, 48).__next__)
    return re.sub(r"\b\d{9,}\b", lambda match: str(addresses[match[0]]), source)


if __name__ == "__main__":
    for variant, argument in CNN_VARIANTS.items():
        export("residual_cnn", f"residual_cnn_{variant}", "--arg", argument)
    for name in MODELS:
        export(name, name)
        (HERE / "torchviz" / f"{name}.dot").write_text(torchviz_source(name), encoding="utf-8")
