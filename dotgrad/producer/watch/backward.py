"""One backward call of a watched run, while its graph is alive."""

from __future__ import annotations

from functools import cached_property
from types import FrameType
from typing import Any

import torch

from dotgrad.model.graph import Graph
from dotgrad.producer import internals
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.capture.trace import Trace
from dotgrad.producer.capture.walk import AutogradGraph
from dotgrad.producer.live import names_in_run
from dotgrad.producer.measure.hooks import Hooks
from dotgrad.producer.measure.meter import GradientMeter
from dotgrad.producer.measure.non_finite import NanFinder
from dotgrad.producer.measure.readings import readable_values
from dotgrad.producer.steps import script_variables
from dotgrad.producer.tensors import is_distributed, is_parameter, local_part, named_tensors
from dotgrad.producer.watch.code import name_strays, own_line
from dotgrad.producer.watch.events import Step
from dotgrad.producer.watch.judge import StepGraph
from dotgrad.producer.watch.state import RunState


class BackwardCall:
    """Make it, `attach` it, run the script's call, and `conclude` it.

    Attributes:
        step: What outlasts the graph.
        numbers: The ops by their sequence numbers. `carried` are those that the last step had too.
        with_gradient: The parameters that had a `.grad` before the call.
        meter: Only a step that is measured in full has one.
    """

    def __init__(self, run: RunState, loss: Any, caller: FrameType, scaler: Any) -> None:
        self.caller, self.outputs = caller, named_tensors(loss)
        self.walk = AutogradGraph([tensor for _, tensor in self.outputs])
        self.meter: GradientMeter | None = None
        self._run, readings = run, run.readings
        self._strays: dict[int, str] = {}
        self._names: dict[str, str] | None = None
        self.numbers = dict(
            zip(map(internals.sequence_number, self.walk.ops), self.walk.ops, strict=True)
        )
        self.carried, run.last_numbers = run.last_numbers & self.numbers.keys(), set(self.numbers)
        line = own_line(run.lines, caller)
        run.tracing.forget(run.parameters.forget_dead(self.walk.leaves))
        if run.tracing.wants(run.steps, line, self.walk):
            self._start_measuring(line)
        self.with_gradient = {
            one: tensor for one, tensor in run.parameters.alive() if tensor.grad is not None
        }
        gradients = {one: tensor.grad for one, tensor in self.with_gradient.items()}
        self._marks = {one: _mark(gradient) for one, gradient in gradients.items()}
        losses = (readable_values(one) for one in self.walk.outputs if one.numel() == 1)
        factor = internals.scaler_factor(scaler)
        finder = self.meter and self.meter.finder
        self.step = Step(
            run.steps,
            line,
            finder or NanFinder(self.walk, readings, is_thorough=False),
            readings.numbers({at: one for at, one in enumerate(losses) if one is not None}),
            readings.numbers({} if factor is None else {0: factor}),
            readings.norms(gradients),
        )

    @cached_property
    def draft(self) -> GraphDraft:
        """This takes a search of the heap, so only measured and failed steps have one."""
        trace, variables = self._run.tracing.trace, script_variables(self.caller)
        names = names_in_run(trace or Trace(), self.walk, variables, [])
        self._strays = name_strays(names, self.walk, variables)
        draft = GraphDraft(self.outputs, self.walk, names, trace)
        draft.builder.graph.facts.recorded = True
        names.variables.clear()  # The script frees them when it assigns their next values.
        if trace is None:
            self._run.tracing.place_ops(draft.builder.graph, [*draft.ops.values()])
        return draft

    def first_user(self) -> LiveNode | None:
        """The first new op that takes a result of the last step's graph."""
        old = {self.numbers[number] for number in self.carried}
        new = (self.numbers[number] for number in sorted(self.numbers.keys() - self.carried))
        users = (live for live in new if any(one in old for one, _ in self.walk.ops[live]))
        return next(users, None) if old else None

    def attach(self, hooks: Hooks) -> None:
        if self.meter:
            self.meter.attach(hooks)
        else:
            self.step.finder.attach(self.walk, hooks)

    def graph(self) -> Graph:
        """Call this once, after the pass."""
        return self.meter.finish("loss") if self.meter else self.draft.finish()

    def conclude(self) -> None:
        """Read what a pass without an error has left."""
        run, step, leaves = self._run, self.step, self.walk.leaves
        gradients = {}
        for parameter, tensor in run.parameters.alive():
            gradient = tensor.grad
            # A reentrant checkpoint hides its leaves, and FSDP has others in the graph.
            if id(tensor) in leaves or _mark(gradient) not in (None, self._marks.get(parameter)):
                parameter.steps += 1
                gradients[parameter] = gradient
                run.gradient_ids[parameter] = id(gradient)
                if (model := parameter.model()) is not None and not model.training:
                    step.in_eval.add(parameter)
        step.reached = [*gradients]
        run.readings.norms(gradients, step.after)
        unknown = (leaves[key] for key in leaves.keys() - run.parameters.by_id.keys())
        run.readings.norms({id(one): one.grad for one in unknown if is_parameter(one)}, step.others)
        if self._names is not None:
            step.measured = StepGraph(self.graph(), step.number, step.line, self._names)
        if run.readings.waiting_devices or not step.is_finite or step.finder.has_seen_any:
            step.finder.keep_wiring(self.walk)
        step.is_complete = True

    def _start_measuring(self, line: str | None) -> None:
        run, draft = self._run, self.draft
        self._names = run.parameters.register(draft, self._strays)
        run.tracing.note_measured(line, draft)
        # Measuring a DTensor is a collective, and the other ranks may not measure this step.
        if not any(map(is_distributed, self.walk.leaves.values())):
            self.meter = GradientMeter(draft, readings=run.readings)
            # A later probe serves where layers start at zero, or there was no memory to spare.
            run.probes[line] += 1
            if run.probes[line] <= 3:
                self.meter.probe(is_own_pass=False)


def _mark(gradient: torch.Tensor | None) -> tuple[int, int] | None:
    """Changes when a backward pass adds to the gradient."""
    return None if gradient is None else (id(gradient), internals.version(local_part(gradient)))
