"""Reading and folding, beside pydot and Graphviz's C tools."""

import sys

import pydot

import dotgrad
from benchmarks.measure import DOTGRAD, Row, in_turn, of_call, of_process
from tests import large_nets


def rows(folder):
    decoder = large_nets.saved(large_nets.decoder(32), folder / "decoder.dot")
    ours = of_call(lambda: dotgrad.read(decoder), runs=5)
    theirs = of_call(lambda: pydot.graph_from_dot_file(decoder), runs=1)
    yield Row("`read`, 32-layer decoder", ours, "pydot", theirs, 1 / 300)

    draw = [*DOTGRAD, "collapse", decoder, "-o", folder / "decoder.svg"]
    ours, theirs = in_turn(draw, ["dot", "-Tsvg", decoder], runs=7)
    yield Row("`collapse -o x.svg`, 32-layer decoder", ours, "`dot -Tsvg`", theirs, 1 / 12)

    cnn = large_nets.saved(large_nets.bottleneck_cnn(), folder / "cnn.dot")
    ours, theirs = in_turn([*DOTGRAD, "collapse", cnn], [sys.executable, "-c", "import click"], 15)
    yield Row("`collapse`, 50-layer CNN", ours, "`import click`", theirs, 3)

    deep = large_nets.saved(large_nets.decoder(1300), folder / "deep.dot")
    ours, theirs = in_turn([*DOTGRAD, "collapse", deep], ["nop", deep], runs=5)
    yield Row("`collapse`, decoder of 112,000 nodes", ours, "`nop`", theirs, 1.5)

    small = large_nets.saved(large_nets.gru(112_000), folder / "small.dot")
    ours, theirs = in_turn([*DOTGRAD, "collapse", small], ["nop", small], runs=5)
    yield Row("`collapse`, GRU of 112,000 nodes", ours, "`nop`", theirs, 1.5)

    large = large_nets.saved(large_nets.gru(1_000_000), folder / "large.dot")
    cost = of_process([*DOTGRAD, "collapse", large])
    yield Row("`collapse`, GRU of 1,000,000 nodes", cost, "itself at 112,000", ours, 12)
