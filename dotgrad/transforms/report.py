"""Gathers what a report shows: folded graphs with their findings, or the sides of a diff."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dotgrad.base.progress import log
from dotgrad.layers import layers_of
from dotgrad.model.checkup import Checkup
from dotgrad.model.diff import Diff
from dotgrad.model.drawable import Drawable
from dotgrad.model.graph import Graph
from dotgrad.model.hierarchy import Controls, Figure, Level
from dotgrad.model.report import Page, Report
from dotgrad.transforms.check import check
from dotgrad.transforms.collapse import collapse
from dotgrad.transforms.info import depth_of, info

# A log can hold a graph for each of thousands of training steps.
_GRAPHS_AT_EACH_END = 25


def as_report(result: Drawable) -> Drawable:
    """The report of any result that has a picture. Others come back as they are."""
    if isinstance(result, Graph):
        return report_of_graphs([result])
    if isinstance(result, Diff):
        return report_of_diff(result)
    if isinstance(result, Figure):
        return Report([_page("", result, depth_of(result.graph))])
    if isinstance(result, Checkup):
        return Report([Page("", result.figure, depth_of(result.graph), checkup=result)])
    return result


def report_of_graphs(
    graphs: Sequence[Graph], title: str | None = None, level: Level = "layer", **controls: Any
) -> Report:
    numbers = list(range(1, len(graphs) + 1))
    notes = []
    if left_out := numbers[_GRAPHS_AT_EACH_END:-_GRAPHS_AT_EACH_END]:
        del numbers[_GRAPHS_AT_EACH_END:-_GRAPHS_AT_EACH_END]
        first, last = left_out[0], left_out[-1]
        notes.append(f"Graphs #{first} to #{last} are left out; report on one as FILE#{first}.")
        log.warning(notes[0])
    pages = []
    entries = info([graphs[number - 1] for number in numbers]).graphs
    for number, entry in zip(numbers, entries, strict=True):
        name = f"#{number} {entry.graph.title or ''}".strip()
        name += f", same structure as #{numbers[entry.repeats - 1]}" if entry.repeats else ""
        pages.append(_page(name, collapse(entry.graph, level=level, **controls), entry.depth))
    return Report(pages, title, notes=notes)


def report_of_diff(
    diff: Diff, title: str | None = None, level: Level = "layer", controls: Controls | None = None
) -> Report:
    both = replace(diff.figure_at(level), controls=controls or Controls())
    assert both.before is not None
    backward = both.partners
    forward = {a: b for b, a in backward.items()}
    before = [each.before or _bordering(diff.after, each.after, backward) for each in diff.changes]
    after = [each.after or _bordering(diff.before, each.before, forward) for each in diff.changes]
    first = replace(both.before, controls=both.controls, partners=forward)
    pages = [
        Page("Both", both, places=after),
        Page("Before", first, depth_of(diff.before), before),
        Page("After", replace(both, before=None), depth_of(diff.after), after),
    ]
    return Report(pages, title, diff, diff.notes)


def _page(name: str, figure: Figure, depth: int | None) -> Page:
    """Adds the findings of `check`, unless the figure has marks already or is a plain diagram."""
    if figure.findings or figure.changes or figure.graph.facts.verbatim_labels:
        return Page(name, figure, depth)
    checkup = check(figure.graph)
    return Page(name, replace(figure, findings=checkup.findings), depth, checkup=checkup)


def _bordering(other: Graph, nodes: Sequence[int], partners: Mapping[int, int]) -> tuple[int, ...]:
    """For nodes that only `other` has, the place to show here: the last op that feeds them."""
    inputs = layers_of(other).graph.inputs
    sources = {source for node in nodes for source in inputs[node]}
    return tuple(sorted(partners[each] for each in sources if each in partners))[-1:]
