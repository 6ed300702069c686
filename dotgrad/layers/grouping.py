"""Groups ops into layers: first by patterns, then by the module calls that a file records."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial

from dotgrad.layers.constants import constant_layers
from dotgrad.layers.layer import TYPES, Layer
from dotgrad.layers.matcher import LayerPattern, Matcher
from dotgrad.layers.patterns import PATTERNS
from dotgrad.layers.wiring import Wiring
from dotgrad.model import ops
from dotgrad.model.names import lineage

# A module with more steps than this is not one layer, unless they are all elementwise.
_FEW_STEPS = 8
# With a constant, these do not change a layer's type: a scaled embedding, a padded convolution.
_ADJUSTMENTS = ("Mul", "Div", "ConstantPadNd", "ReflectionPad", "ReplicationPad")
_FUNCTION = re.compile("(.+)(?:Function|Func|Fn)")


def matched_layers(wiring: Wiring, known: Sequence[Layer]) -> list[Layer]:
    """The `known` layers, and the matches of `PATTERNS` among the other ops.

    They are tried from the outputs back, so that a norm takes its weight and LoRA its base.
    """
    found, taken = list(known), {op for layer in known for op in layer.ops}
    matcher = Matcher(wiring, taken, partial(_computes, wiring))
    call_of = {op: at for at, call in enumerate(wiring.graph.calls) for op in call.ops}
    by_label: dict[str, list[LayerPattern]] = {}
    for pattern in PATTERNS:
        for label in filter(None, matcher.choices(pattern.tree)):
            by_label.setdefault(label, []).append(pattern)
    for root in reversed(wiring.labelled(by_label)):
        for pattern in () if root in taken else by_label[wiring.labels[root]]:
            if members := matcher.match(pattern, root):
                main = wiring.most_typical(members)
                is_one_call = main in call_of and len(set(map(call_of.get, members))) == 1
                is_stated = pattern.is_stated or is_one_call or wiring.labels[main] == pattern.type
                found.append(Layer(pattern.type, members, main, not is_stated))
                taken.update(members)
                break
    return found


def _computes(wiring: Wiring, pattern: LayerPattern, members: list[int]) -> bool:
    """Whether the ops compute the pattern's formula. Only recorded calls can be checked."""
    if not wiring.is_call(members[-1]) or not all(map(wiring.is_call, members)):
        return True
    from dotgrad.layers.formulas import CHECKS

    return pattern.type not in CHECKS or CHECKS[pattern.type](wiring, members)


def group_ops(wiring: Wiring, matched: list[Layer]) -> dict[int, Layer]:
    """The layer of each op. Left-over moves, and ops that are layers as they stand, have none."""
    grouping = _Grouping(wiring, matched)
    for op in wiring.labelled(["Conv"]):
        if op not in grouping.layers and _is_transposed(wiring, op):
            grouping.add(Layer("ConvTranspose", [op], op))
    if wiring.has_spellings:
        grouping.name_custom_functions()
        grouping.add_moves()
    if wiring.graph.classes and not wiring.graph.facts.verbatim_labels:
        grouping.merge_module_calls()
    for layer in list(constant_layers(wiring, grouping.layers)):
        grouping.add(layer)
    return grouping.layers


def _is_transposed(wiring: Wiring, op: int) -> bool:
    """The flag of torch's general convolution, as autograd, TorchScript or torch.fx gives it."""
    attrs = dict(wiring.nodes[op].attrs)
    if wiring.names[op] not in ("aten::_convolution", "aten::convolution"):
        return attrs.get("transposed") == "True"
    flags = [dict(wiring.nodes[at].attrs).get("value") for at in wiring.graph.inputs[op][6:7]]
    flags += re.findall("True|False", attrs.get("args", ""))
    return flags[:1] in (["1"], ["True"])


