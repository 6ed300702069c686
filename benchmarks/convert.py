"""`convert` beside the release that was fastest at it, and `to_pydot` beside pydot itself."""

import compileall
import subprocess
import sys

import pydot

import dotgrad
from benchmarks.measure import DOTGRAD, Row, calls_in_turn, in_turn
from tests import large_nets
from tests.support import ROOT

RELEASE = "7152b9f"


def rows(folder):
    yield _to_pydot(large_nets.decoder(32))
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        print(f"left out convert: this clone does not have {RELEASE}", file=sys.stderr)
        return
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    compileall.compile_dir(folder / "dotgrad", quiet=1)
    for work, layers, runs in ("32-layer decoder", 32, 15), ("decoder of 112,000 nodes", 1300, 3):
        arguments = ["convert", large_nets.saved(large_nets.decoder(layers), folder / "in.dot")]
        # `python -m` imports the package from the working directory.
        commands = (["env", "-C", home, *DOTGRAD, *arguments] for home in (ROOT, folder))
        ours, theirs = in_turn(*commands, runs)
        yield Row(f"`convert`, {work}", ours, f"release {RELEASE}", theirs, 1)


def _to_pydot(graph):
    """The peer writes the DOT text too, since the styles have to be worked out either way."""

    def build():
        dotgrad.render(graph, "dot")
        dot = pydot.Dot()
        for index, node in enumerate(graph.nodes):
            dot.add_node(pydot.Node(str(index), label=node.op or "", fillcolor="white"))
        for edge in graph.edges():
            dot.add_edge(pydot.Edge(str(edge.source), str(edge.target)))

    ours, theirs = calls_in_turn(lambda: dotgrad.to_pydot(graph), build, runs=5)
    peer = "writing DOT, and building as many pydot objects"
    return Row("`to_pydot`, 32-layer decoder", ours, peer, theirs, 3)
