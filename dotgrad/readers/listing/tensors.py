"""What shapes and names imply: whether a value can be a layer's input, weight or bias.

>>> as_weight("conv", NodeOutput(0, 0, "bn1.weight", (64,))) >= MISMATCH
True
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter
from typing import NamedTuple

from dotgrad.base.groups import common_prefix_length
from dotgrad.model.node import Node
from dotgrad.readers.listing.boxes import ACCUMULATOR, ListedBox
from dotgrad.readers.listing.signatures import WEIGHT_NORMS, Family, OpSignature

MISMATCH = 3.0
"""The cost of shapes or names that contradict each other. Any cost this high gives a warning."""
_NUMBERED = re.compile(r"(.*\.|)([0-9]{1,4})\.weight")


class NodeOutput(NamedTuple):
    """What later ops need to know of a finished node.

    Attributes:
        parameter: The tensor box that it was computed from, or None if data went into it.
        name: That tensor's name. For a layer's result, the name of its weight.
        shape: A parameter's shape, where it is still known.
        width: The number of channels or features, or 0 if it is not known.
        forks: Whether it pulled consumers.
        is_gate: Whether it is a sigmoid, perhaps reshaped. Those multiply, and are not added.
        is_frozen: Whether the last layer that it went through lacks its weight.
        last_sum: The last Add with a skip connection that it went through.
    """

    box: int
    parameter: int | None = None
    name: str = ""
    shape: tuple[int, ...] | None = None
    width: int = 0
    forks: bool = False
    is_gate: bool = False
    is_frozen: bool = False
    last_sum: int | None = None


class Inputs(NamedTuple):
    """A summary of what an op has been given. Parses with equal summaries can be merged.

    Attributes:
        slot: The first slot that can still be filled.
        reserved: Bits of the slots that were filled ahead of their turn.
        flow: The inputs that are no weight or bias, merged.
    """

    slot: int = 0
    reserved: int = 0
    flow: NodeOutput | None = None
    weight: NodeOutput | None = None
    bias: NodeOutput | None = None


def merged(
    family: Family, label: str, flow: NodeOutput | None, value: NodeOutput
) -> tuple[float, NodeOutput]:
    """How badly a further operand suits the earlier ones, and what they all amount to."""
    if flow is None:
        return 0, value
    if flow.parameter is not None and value.parameter is not None:
        return _merged_parameters(family, label, flow, value)
    narrow, wide = sorted((flow.width, value.width))
    odd = _as_operand(label, flow) + _as_operand(label, value)
    last_sum = (flow if flow.parameter is None else value).last_sum
    forks = flow.forks or value.forks
    if family == "concat":
        return odd, NodeOutput(0, width=narrow and narrow + wide, last_sum=last_sum)
    cost = odd + MISMATCH * (1 < narrow < wide) if family == "elementwise" else 0
    return cost, NodeOutput(0, width=wide, forks=forks, last_sum=last_sum)


def _merged_parameters(
    family: Family, label: str, flow: NodeOutput, value: NodeOutput
) -> tuple[float, NodeOutput]:
    """Shapes must fit, or a wrong parse could give its leftover parameters to this op for free."""
    first, second = flow.shape or (), value.shape or ()
    sizes = list(zip(reversed(first), reversed(second), strict=False))
    if label in WEIGHT_NORMS:  # The result has the shape of the direction, which comes first.
        return 0, flow
    if family == "concat":
        clash = len(first) != len(second) or sum(a != b for a, b in sizes) > 1
        return 0.5 + 2 * bool(sizes and clash), flow._replace(shape=None)
    clash = family == "elementwise" and any(1 < min(pair) < max(pair) for pair in sizes)
    return 2.5 * clash, flow._replace(shape=None)


def _as_operand(label: str, value: NodeOutput) -> float:
    """The cost of a parameter in a sum or product. Vectors and named tensors are usual there."""
    if value.parameter is None:
        return 0
    shape = value.shape or ()
    if value.name.endswith("weight"):
        usual = len(shape) < 2 and label in ("Mul", "Div")
    elif len(shape) < 2:
        usual = not (shape and label == "Cat")
    else:
        is_kernel = len(shape) == 4 and shape[0] > 1
        usual = not is_kernel and (bool(value.name) or min(shape[:2]) == 1)
    return 0.8 if usual else 4


def as_weight(family: Family, value: NodeOutput) -> float:
    if family == "norm":
        return MISMATCH * value.name.endswith("bias") + _as_vector(family, value)
    rank = None if value.shape is None else len(value.shape)
    if rank is not None and rank < (3 if family == "conv" else 2):
        return 2 * MISMATCH
    return MISMATCH * (value.name.endswith("bias") or (family == "matrix" and (rank or 2) > 2))


def as_bias(family: Family, value: NodeOutput) -> float:
    return MISMATCH * value.name.endswith("weight") + _as_vector(family, value)


def _as_vector(family: Family, value: NodeOutput) -> float:
    rank = len(value.shape or ())
    # A LayerNorm may span several dimensions.
    return 0 if rank < 2 else 2 if family == "norm" and rank < 4 else 5


def layer_fit(signature: OpSignature, given: Inputs) -> tuple[float, int]:
    """How badly a layer's input, weight and bias disagree, and the width of its result."""
    cost, width = _widths(signature, given)
    if given.weight and given.bias and module_of(given.weight.name) != module_of(given.bias.name):
        cost += MISMATCH
    return cost, width


