"""All that the templates and the script know about one graph of a report."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from dotgrad.base.wording import rounded
from dotgrad.model.flops import unknown_costs
from dotgrad.model.measures import MEASURES, MeasureName
from dotgrad.model.report import Page
from dotgrad.page import plots
from dotgrad.page.bodies import Body
from dotgrad.page.nodes import display_text
from dotgrad.page.run_plots import run_plots, step_place
from dotgrad.page.shading import ShadingTable
from dotgrad.page.tables import Tables
from dotgrad.view.legend import omissions, with_legend
from dotgrad.view.measures import scale_of
from dotgrad.view.parts import ColorBy
from dotgrad.writers.html.picture import Picture
from dotgrad.writers.plain_layout import PLAIN_NOTE

_TOTALS: tuple[MeasureName, ...] = ("saved", "time", "flops")


class Statistic(NamedTuple):
    name: str
    text: str
    exact: int


class ListedBlock(NamedTuple):
    """A distinct block. `path` leads to its first instance, as `box.instance` at each level."""

    letter: str
    title: str
    uses: int
    first: Body
    path: str


class PageContent:
    """The text, tables and plots of one page. A diff's pages have only the plots of a run."""

    def __init__(
        self, number: int, page: Page, picture: Picture, color_by: ColorBy, is_diff: bool
    ) -> None:
        self.number, self.page, self.picture = number, page, picture
        self.name, self.findings, self.checkup = page.name, page.figure.findings, page.checkup
        self.graph = graph = page.figure.graph
        self.error, self.body_table = graph.facts.error, picture.body_table
        self.table, bodies = self.body_table.table, self.body_table.bodies
        self.scales = {name: scale for name in MEASURES if (scale := scale_of(graph, name))}
        self.totals = [self.scales[name] for name in _TOTALS if name in self.scales]
        self.color_by = color_by if color_by in self.scales else "op"
        self.still = picture.still(None if self.color_by == "op" else self.scales[self.color_by])
        view = with_legend(graph, [body.panel for body in bodies if not body.positions], "op")
        self.changes, self.families = view.changes(), view.families()
        self.has_frozen = any(box.frozen for box in view.boxes())
        notes = [
            *omissions(self.body_table.maker.visible),
            *view.remarks(),
            unknown_costs(graph) if "flops" in self.scales else None,
            "Click a layer with a › to see its ops." * any(body.layers for body in bodies),
            "Some layers have too many ops to open." * self.body_table.has_huge_layers,
            PLAIN_NOTE * any(picture.cards[body].layout.is_plain for body in bodies),
        ]
        self.notes = list(filter(None, notes))
        self.tables, self.templates = Tables(self.table, self.totals), self._listed_blocks()
        self.statistics, self.run_plots = [*self._statistics()], [*run_plots(graph)]
        self.gradient_plot = None if is_diff else plots.gradient_plot(self.table)
        measures = [] if is_diff else [scale.measure for scale in self.totals]
        self.bars = [(measure, plots.bars(graph, measure)) for measure in measures]
        self.saliency_maps = [] if is_diff else [*plots.saliency_maps(graph)]

    def step_place(self, step: int) -> float:
        return min(step_place(step, self.graph.run.steps if self.graph.run else 1), 100)

    def compared_with(self, after: PageContent) -> list[tuple[Statistic, Statistic]]:
        ours = {each.name: each for each in self.statistics}
        return [(ours[each.name], each) for each in after.statistics if each.name in ours]

    def data(self, other: PageContent | None) -> dict[str, Any]:
        """For the script. In a diff, `other` is the page of the other graph."""
        numbers, partners, bodies = self.table.numbers, self.page.figure.partners, self.body_table
        return {
            **self.table.data(),
            **self.picture.data(),
            "measures": {key: ShadingTable(bodies, it).data() for key, it in self.scales.items()},
            "modules": self.tables.module_data(),
            "name": display_text(self.name),
            "findings": [{"rule": it.rule, "nodes": numbers(it.nodes)} for it in self.findings],
            # How much greater each node's number is on the other side, if it is there.
            "partners": [
                other.table.number[partners[node]] - number if other and node in partners else None
                for number, node in enumerate(self.table.order if other else ())
            ],
            "plots": [plot.data for plot in self.run_plots],
            "changed": [numbers(place) for place in self.page.places],
        }

    def _listed_blocks(self) -> list[ListedBlock]:
        """The distinct blocks, found level by level so that the path to each is a shortest one."""
        found, maker = dict[int, ListedBlock](), self.body_table.maker
        queue, paths = [self.picture.spine], {self.picture.spine: ""}
        for body in queue:
            for at, box in enumerate(body.panel.boxes()):
                for index, inner in enumerate(body.inside.get(box, ())):
                    if inner not in paths:
                        paths[inner] = f"{paths[body]}-{at}.{index}".lstrip("-")
                        queue.append(inner)
                if (block := box.block) and block.template is not None:
                    first, uses = body.inside[box][0], maker.opening.uses[block.template]
                    names = block.letter or "", maker.bodies.title(block)
                    found.setdefault(block.template, ListedBlock(*names, uses, first, paths[first]))
        order = found if self.table.layers.has_modules else sorted(found)  # Those have letters.
        return [found[template] for template in order]

    def _statistics(self) -> Iterator[Statistic]:
        def count(name: str, number: int) -> Statistic:
            return Statistic(name, f"{number:,}", number)

        graph, elements = self.graph, self.graph.parameter_count()
        if graph.facts.verbatim_labels:
            yield from (count("Nodes", len(graph.nodes)), count("Edges", graph.edge_count()))
        else:
            yield count("Ops", len(self.table.ops))
        if forward := len(self.table.layers.wiring.forward):
            yield count("Without gradient", forward)
        if elements:
            label = ", ".join(filter(None, ["Parameters", graph.facts.stand_in_note()]))
            yield Statistic(label, rounded(elements), elements)
        if (trained := sum(node.elements for node in graph.nodes if node.is_trained)) < elements:
            yield Statistic("Trained", rounded(trained), trained)
        if self.page.depth is not None:
            yield count("Depth", self.page.depth)
        if not self.page.figure.changes:
            yield count("Distinct blocks", len(self.templates))
        for scale in self.totals:
            total, name = sum(scale.values.values()), scale.measure.title.removesuffix(" memory")
            yield Statistic(name, scale.measure.number_text(total), round(total))
