"""Which findings the globs of `--ignore RULE:GLOB` drop."""

from __future__ import annotations

from fnmatch import fnmatchcase

from dotgrad.model.findings import Finding
from dotgrad.model.names import lineage
from dotgrad.transforms.check.checked_graph import CheckedGraph


def is_ignored(finding: Finding, checked: CheckedGraph, globs: list[str]) -> bool:
    """Whether the globs match the finding's place, or between them all of its nodes."""

    def matches(names: list[str]) -> bool:
        return any(fnmatchcase(name, glob) for name in names for glob in globs)

    if not globs:
        return False
    nodes = checked.graph.nodes
    spellings = [finding.where]
    for first in finding.nodes[:1]:
        if nodes[first].kind == "op" and not nodes[first].module:
            spellings.append(checked.op(first))
    paths = (nodes[node].name or checked.module(node) for node in finding.nodes)
    return matches(spellings) or (
        bool(finding.nodes) and all(matches(lineage(path) or [""]) for path in paths)
    )
