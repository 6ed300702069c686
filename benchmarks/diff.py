"""`diff` beside networkx's edit distance, and beside `collapse` of one of the two files."""

from pathlib import Path

import networkx

import dotgrad
from benchmarks import inputs
from benchmarks.measure import DOTGRAD, Row, of_call, of_process
from tests.nets import residual_cnn


def rows(folder: Path):
    yield _beside_networkx()
    for nodes, runs in ((112_000, 3), (1_000_000, 1)):
        before = inputs.saved(inputs.gru(nodes), folder / "diff-before.dot")
        after = inputs.saved(inputs.gru(nodes, edited=True), folder / "diff-after.dot", seed=1)
        yield Row(
            f"`diff`, one edit in {nodes:,} nodes",
            of_process([*DOTGRAD, "diff", before, after], runs, ok=(1,)),
            "`collapse`",
            of_process([*DOTGRAD, "collapse", before], runs),
            at_most=3,
        )


def _beside_networkx():
    graphs = residual_cnn((2, 2, 2, 2)), residual_cnn((3, 4, 6, 3))
    peers = [networkx.DiGraph(dotgrad.to_networkx(graph)) for graph in graphs]

    def first_answer():
        next(networkx.optimize_graph_edit_distance(*peers, node_match=_same_op))

    return Row(
        "`diff` of residual networks of 18 and 34 layers",
        of_call(lambda: dotgrad.diff(*graphs)),
        "networkx's first edit distance",
        of_call(first_answer, runs=1),
        at_most=0.01,
    )


def _same_op(ours, theirs):
    return ours.get("op") == theirs.get("op")
