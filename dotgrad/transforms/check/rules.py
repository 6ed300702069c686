"""The table of rules. A new rule is a function and a row of `RULES`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from dotgrad.base.errors import DotgradError
from dotgrad.model.findings import Finding, Skip
from dotgrad.transforms.check import (
    drift,
    faults,
    loss_input,
    losses,
    needs,
    parameters,
    tokens,
    wiring,
    zeros,
)
from dotgrad.transforms.check.checked_graph import CheckedGraph


class Rule(NamedTuple):
    """`lacks` says why the rule cannot run on a graph, or returns None."""

    name: str
    find: Callable[[CheckedGraph], Iterable[Finding]]
    lacks: Callable[[CheckedGraph], str | None]

    def findings(self, checked: CheckedGraph) -> Iterator[Finding]:
        for finding in () if self.lacks(checked) else self.find(checked):
            lines = (checked.graph.nodes[node].source for node in finding.nodes[:1])
            yield finding._replace(
                places=finding.places or (finding.where,),
                source=finding.source or next(lines, None),
            )


# Findings of one severity are listed in this order: causes before what they may bring about.
RULES = (
    Rule("no-graph", wiring.no_graph, needs.outputs),
    Rule("backward-failed", faults.backward_failed, needs.backward_pass),
    Rule("non-finite", faults.non_finite, needs.values),
    Rule("double-softmax", wiring.double_softmax, needs.loss),
    Rule("loss-input", loss_input.loss_input, needs.loss),
    Rule("target-leak", tokens.target_leak, needs.target_probe),
    Rule("label-shift", tokens.label_shift, needs.targets),
    Rule("padding-in-loss", tokens.padding_in_loss, needs.targets),
    Rule("broadcast", losses.broadcast, needs.loss_shapes),
    Rule("constant-term", losses.constant_term, needs.loss_flow),
    Rule("batch-mixing", losses.batch_mixing, needs.probe),
    Rule("detached", parameters.detached, needs.all_parameters),
    Rule("unused", parameters.unused, needs.all_parameters),
    Rule("zero", zeros.zero, needs.gradients),
    Rule("exploding", drift.exploding, needs.gradients),
    Rule("vanishing", drift.vanishing, needs.gradients),
    Rule("legacy-hook", faults.legacy_hook, needs.telling_log),
    Rule("frozen", parameters.frozen, needs.all_parameters),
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
_NAMES = [*(rule.name for rule in RULES), *RUN_RULES]


def globs_by_rule(ignore: Iterable[str]) -> dict[str, list[str]]:
    globs: dict[str, list[str]] = {name: [] for name in _NAMES}
    for text in ignore:
        name, colon, glob = text.partition(":")
        if name not in globs:
            raise DotgradError(f"there is no rule {name!r}; choose from {', '.join(_NAMES)}")
        globs[name].append(glob if colon else "*")
    return globs


def skips(
    rules: Iterable[Rule], all_checked: Sequence[CheckedGraph], globs: dict[str, list[str]]
) -> list[Skip]:
    """The rules that could run on none of the graphs, by reason."""
    skipped: dict[str, tuple[str, ...]] = {}
    for rule in rules:
        reasons = [rule.lacks(checked) for checked in all_checked]
        if all(reasons) and "*" not in globs[rule.name]:
            reason = str(reasons[-1])
            skipped[reason] = (*skipped.get(reason, ()), rule.name)
    return [Skip(names, reason) for reason, names in skipped.items()]
