"""Finds the recorded calls that some outputs depend on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import attrgetter
from typing import TypeVar

from dotgrad.producer.capture.cuts import LIKELY, NOT_FLOATING
from dotgrad.producer.capture.flow import DataFlow
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.capture.records import Cut, ForwardPass, ModuleCall, TensorValue, TorchCall
from dotgrad.producer.capture.walk import AutogradGraph
from dotgrad.producer.internals import sequence_number, without_torch_function
from dotgrad.producer.tensors import is_parameter

T = TypeVar("T")

_ONLY_INDICES = "{}(), of which only the indices are used,"


class Reach:
    """The calls behind a graph. In a script, what an earlier step computed counts as an input.

    Attributes:
        nodes: For each call that is part of autograd's graph, its nodes there, oldest first.
        others: The calls that are not, each after those that feed it.
        outputs: The value of each of the graph's outputs.
        leaves: The id of each leaf that is no `nn.Parameter`, by its value.
        by_number: The nodes of autograd's graph.
        maker: Returns the call that made a value in this step, or None.
    """

    def __init__(self, flow: DataFlow, walk: AutogradGraph) -> None:
        self.flow = flow
        with without_torch_function():
            self.outputs = list(map(flow.values.of, walk.outputs))
            plain = (leaf for leaf in walk.leaves.values() if not is_parameter(leaf))
            self.leaves = {flow.values.of(leaf): id(leaf) for leaf in plain}
        known = self.by_number = dict(zip(map(sequence_number, walk.ops), walk.ops, strict=True))
        self.nodes: dict[TorchCall, list[LiveNode]] = {}
        for call in flow.roots:
            numbers = call.numbers if call.site.custom is None else [call.site.custom]
            if nodes := [known[number] for number in numbers if number in known]:
                self.nodes[call] = nodes
        step = min((call.step for call in self.nodes), default=flow.step)
        self.maker: Callable[[TensorValue], TorchCall | None]
        self.maker = partial(_maker_since, step) if step else attrgetter("call")
        taken = [value for call in self.nodes for value, _ in call.inputs]
        first = self._other_makers([*self.outputs, *self.leaves, *taken])
        self.others = post_order(first, lambda one: self._other_makers([x for x, _ in one.inputs]))

    def _other_makers(self, values: list[TensorValue]) -> list[TorchCall]:
        return [call for call in map(self.maker, values[::-1]) if call and call not in self.nodes]

    def reached(self, passes: list[ForwardPass]) -> list[ForwardPass]:
        """Return those of the passes that made one of the calls."""
        outermost = self._outermost_calls()
        return [one for one in passes if one.calls[0] in outermost]

    def _outermost_calls(self) -> set[ModuleCall]:
        calls = {call.site.call for call in (*self.nodes, *self.others)}
        return {call.outermost() for call in calls if call}

    def idle_count(self) -> int:
        """Count the calls that reach no output, from the start of the first model on."""
        serials = [call.serial for call in (*self.nodes, *self.others) if call.serial is not None]
        start, starts = 0, self.flow.starts
        if self.flow.is_script:
            entered = [starts[call] for call in self._outermost_calls() if call in starts]
            start = min([*serials, *entered, self.flow.count])
        return self.flow.count - start - len(serials)

    def discrete_cuts(self) -> Iterator[Cut]:
        """Find where only integers, such as the indices of a `topk`, lead on from parameters."""
        taken = [value for call in (*self.nodes, *self.others) for value, _ in call.inputs]
        seen = set(self.nodes)
        for value in dict.fromkeys(one for one in (*self.outputs, *taken) if not one.has_gradient):
            call = self.maker(value)
            if not (call and call.site.source and call.mode is None and value.meta.is_discrete):
                continue
            how = _ONLY_INDICES if call.is_differentiable else NOT_FLOATING
            cut, stack = Cut(how.format(call.name), call.site.source, LIKELY), [call]
            while stack:
                for source, has_gradient in stack.pop().inputs:
                    if has_gradient and source.parameter:
                        cut.leaves.add(source.parameter)
                    elif has_gradient and source.call and source.call not in seen:
                        seen.add(source.call)
                        stack.append(source.call)
            yield cut


def _maker_since(step: int, value: TensorValue) -> TorchCall | None:
    """Detaching a value of an earlier step does not count as making one."""
    call = value.call
    if call is None or call.step < step:
        return None
    earlier = call.inputs[0][0].call if call.op == "aten::detach" else None
    return None if earlier and earlier.step < step else call


def post_order(roots: Iterable[T], sources: Callable[[T], Iterable[T]]) -> list[T]:
    """Return the roots and all behind them, each after its sources."""
    order, seen = [], set()
    stack: list[tuple[T | None, Iterator[T]]] = [(None, iter(roots))]
    while stack:
        for source in stack[-1][1]:
            if source not in seen:
                seen.add(source)
                stack.append((source, iter(sources(source))))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]  # type: ignore[return-value]
