"""One backward call of a watched run, while its graph is alive."""

from __future__ import annotations

from functools import cached_property
from types import FrameType
from typing import Any

import torch

from dotgrad.producer import internals
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.capture.trace import Trace
from dotgrad.producer.capture.walk import AutogradGraph
from dotgrad.producer.live import names_in_run
from dotgrad.producer.measure.hooks import Hooks
from dotgrad.producer.measure.meter import GradientMeter
from dotgrad.producer.measure.non_finite import NanFinder
from dotgrad.producer.measure.readings import readable_values
from dotgrad.producer.steps import script_variables
from dotgrad.producer.tensors import is_distributed, is_parameter, local_part, named_tensors
from dotgrad.producer.watch.judge import StepGraph
from dotgrad.producer.watch.state import RunState, Step
from dotgrad.producer.watch.variables import name_unregistered

_MOST_PROBES = 3  # A later probe helps where layers start at zero, or memory was short.


class BackwardCall:
    """Make it, `attach` it, run the script's call, and `conclude` it.

    Attributes:
        step: What is kept after the graph is freed.
        numbers: The ops by their sequence numbers.
        carried: The ops that were in the last step's graph too.
        with_gradient: The parameters that had a `.grad` before the call.
        meter: Measures every gradient. None unless this step is measured in full.
    """

    def __init__(self, run: RunState, loss: Any, caller: FrameType, scaler: Any) -> None:
        self._run, readings, line = run, run.readings, run.lines.in_script(caller)
        self.caller, self.outputs = caller, named_tensors(loss)
        walk = self.walk = AutogradGraph([tensor for _, tensor in self.outputs])
        self.numbers = dict(zip(map(internals.sequence_number, walk.ops), walk.ops, strict=True))
        self.carried = {self.numbers[one] for one in run.last_numbers.intersection(self.numbers)}
        run.last_numbers = set(self.numbers)
        self.meter: GradientMeter | None = None
        self._names: dict[str, str] | None = None
        self._kept_as: dict[int, str] = {}
        alive = run.parameters.alive()
        if len(alive) < len(run.parameters.by_id):
            run.tracing.forget(run.parameters.forget_replaced(walk.leaves))
        if run.tracing.wants(run.steps, line, walk):
            self._start_measuring(line)
            alive = run.parameters.alive()
        self.with_gradient = {one: x for one, x in alive.items() if x.grad is not None}
        gradients = {one: tensor.grad for one, tensor in self.with_gradient.items()}
        self._versions = {one: _version(gradient) for one, gradient in gradients.items()}
        losses = (readable_values(one) for one in walk.outputs if one.numel() == 1)
        self.step = Step(
            run.steps,
            line,
            (self.meter and self.meter.finder) or NanFinder(walk, readings, is_thorough=False),
            readings.numbers(dict(enumerate(losses))),
            readings.numbers({0: internals.scaler_factor(scaler)}),
            readings.sizes(gradients),
        )

    @cached_property
    def draft(self) -> GraphDraft:
        """The step's graph. It needs a search of the heap, so most steps never ask for it."""
        trace, variables = self._run.tracing.trace, script_variables(self.caller)
        names = names_in_run(trace or Trace(), self.walk, variables, [])
        self._kept_as = name_unregistered(names, self.walk, variables)
        draft = GraphDraft(self.outputs, self.walk, names, trace)
        draft.builder.graph.facts.recorded = True
        names.variables.clear()  # The script frees them when it assigns their next values.
        if trace is None:
            self._run.tracing.place_ops(draft.builder.graph, [*draft.ops.values()])
        return draft

    def joining_op(self) -> int | None:
        """The node in `draft` of the first new op that uses a result of the last step's graph."""
        for _, live in sorted(self.numbers.items()) if self.carried else ():
            if live not in self.carried and self.carried.intersection(dict(self.walk.ops[live])):
                return self.draft.ops[live]
        return None

    def attach(self, hooks: Hooks) -> None:
        if self.meter:
            self.meter.attach(hooks)
        else:
            self.step.finder.attach(self.walk, hooks)

    def step_graph(self) -> StepGraph:
        """Finish the step's graph. Call this only once, after the backward pass."""
        graph = self.meter.finish("loss") if self.meter else self.draft.finish()
        return StepGraph(graph, self.step.number, self.step.line, self._names or {})

    def conclude(self) -> None:
        """Read the gradients after a backward pass that raised no error."""
        run, step, leaves = self._run, self.step, self.walk.leaves
        gradients = {}
        for one, tensor in run.parameters.alive().items():
            gradient = tensor.grad
            # A reentrant checkpoint hides its leaves, and FSDP has others in the graph.
            if id(tensor) in leaves or _version(gradient) not in (None, self._versions.get(one)):
                one.steps += 1
                one.gradient_id, gradients[one] = id(gradient), gradient
                if (model := one.model()) is not None and not model.training:
                    step.in_eval.add(one)
        step.reached = [*gradients]
        run.readings.norms(gradients, step.after, may_be_huge=True)
        unknown = (leaves[key] for key in leaves.keys() - run.parameters.by_id.keys())
        step.others = run.readings.sizes({id(x): x.grad for x in unknown if is_parameter(x)})
        if self._names is not None:
            step.measured = self.step_graph()
        if run.readings.waiting_devices or not step.is_finite or step.finder.has_seen_any:
            step.finder.keep_wiring(self.walk)
        step.is_complete = True

    def _start_measuring(self, line: str | None) -> None:
        run, draft = self._run, self.draft
        self._names = run.parameters.register(draft, self._kept_as)
        run.tracing.note_measured(line, draft)
        # Measuring a DTensor is a collective, and the other ranks may not measure this step.
        if not any(map(is_distributed, self.walk.leaves.values())):
            self.meter = GradientMeter(draft, readings=run.readings)
            if run.tracing.times_measured[line] <= _MOST_PROBES:
                self.meter.probe(is_own_pass=False)


def _version(gradient: torch.Tensor | None) -> tuple[int, int] | None:
    """Return a value that changes when a backward pass adds to the gradient."""
    return None if gradient is None else (id(gradient), internals.version(local_part(gradient)))
