"""Says what is wrong with a graph, its loss and its gradients."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import working_on
from dotgrad.model.checkup import Checkup
from dotgrad.model.findings import WORST_FIRST, Finding
from dotgrad.model.graph import Graph
from dotgrad.model.hierarchy import Figure
from dotgrad.transforms.check.checked_graph import EXPLODING, VANISHING, CheckedGraph
from dotgrad.transforms.check.rules import RULES, GraphRule, Ignored

_WITH_THRESHOLDS = ("vanishing", "exploding")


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
    ignored = Ignored(ignore)
    given = list(graph) if isinstance(graph, list | tuple) else [graph]
    graphs = [CheckedGraph(one, vanishing, exploding) for one in given if isinstance(one, Graph)]
    if not graphs or len(graphs) < len(given):
        raise DotgradError("check takes a graph; make one with dotgrad.read or dotgrad.capture")
    working_on("checking")
    run = graphs[0].graph.run if len(graphs) == 1 else None
    if run is None:
        found = [pair for rule in RULES for pair in _first_occurrences(rule, graphs)]
    else:  # Other thresholds can only be applied to the one step that is stored.
        again = () if (vanishing, exploding) == (VANISHING, EXPLODING) else _WITH_THRESHOLDS
        found = [(0, one) for one in run.findings if one.rule not in again]
        for rule in (rule for rule in RULES if rule.name in again):
            found += [(0, one._replace(step=run.shown_step)) for one in rule.findings(graphs[0])]
    kept = [(number, one) for number, one in found if not ignored.has_finding(one, graphs[number])]
    kept.sort(key=lambda pair: WORST_FIRST.index(pair[1].severity))
    shown, findings = kept[0][0] if kept else 0, []
    for number, one in kept:
        where = f"graph #{number + 1}, {one.where}" if len(graphs) > 1 else one.where
        findings.append(one._replace(where=where, nodes=one.nodes if number == shown else ()))
    skipped = run.skipped if run else ignored.skips(RULES, graphs)
    dropped = len(found) - len(kept) + (run.ignored if run else 0)
    return Checkup(graphs[shown].graph, findings, skipped, dropped, _figure)


def _first_occurrences(
    rule: GraphRule, graphs: list[CheckedGraph]
) -> Iterator[tuple[int, Finding]]:
    """The rule's findings, each with the number of the first graph that shows it."""
    first: dict[tuple[str, str], int] = {}
    for number, checked in enumerate(graphs):
        for finding in rule.findings(checked):
            if first.setdefault((finding.severity, finding.where), number) == number:
                yield number, finding


def _figure(checkup: Checkup) -> Figure:
    from dotgrad.transforms.collapse import collapse

    return replace(collapse(checkup.graph), findings=checkup.findings)
