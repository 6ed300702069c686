"""What a trace keeps of a forward pass. None of it holds a tensor or an autograd node."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from dotgrad.producer.capture.arguments import Given
from dotgrad.producer.capture.calls import Signature
from dotgrad.producer.capture.constants import Content
from dotgrad.producer.capture.cuts import Cut
from dotgrad.producer.capture.timing import Interval
from dotgrad.producer.tensors import TensorMeta


@dataclass(eq=False, slots=True)
class ModuleCall:
    """One call of a module. With `has_data`, its code may hold numbers from the data."""

    module: nn.Module
    parent: ModuleCall | None
    has_data: bool = False


@dataclass(eq=False)
class ForwardPass:
    """An outermost module call, with all that happened inside it.

    Attributes:
        end: The number of the first node after it.
        used: The ids of the arguments of its torch calls.
        used_inside: The same for the forward of each custom Function, by its node's number.
        cuts: Those made during it, or after it and before the next.
    """

    with_grad: bool
    end: int = sys.maxsize
    calls: list[ModuleCall] = field(default_factory=list)
    used: set[int] = field(default_factory=set)
    used_inside: dict[int, set[int]] = field(default_factory=dict)
    cuts: dict[tuple[str, str], Cut] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class CodeRun:
    """One run of a `module`'s forward, or else of the helper function of that `name`."""

    parent: CodeRun | None
    module: nn.Module | None
    name: str = ""
    arguments: list[tuple[str, Value]] = field(default_factory=list)
    results: list[tuple[str, Value]] = field(default_factory=list)


class Site(NamedTuple):
    """Where a call ran. `function` is the node of the custom Function whose forward made it."""

    module: ModuleCall | None
    source: str | None
    function: int | None = None
    interval: Interval | None = None
    run: CodeRun | None = None


@dataclass(eq=False, slots=True)
class Value:
    """What a tensor held for a time.

    Attributes:
        call: The call that made it, if that was seen, and `position` which of its results it is.
        parameter: The id of the `nn.Parameter` that it is.
        node: The number of its `grad_fn`, if it has one and no call.
        passed_as: The outermost module that first took it, and the path among the arguments.
        kept_as: The module that kept it when it was first used and the attribute, or a global.
        sketch: Its number in the flow's `Sketcher`.
        result: Which result of the outermost call it is.
        function: The call of a custom Function that returned it. `result` is then of that call.
        is_constant: It is not yet known to depend on a parameter, an input or a random draw.
        content: What a constant held when other data first met it.
        is_scratch: No call made it, and its first use was to be overwritten.
        is_foreign: No call made it, and its memory is NumPy's.
        is_literal: No call made it, but code did that holds no data, from a list or an array.
    """

    meta: TensorMeta
    has_gradient: bool
    call: Call | None = None
    position: int = 0
    parameter: int | None = None
    node: int | None = None
    passed_as: tuple[nn.Module | None, str] | None = None
    kept_as: tuple[nn.Module | None, str] | None = None
    sketch: int | None = None
    result: int = 0
    function: OuterCall | None = None
    is_constant: bool = False
    content: Content | None = None
    is_scratch: bool = False
    is_foreign: bool = False
    is_literal: bool = False


@dataclass(eq=False, slots=True)
class Call:
    """One torch call.

    Attributes:
        inputs: Each value that it read, and whether the tensor then needed a gradient.
        numbers: Those of the autograd nodes that it made.
        mode: `no_grad` or `inference_mode`, if gradients were off.
        serial: How many calls were recorded before it; None for one that only stands for a write.
        step: How many backward calls came before it.
        meta: That of its first result.
        outer: The outermost call, which this one is or is a part of.
    """

    signature: Signature
    inputs: list[tuple[Value, bool]]
    site: Site
    numbers: range
    mode: str | None
    serial: int | None
    step: int
    meta: TensorMeta
    outer: OuterCall
    is_differentiable: bool = False


@dataclass(eq=False, slots=True)
class OuterCall:
    """An outermost torch call, such as `F.normalize(x)`, or that of a custom Function.

    Attributes:
        func: The torch function, or the class of a custom Function, or a finished `Form`.
        given: The frozen arguments and keywords. They refer to `operands` by index.
        mode: `no_grad` or `inference_mode`, if gradients were off.
        returned: What the calls inside a custom Function made of its results.
    """

    func: Any
    given: Given
    operands: list[Value]
    site: Site
    mode: str | None = None
    results: tuple[TensorMeta, ...] = ()
    is_random: bool = False
    returned: tuple[Value, ...] = ()
