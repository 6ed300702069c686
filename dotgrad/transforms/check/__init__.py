"""Says where gradients die, and why. A new rule is a function and a row of `RULES`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from dotgrad.errors import DotgradError
from dotgrad.model.checkup import Checkup
from dotgrad.model.findings import WORST_FIRST, Finding, Skip
from dotgrad.model.graph import Graph
from dotgrad.model.hierarchy import Figure
from dotgrad.progress import working_on
from dotgrad.transforms.check import drift, faults, needs, parameters, wiring, zeros
from dotgrad.transforms.check.checked_graph import EXPLODING, VANISHING, CheckedGraph
from dotgrad.transforms.check.ignoring import is_ignored


class Rule(NamedTuple):
    """`lacks` says why the rule cannot run on a graph, or returns None."""

    name: str
    find: Callable[[CheckedGraph], Iterable[Finding]]
    lacks: Callable[[CheckedGraph], str | None]


# Findings of one severity are listed in this order: causes before what they may bring about.
RULES = (
    Rule("no-graph", wiring.no_graph, needs.outputs),
    Rule("backward-failed", faults.backward_failed, needs.backward_pass),
    Rule("non-finite", faults.non_finite, needs.gradients),
    Rule("double-softmax", wiring.double_softmax, needs.loss),
    Rule("detached", parameters.detached, needs.all_parameters),
    Rule("unused", parameters.unused, needs.all_parameters),
    Rule("zero", zeros.zero, needs.gradients),
    Rule("exploding", drift.exploding, needs.gradients),
    Rule("vanishing", drift.vanishing, needs.gradients),
    Rule("legacy-hook", faults.legacy_hook, needs.telling_log),
    Rule("frozen", parameters.frozen, needs.all_parameters),
)
_NAMES = [rule.name for rule in RULES]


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
        ignore: Each is `RULE`, or `RULE:GLOB` for its findings in some modules only.
        vanishing: A gradient has vanished below this multiple of the RMS at the output.
        exploding: It has exploded above this multiple.
    """
    if not 0 < vanishing < 1 < exploding < math.inf:
        raise DotgradError(
            "the thresholds are multiples of the gradient at the output: "
            "vanishing must lie between 0 and 1, and exploding above 1"
        )
    globs = _globs([ignore] if isinstance(ignore, str) else ignore)
    graphs = list(graph) if isinstance(graph, list | tuple) else [graph]
    all_checked = [
        CheckedGraph(each, vanishing, exploding) for each in graphs if isinstance(each, Graph)
    ]
    if not all_checked or len(all_checked) < len(graphs):
        raise DotgradError("check takes a graph; make one with dotgrad.read or dotgrad.capture")
    working_on("checking")
    found: list[tuple[int, Finding]] = []
    skipped: dict[str, tuple[str, ...]] = {}
    for rule in RULES:
        reasons = [rule.lacks(checked) for checked in all_checked]
        found += _first_occurrences(rule, all_checked, reasons)
        if all(reasons) and "*" not in globs[rule.name]:
            reason = str(reasons[-1])
            skipped[reason] = (*skipped.get(reason, ()), rule.name)
    kept = [
        (number, finding)
        for number, finding in found
        if not is_ignored(finding, all_checked[number], globs[finding.rule])
    ]
    kept.sort(key=lambda pair: WORST_FIRST.index(pair[1].severity))
    shown = kept[0][0] if kept else 0
    findings = [
        finding._replace(
            where=f"graph #{number + 1}, {finding.where}"
            if len(all_checked) > 1
            else finding.where,
            places=finding.places or (finding.where,),
            nodes=finding.nodes if number == shown else (),
        )
        for number, finding in kept
    ]
    skips = [Skip(rules, reason) for reason, rules in skipped.items()]
    return Checkup(all_checked[shown].graph, findings, skips, len(found) - len(kept), _figure)


def _globs(ignore: Iterable[str]) -> dict[str, list[str]]:
    globs: dict[str, list[str]] = {name: [] for name in _NAMES}
    for text in ignore:
        name, colon, glob = text.partition(":")
        if name not in globs:
            raise DotgradError(f"there is no rule {name!r}; choose from {', '.join(_NAMES)}")
        globs[name].append(glob if colon else "*")
    return globs


def _first_occurrences(
    rule: Rule, all_checked: list[CheckedGraph], reasons: list[str | None]
) -> list[tuple[int, Finding]]:
    """The rule's findings, each with the number of the first graph that shows it."""
    found: list[tuple[int, Finding]] = []
    seen: set[tuple[str, str]] = set()
    for number, checked in enumerate(all_checked):
        findings = [] if reasons[number] else list(rule.find(checked))
        found += [(number, one) for one in findings if (one.severity, one.where) not in seen]
        seen.update((one.severity, one.where) for one in findings)
    return found


def _figure(checkup: Checkup) -> Figure:
    from dotgrad.transforms.collapse import collapse

    return replace(collapse(checkup.graph), findings=checkup.findings)
