"""Which ops only prepare a weight, and which ops compute with one.

Under autocast a linear layer is `Addmm(Cast(bias), x, Transpose(Cast(weight)))`. The casts and the
transpose prepare; `Addmm` has the weights.
"""

from __future__ import annotations

from dotgrad.layers.wiring import Wiring, users_of


class Weights:
    """
    Attributes:
        carried: Each parameter, and each op that only moves one, with that parameter.
        of: For each op that computes with parameters, those, in the order of its arguments.
    """

    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        nodes = wiring.nodes
        self.carried = carried = {
            index: index
            for index in wiring.tensors
            if nodes[index].is_parameter and (nodes[index].kind == "leaf" or nodes[index].status)
        }
        for move, source in wiring.moves.items():
            if source in carried:
                carried[move] = carried[source]
        self.of = {
            op: [carried[source] for source in wiring.inputs[op] if source in carried]
            for op in users_of(set(carried), wiring.inputs)
            if op not in carried and wiring.names[op] is not None
        }

    def prepares(self, node: int) -> bool:
        """Whether the node is an op that only moves a parameter."""
        return self.carried.get(node, node) != node

    def preparation(self, op: int) -> list[int]:
        """The ops that prepare a weight for `op` and for nothing else, last first."""
        moves, uses, found = self._wiring.moves, self._wiring.uses, []
        for source in self._wiring.inputs[op]:
            while source in moves and source in self.carried and uses[source] == 1:
                found.append(source)
                source = moves[source]
        return found

    def sort_key(self, leaf: int) -> tuple[int, str, int]:
        """Orders a layer's parameters whatever its spelling: matrices first, then by name."""
        node = self._wiring.nodes[leaf]
        return -len(node.shape or ()), node.name or "", leaf

    def rank(self, node: int) -> int | None:
        """That of a prepared weight's parameter, or of the one that it picks from a stack."""
        wiring, picks = self._wiring, 0
        while node in wiring.moves:
            picks += wiring.labels[node] in ("Select", "Unbind")
            node = wiring.moves[node]
        shape = wiring.nodes[node].shape
        return None if shape is None else len(shape) - picks

    def features(self, node: int) -> tuple[int, int] | None:
        """The features that a prepared weight takes and gives, as a product's second factor."""
        wiring, is_transposed = self._wiring, False
        while node in wiring.moves:
            is_transposed ^= wiring.labels[node] in ("Transpose", "Permute")  # `weight.T` permutes.
            node = wiring.moves[node]
        shape = wiring.nodes[node].shape or ()
        if len(shape) < 2 or not (shape[0] and shape[1]):
            return None
        # A convolution's kernel has its outputs first, as a linear layer's weight does.
        return (shape[1], shape[0]) if is_transposed or len(shape) > 2 else (shape[0], shape[1])
