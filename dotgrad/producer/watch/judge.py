"""Keeping the findings of a run as it goes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from dotgrad.model.findings import WORST_FIRST, Finding, Severity, Skip
from dotgrad.model.graph import Graph
from dotgrad.model.names import lineage, ranges
from dotgrad.model.run import Run
from dotgrad.transforms.check.checked_graph import CheckedGraph, finding_in
from dotgrad.transforms.check.ignoring import is_ignored
from dotgrad.transforms.check.rules import RULES, RUN_RULES, globs_by_rule, skips

_IN_EVERY_STEP = ("no-graph", "backward-failed", "non-finite")
_RULES = [rule for rule in RULES if rule.name != "legacy-hook"]
_MOST_GRAPHS = 8


class StepGraph(NamedTuple):
    """The graph of one step. `names` has the run's name for each of its parameters' names."""

    graph: Graph
    number: int
    line: str | None
    names: Mapping[str, str] = {}

    def names_at(self, nodes: Iterable[int]) -> set[str | None]:
        return {self.names.get(self.graph.nodes[node].name or "") for node in nodes}


class RunFinding(NamedTuple):
    """A finding while the run goes on.

    Attributes:
        cause: Equal for findings that are repeats of each other.
        step: The graph that the finding's nodes are of. Without one, its places are run's names.
    """

    finding: Finding
    cause: object
    step: StepGraph | None = None

    def dated(self, step: int) -> RunFinding:
        return self._replace(finding=self.finding._replace(step=step))


class RunJudge:
    """
    Args:
        ignore: As for `check`.
        announce: Is told of each finding as it arises.

    Attributes:
        graphs: The first steps that were measured in full, and the last ones.
    """

    def __init__(self, ignore: Iterable[str], announce: Callable[[Finding], None]) -> None:
        self.graphs: list[StepGraph] = []
        self._ignoring = tuple(ignore)
        self._globs = globs_by_rule(self._ignoring)
        self._steps_seen: dict[str, Sequence[int]] = {}  # By the rules for one graph.
        self._announce = announce
        self._found: dict[object, RunFinding] = {}
        self._provisional: dict[object, RunFinding] = {}
        self._announced: set[object] = set()
        self._ignored: set[object] = set()
        self._checked = CheckedGraph(
            Graph()
        )  # The last one, since several rules follow each other.

    def check(self, rule: str, step: StepGraph, excused: Collection[str] = ()) -> list[RunFinding]:
        """Run a rule for one graph. `excused` are parameters that other steps show to be well."""
        own_names = frozenset(name for name, known in step.names.items() if known in excused)
        if self._checked.graph is not step.graph or self._checked.excused != own_names:
            self._checked = CheckedGraph(step.graph, excused=own_names)
        found = []
        for finding in next(one for one in RULES if one.name == rule).findings(self._checked):
            finding = finding._replace(step=step.number, source=finding.source or step.line)
            # Names and counts differ between the graphs of a run, but the line of a fault does not.
            detail = finding.where if rule in ("detached", "unused") else finding.severity
            finding = _unless_routed(finding, self._checked)
            found.append(RunFinding(finding, (rule, finding.source, detail), step))
        return found

    def add_graph(self, step: StepGraph) -> None:
        self.graphs.append(step)
        self._checked = CheckedGraph(step.graph)
        for rule in _RULES:
            if rule.name not in _IN_EVERY_STEP and not rule.lacks(self._checked):
                self._steps_seen[rule.name] = [*self._steps_seen.get(rule.name, ()), step.number]
        if len(self.graphs) > _MOST_GRAPHS:
            del self.graphs[_MOST_GRAPHS // 2]

    def add(self, found: RunFinding) -> None:
        """Take a finding that no later step can excuse. A repeat of it is dropped."""
        self._keep(self._found, found)

    def withdraw(self, cause: object) -> None:
        self._found.pop(cause, None)

    def review(self, provisional: Iterable[RunFinding]) -> None:
        """Take all that holds so far, in place of what the last review took."""
        self._provisional = {}
        for found in provisional:
            self._keep(self._provisional, found)

    def has_found(self, severity: Severity) -> bool:
        """Whether a finding that is not ignored is at least that severe."""
        failing = WORST_FIRST[: WORST_FIRST.index(severity) + 1]
        return any(found.finding.severity in failing for found in self._kept())

    def result(self, run: Run, judged_steps: int, caveats: list[str]) -> Graph:
        """The graph of the worst finding, or else the largest, with the run attached."""
        kept = sorted(
            self._kept(),
            key=lambda one: (WORST_FIRST.index(one.finding.severity), one.finding.step),
        )
        marked = [one.step for one in kept if one.finding.nodes and one.finding.severity != "info"]
        shown = self._step_like(marked[0]) if marked and marked[0] else self._step_for(())
        everything = self._found.keys() | self._provisional.keys()
        run.shown_step, run.ignored = shown.number, len(everything) - len(kept)
        run.findings = [_moved(one.finding, (one.step or shown).graph, shown.graph) for one in kept]
        all_checked = [CheckedGraph(step.graph) for step in self.graphs]
        rules = [rule for rule in _RULES if rule.name not in self._steps_seen]
        run.skipped = skips(rules, all_checked, self._globs) if all_checked else []
        run.ignoring, run.checked = self._ignoring, self._checked_rules(judged_steps)
        if withdrawn := len(self._announced - everything):
            caveats = [
                *caveats,
                (f"Later steps disproved {withdrawn} of the findings printed earlier."),
            ]
        of_steps = [
            caveat for step in (shown, *marked[:1]) if step for caveat in step.graph.caveats
        ]
        return replace(shown.graph, run=run, caveats=[*dict.fromkeys(of_steps), *caveats])

    def _checked_rules(self, judged_steps: int) -> list[Skip]:
        every: dict[str, Sequence[int]] = dict.fromkeys(
            (*_IN_EVERY_STEP, *RUN_RULES), range(1, judged_steps + 1)
        )
        groups: dict[str, tuple[str, ...]] = {}
        for rule, steps in (every | self._steps_seen).items():
            if steps and "*" not in self._globs[rule]:
                is_all = steps[-1] == len(steps) > 1
                spans = [f"1–{len(steps):,}"] if is_all else ranges(map(str, steps))
                words = f"step{'s' * (len(steps) > 1)} {', '.join(spans)}"
                groups[words] = (*groups.get(words, ()), rule)
        return [Skip(rules, words) for words, rules in groups.items()]

    def _kept(self) -> list[RunFinding]:
        everything = self._found | self._provisional
        return [found for cause, found in everything.items() if cause not in self._ignored]

    def _keep(self, table: dict[object, RunFinding], found: RunFinding) -> None:
        if found.cause in self._found or found.cause in table:
            return
        step = found.step or self._step_for(found.finding.places)
        checked = CheckedGraph(step.graph)
        finding = found.finding if found.step else _placed(found.finding, step, checked)
        table[found.cause] = RunFinding(finding, found.cause, step)
        if is_ignored(finding, checked, self._globs[finding.rule]):
            self._ignored.add(found.cause)
        elif found.cause not in self._announced:
            self._announced.add(found.cause)
            self._announce(finding)

    def _step_like(self, step: StepGraph) -> StepGraph:
        """Of a step with NaN only the wiring is kept, so a measured one is the better to show."""
        if step.graph.outputs and step.graph.nodes[step.graph.outputs[0]].kind == "output":
            return step
        return (
            self._step_for({node.name or "" for node in step.graph.nodes}) if self.graphs else step
        )

    def _step_for(self, names: Collection[str]) -> StepGraph:
        return max(
            self.graphs,
            key=lambda step: (
                len(set(step.names.values()).intersection(names)),
                step.graph.facts.non_finite_from is None,
                len(step.graph.nodes),
            ),
            default=StepGraph(Graph(), 0, None),
        )


def _placed(finding: Finding, step: StepGraph, checked: CheckedGraph) -> Finding:
    """The finding on the step's parameters of its names, with the modules that those make up."""
    parameters = {
        step.names.get(node.name or ""): index
        for index, node in enumerate(step.graph.nodes)
        if node.is_parameter
    }
    nodes = [parameters[name] for name in finding.places if name in parameters]
    places = [*finding.places]
    if len(nodes) == len(places):
        places = [*checked.outermost_modules(nodes).values()]
        if len(nodes) == len(parameters) and len(set(places)) > 1 and step.graph.title:
            places = [step.graph.title]
    placed = finding_in(finding.rule, finding.severity, places, finding.text, nodes)
    return placed._replace(source=finding.source, step=finding.step)


def _unless_routed(finding: Finding, checked: CheckedGraph) -> Finding:
    """An expert that no sample has been sent to is not at fault."""
    if finding.rule != "unused":
        return finding
    holders = {mixture.experts_module for mixture in checked.layers.mixtures}
    names = (checked.graph.nodes[node].name or "" for node in finding.nodes)
    if any(holders.isdisjoint(lineage(name)) for name in names):
        return finding
    text = f"No sample was sent to these experts, which hold {checked.amount(finding.nodes)}."
    return finding._replace(severity="info", text=text)


def _moved(finding: Finding, graph: Graph, onto: Graph) -> Finding:
    """The finding with the nodes of `onto` that are like its own."""
    if graph is onto:
        return finding
    ours, theirs = _identities(graph), {key: at for at, key in enumerate(_identities(onto))}
    return finding._replace(
        nodes=tuple(theirs[ours[at]] for at in finding.nodes if ours[at] in theirs)
    )


def _identities(graph: Graph) -> list[object]:
    counts: Counter[object] = Counter()
    identities: list[object] = []
    for node in graph.nodes:
        key = node.name or (node.op, node.source, node.module)
        counts[key] += 1
        identities.append((key, counts[key]))
    return identities
