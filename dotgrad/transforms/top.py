"""Ranks a graph's layers, modules, lines or ops by a measure."""

from __future__ import annotations

from typing import get_args

from dotgrad.base.errors import DotgradError, require_choice
from dotgrad.base.wording import counted
from dotgrad.layers.totals import rows_of
from dotgrad.model.flops import unknown_costs
from dotgrad.model.graph import Graph, require_graph
from dotgrad.model.measures import MEASURES
from dotgrad.model.ranking import RankBy, Ranking, RankPer


def top(
    graph: Graph,
    *,
    by: RankBy = "saved",
    per: RankPer = "layer",
    n: int | None = None,
    depth: int | None = None,
) -> Ranking:
    """Rank the parts of a model, largest first. The repeats of a layer are one row.

    Args:
        by: The bytes `saved` for the backward pass, the `time` of both passes, `params`, or the
            `flops` of the forward pass.
        per: What a row is: a `layer`, a `module` without those inside it, a source `line`, or a
            kind of `op`.
        n: How many rows to write. By default JSON and CSV have all, and the others 20.
        depth: A row is a module so many levels down, with all that is inside it.
    """
    require_graph(graph, "rank")
    require_choice("by", by, get_args(RankBy))
    require_choice("per", per, get_args(RankPer))
    if n is not None and n < 1:
        raise DotgradError(f"the number of rows must be 1 or more, not {n}")
    if depth is not None and depth < 1:
        raise DotgradError(f"the depth must be 1 or more, not {depth}")
    if depth is not None and per in ("line", "op"):
        raise DotgradError(f"--depth lists modules, so it cannot be used with --per {per}")
    measure, per = MEASURES[by], per if depth is None else "module"
    rows = rows_of(graph, measure, per, depth)
    unknown = unknown_costs(graph) if by == "flops" else None
    if not rows:
        raise DotgradError(f"cannot rank by {measure.noun}: {unknown or measure.missing}")
    if per == "line" and not any(node.source for node in graph.nodes):
        raise DotgradError("this graph records no source lines; make one with `dotgrad export`")
    notes = [*filter(None, [measure.leaves_out, unknown]), *graph.caveats]
    if graph.facts.idle_ops and by != "params":
        notes.append(f"Not counted, as no output uses them: {counted(graph.facts.idle_ops, 'op')}.")
    return Ranking(measure, per, sum(row.value for row in rows), rows, n, notes)
