"""Measuring the gradient at every node while a backward pass runs.

Hooks go on autograd nodes, not on modules: module hooks add nodes of their own, and fail or
mislead beside an in-place ReLU.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from dotgrad.base.errors import DotgradError
from dotgrad.base.wording import counted
from dotgrad.model.graph import Graph
from dotgrad.model.node import Gradient, Node
from dotgrad.producer import internals
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.capture.names import ModelNames
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.capture.sketches import Sketcher
from dotgrad.producer.capture.timing import require_timeable
from dotgrad.producer.measure.failure import note_failure
from dotgrad.producer.measure.hooks import Hooks
from dotgrad.producer.measure.mixing import note_mixing
from dotgrad.producer.measure.non_finite import Gradients, NanFinder
from dotgrad.producer.measure.probe import Probe
from dotgrad.producer.measure.readings import Readings
from dotgrad.producer.measure.saliency import saliency_map
from dotgrad.producer.measure.scaler import loss_scale
from dotgrad.producer.measure.statistics import PendingGradient, combined, pending_gradient
from dotgrad.producer.measure.targets import note_targets
from dotgrad.producer.tensors import gathered


class GradientMeter:
    """Watches one backward pass over a draft's graph, and writes what it saw into the draft.

    Args:
        gradients: If false, the pass is only timed.
        readings: The `Readings` of a watched run. With them, no gradient is ever copied.

    Attributes:
        input_gradients: The gradients of the named tensors that are not parameters.
        running: The op whose backward has begun and not ended.
        reenters: Some op runs a backward pass of its own, as a reentrant checkpoint does.
    """

    def __init__(
        self, draft: GraphDraft, *, gradients: bool = True, readings: Readings | None = None
    ) -> None:
        if draft.timer is not None:
            require_timeable(draft.tensors)
        if gradients:
            internals.require_torch_for_measuring()
        if any(output.is_meta for output in draft.walk.outputs):
            raise DotgradError("tensors on meta have no values to measure; use --device cpu")
        self.input_gradients: dict[str, torch.Tensor] = {}
        self.running: LiveNode | None = None
        self._draft, self._graph = draft, draft.builder.graph
        self._readings, self._may_copy = readings or Readings(), readings is None
        self._seen: dict[int, list[PendingGradient]] = {}
        self._sketcher = Sketcher()
        self._sketches: dict[int, int | None] = {}
        self._sums: dict[int, torch.Tensor] = {}
        self._unreadable: set[int] = set()
        self._when_measured: Callable[[], None] | None = None
        self.reenters = any(
            node.status == "hidden" or "Checkpoint" in (node.op or "") for node in self._graph.nodes
        )
        self._scale, self._unscaled = loss_scale(draft)
        self.finder = NanFinder(draft.walk, self._readings, is_thorough=True) if gradients else None

    def watch(
        self, backward: Callable[[], object], when_measured: Callable[[], None] | None = None
    ) -> Exception | None:
        """Run the backward pass, and return what it raises.

        `when_measured` is called after the last op, but before DDP waits for the other ranks,
        which may never answer. It is not called if the pass fails, or has no op.
        """
        self._when_measured = when_measured
        error = None
        with Hooks() as hooks:
            self.attach(hooks)
            try:
                backward()
            except Exception as raised:
                error = raised
        hooks.require_success()
        return error

    def probe(self, *, is_own_pass: bool) -> None:
        """Look for mixed samples and leaking targets. Call this before the graph is freed."""
        if self.finder is not None:
            probe = Probe(self._draft, is_own_pass=is_own_pass)
            with torch.no_grad():
                note_mixing(probe)
                note_targets(probe)

    def attach(self, hooks: Hooks) -> None:
        draft = self._draft
        for live in draft.ops:
            hooks.add(live.register_prehook, self._before, live)
        if draft.timer is not None:
            hooks.enter_context(draft.timer.hooked(draft.ops))
        if self.finder is None:
            return
        for position, live in enumerate(draft.ops):
            hooks.add(live.register_hook, self._after, self.finder, position)
        for index, tensor in draft.tensors.items():
            if tensor.requires_grad and not tensor.is_meta:
                node = self._graph.nodes[index]
                is_whole = node.kind == "leaf" and (self.reenters or _is_named_input(node))
                hook = self._keep if is_whole and self._may_copy else self._note
                hooks.add(tensor.register_hook, hook, index)

    def finish(self, cotangent: str, error: Exception | None = None) -> Graph:
        """Return the graph with its gradients. `cotangent` says what the pass started from."""
        graph, draft = self._graph, self._draft
        if error is not None:
            note_failure(draft, error, self.running)
            graph.caveats.append(
                "The backward pass failed, so some gradients are missing; `dotgrad check` says why."
            )
        if self.finder is None:
            return draft.finish()
        for index, gradient in self._sums.items():
            self._note(index, gradient)
            if _is_named_input(graph.nodes[index]):
                name = str(graph.nodes[index].name)
                if name in self.input_gradients:
                    name = f"{name}_{len(self.input_gradients)}"
                self.input_gradients[name] = gathered(gradient) / self._factor(index)
        self._readings.fetch()
        in_graph = set(draft.leaves.values())
        for index, parts in self._seen.items():
            measured = combined(parts, self._factor(index))
            if not parts:  # autograd passes on None for zeros.
                measured = measured._replace(shape=graph.nodes[index].shape)
            node = graph.nodes[index]._replace(grad=measured)
            if number := self._sketches.get(index):
                node = node._replace(grad_values=self._sketcher.fetch(number, self._factor(index)))
            if node.role == "parameter" and index not in in_graph:
                node = node._replace(status="hidden", source=None)
            graph.nodes[index] = node
        graph.facts.cotangent = cotangent
        graph.facts.loss_scale = self._scale
        graph.facts.untrained_batch_norm = _has_untrained_norms(draft.names)
        self._note_non_finite(self.finder)
        for name, gradient in self.input_gradients.items():
            if picture := saliency_map(gradient):
                graph.facts.saliency[name] = picture
        self._note_zero_parameters()
        self._note_gaps()
        return draft.finish()

    def _factor(self, index: int) -> float:
        """What a loss scaler has multiplied the node's gradient by."""
        return self._scale if self._scale and index not in self._unscaled else 1

    def _before(self, live: LiveNode, gradients: Gradients) -> None:
        if self._when_measured is not None:  # Callbacks run in the order in which they are queued.
            internals.call_after_backward(self._when_measured)
            self._when_measured = None
        self.running = live
        if self.finder is not None:
            self._note(self._draft.ops[live], *gradients)

    def _after(self, finder: NanFinder, position: int, *gradients: Gradients) -> None:
        self.running = None
        finder.after_op(position, *gradients)

    def _keep(self, index: int, gradient: torch.Tensor | None) -> None:
        """Add up a leaf's gradient, which reentrant checkpoints deliver in several parts."""
        self._seen[index] = []
        if gradient is not None:
            part = gradient.detach()
            self._sums[index] = self._sums[index] + part if index in self._sums else part.clone()

    def _note(self, index: int, *gradients: torch.Tensor | None) -> None:
        if self._graph.nodes[index].values and gradients and gradients[0] is not None:
            self._sketches[index] = self._sketcher.add(gradients[0])
        try:
            self._seen[index] = [
                pending_gradient(one, self._readings) for one in gradients if one is not None
            ]
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError):  # A tensor subclass may lack any op.
            self._unreadable.add(index)

    def _note_non_finite(self, finder: NanFinder) -> None:
        graph, draft, facts = self._graph, self._draft, self._graph.facts
        finder.keep_wiring(draft.walk)
        finder.note(graph, dict(enumerate(draft.ops.values())) | draft.leaves)
        non_finite = [node for node in graph.nodes if node.grad and not node.grad.finite]
        if non_finite and (self._scale or 1) > 1 and finder.is_overflow:
            facts.scaler_overflow = True
        is_masked = finder.is_loss_finite and not any(node.is_parameter for node in non_finite)
        if facts.scaler_overflow or is_masked:
            facts.non_finite_forward = facts.non_finite_cause = None

    def _note_zero_parameters(self) -> None:
        """Note which parameters are all zeros, since that may explain a zero gradient."""
        draft, known = self._draft, self._graph.nodes
        hidden = [index for index in draft.tensors if known[index].status == "hidden"]
        if any((known[at].grad or Gradient()).size == 0 for at in (*draft.ops.values(), *hidden)):
            parameters = {
                index: draft.names.sharded.get(id(tensor), tensor)
                for index, tensor in draft.tensors.items()
                if known[index].role == "parameter"
            }
            sizes = self._readings.sizes(parameters)
            self._readings.fetch()
            self._graph.facts.zero_parameters = tuple(at for at in parameters if not sizes.get(at))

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
        if isinstance(module, internals.BatchNorm) and not module.training
    ]
    return bool(variances) and all(one is not None and (one == 1).all() for one in variances)


def _is_named_input(node: Node) -> bool:
    return node.name is not None and not node.is_parameter
