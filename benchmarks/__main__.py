"""Measure dotgrad beside its peers, and print a Markdown table.

python -m benchmarks [SUITE]...
"""

import compileall
import platform
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import dotgrad

SUITES = (
    "collapse",
    "convert",
    "growth",
    "readers",
    "diff",
    "report",
    "capture",
    "gradients",
    "values",
    "watch",
    "times",
)


def main(suites):
    if unknown := set(suites) - set(SUITES):
        sys.exit(f"no suite {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    # An installed package has its bytecode, and so have the peers.
    compileall.compile_dir(Path(dotgrad.__file__).parent, quiet=1)
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}\n")
    print("| Work | dotgrad | Peer | Its cost | Ratio | Target | Met |\n" + "|---" * 7 + "|")
    for suite in suites:
        with tempfile.TemporaryDirectory() as folder:
            for row in import_module(f"benchmarks.{suite}").rows(Path(folder)):
                ratio = row.ours.seconds / row.theirs.seconds
                met = "yes" if row.at_least <= ratio <= row.at_most else "**no**"
                target = "–".join(map(as_ratio, filter(None, [row.at_least, row.at_most])))
                cells = [*row[:4], as_ratio(ratio), target, met]
                print(f"| {' | '.join(map(str, cells))} |", flush=True)


def as_ratio(ratio):
    if ratio >= 0.5:
        return f"{ratio:.3g}×"
    return f"1/{1 / ratio:.1f}" if ratio > 0.01 else f"1/{1 / ratio:,.0f}"


if __name__ == "__main__":
    main(sys.argv[1:] or SUITES)