class _Grouping:
    def __init__(self, wiring: Wiring, matched: list[Layer]) -> None:
        self.wiring = wiring
        self.matched = [Layer(x.type, [*x.ops], x.main, x.inferred) for x in matched]
        self.layers = {op: layer for layer in self.matched for op in layer.ops}

    def add(self, layer: Layer) -> None:
        for op in layer.ops:
            self.layers[op] = layer

    def layer(self, op: int) -> Layer:
        return self.layers.get(op) or Layer(self.wiring.labels[op], [op], op)

    def name_custom_functions(self) -> None:
        """By convention, the `autograd.Function` behind an RMSNorm is `RMSNormFunction`."""
        found = filter(None, map(_FUNCTION.fullmatch, map(ops.label, self.wiring.vocabulary)))
        types = {each[0]: ops.label(each[1]) for each in found if ops.label(each[1]) in TYPES}
        for op in self.wiring.labelled(types):
            self.add(self.layer(op)._replace(type=types[self.wiring.labels[op]], inferred=True))

    def add_moves(self) -> None:
        """Adds to each layer the moves that torch runs as a part of it."""
        wiring, layers = self.wiring, self.layers
        moves, uses, carried = wiring.moves, wiring.uses, wiring.weights.carried
        for op in wiring.weights.of:  # Such as the transpose of a weight, if nothing else uses it.
            before = []
            for node in wiring.inputs[op]:
                while node in moves and node in carried and uses[node] == 1:
                    before += [node] * (node not in layers)
                    node = moves[node]
            if before:
                self.extend(op, before, [])
        products = [each.main for each in self.matched if each.type == "Linear"]
        # torch flattens a batch before a product, and restores it afterwards.
        for op in products + wiring.labelled(["Linear"]):
            if (user := wiring.only_user(op)) is not None and wiring.labels[user] == "View":
                before = [
                    x for x in wiring.inputs[op] if self.is_free_reshape(x, op) and uses[x] == 1
                ]
                self.extend(op, before, [user] * self.is_free_reshape(user, op))
        for layer in self.matched:
            if layer.type in ("Attention", "RoPE"):  # They split and merge heads.
                self.add_reshapes(layer)

    def add_reshapes(self, layer: Layer) -> None:
        """All those before and after a layer that serve nothing else."""
        wiring = self.wiring
        taken = [x for op in layer.ops for x in wiring.inputs[op] if x not in self.layers]
        before, after, last = [], [], layer.ops[-1]
        for source in reversed(dict.fromkeys(taken)):
            count = taken.count(source)
            while self.is_free_reshape(source, last) and wiring.uses[source] == count:
                before.append(source)
                source, count = wiring.moves[source], 1
        while (user := wiring.only_user(last)) is not None and self.is_free_reshape(user, last):
            after.append(last := user)
        self.extend(layer.main, before, after)

    def is_free_reshape(self, node: int, beside: int) -> bool:
        """Whether a node is a reshape that is in no layer, and from the same module as an op."""
        nodes = self.wiring.nodes
        is_free = node not in self.layers and node in self.wiring.reshaped
        return is_free and nodes[node].module == nodes[beside].module

    def extend(self, op: int, before: list[int], after: list[int]) -> None:
        """Adds moves to the layer of `op`. Those `before` it come last first."""
        layers = self.layers
        layer = layers[op] = self.layer(op)
        layer.ops[:] = before[::-1] + layer.ops + after
        for move in before + after:
            layers[move] = layer

    def merge_module_calls(self) -> None:
        """Makes one layer of each call of a module that is small and has no others inside it."""
        graph = self.wiring.graph
        calls: dict[tuple[str, int | None], list[int]] = {}
        for op, node in enumerate(graph.nodes):
            if node.module and node.kind == "op" and op not in self.wiring.literals:
                calls.setdefault((node.module, node.call), []).append(op)
        parents = {module.rpartition(".")[0] for module, _ in calls}
        outer = {each for parent in parents for each in lineage(parent)}
        for (module, _), members in calls.items():
            if module not in outer and module in graph.classes:
                self.merge(members, graph.classes[module])

    def merge(self, members: list[int], module_class: str) -> None:
        wiring = self.wiring
        constants = [op for op in members if op in wiring.constants]
        own = [op for op in members if op not in wiring.constants]
        working = [op for op in own or constants if op not in wiring.moves]
        if working and not own:
            self.add(Layer(module_class, members, working[-1]))
            return
        steps = {layer.main: layer for layer in map(self.layer, working)}
        is_whole = set(own).issuperset([op for step in steps.values() for op in step.ops])
        if steps and is_whole and (kind := self.merged_type([*steps.values()], module_class)):
            self.add(Layer(kind, constants + own, wiring.most_typical(steps)))

    def merged_type(self, steps: list[Layer], module_class: str) -> str | None:
        """The type of a module call that has these steps; None if it is more than one layer."""
        names, label = self.wiring.names, ops.label(module_class)
        categories = ((step, ops.category(names[step.main] or "")) for step in steps)
        typed = [step for step, kind in categories if step.type in TYPES or kind == "linear"]
        is_torchs_own = ops.category(module_class) not in ("other", "attention")
        is_long = len(steps) > _FEW_STEPS and not all(map(self.is_elementwise, steps))
        if not is_torchs_own and (len(typed) > 1 or is_long):
            return None
        # InstanceNorm runs as a BatchNorm.
        is_other_norm = ops.category(module_class) == "norm" and label not in TYPES
        if len(typed) == 1 and typed[0].type in TYPES and not is_other_norm:
            others = [step.main for step in steps if step is not typed[0]]
            if all(map(self.is_adjustment, others)):
                return typed[0].type
        return label if label in TYPES and module_class.startswith(label) else module_class

    def is_elementwise(self, step: Layer) -> bool:
        """True for each step of an activation function, comparisons included."""
        node = self.wiring.nodes[step.main]
        return node.is_discrete or ops.category(step.type) in ("activation", "arithmetic")

    def is_adjustment(self, op: int) -> bool:
        wiring = self.wiring
        has_one_input = len(wiring.inputs[op]) == 1 and op not in wiring.weights.of
        return has_one_input and wiring.labels[op].startswith(_ADJUSTMENTS)
