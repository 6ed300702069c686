"""All that the templates and the script know about one graph of a report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple, get_args

from dotgrad.base.wording import rounded
from dotgrad.model.flops import unknown_costs
from dotgrad.model.measures import MEASURES, Measure, MeasureName
from dotgrad.model.ops import Category
from dotgrad.model.report import Page
from dotgrad.page import plots
from dotgrad.page.bodies import Body
from dotgrad.page.nodes import display_text
from dotgrad.page.run_plots import RunPlot, run_plots, step_place
from dotgrad.page.shading import ShadingTable
from dotgrad.page.tables import Tables
from dotgrad.view.build import finished
from dotgrad.view.legend import omissions
from dotgrad.view.measures import scale_of
from dotgrad.view.parts import ColorBy
from dotgrad.view.steps import Steps
from dotgrad.writers.html.picture import Picture, Still
from dotgrad.writers.plain_layout import PLAIN_NOTE

_TOTALS: tuple[MeasureName, ...] = ("saved", "time", "flops")


class Statistic(NamedTuple):
    name: str
    text: str
    exact: int


class Template(NamedTuple):
    """A distinct body. `path` leads to its first instance, as `box.instance` at each level."""

    letter: str
    title: str
    uses: int
    first: Body
    path: str


class PageContent:
    def __init__(self, number: int, page: Page, picture: Picture, color_by: ColorBy) -> None:
        self.number = number
        self.page, self.picture, self.table = page, picture, picture.body_table.table
        self.name, self.findings, self.checkup = page.name, page.figure.findings, page.checkup
        self.graph = graph = page.figure.graph
        self.scales = {name: scale for name in MEASURES if (scale := scale_of(graph, name))}
        self.shadings: dict[ColorBy, ShadingTable] = {
            name: ShadingTable(picture.body_table, scale) for name, scale in self.scales.items()
        }
        self.totals = [name for name in _TOTALS if name in self.scales]
        self.color_by = color_by if color_by in self.scales else "op"
        view = finished(graph, [body.panel for body in picture.body_table.bodies], "op")
        self.changes = view.changes()
        found = {box.category for box in view.boxes() if not box.frozen}
        self.has_frozen = any(box.frozen for box in view.boxes())
        self.families = [each for each in get_args(Category) if each in found]
        self.notes = [*omissions(Steps(page.figure)), *view.remarks]
        if "flops" in self.scales and (unknown := unknown_costs(graph)):
            self.notes.append(unknown)
        if any(body.layers for body in picture.body_table.bodies):
            self.notes.append("A layer with a › opens to its ops and moves of data.")
        if any(layout.is_plain for layout in picture.layouts.values()):
            self.notes.append(PLAIN_NOTE)
        self.error = graph.facts.error

    @cached_property
    def tables(self) -> Tables:
        return Tables(self.table, [self.scales[name] for name in self.totals])

    @cached_property
    def gradient_plot(self) -> plots.GradientPlot | None:
        return plots.gradient_plot(self.table)

    @cached_property
    def run_plots(self) -> list[RunPlot]:
        return [*run_plots(self.graph)]

    def step_place(self, step: int) -> float:
        return min(step_place(step, self.graph.run.steps if self.graph.run else 1), 100)

    @cached_property
    def bars(self) -> list[tuple[Measure, list[plots.Bar]]]:
        return [(MEASURES[name], plots.bars(self.graph, MEASURES[name])) for name in self.totals]

    @cached_property
    def saliency_maps(self) -> list[plots.Saliency]:
        return list(plots.saliency_maps(self.graph))

    @property
    def still(self) -> Still:
        return self.picture.still(self.shadings.get(self.color_by))

    @cached_property
    def statistics(self) -> list[Statistic]:
        return list(self._statistics())

    def compared_with(self, after: PageContent) -> list[tuple[Statistic, Statistic]]:
        ours = {each.name: each for each in self.statistics}
        return [(ours[each.name], each) for each in after.statistics if each.name in ours]

    @cached_property
    def templates(self) -> list[Template]:
        """Level by level, so that the path to each is a shortest one."""
        found: dict[int, Template] = {}
        uses: Counter[int] = Counter()
        level = Counter([self.picture.spine])
        paths: dict[Body, list[str]] = {self.picture.spine: []}
        while level:
            below: Counter[Body] = Counter()
            for body, copies in level.items():
                for at, box in enumerate(body.panel.boxes()):
                    inside = body.inside.get(box, [])
                    for index, inner in enumerate(inside):
                        below[inner] += copies
                        if inner not in paths:
                            paths[inner] = [*paths[body], f"{at}.{index}"]
                    if box.block and box.block.letter and box.block.template is not None:
                        uses[box.block.template] += copies * len(inside)
                        title = self.picture.body_table.maker.bodies.title(box.block)
                        path = "-".join(paths[inside[0]])
                        entry = Template(box.block.letter, title, 0, inside[0], path)
                        found.setdefault(box.block.template, entry)
            level = below
        order = found if self.table.layers.has_modules else sorted(found)  # Those have letters.
        return [found[number]._replace(uses=uses[number]) for number in order]

    def data(self, other: PageContent | None) -> dict[str, Any]:
        numbers = self.table.numbers
        return {
            **self.table.data(),
            **self.picture.data(),
            "measures": {name: each.data() for name, each in self.shadings.items()},
            "modules": self.tables.module_data(),
            "name": display_text(self.name),
            "findings": [
                {"rule": each.rule, "nodes": numbers(each.nodes)} for each in self.findings
            ],
            "partners": self._partners(other),
            "plots": [plot.data for plot in self.run_plots],
            "changed": [numbers(place) for place in self.page.places],
        }

    def _partners(self, other: PageContent | None) -> list[int | None]:
        """In a diff, how much greater each node's number is on the other side, if it is there."""
        partners, numbers = self.page.figure.partners, other.table.number if other else []
        return [
            numbers[partners[node]] - number if node in partners else None
            for number, node in enumerate(self.table.order if other else ())
        ]

    def _statistics(self) -> Iterator[Statistic]:
        graph = self.graph
        ops, elements = len(self.table.ops), graph.parameter_count()
        if graph.facts.verbatim_labels:
            yield Statistic("Nodes", f"{len(graph.nodes):,}", len(graph.nodes))
            yield Statistic("Edges", f"{graph.edge_count():,}", graph.edge_count())
        else:
            yield Statistic("Ops", f"{ops:,}", ops)
        if forward := len(self.table.layers.wiring.forward):
            yield Statistic("Without gradient", f"{forward:,}", forward)
        if elements:
            label = ", ".join(filter(None, ["Parameters", graph.facts.stand_in_note()]))
            yield Statistic(label, rounded(elements), elements)
        if (trained := sum(node.elements for node in graph.nodes if node.is_trained)) < elements:
            yield Statistic("Trained", rounded(trained), trained)
        if self.page.depth is not None:
            yield Statistic("Depth", f"{self.page.depth:,}", self.page.depth)
        if not self.page.figure.changes:
            yield Statistic("Distinct blocks", f"{len(self.templates):,}", len(self.templates))
        for name in self.totals:
            total, measure = sum(self.scales[name].values.values()), MEASURES[name]
            yield Statistic(
                measure.title.removesuffix(" memory"), measure.number_text(total), round(total)
            )
