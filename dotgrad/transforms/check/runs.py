"""Judging a run as it goes. The rules are those for one graph, but one step proves less.

A generator is detached in one step and trained in the next. A gradient may be zero in one batch.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from dotgrad.model.findings import WORST_FIRST, Finding
from dotgrad.model.graph import Graph
from dotgrad.model.names import without_digits
from dotgrad.model.run import Run, Symptom
from dotgrad.transforms.check.checked_graph import CheckedGraph
from dotgrad.transforms.check.ignoring import is_ignored
from dotgrad.transforms.check.rules import RULES, globs_by_rule, skips
from dotgrad.transforms.check.training import finding_of

_IN_ANY_STEP = ("non-finite", "double-softmax", "broadcast", "constant-term", "batch-mixing")
_IN_TWO_STEPS = ("exploding", "vanishing")
_ROUTING = ("Topk", "Index", "IndexAdd", "IndexPut", "IndexSelect")
_MOST_GRAPHS = 8


class _Step(NamedTuple):
    """`names` has the run's name for each of the graph's names of parameters."""

    graph: Graph
    number: int
    line: str | None
    names: Mapping[str, str] = {}

    def excusing(self, is_excused: Callable[[str], bool]) -> CheckedGraph:
        excused = frozenset(name for name, known in self.names.items() if is_excused(known))
        return CheckedGraph(self.graph, excused=excused)


class _Found(NamedTuple):
    finding: Finding
    step: _Step
    is_ignored: bool


class RunJudge:
    """
    Args:
        ignore: As for `check`.
        announce: Is told of each finding as it arises.
    """

    def __init__(self, ignore: Iterable[str], announce: Callable[[Finding], None]) -> None:
        self._globs = globs_by_rule(ignore)
        self._announce = announce
        self._steps: list[_Step] = []
        self._found: dict[object, _Found] = {}
        self._provisional: dict[object, _Found] = {}
        self._unconfirmed: dict[object, _Found] = {}
        self._announced: set[object] = set()

    @property
    def has_error(self) -> bool:
        found = self._found.values()
        return any(one.finding.severity == "error" and not one.is_ignored for one in found)

    def add(self, symptom: Symptom) -> None:
        """Take a symptom that no later step can excuse. A repeat of it is dropped."""
        if (key := (symptom.cause, symptom.source)) not in self._found:
            self._keep(self._found, key, self._of_symptom(symptom))

    def add_measured(
        self,
        graph: Graph,
        step: int,
        line: str | None,
        names: Mapping[str, str],
        fresh: Collection[str],
    ) -> None:
        """Take a step that was measured in full.

        Args:
            names: The run's name for each of the graph's parameters.
            fresh: Those behind a zero-initialised layer, whose gradients start tiny on purpose.
        """
        measured = _Step(graph, step, line, names)
        self._steps = [*self._steps[: _MOST_GRAPHS - 1], measured]
        for found in self._run_rules(_IN_ANY_STEP, measured, CheckedGraph(graph)):
            if found.finding.rule != "non-finite" or found.finding.severity != "info":
                self._keep(self._found, _key(found.finding), found)
        earlier, self._unconfirmed = self._unconfirmed, {}
        for found in self._run_rules(
            _IN_TWO_STEPS, measured, measured.excusing(fresh.__contains__)
        ):
            key = found.finding.rule, found.finding.severity, line
            if key in earlier:
                self._keep(self._found, key, earlier[key])
            self._unconfirmed[key] = found
        self._unconfirmed |= {key: one for key, one in earlier.items() if one.step.line != line}

    def add_failed(self, graph: Graph, step: int, line: str | None) -> None:
        """Take a step that raised an error, or was not finite."""
        failed = _Step(graph, step, line)
        rule = "backward-failed" if graph.facts.error else "non-finite"
        for found in self._run_rules([rule], failed, CheckedGraph(graph)):
            self._keep(self._found, _key(found.finding), found)

    def review(
        self, symptoms: list[Symptom], cut_off: set[str], dead: set[str], *, is_last: bool
    ) -> None:
        """Take all that has not happened so far, in place of what the last review took.

        Args:
            cut_off: The parameters that are meant to learn, but have never had a gradient.
            dead: Those whose gradient stays zero.
        """
        self._provisional = {}
        for symptom in symptoms:
            if (key := (symptom.cause, symptom.source)) not in self._found:
                self._keep(self._provisional, key, self._of_symptom(symptom))
        for rule, among in (("detached", cut_off), ("unused", cut_off), ("zero", dead)):
            for step in self._steps[:: -1 if rule == "zero" else 1]:
                checked = step.excusing(lambda name, among=among: name not in among)  # type: ignore[misc]
                for found in self._run_rules([rule], step, checked) if among else ():
                    self._keep(self._provisional, _key(found.finding), self._unless_routed(found))
                    marked = (step.graph.nodes[node].name or "" for node in found.finding.nodes)
                    among -= {step.names.get(name) for name in marked}
        for step in self._steps[:1]:
            for found in self._run_rules(["frozen"], step, CheckedGraph(step.graph)):
                self._keep(self._provisional, "frozen", found)
        for place, found in self._unconfirmed.items() if is_last and not self.has_error else ():
            self._keep(self._found, place, found)

    def result(self, run: Run, caveats: list[str]) -> Graph:
        """The graph of the worst finding, or else the largest, with the run attached."""
        everything = [*self._found.values(), *self._provisional.values()]
        kept = [one for one in everything if not one.is_ignored]
        kept.sort(key=lambda one: (WORST_FIRST.index(one.finding.severity), one.finding.step))
        marked = [one.step for one in kept if one.finding.nodes and one.finding.severity != "info"]
        shown = marked[0] if marked else self._step_for(())
        run.shown_step, run.ignored = shown.number, len(everything) - len(kept)
        run.findings = [_moved(one.finding, one.step.graph, shown.graph) for one in kept]
        all_checked = [CheckedGraph(step.graph) for step in self._steps]
        rules = [rule for rule in RULES if rule.name != "legacy-hook"]
        run.skipped = skips(rules, all_checked, self._globs) if all_checked else []
        if withdrawn := len(self._announced - self._found.keys() - self._provisional.keys()):
            caveats = [*caveats, f"Later steps disproved {withdrawn} of the findings announced."]
        return replace(shown.graph, run=run, caveats=[*shown.graph.caveats, *caveats])

    def _keep(self, table: dict[object, _Found], key: object, found: _Found) -> None:
        table.setdefault(key, found)
        if key not in self._announced and not found.is_ignored:
            self._announced.add(key)
            self._announce(found.finding)

    def _run_rules(
        self, names: Collection[str], step: _Step, checked: CheckedGraph
    ) -> Iterator[_Found]:
        for rule in RULES:
            for finding in rule.findings(checked) if rule.name in names else ():
                finding = finding._replace(step=step.number, source=finding.source or step.line)
                yield _Found(finding, step, is_ignored(finding, checked, self._globs[rule.name]))

    def _of_symptom(self, symptom: Symptom) -> _Found:
        step = self._step_for(symptom.places)
        checked = CheckedGraph(step.graph)
        own_names = {known: name for name, known in step.names.items()}
        places = tuple(own_names.get(name, name) for name in symptom.places)
        finding = finding_of(symptom._replace(places=places), checked)
        return _Found(finding, step, is_ignored(finding, checked, self._globs[finding.rule]))

    def _step_for(self, names: Collection[str]) -> _Step:
        return max(
            self._steps,
            key=lambda step: (
                len(set(step.names.values()).intersection(names)),
                len(step.graph.nodes),
            ),
            default=_Step(Graph(), 0, None),
        )

    def _unless_routed(self, found: _Found) -> _Found:
        """An expert that no sample has been sent to is not at fault."""
        graph, finding = found.step.graph, found.finding
        checked = CheckedGraph(graph)
        if finding.rule != "unused" or not any(
            checked.op(at) in _ROUTING for at in range(len(graph.nodes))
        ):
            return found
        used = {without_digits(node.name or "") for node in graph.nodes if node.grad}
        if all(without_digits(graph.nodes[node].name or "") in used for node in finding.nodes):
            text = (
                f"No step has used {checked.amount(finding.nodes)} here. Their like "
                "elsewhere learn, so this looks like an expert that no sample was sent to."
            )
            return found._replace(finding=finding._replace(severity="info", text=text))
        return found


def _key(finding: Finding) -> object:
    """Names and counts differ between the graphs of a run, but the line of a fault does not."""
    is_of_parameters = finding.rule in ("detached", "unused")
    return finding.rule, finding.source, finding.where if is_of_parameters else finding.severity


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
        key = node.name or (node.op, node.source, node.shape)
        counts[key] += 1
        identities.append((key, counts[key]))
    return identities
