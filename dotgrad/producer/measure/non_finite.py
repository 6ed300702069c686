"""Finds the op at which NaN or infinity starts, in either pass.

    Linear     Log            Mean
    finite     not saved      not finite, since the loss is          so Log made it

The forward pass is judged by the norms of what it saved. They are taken before the backward pass,
which frees those tensors and may overwrite them. The backward pass is judged by the norms of the
gradients that enter and leave an op. No tensor is held, so the answer can be worked out much later.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from operator import itemgetter
from typing import Literal

import torch
from torch.autograd.function import BackwardCFunction

from dotgrad.model import ops
from dotgrad.model.graph import Graph
from dotgrad.model.paths import reached
from dotgrad.producer import internals
from dotgrad.producer.capture import nodes
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.capture.walk import AutogradGraph, is_accumulator
from dotgrad.producer.measure.hooks import Hooks
from dotgrad.producer.measure.readings import Readings, are_finite, readable_values
from dotgrad.producer.tensors import is_parameter

Gradients = Sequence[torch.Tensor | None]
# An op's position in the walk, what the tensor is to it, and a name for the tensor.
Place = tuple[int, Literal["result", "data", "weights"], str]

_SAFE = re.compile(
    "Add|Sub|Rsub|Neg|Mul|Sum|Mean|Dropout|Linear|MatMul|Baddbmm|Conv|Embedding|.*Pool|Where"
    "|MaskedFill|Clamp.*|.*ReLU|GELU|SiLU|Sigmoid|Tanh|Hard.*"
)
# Their derivatives are infinite somewhere; for those in the group, where what they saved is 0.
_SINGULAR = re.compile(
    r"(Sqrt|Rsqrt|Pow|Log|Log2|Log10|Reciprocal|Div)|Log1P|Logit|Std|Xlogy|A(cos|sin|tan)h?|Atan2"
)
# These save their input but not their result, which can be computed again.
_REPEATED = re.compile("Log(2|10|1P|it)?|A(cos|sin|cosh|tanh)|Sinh|Cosh")
_READ_ALL_DATA = ("linear", "loss")  # Other ops take masks, which may be infinite.
_NO_DATA = ("result", "logsumexp", "total_weight", "running_")
_OPS_FOR_A_HOOK = 32  # On an accelerator, where each hook costs a kernel.
_MOST_MARKS = 100
_SOURCE = itemgetter(0)


class NanFinder:
    """Make it before the backward pass. Then `attach` it, or call `after_op` for every op.

    Args:
        is_thorough: Look at every op, and not only at the ops that can make NaN.

    Attributes:
        ops: The name of each op of the walk.
        wiring: The inputs of each op, as positions or as the ids of leaves. See `keep_wiring`.
    """

    def __init__(self, walk: AutogradGraph, readings: Readings, *, is_thorough: bool) -> None:
        self.ops = [type(live).__name__ for live in walk.ops]
        self.wiring: list[list[int]] = []
        self._readings, self._is_thorough = readings, is_thorough
        self._is_on_cpu = all(output.is_cpu for output in walk.outputs)
        self._backward: dict[int, dict[tuple[bool, int], float]] = {}  # In the order of the pass.
        self._least: dict[int, dict[int, float]] = {}  # See `_note_least`.
        self._cleared: set[int] = set()  # The quotients whose divisor holds no 0.
        positions = dict(zip(walk.ops, range(len(self.ops)), strict=True))
        outputs: dict[Place, torch.Tensor] = {
            (positions[one.grad_fn], "result", "loss"): one for one in walk.outputs if one.grad_fn
        }
        # On the CPU this tells at once whether the rest of the graph is worth a look.
        has_failed = self._is_on_cpu and not are_finite(readings.sizes(outputs).values())
        self._forward = readings.sizes(dict(self._saved(walk, positions, has_failed)) | outputs)
        # The leaves are large, and matter only once something else is not finite.
        is_worth_it = self._forward_starts() if self._is_on_cpu else is_thorough
        self._leaves = readings.sizes(walk.leaves if is_worth_it else {})

    def attach(self, walk: AutogradGraph, hooks: Hooks) -> None:
        """Hook the ops whose derivative can be infinite, and custom Functions."""
        kinds = set(filter(_needs_hook, {*map(type, walk.ops)}))
        live_ops = enumerate(walk.ops if kinds else ())
        wanted = [(at, live) for at, live in live_ops if type(live) in kinds]
        wanted = [(at, live) for at, live in wanted if not _is_polynomial(live)]
        if not self._is_on_cpu:  # Keep singular ops first, and those nearest to the loss.
            wanted.sort(key=lambda pair: is_singular(self.ops[pair[0]]))
            wanted = wanted[-max(len(self.ops) // _OPS_FOR_A_HOOK, 2) :]
        for position, live in wanted:
            hooks.add(live.register_hook, self.after_op, position)

    def keep_wiring(self, walk: AutogradGraph) -> None:
        """Store `wiring` for `note`. This can be skipped if the pass is known to be finite."""
        positions = dict(zip(walk.ops, range(len(self.ops)), strict=True))
        self.wiring = [
            [
                id(source.variable) if is_accumulator(source) else positions[source]
                for source, _ in sources
                if source is not None
            ]
            for sources in walk.ops.values()
        ]

    def after_op(self, position: int, outgoing: Gradients, incoming: Gradients) -> None:
        """Measure the gradients around one op. This may run on one of autograd's threads."""
        gradients = {(True, slot): one for slot, one in enumerate(outgoing)}
        is_on_cpu = all(one is None or one.is_cpu for one in outgoing)
        if is_on_cpu and are_finite(self._readings.sizes(gradients).values()):
            return
        gradients |= {(False, slot): one for slot, one in enumerate(incoming)}
        self._backward[position] = self._readings.sizes(gradients)

    # Fetch the readings before you use what follows.

    @property
    def is_loss_finite(self) -> bool:
        return are_finite(norm for (_, _, name), norm in self._forward.items() if name == "loss")

    @property
    def has_seen_any(self) -> bool:
        """Whether any NaN or infinity was seen. Infinities in masks do not count."""
        backward = (norm for norms in self._backward.values() for norm in norms.values())
        return self._forward_starts() != [] or not are_finite(backward)

    @property
    def is_overflow(self) -> bool:
        """Whether a smaller factor of a loss scaler may cure all that was seen."""
        infinite = [place for place, size in self._forward.items() if size == math.inf]
        # The scaled loss may overflow, but not as the result of an infinity before it.
        in_loss = {name == "loss" for _, kind, name in infinite if kind != "data"}
        if in_loss == {True, False} or any(map(math.isnan, self._forward.values())):
            return False
        singular = (at for at in self._makers() if is_singular(self.ops[at]))
        return all(self._least.get(at, {}).get(at) for at in singular)

    def note(self, graph: Graph, index: Mapping[int, int]) -> None:
        """Write the graph's facts. `index` has the node of each op's position and leaf's id."""
        facts = graph.facts
        facts.non_finite_from = tuple(index[at] for at in self._makers()[:_MOST_MARKS]) or None
        if not (starts := self._forward_starts()):
            return
        known: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        for (at, kind, _), norm in self._forward.items():
            known[kind][at] += 0 if norm < math.inf else norm
        leaves = {key: size for key, size in self._leaves.items() if not math.isfinite(size)}
        for at, worst in (leaves | known["weights"]).items():
            is_weight = at in known["weights"] or graph.nodes[index[at]].is_parameter
            if math.isnan(worst) or (worst and is_weight):
                facts.non_finite_forward = (index[at],)
                facts.non_finite_cause = "weights" if is_weight else "data"
                return
        at, facts.non_finite_cause = self._origin(min(starts), known["result"], known["data"])
        facts.non_finite_forward = (index[at],)

    def _origin(
        self, start: int, results: dict[int, float], data: dict[int, float]
    ) -> tuple[int, str | None]:
        """The op to blame, with the fact `non_finite_cause`. The dicts hold 0, NaN or infinity."""
        suspects = self._back_to_finite(start, results)
        first = next((at for at in suspects if data.get(at) or results.get(at)), start)
        reads_all = ops.category(self.ops[first]) in _READ_ALL_DATA
        if data.get(first) and (math.isnan(data[first]) or reads_all):
            return first, "data"
        unknown = self._back_to_finite(first, results)
        if unsafe := [
            at for at in unknown if may_make_nan(self.ops[at]) and at not in self._cleared
        ]:
            likeliest = max(unsafe, key=lambda at: (at == first, is_singular(self.ops[at]), at))
            return likeliest, "op" if len(unsafe) == 1 else None
        for at in reversed(unknown) if math.isnan(results.get(first, 0)) else ():
            label = ops.label(self.ops[at])  # These save nothing, so their data is not seen.
            if label == "Cat" or (label == "Sub" and len(self.wiring[at]) == 1):
                return at, "unseen data"
        computing = [at for at in unknown if not ops.is_move(self.ops[at])] or [first]
        return computing[-1], "op" if len(computing) == 1 else None

    def _back_to_finite(self, start: int, results: dict[int, float]) -> list[int]:
        """`start` and the ops before it that are not known to be finite, in forward order."""

        def unknown_sources(op: int) -> Iterator[int]:
            return (at for at in self.wiring[op] if at < len(self.ops) and results.get(at) != 0)

        return sorted(reached([start], unknown_sources))

    def _forward_starts(self) -> list[int]:
        """Return the ops with NaN in the forward pass, or else those with an infinite loss."""
        norms = self._forward.items()
        return [at for (at, _, _), norm in norms if math.isnan(norm)] or [
            at for (at, _, name), norm in norms if name == "loss" and norm == math.inf
        ]

    def _makers(self) -> list[int]:
        """The ops that got finite gradients, and passed on NaN or infinity."""
        return [
            position
            for position, norms in self._backward.items()
            if not are_finite(norms.values())
            and are_finite(norm for (is_outgoing, _), norm in norms.items() if not is_outgoing)
        ]

    def _saved(
        self, walk: AutogradGraph, positions: Mapping[LiveNode, int], has_failed: bool
    ) -> Iterator[tuple[Place, torch.Tensor]]:
        # A finite loss leaves only NaN that is masked on the way, which few kinds of op make.
        is_read = _may_make_masked_nan if self._is_on_cpu else may_make_nan
        reads_all = has_failed or self._is_thorough
        activations: set[LiveNode] = set()
        for position, (live, sources) in enumerate(walk.ops.items()):
            op = self.ops[position]
            # A first layer takes the batch, and else only weights.
            is_first = activations.isdisjoint(map(_SOURCE, sources))
            if is_first and ops.is_move(op):
                continue
            activations.add(live)
            # What a custom Function saves may be scratch memory that was never written.
            if not (is_first or reads_all or is_read(op)) or nodes.function_class(live):
                continue
            for name, tensor in nodes.named_saved_tensors(live):
                if place := self._place_of(tensor, name, position, positions):
                    yield place, tensor
                if has_failed and _is_safe_divisor(live, name, tensor):
                    self._cleared.add(position)
                elif has_failed and (result := _result_again(live, name, tensor)) is not None:
                    yield (position, "result", "again"), result
                if self._is_thorough:
                    self._note_least(position, name, tensor)

    def _place_of(
        self, tensor: torch.Tensor, name: str, position: int, positions: Mapping[LiveNode, int]
    ) -> Place | None:
        if not tensor.is_floating_point() or (tensor.is_cpu and not self._is_on_cpu):
            return None
        if not (self._is_on_cpu or self._is_thorough or internals.is_dense(tensor)):
            return None  # It would cost a kernel for each of the other tensors too.
        if name in ("result", "result0", "output"):
            return position, "result", ""
        if tensor.requires_grad:
            with suppress(RuntimeError, KeyError):  # Some views refuse after a write to their base.
                return positions[tensor.grad_fn], "result", ""
        elif not name.startswith(_NO_DATA):
            return position, "weights" if is_parameter(internals.base_of(tensor)) else "data", name
        return None

    def _note_least(self, position: int, name: str, tensor: torch.Tensor) -> None:
        """Read the op's smallest input. If that is not 0, its infinity is a float16 overflow."""
        match = _SINGULAR.fullmatch(ops.stem(self.ops[position]))
        if match and match[1] and (name == "other") == (match[1] == "Div"):
            values = readable_values(tensor) if tensor.dtype == torch.float16 else None
            if values is not None:
                least = torch.linalg.vector_norm(values, -math.inf)
                self._least[position] = self._readings.numbers({position: least})


