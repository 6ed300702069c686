"""A graph whose nodes are still tied to the live ones."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from dotgrad.model.graph import Graph
from dotgrad.producer.capture.autograd_part import AutogradPart
from dotgrad.producer.capture.forward_part import ForwardPart
from dotgrad.producer.capture.names import ModelNames
from dotgrad.producer.capture.trace import Trace
from dotgrad.producer.capture.walk import AutogradGraph


class GraphDraft(AutogradPart):
    """With all that the trace recorded. Add measurements to it, then `finish` it."""

    def __init__(
        self,
        outputs: Sequence[tuple[str, torch.Tensor]],
        walk: AutogradGraph,
        names: ModelNames,
        trace: Trace | None = None,
    ) -> None:
        super().__init__(outputs, walk, names, trace)
        if self.reach:
            ForwardPart(self, self.reach).add()

    def finish(self) -> Graph:
        if self.timer is not None:
            self.timer.add_times(self.builder.graph, self.ops)
        return self.builder.build()
