"""`non-finite`: a NaN is judged by where it ends.

It is an error once it is in the weights, or in a `.grad` of a script with no optimizer. One that is
masked, or whose step the script skips, is info.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from functools import partial

import torch

from dotgrad.model.builder import GraphBuilder
from dotgrad.model.findings import Severity
from dotgrad.model.node import Gradient, Node
from dotgrad.producer.measure.readings import are_finite
from dotgrad.producer.watch.backward import BackwardCall
from dotgrad.producer.watch.events import Step, Update
from dotgrad.producer.watch.judge import RunFinding, StepGraph
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.rules.rule import Message, Rule
from dotgrad.producer.watch.state import RunState

_UNSEEN = Message(
    "non-finite",
    "error",
    "The .grad of {names} is NaN or infinite, but no op in this step was seen to cause that. Check "
    "the ops after {last}, the findings of other ranks, gradient hooks, and code that writes to "
    ".grad. `dotgrad record --grads --step {number}` measures every op.",
)
_MASKED = "In {count:,} of {steps:,} steps there was NaN or infinity that reached no .grad. "
_SKIPPED = (
    "In {count:,} of {steps:,} steps a .grad was NaN or infinite. The script skipped the update or "
    "repaired the gradient, so the weights stayed finite. "
)


class NonFinite(Rule):
    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        # The steps since the weights were last seen finite, and whether an update followed each.
        self._suspects: dict[Step, bool] = {}
        self._is_in_gradients = self._is_reading = False
        self._harmless: dict[str, RunFinding] = {}  # The first of each kind.
        self._counts: Counter[str] = Counter()

    def on_step(self, step: Step) -> None:
        was_left_over = self._is_in_gradients and not are_finite(step.before.values())
        # An optimizer inside the backward pass may have taken the gradients before they were read.
        is_unread = len(step.after) < len(step.reached) and step.finder.has_seen_any
        self._is_in_gradients = is_unread or not step.is_finite
        if not step.is_finite:
            self.run.parameters.find_optimizers()
        if not step.is_finite and not self.run.parameters.has_optimizer:
            self._report(step)
        elif self._is_in_gradients and not was_left_over:
            self._suspects[step] = False
        elif step.is_finite and step.finder.has_seen_any:
            self._count(_MASKED, step)

    def on_update(self, update: Update) -> None:
        last = next(reversed(self._suspects), None)
        if self._is_in_gradients and last is not None and (update.gradients or last.others):
            self._suspects[last] = True

    def before_backward(self, call: BackwardCall) -> None:
        self._read_weights(call.step.before)

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._read_weights(None)

    def at_end(self, *, is_over: bool) -> None:
        self._read_weights({})

    def review(self, *, is_over: bool) -> Iterator[RunFinding]:
        for words, found in self._harmless.items():
            count = words.format(count=self._counts[words], steps=self.run.steps)
            text = f"{count}The first time: {found.finding.text}"
            yield RunFinding(found.finding._replace(text=text), words, found.step)

    def _read_weights(self, gradients: dict[Parameter, float] | None) -> None:
        """`gradients` are the norms of what is left to be used, if that is known."""
        if self._suspects and not self._is_reading:
            reached = (one for step in self._suspects for one in _not_finite(step))
            weights = self.run.readings.norms({one: one.get() for one in reached})
            self.run.when_read(partial(self._settle, weights, gradients))
            self._is_reading = True

    def _settle(
        self, weights: dict[Parameter, float], gradients: dict[Parameter, float] | None
    ) -> None:
        self._is_reading = False
        used = [step for step, was_used in self._suspects.items() if was_used]
        if not are_finite(weights.values()) or (used and not weights and self._has_spread(used[0])):
            self._report((used or [*self._suspects])[0])
        elif gradients is not None and are_finite(gradients.values()):
            for step in self._suspects:
                if not (
                    step.scale > 1 and step.finder.is_overflow
                ):  # So a scaler finds its factor.
                    self._count(_SKIPPED, step)
            self._suspects.clear()

    def _has_spread(self, used: Step) -> bool:
        """If the model is gone, an update after which no loss was finite must do as the proof."""
        may_have_skipped = used.scale > 1 or self._counts[_SKIPPED] or not self._is_in_gradients
        later = (step for step in self._suspects if step.number > used.number)
        return not may_have_skipped and not any(step.finder.is_loss_finite for step in later)

    def _report(self, step: Step) -> None:
        self.run.is_ruined = True
        self._suspects.clear()
        self.run.judge.add(self._explained(step, "error"))

    def _count(self, words: str, step: Step) -> None:
        self._counts[words] += 1
        if words not in self._harmless:
            self._harmless[words] = self._explained(step, "info")

    def _explained(self, step: Step, severity: Severity) -> RunFinding:
        reached = _not_finite(step)
        last = reached[-1].layer if reached else "the last layer"
        found = _UNSEEN.at(
            step.number, step.line, reached or ["a parameter"], last=last, number=step.number
        )
        graph = self._graph_of(step)
        if graph.graph.facts.non_finite_forward or graph.graph.facts.non_finite_from:
            found = [*self.run.judge.check("non-finite", graph), found][0]
        return found._replace(finding=found.finding._replace(severity=severity))

    def _graph_of(self, step: Step) -> StepGraph:
        """The step's ops and wiring, with a mark on each gradient that is not finite."""
        builder, finder, not_finite = GraphBuilder(), step.finder, Gradient(finite=False)
        gradients = dict.fromkeys(_not_finite(step), not_finite)
        index: dict[int, int] = {}
        for position, (op, sources) in enumerate(zip(finder.ops, finder.wiring, strict=True)):
            for key in {key: None for key in sources if key not in index}:
                leaf = Node("leaf", role="input")
                if known := self.run.parameters.by_id.get(key):
                    dtype, grad = str(known.dtype).removeprefix("torch."), gradients.get(known)
                    leaf = Node("leaf", None, known.name, None, dtype, grad=grad, role="parameter")
                index[key] = builder.add(leaf)
            index[position] = builder.add(Node("op", op), *map(index.__getitem__, sources))
        graph = builder.build(keep_order=True)
        self.run.tracing.place_ops(graph, [index[at] for at in range(len(finder.ops))])
        if step.measured:  # Then the lines are this step's own.
            graph.caveats.clear()
        finder.note(graph, index)
        graph.facts.diverged = self.run.history.has_diverged(step)
        behind = set(graph.facts.non_finite_from or ())
        for node in reversed(range(len(graph.nodes))):
            for source in graph.inputs[node] if node in behind else ():
                if graph.nodes[source].kind == "op":
                    behind.add(source)
                    graph.nodes[source] = graph.nodes[source]._replace(grad=not_finite)
        graph.facts.cotangent = "loss"
        return StepGraph(graph, step.number, step.line)


def _not_finite(step: Step) -> list[Parameter]:
    """Those whose gradient is not finite, or was not read."""
    return [one for one in step.reached if not math.isfinite(step.after.get(one, math.nan))]
