"""Measuring the gradient at every node while a backward pass runs.

Hooks go on autograd nodes, not on modules: module hooks add nodes of their own, and fail or
mislead beside an in-place ReLU. No hook returns anything, so no gradient changes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial

import torch

from dotgrad.base.errors import DotgradError
from dotgrad.base.wording import counted
from dotgrad.model.graph import Graph
from dotgrad.model.node import Gradient, Node
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.capture.names import ModelNames
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.capture.sketches import Sketcher
from dotgrad.producer.capture.timing import require_timeable
from dotgrad.producer.measure.failure import note_failure
from dotgrad.producer.measure.forward_values import ForwardValues
from dotgrad.producer.measure.mixing import note_mixing
from dotgrad.producer.measure.saliency import saliency_map
from dotgrad.producer.measure.scaler import Overflows, loss_scale
from dotgrad.producer.measure.statistics import PendingGradient, StatisticsBuffer, floats
from dotgrad.producer.tensors import gathered

Gradients = Sequence[torch.Tensor | None]

_MOST_MARKS = 100
_UNREADABLE = (RuntimeError, TypeError)  # A tensor subclass may lack any op.


class GradientMeter:
    """Watches one backward pass over a draft's graph, and writes what it saw into the draft.

    Attributes:
        input_gradients: Those of the named tensors that are no parameters, by name.
        running: The op whose backward has begun and not ended.
    """

    def __init__(
        self, draft: GraphDraft, *, gradients: bool = True, probes_mixing: bool = True
    ) -> None:
        """Without `gradients`, the pass is only timed."""
        if draft.timer is not None:
            require_timeable(draft.tensors)
        if any(tensor.is_meta for tensor in draft.tensors.values()):
            raise DotgradError("tensors on meta have no values to measure; use --device cpu")
        self.input_gradients: dict[str, torch.Tensor] = {}
        self._draft, self._gradients = draft, gradients
        self._graph = draft.builder.graph
        self._statistics = StatisticsBuffer()
        self._seen: dict[int, list[PendingGradient]] = {}  # In the order of the backward pass.
        self._sketcher = Sketcher()
        self._sketches: dict[int, int | None] = {}
        self._sums: dict[int, torch.Tensor] = {}
        self._passed_on: dict[int, dict[int, int]] = {}
        self._unreadable: set[int] = set()
        self.running: LiveNode | None = None
        self._uses = Counter(source for live in draft.ops for _, source in draft.sources(live))
        self._when_measured: Callable[[], None] | None = None
        self._scale = loss_scale(draft)
        self._overflows = self._scale and Overflows(draft, self._scale.factor, self._statistics)
        self._forward = ForwardValues(draft.walk) if gradients else None
        if gradients and probes_mixing:
            note_mixing(draft)

    @property
    def reenters(self) -> bool:
        """Whether some op runs a backward pass of its own, as a reentrant checkpoint does."""
        return any(
            node.status == "hidden" or "Checkpoint" in (node.op or "") for node in self._graph.nodes
        )

    def watch(
        self, backward: Callable[[], object], when_measured: Callable[[], None] | None = None
    ) -> Exception | None:
        """Run the backward pass, and return what it raises.

        `when_measured` is called after the last op, but before DDP waits for the other ranks,
        which may never answer. It is not called if the pass fails, or has no op.
        """
        self._when_measured = when_measured
        reenters = self.reenters
        with ExitStack() as hooks:
            for live in self._draft.ops:
                hooks.callback(live.register_prehook(partial(self._before, live)).remove)
            if self._draft.timer is not None:
                hooks.enter_context(self._draft.timer.hooked(self._draft.ops))
            for live in self._draft.ops if self._gradients else ():
                hooks.callback(live.register_hook(partial(self._after, live)).remove)
            for index, tensor in self._draft.tensors.items():
                if tensor.requires_grad and self._gradients:
                    node = self._graph.nodes[index]
                    whole = node.kind == "leaf" and (reenters or _is_named_input(node))
                    hook = partial(self._keep if whole else self._note_tensor, index)
                    hooks.callback(tensor.register_hook(hook).remove)  # type: ignore[no-untyped-call]
            try:
                backward()
            except Exception as error:
                return error
        return None

    def finish(self, cotangent: str, error: Exception | None = None) -> Graph:
        """The draft's graph, with the gradients.

        Args:
            cotangent: What the pass started from.
            error: What it ended in.
        """
        graph, draft = self._graph, self._draft
        if error is not None:
            note_failure(draft, error, self.running)
            graph.caveats.append(
                "The backward pass failed, so some gradients are missing; `dotgrad check` says why."
            )
        if not self._gradients:
            return draft.finish()
        for index, gradient in self._sums.items():
            self._note(index, [gradient])
            if _is_named_input(graph.nodes[index]):
                name = str(graph.nodes[index].name)
                if name in self.input_gradients:
                    name = f"{name}_{len(self.input_gradients)}"
                self.input_gradients[name] = gathered(gradient) / self._factor(index)
        self._statistics.fetch()
        in_graph = set(draft.leaves.values())
        for index, parts in self._seen.items():
            measured = self._statistics.gradient(parts, self._factor(index))
            if not parts:  # autograd passes on None for zeros.
                measured = measured._replace(shape=graph.nodes[index].shape)
            node = graph.nodes[index]._replace(grad=measured)
            if number := self._sketches.get(index):
                node = node._replace(grad_values=self._sketcher.fetch(number, self._factor(index)))
            if node.role == "parameter" and index not in in_graph:
                node = node._replace(status="hidden", source=None)
            graph.nodes[index] = node
        graph.facts.cotangent = cotangent
        graph.facts.loss_scale = self._scale.factor if self._scale else None
        graph.facts.untrained_batch_norm = _has_untrained_norms(draft.names)
        self._note_non_finite()
        for name, gradient in self.input_gradients.items():
            if picture := saliency_map(gradient):
                graph.facts.saliency[name] = picture
        self._note_zero_parameters()
        self._note_gaps()
        return draft.finish()

    def _factor(self, index: int) -> float:
        """What a loss scaler has multiplied the node's gradient by."""
        return self._scale.factor if self._scale and index not in self._scale.unscaled else 1

    def _before(self, live: LiveNode, gradients: Gradients) -> None:
        if self._when_measured is not None:  # Callbacks run in the order in which they are queued.
            torch.autograd.Variable._execution_engine.queue_callback(self._when_measured)
            self._when_measured = None
        self.running = live
        if self._gradients:
            self._note(self._draft.ops[live], gradients)

    def _after(self, live: LiveNode, gradients: Gradients, incoming: Gradients) -> None:
        """Where several ops feed one gradient, only their own parts tell which made a NaN."""
        self.running = None
        if self._overflows:
            self._overflows.after_op(live, incoming)
        index = self._draft.ops[live]
        parts = self._passed_on[index] = {}
        for slot, source in self._draft.sources(live):
            gradient = gradients[slot] if slot < len(gradients) else None
            if gradient is not None and index not in self._unreadable:
                with suppress(*_UNREADABLE):
                    shared = self._uses[source] > 1
                    parts[source] = self._statistics.add_sum(gradient) if shared else -1

    def _note_tensor(self, index: int, gradient: torch.Tensor | None) -> None:
        self._note(index, [gradient])

    def _keep(self, index: int, gradient: torch.Tensor | None) -> None:
        """Each inner backward pass brings a part of the gradient."""
        self._seen[index] = []
        if gradient is not None:
            part = gradient.detach()
            self._sums[index] = self._sums[index] + part if index in self._sums else part.clone()

    def _note(self, index: int, gradients: Gradients) -> None:
        if self._graph.nodes[index].values and gradients and gradients[0] is not None:
            self._sketches[index] = self._sketcher.add(gradients[0])
        try:
            self._seen[index] = [self._statistics.add(one) for one in gradients if one is not None]
        except _UNREADABLE:
            self._unreadable.add(index)

    def _note_non_finite(self) -> None:
        graph, draft = self._graph, self._draft
        if makers := [index for index in self._passed_on if self._makes_non_finite(index)]:
            graph.facts.non_finite_from = tuple(makers[:_MOST_MARKS])
        spoilt = any(node.grad and not node.grad.finite for node in graph.nodes)
        if self._forward and (spoilt or not self._forward.is_loss_finite()):
            self._forward.note(draft)
        if self._overflows and graph.facts.non_finite_forward is None:
            graph.facts.scaler_overflow = spoilt and self._overflows.explain(set(makers))

    def _makes_non_finite(self, index: int) -> bool:
        def is_finite(node: int) -> bool:
            return (self._graph.nodes[node].grad or Gradient()).finite

        return is_finite(index) and any(
            not is_finite(source) and (position < 0 or not self._statistics.is_finite(position))
            for source, position in self._passed_on[index].items()
        )

    def _note_zero_parameters(self) -> None:
        """Only values tell a zero-initialised layer from a hook that zeroes a gradient."""
        draft, known = self._draft, self._graph.nodes
        hidden = [index for index in draft.tensors if known[index].status == "hidden"]
        if any((known[at].grad or Gradient()).size == 0 for at in (*draft.ops.values(), *hidden)):
            self._graph.facts.zero_parameters = tuple(
                index
                for index, tensor in draft.tensors.items()
                if known[index].role == "parameter"
                and _may_be_zero(draft.names.sharded.get(id(tensor), tensor))
            )

    def _note_gaps(self) -> None:
        graph = self._graph
        if self._unreadable:
            count = counted(len(self._unreadable), "gradient")
            graph.caveats.append(f"The tensor type of {count} does not allow measuring.")
        unreached = sum(
            graph.nodes[index].grad is None and index not in self._unreadable
            for index in self._draft.ops.values()
        )
        if unreached and graph.facts.error is None:
            graph.caveats.append(
                f"The backward pass did not reach {counted(unreached, 'op')} of the graph."
            )


def _has_untrained_norms(names: ModelNames) -> bool:
    """Whether BatchNorm uses running statistics that are still the initial ones."""
    variances = [
        module.running_var
        for _, module in names.parameters.values()
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm) and not module.training
    ]
    return bool(variances) and all(one is not None and (one == 1).all() for one in variances)


def _is_named_input(node: Node) -> bool:
    return node.name is not None and not node.is_parameter


def _may_be_zero(tensor: torch.Tensor) -> bool:
    values = floats(tensor)
    return values is None or not values.any()
