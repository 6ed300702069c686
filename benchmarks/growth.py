"""Awkward shapes of graph: ten times the size may cost twelve times as much."""

from benchmarks.measure import DOTGRAD, Row, of_process
from tests import large_nets

SHAPES = {
    "no repeats": large_nets.irregular,
    "one value feeds every layer": large_nets.one_value_feeds_all,
    "parallel branches": large_nets.parallel_branches,
    "dense fan-in": large_nets.dense_fan_in,
    "a file on one line": large_nets.gru,
}


def rows(folder):
    for name, make in SHAPES.items():
        costs = []
        for nodes in (30_000, 300_000):
            path = large_nets.saved(make(nodes), folder / "graph.dot")
            if "one line" in name:
                path.write_text(path.read_text().replace("\n (", "\\n (").replace("\n", " "))
            costs.append(of_process([*DOTGRAD, "collapse", path]))
        yield Row(f"`collapse`, {name}, 300,000 nodes", costs[1], "itself at 30,000", costs[0], 12)
