"""Where a forward pass first held NaN or infinity, as told by what it saved for its backward.

    Linear     Log            Mean
    finite     not finite     not finite, since the loss is          so Log made it

The backward pass frees those tensors, and only afterwards is it known whether they matter. So
small ones are held, and large ones are summed on their device. Nothing is read unless asked for.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import torch

from dotgrad.model import ops
from dotgrad.producer.capture import nodes
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.capture.walk import AutogradGraph
from dotgrad.producer.measure.statistics import floats, total

_SMALL = 2**16  # Elements of a tensor that is held.
_MOST_HELD = 2**23
# These make nothing infinite from finite values, short of an overflow.
_TAME = re.compile(
    "Add|Sub|Rsub|Neg|Mul|Sum|Mean|Dropout|Linear|MatMul|Baddbmm|Conv|Embedding|.*Pool|Where"
    "|MaskedFill|.*ReLU|GELU|SiLU|Sigmoid|Tanh|Hard.*"
)
# These save their input but not their result, which is then computed again.
_REPEATED = re.compile("Log(2|10|1P|it)?|A(cos|sin|cosh|tanh)|Sinh|Cosh")
_READ_ALL_DATA = ("linear", "loss")  # Other ops take masks, which may be infinite.

Compute = Callable[[torch.Tensor], torch.Tensor]


@lru_cache(maxsize=1024)
def is_tame(op: str) -> bool:
    return ops.category(op) == "shape" or _TAME.fullmatch(ops.label(op)) is not None


class _Evidence(NamedTuple):
    """`compute(tensor)` is not finite if the result of `op` is not, or else data that it took."""

    op: LiveNode
    is_data: bool
    tensor: torch.Tensor
    compute: Compute | None = None

    def worst(self) -> float:
        """NaN, infinity or 0."""
        values = floats(self.tensor)
        if values is None:
            return 0
        values = self.compute(values) if self.compute else values
        return math.nan if values.isnan().any() else math.inf if values.isinf().any() else 0


class ForwardValues:
    """Make this before the backward pass.

    Attributes:
        savers: The ops that had saved tensors then.
    """

    def __init__(self, walk: AutogradGraph) -> None:
        self._walk = walk
        self._outputs = [_Evidence(one.grad_fn, False, one.detach()) for one in walk.outputs]
        self._held: list[tuple[LiveNode, str, torch.Tensor]] = []
        self._sums: list[_Evidence] = []
        self.savers: set[LiveNode] = set()
        room = _MOST_HELD
        for live in walk.ops:
            for name, tensor in nodes.named_saved_tensors(live):
                self.savers.add(live)
                if (size := tensor.numel()) <= _SMALL and size <= room:
                    room -= size
                    self._held.append((live, name, tensor))
                elif not tensor.requires_grad or not is_tame(type(live).__name__):
                    self._keep_large(live, name, tensor)

    @cached_property
    def _evidence(self) -> list[_Evidence]:
        held = (one for saved in self._held for one in _evidence_in(*saved))
        return [*self._outputs, *self._sums, *held]

    def is_loss_finite(self) -> bool:
        readable = (floats(one.tensor) for one in self._outputs)
        return all(math.isfinite(total(one)) for one in readable if one is not None)

    def is_finite_unscaled(self) -> bool:
        """Whether all is well, but that a loss scaler may have made the loss infinite."""
        if any(math.isnan(one.worst()) for one in self._evidence):
            return False
        inner = self._evidence[len(self._outputs) :]
        return self.is_loss_finite() or not any(one.worst() for one in inner)

    def note(self, draft: GraphDraft) -> None:
        """Write into the draft's facts where the trouble starts, if the forward pass has any."""
        facts = draft.builder.graph.facts
        results: dict[LiveNode, float] = {}
        data: dict[LiveNode, float] = {}
        for one in self._evidence:
            found = data if one.is_data else results
            worst = one.worst()
            # A sound divisor does not vouch for the quotient.
            if one.op in draft.ops and (worst or one.compute is not torch.reciprocal):
                found[one.op] = found.get(one.op, 0) + worst
        # Masks hold infinities on purpose, so those count only if they reach the loss.
        starts = [op for found in (results, data) for op in found if math.isnan(found[op])]
        starts = starts or [one.op for one in self._outputs if one.op and one.worst()]
        if not starts:
            return
        for index, tensor in draft.tensors.items():
            node = draft.builder.graph.nodes[index]
            worst = 0 if node.kind == "output" else _Evidence(None, True, tensor).worst()
            if math.isnan(worst) or (worst and node.is_parameter):
                facts.non_finite_forward = (index,)
                facts.non_finite_cause = "weights" if node.is_parameter else "data"
                return
        op, facts.non_finite_cause = self._origin(min(starts, key=_number), results, data)
        facts.non_finite_forward = (draft.ops[op],)

    def _origin(
        self, start: LiveNode, results: dict[LiveNode, float], data: dict[LiveNode, float]
    ) -> tuple[LiveNode, str | None]:
        suspects = self._back_to_finite(start, results)
        first = next((op for op in suspects if data.get(op) or results.get(op)), start)
        name = type(first).__name__
        if data.get(first) and (math.isnan(data[first]) or ops.category(name) in _READ_ALL_DATA):
            return first, "data"
        unknown = self._back_to_finite(first, results)[:-1]
        if math.isnan(results.get(first, 0)) and is_tame(name):
            # A sum saves nothing, so data that enters through one was not seen.
            for op in (first, *reversed(unknown)):
                takes_data = any(source is None for source, _ in self._walk.ops[op])
                if takes_data and ops.label(type(op).__name__) in ("Sub", "Cat"):
                    return op, "data"
        computing = [op for op in unknown if not ops.is_move(type(op).__name__)]
        if ops.is_move(name) and computing:
            first, name = computing[-1], type(computing.pop()).__name__
        is_sure = not computing or all(is_tame(type(op).__name__) for op in computing) > is_tame(
            name
        )
        return first, "op" if is_sure else None

    def _back_to_finite(self, start: LiveNode, results: dict[LiveNode, float]) -> list[LiveNode]:
        """`start` and the ops before it that are not known to be finite, oldest first."""
        found, stack = {start}, [start]
        while stack:
            for source, _ in self._walk.ops[stack.pop()]:
                if source in self._walk.ops and source not in found and results.get(source) != 0:
                    found.add(source)
                    stack.append(source)
        return sorted(found, key=_number)

    def _keep_large(self, live: LiveNode, name: str, tensor: torch.Tensor) -> None:
        op = type(live).__name__
        for one in _evidence_in(live, name, tensor):
            if one.is_data and ops.category(op) in _READ_ALL_DATA:
                self._sums.append(one)  # The script holds its batch anyway.
            elif not is_tame(op) and (values := floats(tensor)) is not None:
                summed = total(one.compute(values) if one.compute else values)
                is_divisor = one.compute is torch.reciprocal
                self._sums.append(
                    one._replace(tensor=1 / summed) if is_divisor else _Evidence(*one[:2], summed)
                )


