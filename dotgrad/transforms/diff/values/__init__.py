"""Says whether two runs computed the same numbers, and if not, where they first differ.

With equal structure, every difference counts. A rewrite may compute other values on the way to the
same result, so there the outputs decide, and `locating` finds the layer that is the cause.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Sequence

from dotgrad.base.wording import counted, listed
from dotgrad.layers import Layers
from dotgrad.model import ops
from dotgrad.model.diff import Difference, Values
from dotgrad.model.names import sorted_span_name
from dotgrad.model.paths import reached
from dotgrad.model.sketches import TOLERANCES
from dotgrad.transforms.diff.match.edits import Edits
from dotgrad.transforms.diff.values.locating import Origin, slight_change
from dotgrad.transforms.diff.values.pairs import Distances, Pairs

_RANDOM = (
    *("Dropout", "AlphaDropout", "RreluWithNoise", "Bernoulli", "Multinomial", "Normal", "Uniform"),
    *("Exponential", "Rand", "Randn", "Randint", "Randperm", "RandLike", "RandnLike"),
)
# TF32 rounds a convolution's result by less than this.
_TF32_DISTANCE = 0.01


def compare_values(
    edits: Edits, tolerance: float | None, *, is_rewritten: bool
) -> tuple[Values, list[Difference]]:
    """The verdict, and the change if the values do not agree."""
    comparison = _Comparison(Pairs(edits, by_values=is_rewritten), tolerance, is_rewritten)
    found, shown = comparison.forward(), comparison.results
    if found is None and (found := comparison.backward()):
        shown = comparison.gradients
    if found is None:
        return Values(True, None, comparison.agreement(), shown.by_layer()), []
    return Values(False, found.where, found.text, shown.by_layer()), [found]


class _Comparison:
    """Compares the two passes of two runs. Nodes are those of the second graph."""

    def __init__(self, pairs: Pairs, tolerance: float | None, is_rewritten: bool) -> None:
        self.pairs, self.layers, self.is_rewritten = pairs, pairs.layers, is_rewritten
        self.graph, self.nodes = self.layers.graph, self.layers.graph.nodes
        self.results = Distances(pairs, "values", tolerance)
        self.gradients = Distances(pairs, "grad_values", tolerance)

    def forward(self) -> Difference | None:
        results, outputs = self.results, self.graph.outputs
        is_finite = results.not_finite.isdisjoint(outputs)
        # With equal structure, the layers before such an output still tell.
        if results.of.keys().isdisjoint(outputs) and (is_finite or self.is_rewritten):
            why = "the graphs have no output in common" if is_finite else "no output is finite"
            return Difference("values", "the outputs", f"the values cannot be compared: {why}")
        given = [node for node in self.pairs.given if node in results.differing]
        wrong = [node for node in outputs if node in results.differing]
        inputs = [node for node in given if self.nodes[node].role == "input"]
        if inputs and (wrong or not self.is_rewritten):
            return self._given("inputs", inputs)
        if self.is_rewritten:
            return self._rewritten(wrong, given)
        if weights := [node for node in given if self.nodes[node].is_parameter]:
            return self._given("weights", weights)
        for node in [*self.pairs.results, *wrong]:
            if node in results.differing:
                return self._first_difference(node, self.pairs.partners[node], results.text(node))
        return None

    def _rewritten(self, wrong: list[int], given: list[int]) -> Difference | None:
        """`wrong` are the outputs that differ, and `given` the tensors that do."""
        results, (old, new) = self.results, self.pairs.runs
        outputs = [node for node in self.graph.outputs if node in results.of]
        worst = max(outputs, key=results.of.__getitem__)
        slight = self._slight_change(results.of[worst])
        if not wrong:
            return slight
        # A layer may differ by less than the tolerance, and later ones magnify that.
        within = min(max(results.of[worst] / 30, results.tolerance / 20), results.tolerance)
        ours = Origin(new, old, wrong, within)
        theirs = Origin(old, new, self.pairs.earlier(wrong), within)
        first, twin = ours.likeliest(theirs), theirs.likeliest(ours)
        if first is None:
            return self._first_difference(worst, None, results.text(worst))
        # Large outliers in later results can hide a slight change for several layers.
        if slight and slight.after[0] < first:
            return slight
        weights = new.weights(ours.results)
        was, now = old.total(old.weights(theirs.results)), new.total(weights)
        if was[0] == now[0] and not math.isclose(was[1], now[1], rel_tol=within):
            suspects = sorted({*weights, *filter(results.is_alike, given)})
            lost = [x for x in suspects if not old.with_norm(*new.total([x]), within)]
            return self._given("weights", lost or weights)
        amount = f"at the outputs, {results.text(worst)}"
        if not math.isfinite(new.total([first])[1]):
            amount += "; its own result is not finite, so the cause may also come after it"
        elif twin is not None and old.nodes[twin].shape == self.nodes[first].shape:
            amount = f"the relative distance is {new.distance(first, old, twin):.2g}"
        titles = {_title(self.layers, node) for node in ours.results}
        if others := sorted(titles - {_title(self.layers, first)}):
            amount += f"; the cause may also be {listed(others)}"
        if before := [_title(self.layers, node) for node in ours.unchecked if node != first]:
            names = listed([*dict.fromkeys(before)], 6)
            amount += f"; {names} before it could not be compared, and may be the cause"
        return self._first_difference(first, twin, amount)

    def _slight_change(self, apart: float) -> Difference | None:
        """A small change of formula that explains the outputs' distance. Not in half precision."""
        tolerance, (old, new) = self.results.tolerance, self.pairs.runs
        if self.results.is_set or tolerance > TOLERANCES["float32"]:
            return None
        if found := slight_change(new, old, max(tolerance / 10, apart / 1000), 100 * apart):
            amount = f"the relative distance is {found[2]:.2g}, which is more than rounding"
            return self._first_difference(*found[:2], f"{amount}; at the outputs it is {apart:.2g}")
        return None

    def backward(self) -> Difference | None:
        """A wrong gradient makes all earlier ones wrong too, so the last one is the origin."""
        pairs, layers, consumers = self.pairs, self.layers, self.graph.consumers()
        suspects = self.gradients.differing
        if self.is_rewritten:  # Only a difference that reaches a weight or an input counts.
            starts = [x for x in pairs.given if x in suspects and self.results.agrees(x)]
            suspects = suspects & _reached(starts, consumers, self.gradients.of.keys() - suspects)
        last = next((x for x in [*pairs.results[::-1], *pairs.given] if x in suspects), None)
        if last is None:
            return None
        behind = _reached(consumers[last], consumers, pairs.partners)
        users = [op for op in behind if self.nodes[op].op and op not in layers.wiring.moves]
        user, *others = {layers.layer(op).main for op in users or consumers[last]} or [last]
        nodes, which = [last], f"of {_title(layers, last)}"
        if not others and user != last and self.nodes[user].op:
            nodes = [user, last]
            which = f"that {_title(layers, user)} passes back to {_title(layers, last, False)}"
        text = f"the results agree, but the gradient {which} differs; {self.gradients.text(last)}"
        return Difference(
            "values", _where(layers, nodes[0]), text, pairs.earlier(nodes), (nodes[0],)
        )

    def agreement(self) -> str:
        results, gradients, pairs = self.results, self.gradients, self.pairs
        weights = [node for node in pairs.given if self.nodes[node].is_parameter]
        counts = [
            counted(sum(map(results.agrees, pairs.results)), "layer"),
            counted(sum(map(results.agrees, weights)), "weight"),
        ]
        if gradients.of:
            counts.append(counted(sum(map(gradients.agrees, gradients.of)), "gradient"))
        outputs = self.graph.outputs
        compared = counted(sum(map(results.agrees, outputs)), "output")
        compared = "the outputs" if results.not_finite.isdisjoint(outputs) else compared
        text = f"the values agree within {results.tolerance:g}: {compared}, {listed(counts)}"
        if left_out := results.not_finite | gradients.not_finite:
            text += f"; not compared: {counted(len(left_out), 'tensor')} not finite in both files"
        return text

    def _given(self, noun: str, nodes: list[int]) -> Difference:
        results = self.results
        where = sorted_span_name(self.nodes[node].name or "a tensor" for node in nodes)
        text = f"the {noun} already differ, so no layer is the cause: {where}"
        if measured := [x for x in nodes if results.is_alike(x) and x in results.differing]:
            worst = max(measured, key=results.of.__getitem__)
            text += f"; {results.text(worst, 'up to ' if nodes[1:] else '')}"
        return Difference("values", where, text, self.pairs.earlier(nodes), tuple(nodes))

    def _first_difference(self, node: int, twin: int | None, amount: str) -> Difference:
        """`twin` is the same place in the first graph."""
        layers, results, record = self.layers, self.results, self.nodes[node]
        operands = sorted({node, *_reached(self.graph.inputs[node], self.graph.inputs, results.of)})
        unmeasured = (x for x in operands if x == node or x not in results.of)
        if (op := next(filter(self._is_random, unmeasured), None)) is not None:
            is_dropout = layers.label(op) in ("Dropout", "Attention")
            text = "dropout is active" if is_dropout else "random numbers are drawn"
            text += f" in {_title(layers, op)}, so the values differ there by chance"
            text += "; export both with --eval, or with one seed"
            return Difference("values", _where(layers, op), text, self.pairs.earlier([op]), (op,))
        text = f"the values differ, and first part at {(title := _title(layers, node))}"
        if twin is not None and (other := _title(self.pairs.first_layers, twin)) != title:
            text += f"; the first graph has {other} there"
        text += f"; {amount}"
        read = [self.nodes[x] for x in operands if x in results.differing]
        is_cuda = (record.device or "").startswith("cuda") and record.dtype == "float32"
        if buffers := [each.name or "" for each in read if each.role == "buffer"]:
            text += f"; it reads {listed(buffers)}, which differs"
        elif is_cuda and _type(layers, node) == "Conv" and results.of.get(node, 1) < _TF32_DISTANCE:
            text += "; CUDA runs convolutions in TF32: turn that off, or raise --tolerance"
        before = () if twin is None else (twin,)
        return Difference("values", _where(layers, node), text, before, (node,))

    def _is_random(self, op: int) -> bool:
        node = self.nodes[op]
        labels = (self.layers.label(op), ops.label(node.op)) if node.op else ()
        rate = dict(node.attrs).get("dropout_p", "0")
        return rate not in ("0", "0.0") or any(label in _RANDOM for label in labels)


def _reached(
    starts: Iterable[int], edges: Sequence[Sequence[int]], stops: Container[int]
) -> set[int]:
    """The nodes that the edges lead to, up to and including `stops`."""
    return set(reached(starts, lambda node: () if node in stops else edges[node]))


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
    facts = [kind] if kind != where else []
    facts += [f"call {main.call + 1}"] if main.call is not None else []
    facts += [main.source] if main.source and with_line else []
    return f"{where} ({', '.join(facts)})" if facts else where
