"""Which findings the globs of `--ignore RULE:GLOB` drop."""

from __future__ import annotations

from fnmatch import fnmatchcase

from dotgrad.base.wording import listed
from dotgrad.model.findings import Finding
from dotgrad.model.names import lineage, numbered_series, span_name
from dotgrad.transforms.check.checked_graph import CheckedGraph


def is_ignored(finding: Finding, checked: CheckedGraph, globs: list[str]) -> bool:
    """Whether the globs match the finding's place, or between them all of its nodes."""

    def matches(names: list[str]) -> bool:
        return any(fnmatchcase(name, glob) for name in names for glob in globs)

    if not globs:
        return False
    nodes = checked.graph.nodes
    spellings = [finding.where, _without_braces(finding.places) or finding.where]
    for first in finding.nodes[:1]:
        if nodes[first].kind == "op" and not nodes[first].module:
            spellings.append(checked.op(first))
    paths = (nodes[node].name or checked.module(node) for node in finding.nodes)
    return matches(spellings) or (
        bool(finding.nodes) and all(matches(lineage(path) or [""]) for path in paths)
    )


def _without_braces(places: tuple[str, ...]) -> str:
    """The places as a plain list with simple ranges, which is how scripts may hold them.

    >>> _without_braces(("fc.1", "fc.2", "head")), _without_braces(("fc.0", "fc.2"))
    ('fc.1–2 and head', 'fc.0 and fc.2')
    """
    parts = []
    for series in numbered_series(places):
        span = span_name(series)
        is_one_range = span.count("–") == 1 and "{" not in span and " " not in span
        parts += [span] if is_one_range else series
    return listed(parts)
