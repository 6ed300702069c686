"""Keeps the findings of a run, and runs the rules of `check` on the graphs of its steps."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from dotgrad.model.findings import WORST_FIRST, Finding, Severity, Skip
from dotgrad.model.graph import Graph
from dotgrad.model.names import lineage, ranges
from dotgrad.model.run import Run
from dotgrad.transforms.check.checked_graph import CheckedGraph
from dotgrad.transforms.check.rules import RULES, RUN_RULES, Ignored

_IN_EVERY_STEP = ("no-graph", "backward-failed", "non-finite")
_RULES = {rule.name: rule for rule in RULES if rule.name != "legacy-hook"}
_MOST_GRAPHS = 8


class RunFinding(NamedTuple):
    """
    Attributes:
        cause: Equal for findings that repeat each other.
        step: The graph that its nodes are in. Without one, its places are names of parameters.
    """

    finding: Finding
    cause: object
    step: StepGraph | None = None

    def edited(self, **fields: object) -> RunFinding:
        return self._replace(finding=self.finding._replace(**fields))  # type: ignore[arg-type]


@dataclass(eq=False)
class StepGraph:
    """The graph of one step. `names` maps its parameters' names to those that the run uses."""

    graph: Graph
    number: int
    line: str | None
    names: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def checked(self) -> CheckedGraph:
        return CheckedGraph(self.graph)

    def name_of(self, node: int) -> str | None:
        return self.names.get(self.graph.nodes[node].name or "")

    def check(self, rule: str, only: Collection[str] | None = None) -> list[RunFinding]:
        """Run a rule of `check`, for all parameters or `only` for those with these names."""
        others = () if only is None else (own for own, x in self.names.items() if x not in only)
        self.checked.excused, found = set(others), []
        for one in _RULES[rule].findings(self.checked):
            line = one.source or self.line
            # Names and counts differ between the graphs of a run, but the line of a fault does not.
            cause = rule, line, one.where if rule in ("detached", "unused") else one.severity
            if rule == "unused" and self._are_experts(one.nodes):
                amount = self.checked.amount(one.nodes)
                text = f"No sample was sent to these experts, which hold {amount}."
                one = one._replace(severity="info", text=text)
            found.append(RunFinding(one._replace(step=self.number, source=line), cause, self))
        return found

    def placed(self, finding: Finding) -> Finding:
        """Add nodes and modules to a finding whose places are names of parameters."""
        nodes = enumerate(self.graph.nodes)
        parameters = {self.name_of(index): index for index, node in nodes if node.is_parameter}
        places = [*finding.places]
        marked = [parameters[name] for name in places if name in parameters]
        if len(marked) == len(places):
            places = self.checked.outermost_modules(marked)
            if len(marked) == len(parameters) and len(set(places)) > 1 and self.graph.title:
                places = [self.graph.title]
        new = self.checked.finding(marked, finding.text, finding.severity, places)
        return finding._replace(where=new.where, nodes=new.nodes, places=new.places)

    def _are_experts(self, nodes: Iterable[int]) -> bool:
        modules = {mixture.experts_module for mixture in self.checked.layers.mixtures}
        return all(modules.intersection(lineage(self.checked.where(node))) for node in nodes)


