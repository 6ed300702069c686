"""Awkward shapes of graph: ten times the size may cost twelve times as much."""

from benchmarks import inputs
from benchmarks.measure import DOTGRAD, Row, of_process

SHAPES = {
    "no repeats": inputs.irregular,
    "one value feeds every layer": inputs.one_value_feeds_all,
    "parallel branches": inputs.parallel_branches,
    "dense fan-in": inputs.dense_fan_in,
    "a file on one line": inputs.gru,
}


def rows(folder):
    for name, make in SHAPES.items():
        costs = []
        for nodes in (30_000, 300_000):
            path = inputs.saved(make(nodes), folder / "graph.dot")
            if "one line" in name:
                path.write_text(path.read_text().replace("\n (", "\\n (").replace("\n", " "))
            costs.append(of_process([*DOTGRAD, "collapse", path]))
        yield Row(f"`collapse`, {name}, 300,000 nodes", costs[1], "itself at 30,000", costs[0], 12)
