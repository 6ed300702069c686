"""Ranks a graph's layers, modules, lines or ops by a measure."""

from __future__ import annotations

from typing import get_args

from dotgrad.base.errors import DotgradError, require_choice
from dotgrad.layers.totals import rows_of
from dotgrad.model.graph import Graph, require_graph
from dotgrad.model.measures import MEASURES
from dotgrad.model.ranking import RankBy, Ranking, RankPer


def top(
    graph: Graph, *, by: RankBy = "saved", per: RankPer = "layer", n: int | None = None
) -> Ranking:
    """Rank the parts of a model, largest first. The repeats of a layer are one row.

    Args:
        by: The bytes `saved` for the backward pass, the `time` of both passes, or `params`.
        per: What a row is: a `layer`, a `module` without those inside it, a source `line`, or a
            kind of `op`.
        n: How many rows to write. By default text and Markdown have 20, and JSON all.
    """
    require_graph(graph, "rank")
    require_choice("by", by, get_args(RankBy))
    require_choice("per", per, get_args(RankPer))
    if n is not None and n < 1:
        raise DotgradError(f"the number of rows is 1 or more, not {n}")
    measure = MEASURES[by]
    rows = rows_of(graph, measure, per)
    if not rows:
        raise DotgradError(f"cannot rank by {measure.noun}: {measure.missing}")
    if per == "line" and not any(node.source for node in graph.nodes):
        raise DotgradError("this graph records no source lines; make one with `dotgrad export`")
    notes = [*filter(None, [measure.leaves_out]), *graph.caveats]
    return Ranking(measure, per, sum(row.value for row in rows), rows, n, notes)