def _evidence_in(live: LiveNode, name: str, tensor: torch.Tensor) -> Iterator[_Evidence]:
    if not tensor.is_floating_point() or (tensor.requires_grad and tensor.is_leaf):
        return
    if name in ("result", "result0", "output"):
        yield _Evidence(live, False, tensor)
    elif tensor.requires_grad:
        with suppress(RuntimeError):  # Some views refuse after a write to their base.
            yield _Evidence(tensor.grad_fn, False, tensor)
    elif not name.startswith(("result", "logsumexp", "total_weight", "running_")):
        yield _Evidence(live, True, tensor)
    if compute := _result_from(live, name):
        yield _Evidence(live, False, tensor, compute)


def _result_from(live: LiveNode, saved: str) -> Compute | None:
    """What makes the op's result, or all that is singular in it, of one saved tensor."""
    op = type(live).__name__
    label = ops.label(op)
    if label == "Div" and saved == "other":
        return torch.reciprocal
    if op == "PowBackward0" and not (live._saved_exponent > 0 and live._saved_exponent % 1 == 0):
        return partial(torch.pow, exponent=live._saved_exponent)
    is_repeated = saved == "self" and _REPEATED.fullmatch(label)
    return getattr(torch, label.lower()) if is_repeated else None


def _number(live: LiveNode) -> int:
    return int(live._sequence_nr())
