"""Reading the autograd graph behind some tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.internals import sequence_number

_SAFE_DEPTH = 2_000


class AutogradGraph:
    """Holds every node behind `outputs`, so that none is freed or mistaken for another.

    Attributes:
        ops: Each op after its inputs, with its `next_functions`.
        leaves: The tensors that need a gradient, by id, in the order of their first use.
    """

    def __init__(self, outputs: Sequence[torch.Tensor]) -> None:
        self.outputs = list({id(one): one for one in outputs}.values())
        self.ops: dict[LiveNode, tuple[tuple[LiveNode, int], ...]] = {}
        self.leaves: dict[int, torch.Tensor] = {}
        seen = set()
        stack: list[tuple[LiveNode, Any]] = [(one.grad_fn, None) for one in reversed(outputs)]
        while stack:
            node, inputs = stack.pop()
            if inputs is not None:  # They have been visited.
                self.ops[node] = inputs
            elif node is not None and node not in seen:
                seen.add(node)
                if (inputs := node.next_functions) or not is_accumulator(node):
                    stack.append((node, inputs))
                    for source, _ in reversed(inputs):
                        stack.append((source, None))
                else:
                    leaf = node.variable
                    self.leaves[id(leaf)] = leaf
        self.leaves |= {id(one): one for one in outputs if one.is_leaf and one.requires_grad}
        if len(self.ops) > _SAFE_DEPTH:
            for node, inputs in self.ops.items():
                hold_inputs(node, inputs)

    def first_number(self) -> int:
        """The sequence number of the oldest op."""
        return min((sequence_number(node) for node in self.ops), default=0)


def hold_inputs(node: LiveNode, inputs: object) -> None:
    """Have Python free the graph, whenever and from whichever tensor that starts.

    torch frees nodes that Python has seen recursively, which overflows the C stack. Python
    frees nested containers at a bounded depth, so each node gets its inputs in one.
    """
    node.metadata["dotgrad.inputs"] = inputs


def is_accumulator(node: LiveNode) -> bool:
    return type(node).__name__ == "AccumulateGrad"
