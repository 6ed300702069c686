"""What the box of a layer, or of an op, says."""

from __future__ import annotations

import re

from dotgrad.base.wording import clipped, listed, shape_text
from dotgrad.layers import TYPES, Layer
from dotgrad.model import ops
from dotgrad.model.hierarchy import Params
from dotgrad.model.names import lineage, relative, short_path
from dotgrad.model.node import Node
from dotgrad.view.steps import Steps

_OPERANDS_LISTED = 3
_LITERALS_WIDTH = 40
_LONG_FLOAT = re.compile(r"-?[0-9]+\.[0-9]{8,}(?:e[-+][0-9]+)?")


class LayerText:
    """
    Attributes:
        members: The layer's ops, with the moves that it hosts.
        operands: The nodes that are written inside the box: parameters, buffers and literals.
    """

    def __init__(self, steps: Steps, last: int, params: Params) -> None:
        self.steps, self.layers, self.graph = steps, steps.layers, steps.graph
        self.last, self.layer, self.params = last, steps.layer(last), params
        self.moves = self.layers.moves_by_layer.get(last, []) if steps.by_layer else []
        self.members = sorted(self.layer.ops + self.moves)
        self.operands = _operands(steps, self.layer)
        nodes = map(self.graph.nodes.__getitem__, self.operands)
        self.tensors = [node for node in nodes if node.kind != "op"]
        self.leaves = [node for node in self.tensors if node.role != "buffer"]
        self.is_frozen = {leaf.status for leaf in self.leaves} == {"frozen"}

    def lines(self, within: str | None) -> list[str]:
        """The title, then the details. Names are relative to the module `within`."""
        node = self.graph.nodes[self.layer.main]
        module = self.layers.stated.get(self.last) if self.steps.by_layer else node.module
        names = [] if self.graph.facts.verbatim_labels else [relative(module, within), node.name]
        if module in self.steps.holders:  # It is only one step of that module.
            names = names[1:]
        is_named = self.layer.type in (*TYPES, self.graph.classes.get(module or ""))
        helper = None if is_named else self.steps.helpers.get(self.last)
        result, sizes = self._shapes(), self._literals()
        if self.layers.category(self.layer) == "arithmetic" and not is_named and not helper:
            names += [relative(each.name, within) for each in self.tensors if each.role == "buffer"]
        if self.leaves and self.params == "inline":
            name, weights = self._parameters(module, within)
            # A norm's vectors say nothing that the shape of its result does not.
            is_plain = result and ops.category(self.layer.type) == "norm"
            names = [] if is_plain and name == "weight" else [name]
            sizes = [] if is_plain else [*filter(None, [weights]), *sizes]
        # A bare index, as in a Sequential, would read as a size.
        paths = [f"[{name}]" if name.isdigit() else short_path(name) for name in names if name]
        facts = " · ".join(filter(None, [*dict.fromkeys(paths), *sizes, "frozen" * self.is_frozen]))
        words = self.steps.words.of(self.layer) if self.steps.by_layer else []
        result = " ".join(filter(None, [", ".join(words), "" if self._keeps_shape() else result]))
        is_short = result.startswith("→") and not sizes
        details = [f"{facts} {result}".strip()] if is_short else filter(None, [facts, result])
        if helper and not helper.startswith("_") and helper.lower() != self.layer.type.lower():
            return [helper, *details]
        return [*self._title().split("\n"), *details]

    def _keeps_shape(self) -> bool:
        """Whether a layer without matrices hands on the shape that it takes, which says nothing."""
        layers, nodes, category = self.layers, self.graph.nodes, self.layers.category(self.layer)
        if not self.steps.by_layer or category not in ("norm", "activation", "arithmetic"):
            return False
        sources = (each for op in self.layer.ops for each in self.graph.inputs[op])
        made = [layers.origins.get(each, each) for each in sources if each not in self.layer.ops]
        shapes = {nodes[op].shape for op in [self.last, *self._moves_after()]}
        return any({nodes[op].shape} == shapes and nodes[op].op for op in made)

    def tooltip(self) -> str:
        nodes, last, main = self.graph.nodes, self.last, self.graph.nodes[self.layer.main]
        lines = [", ".join(nodes[op].op or "" for op in self.members), nodes[last].name]
        lines += [nodes[last].module, main.source, *map(tensor_line, self.tensors)]
        lines += [
            f"{key} = {value}"
            for op in self.layers.steps(self.layer) or [last]
            for key, value in nodes[op].attrs
        ]
        if last in self.graph.scopes:
            lines.append(f"in block{self.graph.scopes[last].branch}")
        return "\n".join(filter(None, lines))

    def _title(self) -> str:
        if self.last in self.steps.bookkeeping.joins:
            return "Cat"
        if self.layer.type != "LoRA":
            return self.layer.type
        shapes = [self.graph.nodes[leaf].shape or () for leaf in self.layers.parameters(self.layer)]
        return f"{'Conv' if max(map(len, shapes)) > 2 else 'Linear'} + LoRA"

    def _parameters(self, module: str | None, within: str | None) -> tuple[str | None, str]:
        """Such as `conv1` and `64×3×7×7 + bias`."""
        leaves = self.leaves
        if self.layer.type == "LoRA":
            return relative(module, within), ""
        weights = [leaf for leaf in leaves if "bias" not in (leaf.name or "").rpartition(".")[2]]
        has_bias = len(leaves) == 2 and len(weights) == 1
        shown = weights if has_bias else leaves
        owner, role = shown[0].owner, (shown[0].name or "").rpartition(".")[2]
        is_whole_module = module in self.graph.classes and (
            module not in self.steps.holders or (self.layer.type in TYPES and len(leaves) > 2)
        )
        if is_whole_module and (len(leaves) > 2 or role == "weight"):
            matrices = [leaf for leaf in shown if leaf.elements not in (leaf.shape or ())]
            name, shown = relative(module, within), matrices or shown
        elif len({leaf.owner for leaf in leaves}) > 1 or role not in ("weight", ""):
            name = listed([relative(leaf.name, within) or "?" for leaf in shown], most=1)
        elif owner and self.layer.main not in self.layers.stated:
            name = f"tied to {relative(owner, within) or owner}"
        else:
            is_inside = module in lineage(owner or "")
            name = relative(owner if is_inside else module or owner, within) or role
        shapes = [shape_text(leaf.shape) for leaf in shown if leaf.shape is not None]
        text = ", ".join(shapes[:_OPERANDS_LISTED]) + ", …" * (len(shapes) > _OPERANDS_LISTED)
        others = [
            each for leaf in shown for each in (leaf.name or "", *leaf.aliases) if leaf.aliases
        ]
        if tied := [each for each in others if module not in lineage(each)]:
            text += f", tied to {short_path(tied[0].rpartition('.')[0])}"
        return name, text + " + bias" * has_bias

    def _moves_after(self) -> list[int]:
        """The hidden moves of its own that its result goes through."""
        nodes, origins = self.graph.nodes, self.layers.origins
        around = (None, "", *lineage(nodes[self.last].module or ""))
        return [op for op in self.moves if origins[op] == self.last and nodes[op].module in around]

    def _shapes(self) -> str:
        """The result's shape, and what hidden moves then make of it."""
        steps, nodes, moves = self.steps, self.graph.nodes, self._moves_after()
        shape, after = nodes[self.last].shape, nodes[moves[-1] if moves else self.last].shape
        if self.last in self.layers.wiring.constants:  # Its moves may be of other constants.
            shape = after = nodes[self.layers.result(self.layer)].shape
        if shape is None:
            return ""
        text = f"→ {steps.shape_text(shape)}"
        if split := steps.words.split(self.last, moves):
            return f"{text}, {split}"
        is_picked = any(self.layers.wiring.labels[move] in ops.SELECTIONS for move in moves)
        is_one_view = len({self.graph.inputs[move][0] for move in moves}) == len(moves)
        if after in (None, shape) or (is_picked and not is_one_view):
            return text
        return f"{text}, as {steps.shape_text(after or ())}"

    def _literals(self) -> list[str]:
        literals = self.layers.wiring.literals
        if self.last in literals:
            return [self._literal(self.last)]
        values = [self._literal(each) for each in self.graph.inputs[self.last] if each in literals]
        is_inline = values and self.params != "nodes"
        return [clipped(", ".join(values), _LITERALS_WIDTH)] if is_inline else []

    def _literal(self, index: int) -> str:
        """A constant's value, an attribute's name, or a list of those."""

        def text(node: int) -> str:
            attrs = dict(self.graph.nodes[node].attrs)
            value = attrs.get("value") or attrs.get("name") or "None"
            return f"{float(value):g}" if _LONG_FLOAT.fullmatch(value) else value

        if ops.label(self.graph.nodes[index].op or "") != "ListConstruct":
            return text(index)
        inputs = self.graph.inputs
        items = ("[…]" if inputs[item] else text(item) for item in inputs[index])
        return f"[{', '.join(items)}]"


def _operands(steps: Steps, layer: Layer) -> list[int]:
    inputs = steps.graph.inputs
    found: dict[int, None] = {}
    for source in [source for op in layer.ops for source in inputs[op]]:
        if not steps.is_inline(source):  # It may be a slice of a buffer.
            source = steps.layers.origins[source] if source in steps.hidden else source
        while steps.is_inline(source):
            found[source] = None
            if source not in steps.layers.wiring.moves:
                break
            source = inputs[source][0]
    return list(found)


def tensor_line(node: Node) -> str:
    shape = None if node.shape is None else shape_text(node.shape)
    return " ".join(filter(None, [node.name or node.kind, shape, node.dtype]))
