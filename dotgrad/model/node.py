"""What is known about one node. Its wiring lives in the graph, so equal nodes can be shared."""

from __future__ import annotations

import math
from typing import Annotated, Literal, NamedTuple

Kind = Literal["op", "leaf", "output", "saved", "value", "forward"]
Role = Literal["parameter", "input", "buffer"]
Status = Literal["frozen", "unused", "detached", "hidden"]
Shape = tuple[int | None, ...]
# A tensor's norm, then its projections on fixed random directions. Infinity is "not finite".
Sketch = tuple[float, ...]
Share = Annotated[float, "from 0 to 1"]

# Stands for an argument or attribute that may come from the data, and so is never stored.
DATA = "<data>"
# A mask that is added to scores hides where it is `MASKED` or less. Its words end in `ADDED`.
MASKED, ADDED = -1e4, ", added"
# The three ways in which a mask is applied.
KEEPS, HIDES, ADDS = "keeps where true", "hides where true", "is added"

_MOST_DIMENSIONS = 64
_USUAL_INPUT_NAMES = frozenset({"x", "X", "input", "inputs", "img", "image", "images"})


class Gradient(NamedTuple):
    """The gradient of the loss by a node's result. A statistic that is not finite is None."""

    norm: float | None = None
    shape: Shape | None = None
    finite: bool = True
    rms: float | None = None
    max_abs: float | None = None
    zero_share: Share | None = None

    @property
    def size(self) -> float | None:
        """The RMS, which does not grow with the tensor. A log gives it as a norm and a shape."""
        if not self.finite:
            return math.inf
        if self.rms is not None or self.norm is None:
            return self.rms
        return self.norm / math.sqrt(Node("value", shape=self.shape).elements or 1)


class Time(NamedTuple):
    """The seconds that an op took in each pass."""

    forward: float = 0.0
    backward: float = 0.0


class Constant(NamedTuple):
    """A tensor that depends on no parameter, input or random draw, such as a mask or a table.

    Attributes:
        shape: Without the axes along which it only repeats.
        sketch: Of its values; None where they were not read, as on `meta`. Values that hide a
            position (`MASKED` and below) count as 0 here.
        mask: If it is boolean, holds only 0 and 1, or hides positions: which positions are set
            (true, 1, or not hidden), such as `causal`, `causal, window 4` or `not causal`. Any
            other pattern is `pattern` and a digest.
        recipe: The calls that built it. The earlier ones may be cut short, with a digest.
        buffers: The buffers and attributes that it is made of.
    """

    shape: Shape = ()
    dtype: str | None = None
    sketch: Sketch | None = None
    mask: str | None = None
    recipe: str = ""
    buffers: tuple[str, ...] = ()


class Node(NamedTuple):
    """An op or a tensor. None means that the source did not say.

    Attributes:
        kind: `leaf` is a tensor that needs a gradient, together with its AccumulateGrad.
            `forward` is an op that ran but needs no gradient, so autograd has no node for it.
        op: The op as the source spelled it, such as `ThnnConv2DBackward`.
        module: Dotted path of the module that made the node; "" is the model itself.
        call: Which call of that module made it, from 0, if the module ran more than once.
        source: `file:line`, with a relative path.
        attrs: Scalar attributes, as text.
        role: Whether a tensor is a parameter, an input or a buffer.
        status: Why no gradient reaches a parameter. `hidden` ones do get a gradient, inside an op
            that does not show them, such as a reentrant checkpoint.
        aliases: The other names of a tied parameter.
        values: A sketch of the tensor, or of the op's result; `grad_values` is of its gradient.
        distance: In the picture of a diff, how far that is from the other graph's; 0 if they agree.
        defaults: For a recorded call, the arguments that it left at their defaults. `attrs` then
            has all the others. None unless it is a call.
        constants: A call's constant tensors, by argument. A buffer has its content under "".
    """

    kind: Kind
    op: str | None = None
    name: str | None = None
    shape: Shape | None = None
    dtype: str | None = None
    device: str | None = None
    module: str | None = None
    call: int | None = None
    source: str | None = None
    saved_bytes: int | None = None
    attrs: tuple[tuple[str, str], ...] = ()
    grad: Gradient | None = None
    role: Role | None = None
    status: Status | None = None
    aliases: tuple[str, ...] = ()
    time: Time | None = None
    values: Sketch | None = None
    grad_values: Sketch | None = None
    distance: float | None = None
    defaults: tuple[tuple[str, str], ...] | None = None
    constants: tuple[tuple[str, Constant], ...] = ()

    @property
    def arguments(self) -> dict[str, str]:
        """The attributes, with those that a call left at their defaults."""
        return dict((*(self.defaults or ()), *self.attrs))

    def number(self, argument: str) -> float:
        """The value of an argument; NaN if it is no number. `True` and `False` are 1 and 0."""
        text = self.arguments.get(argument, "nan")
        try:
            return float({"True": "1", "False": "0"}.get(text, text))
        except ValueError:
            return math.nan

    @property
    def is_parameter(self) -> bool:
        """torchviz does not tell parameters from inputs, so there the name decides."""
        if self.role is not None:
            return self.role == "parameter"
        return self.kind == "leaf" and self.name not in _USUAL_INPUT_NAMES

    @property
    def is_trained(self) -> bool:
        """Whether it is a parameter that gets a gradient."""
        return self.kind != "op" and self.is_parameter and self.status in (None, "hidden")

    @property
    def is_discrete(self) -> bool:
        return self.dtype is not None and ("int" in self.dtype or "bool" in self.dtype)

    @property
    def elements(self) -> int:
        """The number of elements, or 0 where the shape is not fully known or is impossible."""
        if self.shape is None or len(self.shape) > _MOST_DIMENSIONS:
            return 0
        count = math.prod(filter(None, self.shape)) if all(self.shape) else 0
        return count if count < 2**63 else 0

    @property
    def owner(self) -> str | None:
        """The module of this node: as recorded, or as a parameter's name implies."""
        if self.module is None and self.name is not None and self.is_parameter:
            return self.name.rpartition(".")[0]
        return self.module
