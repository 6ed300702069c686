"""Where a forward pass cuts tensors off from the graph.

    h = self.encoder(x)
    y = self.head(h.detach())      the encoder's parameters lie behind a cut on this line

A cut leaves nothing in the graph, so each is noted as it happens, with the leaves behind it.
No node is kept alive, and a line that cuts again and again visits each node once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch

from dotgrad.model import ops
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.capture.walk import hold_inputs, is_accumulator
from dotgrad.producer.frames import SourceLines, switching_call
from dotgrad.producer.tensors import first_tensor

_TO_TENSOR = {
    "detach": ".detach()",
    "detach_": ".detach_()",
    "data": ".data",
    "tensor": "torch.tensor(...)",
    "new_tensor": ".new_tensor(...)",
}
_TO_PYTHON = {
    "item": ".item()",
    "tolist": ".tolist()",
    "numpy": ".numpy()",
    "__float__": "float(...)",
    "__int__": "int(...)",
}
_TO_INTEGERS = "argmax argmin argsort gt ge lt le eq ne int long bool byte to type"
_NOT_FLOATING = "{}(), whose result is not floating-point,"
_NO_DERIVATIVE = {
    spelling: _NOT_FLOATING.format(name)
    for name in _TO_INTEGERS.split()
    for spelling in (name, f"__{name}__")
}
_SPELLINGS = _NO_DERIVATIVE | _TO_PYTHON | _TO_TENSOR
_COMPUTED = "dotgrad.computed"


@dataclass(eq=False)
class Cut:
    """One way of cutting, on one line, and the ids of the leaves that lie behind it.

    Attributes:
        reaches_output: Its result is known to lead to an output.
    """

    how: str
    line: str
    leaves: set[int] = field(default_factory=set)
    reaches_output: bool = False

    @classmethod
    def by_integers(cls, spelling: str, line: str, *, has_values: bool) -> Cut:
        """A call whose integers lead to an output. `has_values` if it also gives others."""
        how = "{}(), of which only the indices are used," if has_values else _NOT_FLOATING
        return cls(how.format(spelling.strip("_")), line, reaches_output=True)

    def __str__(self) -> str:
        return f"{self.how} at {self.line}"

    @property
    def likelihood(self) -> int:
        """How likely this is the fault. `.item()` mostly feeds a log, and a comparison a mask."""
        if self.reaches_output:
            return 2
        if self.how in _NO_DERIVATIVE.values():
            return 0
        return 1 if self.how in _TO_PYTHON.values() else 2

    def extend(self, leaves: Iterable[int], nodes: Iterable[LiveNode]) -> None:
        self.leaves.update(leaves)
        stack = list(nodes)
        while stack:
            node = stack.pop()
            if node is None:
                continue
            if is_accumulator(node):
                self.leaves.add(id(node.variable))
            elif self not in node.metadata:
                node.metadata[self] = True
                inputs = node.next_functions
                hold_inputs(node, inputs)
                stack += [source for source, _ in inputs]


class PossibleCut(NamedTuple):
    """A call that may cut, with the leaves and `grad_fn`s of its arguments before it ran."""

    spelling: str | None
    leaves: list[int]
    nodes: list[LiveNode]


class CutDetector:
    """Sees every torch call, and notes those that cut a tensor off from the graph."""

    def __init__(self, lines: SourceLines, functions: Sized) -> None:
        """`functions` are the custom Functions that are running, at any time."""
        self._lines, self._functions = lines, functions
        self._enabled = torch.is_grad_enabled()
        self._switch: tuple[str, str | None] | None = None  # What turned gradients off, and where.

    def follow_mode(self, frame: FrameType) -> None:
        if self._enabled == torch.is_grad_enabled():
            return
        self._enabled = not self._enabled
        self._switch = None
        # The forward of a custom Function runs without gradients, but cuts nothing.
        if not self._enabled and not self._functions:
            how = "inference_mode" if torch.is_inference_mode_enabled() else "no_grad"
            call = switching_call(frame)
            spelling = f"{call}(), which runs under torch.{how}()," if call else f"torch.{how}()"
            self._switch = spelling, self._lines.nearest(frame)

    def before(
        self,
        func: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        frame: FrameType,
        *,
        in_module: bool,
    ) -> PossibleCut | None:
        self.follow_mode(frame)
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        spelling = _SPELLINGS.get(name) if self._enabled else None
        if spelling is None and self._switch is None:
            return None
        tensors = [
            part
            for one in (*args, *kwargs.values())
            for part in (one if isinstance(one, list | tuple) else (one,))
            if isinstance(part, torch.Tensor) and part.requires_grad
        ]
        # Outside a module, a call on a parameter itself is an initialiser's or an optimizer's.
        leaves = [id(one) for one in tensors if one.is_leaf and in_module]
        nodes = [one.grad_fn for one in tensors if not one.is_leaf]
        return PossibleCut(spelling, leaves, nodes) if leaves or nodes else None

    def after(
        self, call: PossibleCut, result: Any, frame: FrameType, cuts: dict[tuple[str, str], Cut]
    ) -> None:
        """Add the call to `cuts` if it was one."""
        tensor = first_tensor(result)
        if call.spelling in _TO_PYTHON.values() or (
            call.spelling and tensor is not None and not tensor.requires_grad
        ):
            how, line = str(call.spelling), self._lines.nearest(frame)
        elif self._switch and tensor is not None:
            how, line = self._switch
        else:
            return
        if line is not None:
            cuts.setdefault((how, line), Cut(how, line)).extend(call.leaves, call.nodes)


def only_reads_parameters(nodes: list[LiveNode], in_module: Callable[[LiveNode], bool]) -> bool:
    """Whether `nodes` depend on no module or layer, as a weight's norm for a log does."""
    stack, seen, computed = nodes.copy(), set(), False
    while stack and not computed:
        node = stack.pop()
        if node is None or node in seen or is_accumulator(node):
            continue
        seen.add(node)
        if _COMPUTED in node.metadata:
            computed = node.metadata[_COMPUTED]
        elif in_module(node) or ops.category(type(node).__name__) in (
            "linear",
            "attention",
            "loss",
        ):
            computed = True
        else:
            inputs = node.next_functions
            hold_inputs(node, inputs)
            stack += [source for source, _ in inputs]
    if len(nodes) == 1:  # A running total is then walked once, however often it is logged.
        nodes[0].metadata[_COMPUTED] = computed
    return not computed


def likeliest(cuts: Sequence[Cut]) -> list[Cut]:
    """The cuts most likely at fault. Not all of them need lead to the output."""
    most = max((cut.likelihood for cut in cuts), default=0)
    return [cut for cut in cuts if cut.likelihood == most]


def describe_cuts(cuts: Sequence[Cut]) -> str:
    """Such as `.detach() at net.py:12 or .data at net.py:14`."""
    places = list(dict.fromkeys(map(str, cuts)))
    return " or ".join(places[:3] + ["a later cut"] * (len(places) > 3))
