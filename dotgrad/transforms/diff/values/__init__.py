"""Says whether two runs computed the same numbers, and if not, where they first differ.

With equal structure, every difference counts. A rewrite may compute other values on the way to the
same result, so there the outputs decide, and `locating.py` finds the layer to blame.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence

from dotgrad.base.wording import counted, listed
from dotgrad.layers import Layers
from dotgrad.model import ops
from dotgrad.model.diff import Difference, Values
from dotgrad.model.names import sorted_span_name
from dotgrad.model.paths import reached
from dotgrad.model.sketches import TOLERANCES
from dotgrad.transforms.diff.match.edits import Edits
from dotgrad.transforms.diff.values.distances import Distances
from dotgrad.transforms.diff.values.locating import Origin, slight_change
from dotgrad.transforms.diff.values.pairs import Pairs

_RANDOM = (
    *("Dropout", "AlphaDropout", "RreluWithNoise", "Bernoulli", "Multinomial", "Normal", "Uniform"),
    *("Exponential", "Rand", "Randn", "Randint", "Randperm", "RandLike", "RandnLike"),
)


def compare_values(
    edits: Edits, tolerance: float | None, *, is_rewritten: bool
) -> tuple[Values, list[Difference]]:
    """The verdict, and the change if the values do not agree."""
    comparison = _Comparison(Pairs(edits, by_values=is_rewritten), tolerance, is_rewritten)
    found = comparison.forward() or comparison.backward()
    distances = comparison.shown.by_layer()
    if found is None:
        return Values(True, None, comparison.agreement(), distances), []
    return Values(False, found.where, found.text, distances), [found]


class _Comparison:
    """Nodes are those of the second graph."""

    def __init__(self, pairs: Pairs, tolerance: float | None, is_rewritten: bool) -> None:
        self.pairs, self.layers, self.is_rewritten = pairs, pairs.layers, is_rewritten
        self.graph, self.nodes = self.layers.graph, self.layers.graph.nodes
        self.results = self.shown = Distances(pairs, "values", tolerance)
        self.gradients = Distances(pairs, "grad_values", tolerance)

    def forward(self) -> Difference | None:
        results, outputs = self.results, self.graph.outputs
        if not any(output in results.of or output in results.not_finite for output in outputs):
            text = "the values cannot be compared: the graphs have no output in common"
            return Difference("values", "the outputs", text)
        if self.is_rewritten:
            return self._rewritten()
        suspects = {node for node in results.of if not results.agrees(node)}
        given = [node for node in self.pairs.given if node in suspects]
        if inputs := [node for node in given if self.nodes[node].role == "input"]:
            return self._given("inputs", inputs)
        if weights := [node for node in given if self.nodes[node].is_parameter]:
            return self._given("weights", weights)
        first = next((node for node in [*self.pairs.results, *outputs] if node in suspects), None)
        if first is None:
            return None
        return self._departure(first, self.pairs.partners[first], results.text(first))

    def _rewritten(self) -> Difference | None:
        results, (old, new) = self.results, self.pairs.runs
        outputs = [node for node in self.graph.outputs if node in results.of]
        worst = max(outputs, key=results.of.__getitem__, default=None)
        if worst is None:
            return None
        apart, wrong = results.of[worst], [node for node in outputs if not results.agrees(node)]
        slight = self._slight_change(apart)
        if not wrong:
            return slight
        given = [x for x in self.pairs.given if x in results.of and not results.agrees(x)]
        if inputs := [node for node in given if self.nodes[node].role == "input"]:
            return self._given("inputs", inputs)
        # A layer may differ by less than the tolerance, and later ones magnify that.
        within = min(max(apart / 30, results.tolerance / 20), results.tolerance)
        ours = Origin(new, old, wrong, within)
        theirs = Origin(old, new, self.pairs.earlier(wrong), within)
        first, twin = ours.likeliest(theirs), theirs.likeliest(ours)
        if first is None:
            return self._departure(worst, None, results.text(worst))
        # Large outliers in later results can hide a slight change for several layers.
        if slight and slight.after[0] < first:
            return slight
        weights = new.weights(ours.results)
        (size, scale), (old_size, old_scale) = (
            new.total(weights),
            old.total(old.weights(theirs.results)),
        )
        if size == old_size and not math.isclose(scale, old_scale, rel_tol=within):
            suspects = sorted({*weights, *filter(results.is_alike, given)})
            lost = [x for x in suspects if not old.with_norm(*new.total([x]), within)]
            return self._given("weights", lost or weights)
        amount = f"and the outputs {results.text(worst)}"
        if twin is not None and old.nodes[twin].shape == self.nodes[first].shape:
            amount = f"by {new.apart(first, old, twin):.2g} of the norm"
        doubts = sorted({*map(self._title, ours.results + ours.unsure)} - {self._title(first)})
        return self._departure(
            first, twin, amount, f"it may also be {listed(doubts)}" * bool(doubts)
        )

    def _slight_change(self, apart: float) -> Difference | None:
        """One that can explain outputs that are so far `apart`. Coarse dtypes round too much."""
        tolerance, (old, new) = self.results.tolerance, self.pairs.runs
        if self.results.is_set or tolerance > TOLERANCES["float32"]:
            return None
        if found := slight_change(new, old, max(tolerance / 10, apart / 1000), 100 * apart):
            amount = f"by {found[2]:.2g} of the norm, which is more than rounding"
            return self._departure(*found[:2], amount, f"the outputs differ by {apart:.2g}")
        return None

    def backward(self) -> Difference | None:
        """A wrong gradient spoils all that is before it, so the last one is its origin."""
        gradients, consumers = self.gradients, self.graph.consumers()
        suspects = self._suspects(
            gradients, [*filter(self.results.agrees, self.pairs.given)], consumers
        )
        last = next(
            (x for x in [*self.pairs.results[::-1], *self.pairs.given] if x in suspects), None
        )
        if last is None:
            return None
        self.shown, amount = gradients, gradients.text(last)
        behind = self._reached(consumers[last], consumers, self.pairs.partners)
        users = {self.layers.layer(op).main for op in behind if self._computes(op)}
        users = users or {self.layers.layer(op).main for op in consumers[last]}
        if len(users) == 1 and self.nodes[user := users.pop()].kind == "op":
            text = (
                f"the gradient that {self._title(user)} passes back to {self._title(last, False)}"
            )
            return self._change(user, f"the results agree, but {text} differs {amount}", [last])
        text = f"the results agree, but the gradient of {self._title(last)} differs {amount}"
        return self._change(last, text)

    def agreement(self) -> str:
        results, gradients, pairs = self.results, self.gradients, self.pairs
        weights = [node for node in pairs.given if self.nodes[node].is_parameter]
        counts = [
            counted(sum(map(results.agrees, pairs.results)), "layer"),
            counted(sum(map(results.agrees, weights)), "weight"),
            *[counted(sum(map(gradients.agrees, gradients.of)), "gradient")] * bool(gradients.of),
        ]
        text = f"the values agree within {results.tolerance:g}: the outputs, {listed(counts)}"
        if spoilt := results.not_finite | gradients.not_finite:
            text += f"; not compared: {counted(len(spoilt), 'tensor')} not finite in both files"
        return text

    def _suspects(
        self, distances: Distances, ends: Sequence[int], onward: Sequence[Sequence[int]]
    ) -> set[int]:
        departing = {node for node in distances.of if not distances.agrees(node)}
        if not self.is_rewritten:
            return departing
        starts = [node for node in ends if node in departing]
        return departing & self._reached(starts, onward, distances.of.keys() - departing)

    @staticmethod
    def _reached(
        starts: Iterable[int], onward: Sequence[Sequence[int]], stops: Collection[int]
    ) -> set[int]:
        """The nodes that the edges lead to, up to and with `stops`."""
        return set(reached(starts, lambda node: () if node in stops else onward[node]))

    def _operands(self, node: int) -> set[int]:
        """A node, and all that leads to it from the layers and tensors that are compared."""
        return {node} | self._reached(self.graph.inputs[node], self.graph.inputs, self.results.of)

    def _computes(self, node: int) -> bool:
        return self.nodes[node].kind == "op" and node not in self.layers.wiring.moves

    def _given(self, noun: str, nodes: list[int]) -> Difference:
        where = sorted_span_name(self.nodes[node].name or "a tensor" for node in nodes)
        measured = [x for x in nodes if self.results.is_alike(x) and not self.results.agrees(x)]
        worst = max(measured, key=self.results.of.__getitem__, default=None)
        by = "by" if len(nodes) == 1 else "by up to"
        amount = "" if worst is None else f", {self.results.text(worst, by)}"
        text = f"the {noun} already differ{amount}, so no layer is the cause: {where}"
        return Difference("values", where, text, self.pairs.earlier(nodes), tuple(nodes))

    def _departure(self, node: int, twin: int | None, amount: str, remark: str = "") -> Difference:
        """`twin` is the same place in the first graph."""
        operands = sorted(self._operands(node))
        own = [op for op in operands if op == node or op not in self.results.of]
        if random := [op for op in own if self._is_random(op)]:
            is_dropout = self.layers.label(random[0]) in ("Dropout", "Attention")
            cause = "dropout is active" if is_dropout else "random numbers are drawn"
            text = f"{cause} in {self._title(random[0])}, so the values differ there by chance"
            return self._change(random[0], f"{text}; export both with --eval, or with one seed")
        text = f"the values differ, and first part at {self._title(node)}"
        if twin is not None and (other := _title(self.pairs.first_layers, twin)) != self._title(
            node
        ):
            text += f", against {other} in the first graph"
        text += f", {amount}" + f"; {remark}" * bool(remark)
        read = [x for x in operands if self.nodes[x].role == "buffer" and x in self.results.of]
        if buffers := [self.nodes[x].name or "" for x in read if not self.results.agrees(x)]:
            text += f"; it reads {listed(buffers)}, which differs"
        elif (self.nodes[node].device or "").startswith("cuda") and self._is_tf32_conv(node):
            text += (
                "; CUDA runs convolutions in TF32 by default: turn that off, or raise --tolerance"
            )
        return Difference(
            "values", _where(self.layers, node), text, () if twin is None else (twin,), (node,)
        )

    def _is_tf32_conv(self, node: int) -> bool:
        is_float32 = self.nodes[node].dtype == "float32"
        return (
            is_float32
            and self.layers.layer(node).type == "Conv"
            and self.results.of.get(node, 1) < 0.01
        )

    def _is_random(self, op: int) -> bool:
        node = self.nodes[op]
        rate = dict(node.attrs).get("dropout_p", "0")
        is_drawn = node.op is not None and self.layers.label(op) in _RANDOM
        return is_drawn or rate not in ("0", "0.0") or ops.label(node.op or "") in _RANDOM

    def _title(self, node: int, with_line: bool = True) -> str:
        return _title(self.layers, node, with_line)

    def _change(self, node: int, text: str, others: Sequence[int] = ()) -> Difference:
        before = self.pairs.earlier([node, *others])
        return Difference("values", _where(self.layers, node), text, before, (node,))


def _type(layers: Layers, node: int) -> str | None:
    return layers.layer(node).type if layers.graph.nodes[node].kind == "op" else None


def _where(layers: Layers, node: int) -> str:
    if kind := _type(layers, node):
        return layers.name(layers.layer(node)) or kind
    return layers.graph.nodes[node].name or "the output"


def _title(layers: Layers, node: int, with_line: bool = True) -> str:
    where, kind = _where(layers, node), _type(layers, node)
    if kind is None:
        return where
    main = layers.graph.nodes[layers.layer(node).main]
    facts = [kind] * (kind != where)
    facts += [f"call {main.call + 1}"] if main.call is not None else []
    facts += [main.source] if main.source and with_line else []
    return f"{where} ({', '.join(facts)})" if facts else where
