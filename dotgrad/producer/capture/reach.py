"""The recorded calls that some outputs depend on."""

from __future__ import annotations

from dotgrad.producer.capture.cuts import Cut
from dotgrad.producer.capture.flow import Flow
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.capture.records import Call, ForwardPass, ModuleCall, Value
from dotgrad.producer.capture.walk import AutogradGraph
from dotgrad.producer.internals import sequence_number, without_torch_function


class Reach:
    """In a script, what was computed before the step's own work counts as an input.

    Attributes:
        nodes: For each call that is part of autograd's graph, its nodes there, oldest first.
        others: The calls that are not, each after those that feed it.
        outputs: The value of each of the walk's outputs.
        leaves: The id of each leaf that is no `nn.Parameter`, by its value.
        by_number: The nodes of autograd's graph.
    """

    def __init__(self, flow: Flow, walk: AutogradGraph) -> None:
        self.flow = flow
        with without_torch_function():
            self.outputs = list(map(flow.values.of, walk.outputs))
            leaves = {flow.values.of(leaf): key for key, leaf in walk.leaves.items()}
        self.leaves = {value: key for value, key in leaves.items() if value.parameter is None}
        known = self.by_number = {sequence_number(live): live for live in walk.ops}
        self.nodes: dict[Call, list[LiveNode]] = {}
        for call in flow.roots:
            numbers = call.numbers if call.site.function is None else [call.site.function]
            if nodes := [known[number] for number in numbers if number in known]:
                self.nodes[call] = nodes
        self._first_step = min((call.step for call in self.nodes), default=flow.step)
        taken = [value for call in self.nodes for value, _ in call.inputs]
        self.others = self._behind([*self.outputs, *self.leaves, *taken])

    def maker(self, value: Value) -> Call | None:
        """None for a value that this step did not compute, or only detached from an earlier one."""
        call = value.call
        if call is None or call.step < self._first_step:
            return None
        earlier = call.inputs[0][0].call if call.signature.op == "aten::detach" else None
        return None if earlier and earlier.step < self._first_step else call

    def _behind(self, values: list[Value]) -> list[Call]:
        order: list[Call] = []
        seen = set(self.nodes)
        stack: list[Value | Call] = [*values]
        while stack:
            item = stack.pop()
            if isinstance(item, Call):
                order.append(item)
            elif (call := self.maker(item)) and call not in seen:
                seen.add(call)
                stack.append(call)
                stack += [value for value, _ in call.inputs]
        return order

    def reached(self, passes: list[ForwardPass]) -> list[ForwardPass]:
        outermost = self._outermost_calls()
        return [one for one in passes if one.calls[0] in outermost]

    def _outermost_calls(self) -> set[ModuleCall]:
        found = {call.site.module for call in (*self.nodes, *self.others)}
        outermost = set()
        for module in filter(None, found):
            while module.parent is not None:
                module = module.parent
            outermost.add(module)
        return outermost

    def idle_count(self) -> int:
        """The calls that reach no output, from the first model's start on."""
        serials = [call.serial for call in (*self.nodes, *self.others) if call.serial is not None]
        start = 0
        if self.flow.is_script:
            starts = self.flow.starts
            entered = [starts[call] for call in self._outermost_calls() if call in starts]
            start = min([*serials, *entered, self.flow.count])
        return self.flow.count - start - len(serials)

    def discrete_cuts(self) -> list[Cut]:
        """Where only integers, such as the indices of a `topk`, lead on from some parameters."""
        taken = [value for call in (*self.nodes, *self.others) for value, _ in call.inputs]
        cuts, seen = [], set(self.nodes)
        for value in dict.fromkeys(one for one in (*self.outputs, *taken) if not one.has_gradient):
            call = self.maker(value)
            if call and call.site.source and call.mode is None and value.meta.is_discrete:
                cut = Cut.by_integers(
                    call.signature.spelling, call.site.source, has_values=call.is_differentiable
                )
                stack = [call]
                while stack:
                    for source, has_gradient in stack.pop().inputs:
                        if has_gradient and source.parameter:
                            cut.leaves.add(source.parameter)
                        elif has_gradient and source.call and source.call not in seen:
                            seen.add(source.call)
                            stack.append(source.call)
                cuts += [cut] * bool(cut.leaves)
        return cuts
