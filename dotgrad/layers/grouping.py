"""Groups ops into layers: first by patterns, then by the module calls that a file records."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

from dotgrad.layers.constants import constant_layers
from dotgrad.layers.layer import TYPES, Layer
from dotgrad.layers.matcher import Matcher, Pattern
from dotgrad.layers.patterns import PATTERNS
from dotgrad.layers.weights import Weights
from dotgrad.layers.wiring import Wiring
from dotgrad.model import ops
from dotgrad.model.names import lineage
from dotgrad.structure.order import own_order

# A module with more steps than this is worth a look inside.
_FEW_STEPS = 8
# With a constant, these leave a layer what it is: a scaled embedding, a padded convolution.
_ADJUSTMENTS = ("Mul", "Div", "ConstantPadNd", "ReflectionPad", "ReplicationPad")
# Splitting and merging heads is part of these.
_WITH_HEADS = ("Attention", "RoPE")
_FUNCTION = re.compile("(.+)(?:Function|Func|Fn)")


def matched_layers(wiring: Wiring, weights: Weights, known: Iterable[Layer] = ()) -> list[Layer]:
    """`known`, and the patterns among the other ops.

    They are tried from the outputs back, so that a norm takes its weight and LoRA its base.
    """
    found = list(known)
    # A nested program has an order of its own, in which a layer need not be one stretch.
    if not wiring.is_of_ops or wiring.graph.scopes:
        return found
    taken = {op for layer in found for op in layer.ops}
    matcher = Matcher(wiring, weights, taken)
    call_of = {op: at for at, call in enumerate(wiring.graph.calls) for op in call.ops}
    by_label: dict[str, list[Pattern]] = {}
    for pattern in PATTERNS:
        for label in matcher.last_labels(pattern):
            by_label.setdefault(label, []).append(pattern)
    for root in reversed(wiring.labelled(frozenset(by_label))):
        for pattern in () if root in taken else by_label[wiring.labels[root]]:
            if match := matcher.match(pattern, root):
                main, members = min(match.ops, key=wiring.ranks.__getitem__), tuple(match.ops)
                is_one_call = main in call_of and len(set(map(call_of.get, members))) == 1
                is_stated = pattern.is_stated or is_one_call
                is_inferred = wiring.labels[main] != pattern.type and not is_stated
                found.append(
                    Layer(pattern.type, match.ops, main, is_inferred, members, match.operands)
                )
                taken.update(members)
                break
    return found


def group_ops(wiring: Wiring, weights: Weights, matched: list[Layer]) -> dict[int, Layer]:
    """The layer of each op, but for moves and for the ops that are layers as they stand."""
    grouping = _Grouping(wiring, weights, [Layer(x.type, [*x.ops], *x[2:]) for x in matched])
    if wiring.is_of_ops and not wiring.graph.scopes:
        grouping.name_custom_functions()
        grouping.add_operands()
    if wiring.graph.classes and not wiring.graph.facts.verbatim_labels:
        grouping.merge_calls()
    for layer in constant_layers(wiring, grouping.layers):
        grouping.add(layer)
    return grouping.layers


class _Grouping:
    def __init__(self, wiring: Wiring, weights: Weights, matched: list[Layer]) -> None:
        self.wiring, self.weights, self.matched = wiring, weights, matched
        self.layers = {op: layer for layer in matched for op in layer.ops}

    def add(self, layer: Layer) -> None:
        for op in layer.ops:
            self.layers[op] = layer

    def layer(self, op: int) -> Layer:
        return self.layers.get(op) or Layer(self.wiring.labels[op], [op], op)

    def name_custom_functions(self) -> None:
        """By custom, the `autograd.Function` behind an RMSNorm is `RMSNormFunction`."""
        named = [name for name in self.wiring.vocabulary if _FUNCTION.fullmatch(ops.stem(name))]
        for layer in [*self.matched, *map(self.layer, self.wiring.named({*named}))]:
            found = _FUNCTION.fullmatch(layer.type)
            if found and ops.label(found[1]) in TYPES:
                self.add(layer._replace(type=ops.label(found[1]), inferred=True))

    def add_operands(self) -> None:
        """Give layers the moves that belong to their spelling. All others are left over."""
        wiring, weights = self.wiring, self.weights
        for op in weights.of:
            if preparation := [x for x in weights.preparation(op) if x not in self.layers]:
                self.extend(self.layer(op), before=preparation)
        products = [each.main for each in self.matched if each.type == "Linear"]
        for op in [*products, *wiring.labelled(frozenset(["Linear"]))]:
            self.add_batch_views(op)
        for layer in self.matched:
            if layer.type in _WITH_HEADS:
                self.add_reshapes(self.layers[layer.main])

    def extend(self, layer: Layer, before: list[int], after: list[int] | None = None) -> None:
        self.layers[layer.main] = layer
        layer.ops[:0] = reversed(before)
        layer.ops.extend(after or ())
        for op in before + after if after else before:
            self.layers[op] = layer

    def is_spare(self, move: int | None, beside: int) -> bool:
        """Whether a node is a reshape that no layer has, from the same module as an op."""
        nodes = self.wiring.nodes
        return (
            move is not None
            and move not in self.layers
            and self.wiring.is_reshape(move)
            and nodes[move].module == nodes[beside].module
        )

    def add_batch_views(self, product: int) -> None:
        """torch flattens a batch before a product, and restores it afterwards."""
        wiring = self.wiring
        restored = wiring.only_user(product)
        if restored is None or wiring.labels[restored] != "View":
            return
        flattened = [
            source
            for source in wiring.inputs[product]
            if self.is_spare(source, product) and wiring.uses[source] == 1
        ]
        after = [restored] if self.is_spare(restored, product) else []
        self.extend(self.layer(product), flattened, after)

    def add_reshapes(self, layer: Layer) -> None:
        wiring = self.wiring
        inside = Counter([source for op in layer.ops for source in wiring.inputs[op]])
        before, after, last = [], [], layer.ops[-1]
        for source, count in reversed(inside.items()):
            while self.is_spare(source, last) and wiring.uses[source] == count:
                before.append(source)
                source, count = wiring.moves[source], 1
        while (user := wiring.only_user(last)) is not None and self.is_spare(user, last):
            after.append(last := user)
        self.extend(layer, before, after)

    def merge_calls(self) -> None:
        """Make one layer of each call of a module that has no others inside it, if it is small."""
        graph = self.wiring.graph
        calls: dict[tuple[str, int | None], list[int]] = {}
        for op, node in enumerate(graph.nodes):
            if node.module and node.kind == "op" and op not in self.wiring.literals:
                calls.setdefault((node.module, node.call), []).append(op)
        outer = {each for module in {key[0] for key in calls} for each in lineage(module)[:-1]}
        for (module, _), members in calls.items():
            if module not in outer and module in graph.classes:
                self.merge_call(members, graph.classes[module])

    def merge_call(self, members: list[int], kind: str) -> None:
        wiring = self.wiring
        working = [op for op in members if op not in wiring.moves]
        if working and wiring.constants.issuperset(members):
            self.add(Layer(kind, members, working[-1]))
            return
        own = [op for op in members if op not in wiring.constants]
        layers = (self.layer(op) for op in working if op not in wiring.constants)
        steps = list({layer.main: layer for layer in layers}.values())
        if not steps or not all(map(set(own).issuperset, [step.ops for step in steps])):
            return
        found = self.type_of_call(steps, kind)
        if found is not None:
            constants = [op for op in members if op in wiring.constants]
            ordered = constants + own_order(own, wiring.inputs, wiring.labels)
            main = min([step.main for step in steps], key=wiring.ranks.__getitem__)
            self.add(Layer(found, ordered, main))

    def type_of_call(self, steps: list[Layer], kind: str) -> str | None:
        """None if the call is more than one layer."""
        wiring, label = self.wiring, ops.label(kind)
        typed = [
            step
            for step in steps
            if step.type in TYPES or ops.category(wiring.names[step.main] or "") == "linear"
        ]
        is_torchs_own = ops.category(kind) not in ("other", "attention")
        is_long = len(steps) > _FEW_STEPS and not all(map(self.is_elementwise, steps))
        if not is_torchs_own and (len(typed) > 1 or is_long):
            return None
        # InstanceNorm runs as a BatchNorm.
        is_other_norm = ops.category(kind) == "norm" and label not in TYPES
        if len(typed) == 1 and typed[0].type in TYPES and not is_other_norm:
            others = [step.main for step in steps if step is not typed[0]]
            if all(map(self.is_adjustment, others)):
                return typed[0].type
        return label if label in TYPES and kind.startswith(label) else kind

    def is_elementwise(self, step: Layer) -> bool:
        """As every step of an activation function is. A discrete result is a comparison's."""
        node = self.wiring.nodes[step.main]
        return node.is_discrete or ops.category(step.type) in ("activation", "arithmetic")

    def is_adjustment(self, op: int) -> bool:
        wiring = self.wiring
        is_constant = len(wiring.inputs[op]) == 1 and op not in self.weights.of
        return is_constant and wiring.labels[op].startswith(_ADJUSTMENTS)
