"""`not-updated`: the forward pass uses a copy of a weight that was cast before its last update."""

from __future__ import annotations

from dotgrad.producer.capture.walk import is_accumulator
from dotgrad.producer.internals import sequence_number
from dotgrad.producer.watch.backward import BackwardCall
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.rules.rule import SURE, Message, Rule
from dotgrad.producer.watch.state import RunState

_STALE = Message(
    "not-updated",
    "warning",
    "The forward pass still uses a copy of {names} that was cast {count} updates ago, so the "
    "updates have no effect on it. torch.autocast caches such copies until its block ends. Put the "
    "autocast block, or your own cast, inside the loop and around the forward pass only.",
)


class StaleWeights(Rule):
    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._casts: dict[
            int, int
        ] = {}  # By a cast's number, its weight's updates when first seen.

    def after_backward(self, call: BackwardCall, error: Exception | None) -> None:
        casts: dict[int, Parameter] = {}
        old = {call.numbers[number] for number in call.carried}
        for live, sources in call.walk.ops.items() if old else ():
            for source, _ in () if live in old else sources:
                if source in old and type(source).__name__ == "ToCopyBackward0":
                    ((leaf, _),) = call.walk.ops[source]
                    if is_accumulator(leaf) and (
                        parameter := self.run.parameters.of(leaf.variable)
                    ):
                        casts[sequence_number(source)] = parameter
        self._casts = {
            number: self._casts.get(number, one.updates) for number, one in casts.items()
        }
        if stale := [
            one for number, one in casts.items() if one.updates - self._casts[number] == SURE - 1
        ]:
            self.run.judge.add(_STALE.at(call.step.number, call.step.line, stale, count=SURE))
