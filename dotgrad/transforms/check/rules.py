"""The table of rules, and `--ignore`. A new rule is a function and a row of `RULES`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from dotgrad.base.errors import DotgradError
from dotgrad.model.findings import Finding, Skip
from dotgrad.model.names import lineage
from dotgrad.transforms.check import (
    drift,
    faults,
    loss_input,
    losses,
    needs,
    parameters,
    probed,
    zeros,
)
from dotgrad.transforms.check.checked_graph import CheckedGraph


class GraphRule(NamedTuple):
    """`lacks` says why the rule cannot run on a graph, or returns None."""

    name: str
    find: Callable[[CheckedGraph], Iterable[Finding]]
    lacks: Callable[[CheckedGraph], str | None]

    def findings(self, checked: CheckedGraph) -> Iterator[Finding]:
        for finding in () if self.lacks(checked) else self.find(checked):
            line = checked.nodes[finding.nodes[0]].source if finding.nodes else None
            yield finding._replace(rule=self.name, source=finding.source or line)


# Findings of one severity are listed in this order: causes before their possible effects.
RULES = (
    GraphRule("no-graph", faults.no_graph, needs.outputs),
    GraphRule("backward-failed", faults.backward_failed, needs.backward_pass),
    GraphRule("non-finite", faults.non_finite, needs.values),
    GraphRule("double-softmax", loss_input.double_softmax, needs.loss),
    GraphRule("loss-input", loss_input.loss_input, needs.loss),
    GraphRule("target-leak", probed.target_leak, needs.target_probe),
    GraphRule("label-shift", probed.label_shift, needs.targets),
    GraphRule("padding-in-loss", probed.padding_in_loss, needs.targets),
    GraphRule("broadcast", losses.broadcast, needs.loss_shapes),
    GraphRule("constant-term", losses.constant_term, needs.loss_flow),
    GraphRule("batch-mixing", probed.batch_mixing, needs.sample_probe),
    GraphRule("detached", parameters.detached, needs.all_parameters),
    GraphRule("unused", parameters.unused, needs.all_parameters),
    GraphRule("zero", zeros.zero, needs.gradients),
    GraphRule("exploding", drift.exploding, needs.gradients),
    GraphRule("vanishing", drift.vanishing, needs.gradients),
    GraphRule("legacy-hook", faults.legacy_hook, needs.kind_of_hook),
    GraphRule("frozen", parameters.frozen, needs.all_parameters),
)
# These need a whole run; they are in `producer/watch/rules/`.
RUN_RULES = (
    "not-optimized",
    "not-updated",
    "stale-gradient",
    "scaled-gradient",
    "idle-clip",
    "frozen-moves",
    "optimizer-reset",
    "growing-graph",
    "eval-mode",
    "out-of-sync",
)


class Ignored:
    """The patterns of `--ignore`, each `RULE` or `RULE:GLOB`."""

    def __init__(self, patterns: str | Iterable[str]) -> None:
        self.patterns = (patterns,) if isinstance(patterns, str) else tuple(patterns)
        names = [*(rule.name for rule in RULES), *RUN_RULES]
        self._globs: dict[str, list[str]] = {name: [] for name in names}
        for pattern in self.patterns:
            name, colon, glob = pattern.partition(":")
            if name not in names:
                raise DotgradError(f"there is no rule {name!r}; choose from {', '.join(names)}")
            self._globs[name].append(glob if colon else "*")

    def has_rule(self, rule: str) -> bool:
        return "*" in self._globs[rule]

    def has_finding(self, finding: Finding, checked: CheckedGraph) -> bool:
        """Whether the globs match the finding's place, or between them all of its nodes."""
        if not (globs := self._globs.get(finding.rule)):
            return False

        def matches(*names: str) -> bool:
            return any(fnmatchcase(name, glob) for name in names for glob in globs)

        if matches(finding.where):
            return True
        if not finding.nodes:
            return False
        first = checked.nodes[finding.nodes[0]]
        if first.kind == "op" and not first.module and matches(checked.labels[finding.nodes[0]]):
            return True
        paths = (checked.nodes[node].name or checked.module(node) for node in finding.nodes)
        return all(matches(*lineage(path) or [""]) for path in paths)

    def skips(self, rules: Iterable[GraphRule], graphs: Sequence[CheckedGraph]) -> list[Skip]:
        """The rules that are not ignored and could run on none of the graphs, by reason."""
        skipped: dict[str, tuple[str, ...]] = {}
        for rule in rules:
            reasons = [*map(rule.lacks, graphs)]
            if reasons and all(reasons) and not self.has_rule(rule.name):
                reason = str(reasons[-1])
                skipped[reason] = (*skipped.get(reason, ()), rule.name)
        return [Skip(names, reason) for reason, names in skipped.items()]
