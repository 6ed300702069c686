"""For inputs that list modules, but say nothing of their edges, or nothing of their classes."""

from __future__ import annotations

from dotgrad.model.builder import GraphBuilder
from dotgrad.model.graph import EdgeDetail
from dotgrad.model.node import Node

GUESSED = EdgeDetail(inferred=True)


class Chain(GraphBuilder):
    """Builds a graph in which each node is guessed to feed the next."""

    def __init__(self, *caveats: str) -> None:
        super().__init__()
        self.graph.caveats += caveats

    def append(self, node: Node, *parameters: Node) -> int:
        leaves = [self.add(parameter) for parameter in parameters]
        index = self.add(node)
        for previous in self.graph.outputs:
            self.connect(previous, index, GUESSED)
        for leaf in leaves:
            self.connect(leaf, index)
        self.graph.outputs = [index]
        return index


def op_of_module(path: str) -> str:
    """An op's name for a module of unknown class. Only modules of one name then fold.

    >>> op_of_module("layer1.0.conv2"), op_of_module("layer2.0.downsample.1"), op_of_module("3")
    ('conv2', 'downsample.1', '3')
    """
    parts = path.split(".")
    named = [index for index, part in enumerate(parts) if not part.isdecimal()]
    return ".".join(parts[named[-1] if named else 0 :]) or "Module"
