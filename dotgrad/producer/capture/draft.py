"""A graph whose nodes are still tied to the live ones, so that measurements can be added."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from dotgrad.model.graph import Graph
from dotgrad.producer.capture.autograd_part import AutogradPart
from dotgrad.producer.capture.call_stack import invocations_of
from dotgrad.producer.capture.calls_part import CallsPart
from dotgrad.producer.capture.forward_part import ForwardPart
from dotgrad.producer.capture.names import ModelNames
from dotgrad.producer.capture.trace import Trace
from dotgrad.producer.capture.value_nodes import ValueNodes
from dotgrad.producer.capture.walk import AutogradGraph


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
        if self.reach:
            values = ValueNodes(self, self.reach)
            ForwardPart(values).add()
            CallsPart(values).add()
            made = [*zip(self.ops.values(), [site.caller for site in self.sites], strict=True)]
            made += [(op, call.site.caller) for call, op in values.forward.items()]
            self.builder.graph.invocations = invocations_of(made, names.modules, values.find)

    def finish(self) -> Graph:
        if self.timer is not None:
            self.timer.add_times(self.builder.graph, self.ops)
        return self.builder.build()