class RunJudge:
    """
    Args:
        ignore: As for `check`.
        announce: Is called with each new finding.

    Attributes:
        graphs: The first steps that were measured in full, and the last ones.
    """

    def __init__(self, ignore: str | Iterable[str], announce: Callable[[Finding], None]) -> None:
        self.graphs: list[StepGraph] = []
        self._ignore, self._announce = Ignored(ignore), announce
        self._steps_seen: dict[str, list[int]] = defaultdict(list)  # By rule.
        self._final: dict[object, RunFinding] = {}  # By cause, as are the three below.
        self._provisional: dict[object, RunFinding] = {}
        self._announced: set[object] = set()
        self._ignored: set[object] = set()

    def add_graph(self, step: StepGraph) -> None:
        self.graphs.append(step)
        for name, rule in _RULES.items():
            if name not in _IN_EVERY_STEP and not rule.lacks(step.checked):
                self._steps_seen[name].append(step.number)
        if len(self.graphs) > _MOST_GRAPHS:
            del self.graphs[_MOST_GRAPHS // 2]

    def add(self, *findings: RunFinding) -> None:
        """Report findings at once, without waiting for more steps. Repeats are dropped."""
        for found in findings:
            self._keep(self._final, found)

    def withdraw(self, cause: object) -> None:
        self._final.pop(cause, None)

    def review(self, findings: Iterable[RunFinding]) -> None:
        """Report findings that later steps may disprove. They replace the last review's."""
        self._provisional = {}
        for found in findings:
            self._keep(self._provisional, found)

    def has_found(self, severity: Severity) -> bool:
        """Whether a finding that is not ignored is at least that severe."""
        return any(_rank(found)[0] <= WORST_FIRST.index(severity) for found in self._kept())

    def result(self, run: Run, judged_steps: int, caveats: list[str]) -> Graph:
        """Return the graph with the worst finding, or else the largest, with the run attached."""
        kept = sorted(self._kept(), key=_rank)
        marked = (one.step for one in kept if one.finding.nodes and one.finding.severity != "info")
        shown = worst = next(marked, None) or self._step_with(())
        # Of a step with NaN only the wiring is kept, so a measured step is better to show.
        if self.graphs and not any(node.kind == "output" for node in worst.graph.nodes):
            shown = self._step_with({node.name or "" for node in worst.graph.nodes})
        causes = self._final.keys() | self._provisional.keys()
        run.shown_step, run.ignored = shown.number, len(causes) - len(kept)
        run.findings = [_moved(one.finding, (one.step or shown).graph, shown.graph) for one in kept]
        not_run = [rule for name, rule in _RULES.items() if name not in self._steps_seen]
        run.skipped = self._ignore.skips(not_run, [step.checked for step in self.graphs])
        run.ignoring, run.checked = self._ignore.patterns, self._rules_by_steps(judged_steps)
        caveats = [*dict.fromkeys(shown.graph.caveats + worst.graph.caveats), *caveats]
        if withdrawn := len(self._announced - causes):
            caveats.append(f"Later steps disproved {withdrawn} of the findings printed earlier.")
        return replace(shown.graph, run=run, caveats=caveats)

    def _rules_by_steps(self, judged_steps: int) -> list[Skip]:
        every: dict[str, Sequence[int]]
        every = dict.fromkeys((*_IN_EVERY_STEP, *RUN_RULES), range(1, judged_steps + 1))
        groups = defaultdict(list)
        for rule, steps in (every | self._steps_seen).items():
            if steps and not self._ignore.has_rule(rule):
                is_all = steps[-1] == len(steps) > 1
                spans = [f"1–{len(steps):,}"] if is_all else ranges(map(str, steps))
                groups[f"step{'s' * (len(steps) > 1)} {', '.join(spans)}"].append(rule)
        return [Skip(tuple(rules), words) for words, rules in groups.items()]

    def _kept(self) -> list[RunFinding]:
        findings = (self._final | self._provisional).values()
        return [found for found in findings if found.cause not in self._ignored]

    def _keep(self, table: dict[object, RunFinding], found: RunFinding) -> None:
        finding, cause, step = found
        if cause in self._final or cause in table:
            return
        if step is None:
            step = self._step_with(finding.places)
            finding = step.placed(finding)
        table[cause] = RunFinding(finding, cause, step)
        if self._ignore.has_finding(finding, step.checked):
            self._ignored.add(cause)
        elif cause not in self._announced:
            self._announced.add(cause)
            self._announce(finding)

    def _step_with(self, names: Collection[str]) -> StepGraph:
        """Choose the step with most of these parameters, if possible finite and large."""

        def merit(step: StepGraph) -> tuple[int, bool, int]:
            shared = set(step.names.values()).intersection(names)
            return len(shared), step.graph.facts.non_finite_from is None, len(step.graph.nodes)

        return max(self.graphs, key=merit, default=StepGraph(Graph(), 0, None))


def _rank(found: RunFinding) -> tuple[int, int]:
    return WORST_FIRST.index(found.finding.severity), found.finding.step or 0


def _moved(finding: Finding, graph: Graph, onto: Graph) -> Finding:
    """Replace the finding's nodes, which are in `graph`, by the matching nodes of `onto`."""
    if graph is onto:
        return finding
    ours, theirs = [*_identities(graph)], {key: at for at, key in enumerate(_identities(onto))}
    keys = (ours[node] for node in finding.nodes)
    return finding._replace(nodes=tuple(theirs[key] for key in keys if key in theirs))


def _identities(graph: Graph) -> Iterator[object]:
    counts: Counter[object] = Counter()
    for node in graph.nodes:
        key = node.name or (node.op, node.source, node.module)
        counts[key] += 1
        yield key, counts[key]
