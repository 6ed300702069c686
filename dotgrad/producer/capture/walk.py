"""Reads the autograd graph behind some tensors."""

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
        accumulators: The id of the leaf of each `AccumulateGrad`.
    """

    def __init__(self, outputs: Sequence[torch.Tensor]) -> None:
        self.outputs = list({id(one): one for one in outputs}.values())
        self.ops: dict[LiveNode, tuple[tuple[LiveNode, int], ...]] = {}
        self.leaves: dict[int, torch.Tensor] = {}
        self.accumulators: dict[LiveNode, int] = {}
        seen = {None}
        # Each node on the path from an output, with its inputs and those still to be visited.
        roots = tuple((one.grad_fn, 0) for one in outputs)
        path: list[tuple[LiveNode, Any, Any]] = [(None, roots, iter(roots))]
        while path:
            for node, _ in path[-1][2]:
                if node not in seen:
                    seen.add(node)
                    if (inputs := node.next_functions) or not is_accumulator(node):
                        path.append((node, inputs, iter(inputs)))
                        break
                    leaf = node.variable
                    self.leaves[id(leaf)], self.accumulators[node] = leaf, id(leaf)
            else:
                node, self.ops[node], _ = path.pop()
        del self.ops[None]
        self.leaves |= {id(one): one for one in outputs if one.is_leaf and one.requires_grad}
        if len(self.ops) > _SAFE_DEPTH:
            for node, inputs in self.ops.items():
                hold_inputs(node, inputs)

    def first_number(self) -> int:
        """Return the sequence number of the oldest op."""
        return min(map(sequence_number, self.ops), default=0)


def hold_inputs(node: LiveNode, inputs: object) -> None:
    """Keep a deep graph from crashing the process when it is freed.

    torch uses recursion to free the nodes that Python has seen, which overflows the C stack.
    Python frees nested containers at a bounded depth, so each node gets its inputs in a container.
    """
    node.metadata["dotgrad.inputs"] = inputs


def is_accumulator(node: LiveNode) -> bool:
    return type(node).__name__ == "AccumulateGrad"
