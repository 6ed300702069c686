"""An assertion for test suites: the model's graph is still the one that was committed."""

from __future__ import annotations

import os
from collections.abc import Collection

import dotgrad
from dotgrad.api.files import GraphSource
from dotgrad.writers import format_of

__all__ = ["assert_same_graph"]

_UPDATE = "DOTGRAD_UPDATE"


def assert_same_graph(
    actual: GraphSource,
    baseline: GraphSource,
    *,
    ignore: Collection[str] = (),
    strict: bool = False,
    tolerance: float | None = None,
) -> None:
    """Fail with the diff unless the two graphs are equal, in their values too if both hold any.

    With `DOTGRAD_UPDATE=1` in the environment, a baseline that is a path is written instead, if
    it is missing or differs.

    Args:
        actual: A graph, or anything that `dotgrad.read` takes.
        baseline: The same; usually the path of a committed `.dot` or `.json` file.
        ignore, strict, tolerance: As for `dotgrad.diff`.
    """
    __tracebackhide__ = True
    graph = dotgrad.read(actual)
    path = baseline if isinstance(baseline, str | os.PathLike) else None
    try:
        expected = dotgrad.read(baseline)
    except dotgrad.DotgradError:
        if path is None or os.path.lexists(path):
            raise
        problem = f"the baseline {baseline} does not exist\n"
    else:
        if "values" not in ignore and expected.has_values() and not graph.has_values():
            raise AssertionError("the baseline holds values; capture the graph with values=True")
        if "values" not in ignore and graph.has_values() and not expected.has_values():
            problem = "the baseline holds no values\n"
        else:
            result = dotgrad.diff(
                expected, graph, ignore=ignore, strict=strict, tolerance=tolerance
            )
            if result.equal:
                return
            text = dotgrad.render(result, "text").decode()
            problem = f"the graph differs from its baseline\n{text}"
    if path is None:
        raise AssertionError(problem)
    if os.environ.get(_UPDATE, "0") in ("", "0"):
        raise AssertionError(f"{problem}To accept this graph, run again with {_UPDATE}=1")
    if format_of(path) not in ("dot", "json"):
        raise dotgrad.DotgradError("a baseline must be a .dot or .json file", file=str(path))
    dotgrad.write(graph, path)
