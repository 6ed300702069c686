"""`diff` beside networkx's edit distance, and beside `collapse` of one of the two files."""

from pathlib import Path

import networkx

import dotgrad
from benchmarks.measure import DOTGRAD, Row, of_call, of_process
from tests import large_nets
from tests.nets import residual_cnn


def rows(folder: Path):
    yield _beside_networkx(folder)
    small, large = _of_unrelated(6_000), _of_unrelated(60_000)
    yield Row("`diff` of unrelated graphs, 60,000 nodes", large, "itself at 6,000", small, 12)
    for nodes, runs in ((112_000, 3), (1_000_000, 1)):
        before = large_nets.saved(large_nets.gru(nodes), folder / "diff-before.dot")
        after = large_nets.saved(
            large_nets.gru(nodes, edited=True), folder / "diff-after.dot", seed=1
        )
        yield Row(
            f"`diff`, one edit in {nodes:,} nodes",
            of_process([*DOTGRAD, "diff", before, after], runs, ok=(1,)),
            "`collapse`",
            of_process([*DOTGRAD, "collapse", before], runs),
            at_most=1.5,
        )


def _of_unrelated(nodes):
    graphs = large_nets.parallel_branches(nodes), large_nets.irregular(nodes)
    return of_call(lambda: dotgrad.diff(*graphs).summary)


def _beside_networkx(folder):
    """Each side gets the two torchviz files as its own reader loads them. Reading is not timed."""
    files = [
        large_nets.saved(residual_cnn(depths), folder / f"diff-{seed}.dot", seed)
        for seed, depths in enumerate([(2, 2, 2, 2), (3, 4, 6, 3)])
    ]
    graphs = [dotgrad.read(path) for path in files]
    peers = [networkx.DiGraph(networkx.nx_agraph.read_dot(path)) for path in files]

    def first_answer():
        next(networkx.optimize_graph_edit_distance(*peers, node_match=_same_label))

    return Row(
        "`diff` of residual networks of 18 and 34 layers",
        of_call(lambda: dotgrad.diff(*graphs)),
        "networkx's first edit distance",
        of_call(first_answer, runs=1),
        at_most=0.01,
    )


def _same_label(ours, theirs):
    return ours.get("label") == theirs.get("label")
