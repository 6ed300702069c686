"""`report` beside Graphviz drawing the raw file, and beside `collapse` of a long loop."""

from pathlib import Path

from benchmarks.measure import DOTGRAD, Row, of_process
from tests import large_nets


def rows(folder: Path):
    decoder = large_nets.saved(large_nets.decoder(32), folder / "report-decoder.dot")
    cost, size = _report(decoder)
    raw = of_process(["dot", "-Tsvg", decoder], runs=1)
    yield Row(f"`report` of a 32-layer decoder ({size})", cost, "`dot -Tsvg`", raw, at_most=1)

    loop = large_nets.saved(large_nets.gru(112_000), folder / "report-gru.dot")
    cost, size = _report(loop)
    folded = of_process([*DOTGRAD, "collapse", loop])
    yield Row(f"`report` of 112,000 nodes ({size})", cost, "`collapse`", folded, at_most=3)


def _report(source):
    page = source.with_suffix(".html")
    cost = of_process([*DOTGRAD, "report", source, "-o", page])
    return cost, f"{page.stat().st_size / 1e3:,.0f} kB"