@lru_cache(maxsize=1024)
def may_make_nan(op: str) -> bool:
    """Whether the op can make NaN or infinity from finite values, other than by an overflow."""
    return ops.category(op) != "shape" and not _SAFE.fullmatch(ops.label(op))


@lru_cache(maxsize=1024)
def _may_make_masked_nan(op: str) -> bool:
    return is_singular(op) or ops.label(op) == "Softmax"


@lru_cache(maxsize=1024)
def is_singular(op: str) -> bool:
    return _SINGULAR.fullmatch(ops.stem(op)) is not None


def _needs_hook(kind: type) -> bool:
    return issubclass(kind, BackwardCFunction) or is_singular(kind.__name__)


def _is_polynomial(live: LiveNode) -> bool:
    is_power = type(live).__name__ == "PowBackward0"
    return is_power and internals.saved_value(live, "exponent") in (1, 2, 3, 4)


def _is_safe_divisor(live: LiveNode, saved: str, tensor: torch.Tensor) -> bool:
    is_divisor = ops.label(type(live).__name__) == "Div" and saved == "other"
    values = readable_values(tensor.detach() * 1.0) if is_divisor else None  # It may be an integer.
    return values is not None and bool((values.isfinite() & (values != 0)).all())


def _result_again(live: LiveNode, saved: str, tensor: torch.Tensor) -> torch.Tensor | None:
    """The result of an op that does not save it; for a quotient, only if the divisor has a 0."""
    label, values = ops.label(type(live).__name__), readable_values(tensor)
    if values is None:
        return None
    if label == "Div" and saved == "other" and not values.all():
        return values.reciprocal()
    if type(live).__name__ == "PowBackward0":
        return values.pow(internals.saved_value(live, "exponent"))
    is_repeated = saved == "self" and _REPEATED.fullmatch(label)
    return getattr(torch, label.lower())(values) if is_repeated else None
