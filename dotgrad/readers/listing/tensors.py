"""What the names and shapes in a listing imply before any edge is known.

>>> names = {"conv.weight": (8, 3, 3, 3), "conv.bias": (8,), "norm.weight": (8,)}
>>> tensors = Tensors([ListedBox(1, None, *item) for item in names.items()], results=set())
>>> tensors.has_sibling("conv.bias", "weight"), tensors.has_sibling("norm.weight", "bias")
(True, False)
>>> tensors.spare_vectors
1
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter

from dotgrad.model.node import Node
from dotgrad.readers.listing.boxes import ACCUMULATOR, ListedBox
from dotgrad.readers.listing.values import NodeOutput, common_depth, module_of


class Tensors:
    """Tensors are the indices of their boxes. `results` are the outputs and their bases.

    Attributes:
        activations: Feature maps that an old Python function saved.
        first_matrix: The first leaf that is no vector: the input, or else the first weight.
        matrices: How many leaves are no vectors.
        spare_vectors: How many vectors are not named as the bias of a matrix.
    """

    def __init__(self, boxes: list[ListedBox], results: set[int]) -> None:
        self._boxes = boxes
        self._named = [index for index, box in enumerate(boxes) if box.name]
        self._names = {box.name for box in boxes}
        self.has_names = bool(self._named)
        self.activations = _activations(boxes)
        ranks = {
            index: len(box.shape)
            for index, box in enumerate(boxes)
            if box.shape is not None and index not in results and index not in self.activations
        }
        matrices = [index for index, rank in ranks.items() if rank > 1]
        layers = {module_of(boxes[index].name or "") for index in matrices} - {""}
        self.first_matrix = next(iter(matrices), None)
        self.matrices = len(matrices)
        self.spare_vectors = sum(
            rank == 1 and module_of(boxes[index].name or "") not in layers
            for index, rank in ranks.items()
        )
        nameless = [index for index in matrices if not boxes[index].name]
        self._input = self.first_matrix if layers and nameless == matrices[:1] else None

    def leaf(self, box: int, tensor: int | None) -> NodeOutput:
        if tensor is None:
            return NodeOutput(box, box)
        name, shape = self._boxes[tensor].name, self._boxes[tensor].shape
        if tensor == self._input or not Node("leaf", name=name).is_parameter:
            return NodeOutput(box, width=shape[1] if shape and len(shape) in (2, 4, 5) else 0)
        if tensor == self.first_matrix and shape and self._is_transposed(tensor, shape):
            shape = (shape[1], shape[0], *shape[2:])
        return NodeOutput(box, tensor, name or "", shape)

    def suits_the_input(self, kernel: tuple[int, ...] | None) -> bool:
        """Whether a kernel has the first layer's channels, and so may take the input too."""
        first = () if self.first_matrix is None else self._boxes[self.first_matrix].shape or ()
        if kernel is None or not 2 < len(kernel) == len(first):
            return False
        return first[0] != first[1] == kernel[1] and kernel[0] == first[0]

    def has_sibling(self, name: str, sibling: str) -> bool:
        """Whether the module of the parameter `name` has another of this name in the listing."""
        module, dot, _ = name.rpartition(".")
        return bool(name) and module + dot + sibling in self._names

    def depth_at(self, box: int) -> int:
        """How many nested modules hold both the name before this box and the name after it."""
        at = bisect_left(self._named, box)
        around = self._named[max(0, at - 1) : at + 1]
        paths = [(self._boxes[index].name or "").split(".") for index in around]
        return common_depth(*paths) if len(paths) == 2 else 0

    def _is_transposed(self, kernel: int, shape: tuple[int, ...]) -> bool:
        """Whether the first kernel is transposed, judging by the length of the next vector."""
        after = [box.shape for box in self._boxes[kernel + 1 : kernel + 3] if box.shape]
        return len(shape) > 2 and after[:1] == [shape[1:2]]


def _activations(boxes: list[ListedBox]) -> set[int]:
    """The saved feature maps of a picture from before 2018. They are larger than any kernel."""
    if any(box.op == ACCUMULATOR for box in boxes):
        return set()
    shapes = {i: box.shape for i, box in enumerate(boxes) if box.shape and not box.name}
    batches = Counter(shape[0] for shape in shapes.values() if len(shape) > 2 and shape[-1] > 11)
    if batches.total() < 2:
        return set()
    batch = batches.most_common(1)[0][0]
    return {
        index
        for index, shape in shapes.items()
        if shape[0] == batch and len(shape) > 1 and (batch == 1 or shape[-1] > 5)
    }
