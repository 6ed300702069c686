"""One backward call of a watched run."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from functools import cached_property
from types import FrameType
from typing import Any, Protocol

import torch

from dotgrad.model.graph import Graph
from dotgrad.model.run import Run, Symptom
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.capture.trace import Trace
from dotgrad.producer.capture.walk import AutogradGraph
from dotgrad.producer.frames import SourceLines
from dotgrad.producer.live import names_in_run, why_no_graph
from dotgrad.producer.measure.failure import note_failure, overwritten
from dotgrad.producer.measure.meter import GradientMeter
from dotgrad.producer.measure.scaler import is_singular, live_scalers
from dotgrad.producer.measure.statistics import floats, gradient_values
from dotgrad.producer.steps import script_variables
from dotgrad.producer.tensors import is_distributed, named_tensors
from dotgrad.producer.watch import symptoms
from dotgrad.producer.watch.code import code_at, name_strays
from dotgrad.producer.watch.history import History
from dotgrad.producer.watch.parameters import Ledger, Parameter, names_of
from dotgrad.producer.watch.readings import Readings
from dotgrad.producer.watch.retention import Retention
from dotgrad.producer.watch.sentry import Sentry
from dotgrad.producer.watch.tracing import Tracing, form_of


class Judge(Protocol):
    """Turns what was seen into findings. `RunJudge` in `transforms/check/` describes each part."""

    @property
    def has_error(self) -> bool: ...

    def add(self, symptom: Symptom) -> None: ...

    def add_measured(
        self,
        graph: Graph,
        step: int,
        line: str | None,
        names: Mapping[str, str],
        fresh: Collection[str],
    ) -> None: ...

    def add_failed(self, graph: Graph, step: int, line: str | None) -> None: ...

    def review(
        self, symptoms: list[Symptom], cut_off: set[str], dead: set[str], *, is_last: bool
    ) -> None: ...

    def result(self, run: Run, caveats: list[str]) -> Graph: ...


class Observers:
    """All that lasts from step to step.

    Attributes:
        has_non_finite: That has been reported, and all that follows from it need not be.
    """

    def __init__(self, lines: SourceLines, judge: Judge) -> None:
        self.lines, self.judge = lines, judge
        self.tracing = Tracing()
        self.readings = Readings()
        self.ledger = Ledger(self.readings)
        self.retention = Retention(lines)
        self.history = History()
        self.scalers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.has_non_finite = False


class Step:
    """Make it, `run` it, and `conclude` it.

    Attributes:
        needs_closer_look: A gradient has turned zero, and only a traced step can tell why.
        is_explained: A finding explains the error that the backward pass raised.
    """

    def __init__(
        self, seen: Observers, number: int, loss: Any, caller: FrameType, line: str | None
    ) -> None:
        self.needs_closer_look = self.is_explained = False
        self._seen, self._number, self._caller, self._line = seen, number, caller, line
        self._loss, self._outputs = loss, named_tensors(loss)
        self._walk = AutogradGraph([tensor for _, tensor in self._outputs])
        self.form = form_of(self._walk)
        self._strays: dict[int, str] = {}
        self._parameters: dict[str, Parameter] = {}
        self._meter: GradientMeter | None = None
        self._is_measured = seen.tracing.wants(self.form) and bool(self._walk.ops)
        if self._is_measured:
            self._start_measuring()
        self._sentry = Sentry(self._walk) if seen.scalers or not self._meter else None
        seen.retention.before_step(self._walk, number, seen.ledger.iteration(number))
        seen.ledger.before_step(number)

    def run(self, backward: Callable[[], None]) -> Exception | None:
        with self._sentry.hooked() if self._sentry else nullcontext():
            if self._meter:
                return self._meter.watch(backward)
            try:
                backward()
            except Exception as error:
                return error
        return None

    def conclude(self, error: Exception | None) -> None:
        seen = self._seen
        if self._outputs and not self._walk.ops and (error or not self._trains_its_leaves()):
            self._explain_no_graph()
        elif error is not None:
            self._explain(error)
        else:
            self._read_gradients()
        joint_line = self._line_of(seen.retention.joint) if self._is_measured else None
        for symptom in seen.retention.symptoms(self._number, self._caller, joint_line):
            seen.judge.add(symptom)

    @cached_property
    def _draft(self) -> GraphDraft:
        """This takes a search of the heap, so only measured and failed steps have one."""
        trace, variables = self._seen.tracing.trace, script_variables(self._caller)
        names = names_in_run(trace or Trace(), self._walk, variables, [])
        self._strays = name_strays(names, self._walk, variables)
        draft = GraphDraft(self._outputs, self._walk, names, trace)
        if trace is None:
            self._seen.tracing.place_ops(draft)
        return draft

    def _start_measuring(self) -> None:
        seen, draft, is_new = self._seen, self._draft, self._seen.tracing.is_new(self.form)
        self._parameters = seen.ledger.register(draft, self._strays, self._number)
        seen.history.add_parameters(one.name for one in self._parameters.values())
        seen.tracing.note_measured(self.form, draft)
        if is_new and (draft.trace is None or draft.trace.loss_scales):
            seen.scalers.update(live_scalers())
        # Measuring a DTensor is a collective, and the other ranks may not measure this step.
        if not any(map(is_distributed, self._walk.leaves.values())):
            self._meter = GradientMeter(draft, probes_mixing=is_new)

    def _read_gradients(self) -> None:
        """This holds the step's one transfer from the device."""
        seen, readings = self._seen, self._seen.readings
        reached = seen.ledger.after_step(self._walk.leaves)
        losses: list[float] = []
        scales: list[float] = []
        sizes: list[float] = []
        unknown = [] if len(reached) == len(self._walk.leaves) else self._declared_leaves()
        unknown = [one for one in unknown if not seen.ledger.of(one)]
        readings.sizes([(one.grad, sizes.append) for one in unknown if one.grad is not None])
        for _, loss in self._outputs:
            if (values := floats(loss)) is not None:
                readings.value(values.float().mean(), losses.append)
        for scaler in seen.scalers:
            if (factor := vars(scaler).get("_scale")) is not None:
                readings.value(factor.reshape(()), scales.append)
        readings.fetch()
        scale = max(scales, default=1) or 1
        is_finite = all(map(math.isfinite, (*losses, *sizes, *(one.size for one in reached))))
        is_overflow = not seen.has_non_finite and self._judge_graph(is_finite, is_scaled=scale > 1)
        if losses:
            seen.history.add_loss(self._number, self._line or "loss", sum(losses) / scale)
        if not is_overflow:
            rows = ((one.name, one.elements, one.size / scale) for one in reached)
            seen.history.add_gradients(self._number, rows)
        # A loss of exactly 0, as a hinge loss reaches, rightly has no gradient.
        self.needs_closer_look = any(losses) and any(map(symptoms.has_just_died, reached))

    def _judge_graph(self, is_finite: bool, *, is_scaled: bool) -> bool:
        """Returns whether a loss scaler has overflowed, which is no fault."""
        seen = self._seen
        if is_finite and not self._is_measured:
            return False
        is_overflow = not is_finite and is_scaled and self._sentry and self._sentry.is_overflow()
        if is_overflow and not self._meter:
            return True
        spoilt = [] if is_finite else self._spoilt_parameters()
        if self._sentry and not self._meter and not is_finite:
            self._sentry.note_non_finite(self._draft, spoilt)
        graph = self._meter.finish("loss") if self._meter else self._draft.finish()
        facts = graph.facts
        arrives = any(
            node.is_parameter and node.grad and not node.grad.finite for node in graph.nodes
        )
        has_origin = bool(facts.non_finite_forward or (facts.non_finite_from and arrives))
        makers = (graph.nodes[at].op or "" for at in facts.non_finite_from or ())
        is_overflow = facts.scaler_overflow or (is_overflow and not any(map(is_singular, makers)))
        if not is_finite and is_scaled and (is_overflow or not has_origin):
            facts.scaler_overflow, facts.non_finite_forward = True, None
            self._judge_measured(graph)
            return True
        seen.has_non_finite = not is_finite and (bool(spoilt) or has_origin)
        facts.diverged = seen.has_non_finite and seen.history.has_diverged(self._line or "loss")
        if self._is_measured:
            self._judge_measured(graph)
        elif seen.has_non_finite and has_origin:
            seen.judge.add_failed(graph, self._number, self._line)
        if spoilt and not has_origin:
            places = tuple(self._draft.builder.graph.nodes[at].name or "a tensor" for at in spoilt)
            seen.judge.add(Symptom("non-finite-elsewhere", self._number, places, self._line))
        return False

    def _judge_measured(self, graph: Graph) -> None:
        if self._is_measured:
            names = {name: one.name for name, one in self._parameters.items()}
            fresh = names_of(one for one in self._seen.ledger.all if one.started_at_zero)
            self._seen.judge.add_measured(graph, self._number, self._line, names, fresh)

    def _spoilt_parameters(self) -> list[int]:
        """The nodes of those whose gradient is not finite. A norm may merely have overflowed."""
        draft, spoilt = self._draft, []
        for index, tensor in draft.tensors.items():
            if draft.builder.graph.nodes[index].is_parameter:
                values = gradient_values(draft.names.sharded.get(id(tensor), tensor).grad)
                spoilt += [index] * (values is not None and not values.isfinite().all())
        return spoilt

    def _declared_leaves(self) -> list[torch.Tensor]:
        return [leaf for leaf in self._walk.leaves.values() if isinstance(leaf, torch.nn.Parameter)]

    def _explain(self, error: Exception) -> None:
        """Any other error, such as one of memory or of the user's hook, is the script's own."""
        if not isinstance(error, RuntimeError) or "out of memory" in str(error).lower():
            return
        seen, draft = self._seen, self._draft
        facts, joint = draft.builder.graph.facts, seen.retention.joint
        if joint is not None:
            facts.carried_into, facts.carried_by = draft.ops[joint], code_at(self._line_of(joint))
        failed = self._meter.running if self._meter else self._sentry and self._sentry.failed(error)
        note_failure(draft, error, failed)
        if failed is not None and draft.trace is None:
            _, tensor = overwritten(failed) or ("", None)
            base = tensor if tensor is None or tensor._base is None else tensor._base
            if base is not None and (parameter := seen.ledger.of(base)):
                facts.overwritten_at, facts.overwritten_by = parameter.update_line, None
        graph = self._meter.finish("loss") if self._meter else draft.finish()
        seen.judge.add_failed(graph, self._number, self._line)
        self.is_explained = True

    def _trains_its_leaves(self) -> bool:
        """A script may send a gradient straight into a parameter, or skip a batch with a 0."""
        return bool(self._seen.ledger.all or self._declared_leaves())

    def _explain_no_graph(self) -> None:
        cause = why_no_graph(
            [tensor for _, tensor in self._outputs], None, self._seen.tracing.trace
        )
        self._seen.judge.add(
            Symptom("no-graph", self._number, ("the loss",), self._line, {"cause": cause})
        )
        self.is_explained = True

    def _line_of(self, live: Any) -> str | None:
        return (
            None if live is None else self._draft.builder.graph.nodes[self._draft.ops[live]].source
        )