def passes_over(first: str, second: str) -> bool:
    """Whether an `nn.Sequential` has other modules between those of two parameters.

    >>> passes_over("body.0.weight", "body.2.weight")
    True
    """
    before, after = (_NUMBERED.fullmatch(name) for name in (first, second))
    return bool(before and after and before[1] == after[1] and int(after[2]) > int(before[2]) + 1)


def module_of(name: str) -> str:
    return name.rpartition(".")[0].removesuffix(".parametrizations.weight")


def _widths(signature: OpSignature, given: Inputs) -> tuple[float, int]:
    width = given.flow.width if given.flow else 0
    weight = (given.weight and given.weight.shape) or ()
    bias = (given.bias and given.bias.shape) or ()
    if signature.family == "norm":
        size = weight[0] if len(weight) == 1 and weight[0] > 1 else 0
        clash = (width and size and width != size) or (weight and bias and weight != bias)
        return MISMATCH * bool(clash), size or width
    if len(weight) < 2:
        return 0, 0
    is_product = signature.slots[-1].takes == "weight"
    gives, takes = weight[1::-1] if is_product else weight[:2]
    if signature.family == "conv":
        return _conv_widths(width, takes, gives, bias[0] if bias else 0)
    clash = (width and width != takes) or (len(bias) == 1 and bias[0] != gives)
    return MISMATCH * bool(clash), gives


def _conv_widths(width: int, takes: int, gives: int, bias: int) -> tuple[float, int]:
    """A convolution's cost and width. Its name does not say if it is grouped or transposed."""
    if bias and bias != gives:
        transposed = takes and bias % takes == 0 and width in (0, gives)
        return 0 if transposed else MISMATCH, bias
    if width in (0, takes) or (takes == 1 and width == gives):
        return 0, gives
    if width == gives:
        return 1.5, bias
    grouped = takes and width % takes == 0 and gives % (width // takes) == 0
    return 1.5 if grouped else MISMATCH, gives


class Tensors:
    """What is known of a listing's tensors before any edge is.

    Tensors are the indices of their boxes. `results` are the outputs and their bases.

    Attributes:
        activations: Feature maps that an old Python function saved.
        first_matrix: The first leaf that is no vector: the input, or else the first weight.
        matrices: How many leaves are no vectors.
        spare_vectors: How many vectors are not named as the bias of a matrix.

    >>> names = {"conv.weight": (8, 3, 3, 3), "conv.bias": (8,), "norm.weight": (8,)}
    >>> tensors = Tensors([ListedBox(1, None, *item) for item in names.items()], results=set())
    >>> tensors.has_sibling("conv.bias", "weight"), tensors.has_sibling("norm.weight", "bias")
    (True, False)
    >>> tensors.spare_vectors
    1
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
        return common_prefix_length(*paths) if len(paths) == 2 else 0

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
