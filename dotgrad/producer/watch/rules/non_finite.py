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
from dotgrad.model.graph import Graph
from dotgrad.model.node import Gradient, Node
from dotgrad.model.paths import reached
from dotgrad.producer.measure.readings import are_finite
from dotgrad.producer.watch.backward import BackwardCall
from dotgrad.producer.watch.judge import RunFinding, StepGraph
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.rules.rule import Rule, named
from dotgrad.producer.watch.state import RunState, Step, Update

_MASKED = "there was NaN or infinity that reached no .grad."
_SKIPPED = (
    "a .grad was NaN or infinite. The script skipped the update or repaired the gradient, so the "
    "weights stayed finite."
)
_NOT_FINITE = Gradient(finite=False)


class NonFinite(Rule):
    name, severity = "non-finite", "error"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        # The steps with NaN since the weights were seen finite, and whether an update followed.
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
            count = f"In {self._counts[words]:,} of {self.run.steps:,} steps"
            text = f"{count} {words} The first time: {found.finding.text}"
            yield found.edited(severity="info", text=text)._replace(cause=words)

    def _read_weights(self, gradients: dict[Parameter, float] | None) -> None:
        """Check the weights for NaN. `gradients` has the size of each waiting `.grad`, if known."""
        if self._suspects and not self._is_reading:
            tensors = {one: one.get() for step in self._suspects for one in _not_finite(step)}
            weights, self._is_reading = self.run.readings.sizes(tensors), True
            self.run.readings.when_read(partial(self._decide, weights, gradients))

    def _decide(
        self, weights: dict[Parameter, float], gradients: dict[Parameter, float] | None
    ) -> None:
        self._is_reading = False
        used = [step for step, was_used in self._suspects.items() if was_used]
        if not are_finite(weights.values()) or (used and not weights and self._has_spread(used[0])):
            self._report((used or [*self._suspects])[0])
        elif gradients is not None and are_finite(gradients.values()):
            for step in self._suspects:
                if not step.is_scaler_overflow:
                    self._count(_SKIPPED, step)
            self._suspects.clear()

    def _has_spread(self, used: Step) -> bool:
        """Whether NaN reached the weights of a freed model: no later loss was finite."""
        may_have_skipped = used.scale > 1 or self._counts[_SKIPPED] or not self._is_in_gradients
        later = (step for step in self._suspects if step.number > used.number)
        return not may_have_skipped and not any(step.finder.is_loss_finite for step in later)

    def _report(self, step: Step) -> None:
        self.run.has_nan_weights = True
        self._suspects.clear()
        self.run.judge.add(self._explained(step).edited(severity="error"))

    def _count(self, words: str, step: Step) -> None:
        self._counts[words] += 1
        if words not in self._harmless:
            self._harmless[words] = self._explained(step)

    def _explained(self, step: Step) -> RunFinding:
        graph = self._graph_of(step)
        is_seen = graph.facts.non_finite_forward or graph.facts.non_finite_from
        if is_seen and (found := StepGraph(graph, step.number, step.line).check(self.name)):
            return found[0]
        parameters = _not_finite(step)
        text = (
            f"The .grad of {named(parameters) or 'a parameter'} is NaN or infinite, but no op in "
            "this step was seen to cause that. Check the ops after "
            f"{parameters[-1].layer if parameters else 'the last layer'}, the findings of other "
            "ranks, gradient hooks, and code that writes to .grad. "
            f"`dotgrad record --grads --step {step.number}` measures every op."
        )
        return self.finding(step.number, step.line, parameters or ["a parameter"], text)

    def _graph_of(self, step: Step) -> Graph:
        """The step's ops and wiring, with a mark on each gradient that is not finite."""
        builder, finder = GraphBuilder(), step.finder
        gradients = dict.fromkeys(_not_finite(step), _NOT_FINITE)
        index: dict[int, int] = {}
        for position, (op, sources) in enumerate(zip(finder.ops, finder.wiring, strict=True)):
            for key in dict.fromkeys(key for key in sources if key not in index):
                leaf = Node("leaf", role="input")
                if known := self.run.parameters.by_id.get(key):
                    dtype, grad = str(known.dtype).removeprefix("torch."), gradients.get(known)
                    leaf = Node("leaf", name=known.name, dtype=dtype, grad=grad, role="parameter")
                index[key] = builder.add(leaf)
            index[position] = builder.add(Node("op", op), *map(index.__getitem__, sources))
        graph = builder.build(keep_order=True)
        self.run.tracing.place_ops(graph, [index[at] for at in range(len(finder.ops))])
        if step.measured:  # Then the lines are this step's own.
            graph.caveats.clear()
        finder.note(graph, index)
        graph.facts.cotangent = "loss"
        graph.facts.diverged = step.previous_loss > 1e3 * max(step.first_loss, 1)
        first = (source for op in graph.facts.non_finite_from or () for source in graph.inputs[op])
        for node in reached(first, graph.inputs.__getitem__):
            if graph.nodes[node].kind == "op":
                graph.nodes[node] = graph.nodes[node]._replace(grad=_NOT_FINITE)
        return graph


def _not_finite(step: Step) -> list[Parameter]:
    """The parameters whose gradient is not finite, or was not read."""
    return [one for one in step.reached if not math.isfinite(step.after.get(one, math.nan))]
