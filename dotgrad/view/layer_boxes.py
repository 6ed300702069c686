"""What the box of a layer, or of an op, says."""

from __future__ import annotations

import re
from functools import cached_property

from dotgrad.base.wording import clipped, listed, shape_text
from dotgrad.layers import TYPES, Layer
from dotgrad.model import ops
from dotgrad.model.names import lineage, relative, short_path
from dotgrad.model.node import Node
from dotgrad.view.parts import Box, dotted
from dotgrad.view.visible import Visible

_SHAPES_LISTED = 3
_LITERALS_WIDTH = 40
_LONG_FLOAT = re.compile(r"-?[0-9]+\.[0-9]{8,}(?:e[-+][0-9]+)?")


class LayerBoxes:
    """A layer is given by its `last` op. Names are relative to the module `within`."""

    def __init__(self, visible: Visible) -> None:
        self.visible, self.layers, self.graph = visible, visible.layers, visible.graph
        self._moves = self.layers.moves_by_layer if visible.by_layer else {}
        # The modules that have others inside them.
        self._parents = {name.rpartition(".")[0] for name in self.graph.classes if visible.by_layer}

    def box(self, last: int, within: str | None) -> Box:
        layers, nodes, layer = self.layers, self.graph.nodes, self.visible.layer(last)
        members, operands = sorted(layer.ops + self._moves.get(last, [])), self._operands(layer)
        tensors = [nodes[each] for each in operands if nodes[each].kind != "op"]
        is_frozen = {each.status for each in tensors if each.role != "buffer"} == {"frozen"}
        title, *details = self._lines(last, layer, tensors, is_frozen, within)
        tooltip = [", ".join(nodes[op].op or "" for op in members), nodes[last].name]
        tooltip += [nodes[last].module, nodes[layer.main].source, *map(tensor_line, tensors)]
        for op in layers.steps(layer) or [last]:
            tooltip += [f"{key} = {value}" for key, value in nodes[op].attrs]
        if last in self.graph.scopes:
            tooltip.append(f"in block{self.graph.scopes[last].branch}")
        box = Box("op", title, details, "\n".join(filter(None, tooltip)), frozen=is_frozen)
        box.nodes = list(dict.fromkeys([layers.result(layer), *members, *operands]))
        box.category = layers.category(layers.layer(last) if layer.type in TYPES else layer)
        box.inferred = layer.inferred or self.visible.has_inferred_module(last)
        return box

    def _operands(self, layer: Layer) -> list[int]:
        """The nodes that are written inside the box: parameters, buffers and literals."""
        visible, inputs, found = self.visible, self.graph.inputs, dict[int, None]()
        for source in [source for op in layer.ops for source in inputs[op]]:
            if source in visible.hidden and not visible.is_inline(source):  # A slice of a buffer.
                source = self.layers.origins[source]
            while visible.is_inline(source) and source not in found:
                found[source] = None
                source = self.layers.wiring.moves.get(source, source)
        return list(found)

    def _lines(
        self, last: int, layer: Layer, tensors: list[Node], is_frozen: bool, within: str | None
    ) -> list[str]:
        """The title, then the details."""
        visible, node = self.visible, self.graph.nodes[layer.main]
        category, leaves = self.layers.category(layer), [x for x in tensors if x.role != "buffer"]
        module = self.layers.stated.get(last) if visible.by_layer else node.module
        names = [None if module in self._parents else relative(module, within), node.name]
        names *= not self.graph.facts.verbatim_labels
        is_named = layer.type in (*TYPES, self.graph.classes.get(module or ""))
        helper = None if is_named else self._helpers.get(last)
        result, sizes = self._result(last, layer), self._literals(last)
        if category == "arithmetic" and not is_named and not helper:
            names += [relative(each.name, within) for each in tensors if each.role == "buffer"]
        if leaves and visible.figure.params == "inline":
            name, weights = self._parameters(layer, leaves, module, within)
            # A norm's vectors say nothing that the shape of its result does not.
            is_plain = result and ops.category(layer.type) == "norm"
            names = [] if is_plain and name == "weight" else [name]
            sizes = [] if is_plain else [*filter(None, [weights]), *sizes]
        # A bare index, as in a Sequential, would read as a size.
        paths = [f"[{name}]" if name.isdigit() else short_path(name) for name in names if name]
        facts = dotted(*dict.fromkeys(paths), *sizes, "frozen" * is_frozen)
        if visible.by_layer:
            is_known = category in ("norm", "activation", "arithmetic") and self._keeps_shape(last)
            result = f"{', '.join(visible.words.of(layer))} {'' if is_known else result}".strip()
        is_short = result.startswith("→") and not sizes
        details = [f"{facts} {result}".strip()] if is_short else filter(None, [facts, result])
        if helper and not helper.startswith("_") and helper.lower() != layer.type.lower():
            return [helper, *details]
        if layer.type == "LoRA":
            shapes = [self.graph.nodes[leaf].shape or () for leaf in self.layers.parameters(layer)]
            return [f"{'Conv' if max(map(len, shapes)) > 2 else 'Linear'} + LoRA", *details]
        return [*("Cat" if last in visible.bookkeeping.joins else layer.type).split("\n"), *details]

    @cached_property
    def _helpers(self) -> dict[int, str]:
        """For a layer that is the whole of a helper function, the function's name."""
        found: dict[int, str] = {}
        calls = self.graph.invocations if self.visible.by_layer else []
        moves = self.layers.wiring.moves
        made = [{op for op in call.ops if op not in moves} for call in calls]
        for call, own in reversed(list(zip(calls, made, strict=True))):
            if own and not call.is_module:
                layer = self.layers.layer(max(own))
                found |= {layer.ops[-1]: call.name} if own == set(self.layers.steps(layer)) else {}
            if not calls[call.parent].is_module:
                made[call.parent].update([-1] if call.is_module else own)
        return found

    def _parameters(
        self, layer: Layer, leaves: list[Node], module: str | None, within: str | None
    ) -> tuple[str | None, str]:
        """A name and shapes, such as `conv1` and `64×3×7×7 + bias`."""
        if layer.type == "LoRA":
            return relative(module, within), ""
        weights = [leaf for leaf in leaves if "bias" not in (leaf.name or "").rpartition(".")[2]]
        has_bias = len(leaves) == 2 and len(weights) == 1
        shown = weights if has_bias else leaves
        owner, role = shown[0].owner, (shown[0].name or "").rpartition(".")[2]
        is_whole_module = module in self.graph.classes and (
            module not in self._parents or (layer.type in TYPES and len(leaves) > 2)
        )
        if is_whole_module and (len(leaves) > 2 or role == "weight"):
            matrices = [leaf for leaf in shown if leaf.elements not in (leaf.shape or ())]
            name, shown = relative(module, within), matrices or shown
        elif len({leaf.owner for leaf in leaves}) > 1 or role not in ("weight", ""):
            name = listed([relative(leaf.name, within) or "?" for leaf in shown], most=1)
        elif owner and layer.main not in self.layers.stated:
            name = f"tied to {relative(owner, within) or owner}"
        else:
            is_inside = module in lineage(owner or "")
            name = relative(owner if is_inside else module or owner, within) or role
        shapes = [shape_text(leaf.shape) for leaf in shown if leaf.shape is not None]
        text = ", ".join(shapes[:_SHAPES_LISTED]) + ", …" * (len(shapes) > _SHAPES_LISTED)
        others = (it for leaf in shown if leaf.aliases for it in (leaf.name or "", *leaf.aliases))
        if tied := [each for each in others if module not in lineage(each)]:
            text += f", tied to {short_path(tied[0].rpartition('.')[0])}"
        return name, text + " + bias" * has_bias

    def _moves_after(self, last: int) -> list[int]:
        """The hidden ops that reshape a layer's result, in its own module or in one around it."""
        nodes = self.graph.nodes
        moves = [op for op in self._moves.get(last, ()) if self.layers.origins[op] == last]
        around = (None, "", *lineage(nodes[last].module or "")) if moves else ()
        return [op for op in moves if nodes[op].module in around]

    def _keeps_shape(self, last: int) -> bool:
        """Whether a layer's result has the shape of an op before it, which need not be repeated."""
        nodes, own = self.graph.nodes, self.layers.layer(last).ops
        sources = [each for op in own for each in self.graph.inputs[op] if each not in own]
        before = [nodes[self.layers.origins.get(each, each)] for each in sources]
        shapes = {nodes[op].shape for op in [last, *self._moves_after(last)]}
        return any({node.shape} == shapes and node.op for node in before)

    def _result(self, last: int, layer: Layer) -> str:
        """The result's shape, and what hidden ops then make of it."""
        visible, nodes, moves = self.visible, self.graph.nodes, self._moves_after(last)
        shape, after = nodes[last].shape, nodes[moves[-1] if moves else last].shape
        if last in visible.constants:  # Its hidden ops may reshape other constants.
            shape = after = nodes[self.layers.result(layer)].shape
        if shape is None:
            return ""
        text = f"→ {visible.shape_text(shape)}"
        if split := visible.words.split(last, moves):
            return f"{text}, {split}"
        is_picked = any(self.layers.wiring.labels[move] in ops.SELECTIONS for move in moves)
        is_one_view = all(self.layers.wiring.uses[self.graph.inputs[it][0]] == 1 for it in moves)
        if after is None or after == shape or (is_picked and not is_one_view):
            return text
        return f"{text}, as {visible.shape_text(after)}"

    def _literals(self, last: int) -> list[str]:
        literals = self.layers.wiring.literals
        if last in literals:
            return [self._literal(last)]
        values = [self._literal(each) for each in self.graph.inputs[last] if each in literals]
        is_inline = values and self.visible.figure.params != "nodes"
        return [clipped(", ".join(values), _LITERALS_WIDTH)] if is_inline else []

    def _literal(self, index: int) -> str:
        """A constant's value, an attribute's name, or a list of those."""
        node, inputs = self.graph.nodes[index], self.graph.inputs
        if ops.label(node.op or "") == "ListConstruct":
            items = ("[…]" if inputs[item] else self._literal(item) for item in inputs[index])
            return f"[{', '.join(items)}]"
        attrs = dict(node.attrs)
        value = attrs.get("value") or attrs.get("name") or "None"
        return f"{float(value):g}" if _LONG_FLOAT.fullmatch(value) else value


def tensor_line(node: Node) -> str:
    shape = None if node.shape is None else shape_text(node.shape)
    return " ".join(filter(None, [node.name or node.kind, shape, node.dtype]))
