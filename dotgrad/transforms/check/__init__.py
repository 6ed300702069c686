"""Says where gradients die, and why."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import working_on
from dotgrad.model.checkup import Checkup
from dotgrad.model.findings import WORST_FIRST, Finding
from dotgrad.model.graph import Graph
from dotgrad.model.hierarchy import Figure
from dotgrad.transforms.check.checked_graph import EXPLODING, VANISHING, CheckedGraph
from dotgrad.transforms.check.ignoring import is_ignored
from dotgrad.transforms.check.rules import RULES, Rule, globs_by_rule, skips


def check(
    graph: Graph | Sequence[Graph],
    *,
    ignore: str | Iterable[str] = (),
    vanishing: float = VANISHING,
    exploding: float = EXPLODING,
) -> Checkup:
    """Run every rule for which the graph holds the data.

    Args:
        graph: One graph, or all those of a log. What recurs in them is reported once.
            A run gives the findings that `watch` made.
        ignore: Each is `RULE`, or `RULE:GLOB` for its findings in some modules only.
        vanishing: A gradient has vanished below this multiple of the RMS at the output.
        exploding: It has exploded above this multiple.
    """
    if not 0 < vanishing < 1 < exploding < math.inf:
        raise DotgradError(
            "the thresholds are multiples of the gradient at the output: "
            "vanishing must lie between 0 and 1, and exploding above 1"
        )
    globs = globs_by_rule([ignore] if isinstance(ignore, str) else ignore)
    graphs = list(graph) if isinstance(graph, list | tuple) else [graph]
    all_checked = [
        CheckedGraph(each, vanishing, exploding) for each in graphs if isinstance(each, Graph)
    ]
    if not all_checked or len(all_checked) < len(graphs):
        raise DotgradError("check takes a graph; make one with dotgrad.read or dotgrad.capture")
    working_on("checking")
    run = all_checked[0].graph.run if len(all_checked) == 1 else None
    if run is None:
        found = [pair for rule in RULES for pair in _first_occurrences(rule, all_checked)]
    elif (vanishing, exploding) == (VANISHING, EXPLODING):
        found = [(0, finding) for finding in run.findings]
    else:  # Other thresholds can only be applied to the one step that is stored.
        drifts = {rule.name: rule for rule in RULES if rule.name in ("vanishing", "exploding")}
        found = [(0, finding) for finding in run.findings if finding.rule not in drifts]
        for rule in drifts.values():
            found += [
                (0, one._replace(step=run.shown_step)) for one in rule.findings(all_checked[0])
            ]
    kept = [
        (number, finding)
        for number, finding in found
        if not is_ignored(finding, all_checked[number], globs.get(finding.rule, []))
    ]
    kept.sort(key=lambda pair: WORST_FIRST.index(pair[1].severity))
    shown = kept[0][0] if kept else 0
    findings = [
        finding._replace(
            where=f"graph #{number + 1}, {finding.where}"
            if len(all_checked) > 1
            else finding.where,
            nodes=finding.nodes if number == shown else (),
        )
        for number, finding in kept
    ]
    skipped = run.skipped if run else skips(RULES, all_checked, globs)
    ignored = len(found) - len(kept) + (run.ignored if run else 0)
    return Checkup(all_checked[shown].graph, findings, skipped, ignored, _figure)


def _first_occurrences(rule: Rule, all_checked: list[CheckedGraph]) -> list[tuple[int, Finding]]:
    """The rule's findings, each with the number of the first graph that shows it."""
    found: list[tuple[int, Finding]] = []
    seen: set[tuple[str, str]] = set()
    for number, checked in enumerate(all_checked):
        findings = list(rule.findings(checked))
        found += [(number, one) for one in findings if (one.severity, one.where) not in seen]
        seen.update((one.severity, one.where) for one in findings)
    return found


def _figure(checkup: Checkup) -> Figure:
    from dotgrad.transforms.collapse import collapse

    return replace(collapse(checkup.graph), findings=checkup.findings)
