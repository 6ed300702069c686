"""What a trace keeps of a forward pass. None of it holds a tensor or an autograd node."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import nn

from dotgrad.producer.capture.arguments import Given
from dotgrad.producer.capture.constants import Content
from dotgrad.producer.capture.functions import UNSEEN, Scalars, TorchFunction, settings
from dotgrad.producer.capture.timing import Stopwatch
from dotgrad.producer.tensors import TensorMeta


@dataclass(eq=False, slots=True)
class HelperCall:
    """One call of a plain function of the user's, from inside a module."""

    name: str
    caller: HelperCall | ModuleCall


@dataclass(eq=False, slots=True)
class ModuleCall:
    """One call of a module.

    Attributes:
        parent: The module call around it. `caller` is that too, or a helper that it called.
        has_data: Its code may hold Python numbers that come from the data.
        arguments: Its tensors, under the names that its code has for them. So are `results`.
    """

    module: nn.Module
    parent: ModuleCall | None
    caller: Caller
    has_data: bool = False
    arguments: Sequence[tuple[str, TensorValue]] = ()
    results: Sequence[tuple[str, TensorValue]] = ()

    def outermost(self) -> ModuleCall:
        call = self
        while call.parent is not None:
            call = call.parent
        return call


Caller = HelperCall | ModuleCall | None


@dataclass(eq=False)
class Cut:
    """One line's way of cutting tensors off from the graph, such as `.detach()`.

    Attributes:
        likelihood: Higher if it is more likely to be a mistake.
        leaves: The ids of the leaves behind it.
    """

    how: str
    line: str
    likelihood: int
    leaves: set[int] = field(default_factory=set)


@dataclass(eq=False)
class ForwardPass:
    """An outermost module call, with all that happened inside it.

    Attributes:
        end: The sequence number of the first node after it.
        used: The ids of the tensors that its torch calls took.
        used_inside: The same for the `forward` of each custom Function, by its node's number.
        cuts: Those made during it, or between it and the next pass.
    """

    with_grad: bool
    end: int = sys.maxsize
    calls: list[ModuleCall] = field(default_factory=list)
    used: set[int] = field(default_factory=set)
    used_inside: dict[int, set[int]] = field(default_factory=dict)
    cuts: dict[tuple[str, str], Cut] = field(default_factory=dict)

    @property
    def module(self) -> nn.Module:
        return self.calls[0].module


@dataclass(eq=False, slots=True)
class Site:
    """Where a torch call ran or a node was made.

    Attributes:
        caller: The module or helper function that was running.
        custom: Inside the `forward` of a custom Function, the sequence number of its node.
    """

    call: ModuleCall | None = None
    source: str | None = None
    caller: Caller = None
    custom: int | None = None


@dataclass(eq=False, slots=True)
class TensorValue:
    """The content of a tensor between two writes to it.

    Attributes:
        call: The call that made it, if that was seen. `position` says which result it is.
        result: Which result of the outermost call it is, or of `returned_by`.
        is_constant: It is not known to depend on a parameter, an input or a random draw.
        parameter: The id of the `nn.Parameter` that it is.
        node: The sequence number of its `grad_fn`, if it has one but no `call`.
        passed_as: The outermost module that first took it, and its path among the arguments.
        kept_as: The module and attribute that held it at its first use, or None and a global.
        sketch: Its number in the flow's `Sketcher`.
        returned_by: The call of the custom Function that returned it.
        content: What a constant held when it was first combined with other data.
        is_scratch: No call made it, and it was overwritten before it was read.
        is_foreign: No call made it, and its memory is NumPy's.
        is_literal: No call made it. Code that holds no data made it from a list or an array.
    """

    meta: TensorMeta
    has_gradient: bool
    call: TorchCall | None = None
    position: int = 0
    result: int = 0
    is_constant: bool = False
    parameter: int | None = None
    node: int | None = None
    passed_as: tuple[nn.Module | None, str] | None = None
    kept_as: tuple[nn.Module | None, str] | None = None
    sketch: int | None = None
    returned_by: TorchCall | None = None
    content: Content | None = None
    is_scratch: bool = False
    is_foreign: bool = False
    is_literal: bool = False


@dataclass(eq=False, slots=True)
class TorchCall:
    """One call of a torch function or of a custom Function.

    Attributes:
        inputs: The values that get an edge, each with whether it then needed a gradient.
        step: How many backward calls came before it.
        mode: `no_grad` or `inference_mode`, if gradients were off.
        outer: The outermost call, such as `F.normalize(x)`, if this one ran inside another.
        given: The frozen arguments of an outermost call. They refer to `operands` by index.
        numbers: The sequence numbers of the autograd nodes that it made.
        serial: How many calls were recorded before it. None if it only stands for a write.
        meta: That of the first tensor that it made. `results` describes all that it returned.
        is_constant: All its inputs are constant, and it draws no random numbers.
        returned: For a custom Function, those of its results that calls inside it made.
    """

    function: TorchFunction
    op: str
    scalars: Scalars
    inputs: list[tuple[TensorValue, bool]]
    site: Site
    step: int
    mode: str | None = None
    outer: TorchCall | None = None
    given: Given = ((), ())
    operands: Sequence[TensorValue] = ()
    numbers: range = range(0)
    serial: int | None = None
    meta: TensorMeta = TensorMeta()  # noqa: RUF009
    results: tuple[TensorMeta, ...] = ()
    interval: Stopwatch | None = None
    is_differentiable: bool = False
    is_constant: bool = False
    is_random: bool = False
    returned: tuple[TensorValue, ...] = ()

    @property
    def name(self) -> str:
        return self.function.spelling.strip("_")

    def settings(self) -> dict[str, str]:
        return settings(self.function, self.op, self.scalars)

    @classmethod
    def unseen(
        cls, op: str, inputs: list[tuple[TensorValue, bool]], site: Site, step: int
    ) -> TorchCall:
        """Record work that no torch call showed, and of which only the inputs are known."""
        call = cls(UNSEEN, op, ([], {}), inputs, site, step, operands=[x for x, _ in inputs])
        call.is_constant = all(value.is_constant for value in call.operands)
        return call
