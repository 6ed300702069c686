"""A graph whose nodes are still tied to the live ones, so that measurements can be added."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from dotgrad.model.builder import renumbered, walk_order
from dotgrad.model.graph import Graph
from dotgrad.producer.capture.autograd_part import AutogradPart
from dotgrad.producer.capture.calls_part import CallsPart
from dotgrad.producer.capture.forward_part import ForwardPart
from dotgrad.producer.capture.invocations_part import invocations_of
from dotgrad.producer.capture.names import ModelNames
from dotgrad.producer.capture.trace import Trace
from dotgrad.producer.capture.value_nodes import ValueNodes
from dotgrad.producer.capture.walk import AutogradGraph
from dotgrad.producer.internals import without_torch_function


class GraphDraft(AutogradPart):
    """Autograd's graph with all that the trace recorded. Add measurements, then `finish` it."""

    def __init__(
        self,
        outputs: Sequence[tuple[str, torch.Tensor]],
        walk: AutogradGraph,
        names: ModelNames,
        trace: Trace | None = None,
    ) -> None:
        super().__init__(outputs, walk, names, trace)
        values = self.reach and ValueNodes(self, self.reach)
        with without_torch_function():
            if values:
                ForwardPart(values).add()
            self._order = walk_order(self.builder.build(keep_order=True))
            # Calls and invocations refer to nodes by the numbers that those have when finished.
            final = {index: number for number, index in enumerate(self._order)}
            self._calls = CallsPart(values, final).calls() if values else []
            self._invocations = invocations_of(values, final) if values else []

    def finish(self) -> Graph:
        if self.timer is not None:
            self.timer.add_times(self.builder.graph, self.ops)
        graph = renumbered(self.builder.graph, self._order)
        graph.calls, graph.invocations = self._calls, self._invocations
        return graph
