"""What each box says."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import get_args

from dotgrad import ops
from dotgrad.layers import TYPES, Layer
from dotgrad.model.findings import Finding, Severity
from dotgrad.model.hierarchy import Block, Change, Figure
from dotgrad.model.measures import MEASURES
from dotgrad.model.names import CONTAINERS, lineage, span_name
from dotgrad.model.node import Node
from dotgrad.view import variation
from dotgrad.view.bodies import Bodies
from dotgrad.view.measures import measured
from dotgrad.view.parts import Box, ColorBy
from dotgrad.view.steps import Steps
from dotgrad.wording import clipped, counted, listed, rounded, shape_text

_DIFFERENCES_SHOWN = 2
_OPERANDS_LISTED = 3
_LITERALS_WIDTH = 40
_LONG_FLOAT = re.compile(r"-?[0-9]+\.[0-9]{8,}(?:e[-+][0-9]+)?")


class BoxMaker:
    """Names are shown relative to `within`, the module that the surrounding frame is."""

    def __init__(self, figure: Figure, color_by: ColorBy) -> None:
        self.figure, self.graph, self.color_by = figure, figure.graph, color_by
        self.steps, self.bodies = Steps(figure), Bodies(figure)
        self.layers = self.steps.layers
        self.verbatim = self.graph.facts.verbatim_labels
        self._literals = self.layers.wiring.literals
        self._groups = {group.module: group for group in figure.groups or ()}
        self._findings: dict[int, list[Finding]] = {}
        self._variation: dict[Block, tuple[list[str], str | None]] = {}
        for finding in figure.findings:
            for node in finding.nodes:
                self._findings.setdefault(node, []).append(finding)

    def label(self, index: int) -> str:
        node = self.graph.nodes[index]
        return self.steps.layer(index).type if node.op else node.name or node.kind

    def operands(self, members: Sequence[int]) -> list[int]:
        """The nodes that are written inside the box of some ops."""
        inputs = self.graph.inputs
        found: dict[int, None] = {}
        for source in [source for op in members for source in inputs[op]]:
            while self.steps.is_inline(source):
                found[source] = None
                if source not in self.layers.wiring.moves:
                    break
                source = inputs[source][0]
        return list(found)

    def op(self, box_id: str, index: int, within: str | None) -> Box:
        """The box of an op, or of the layer that ends in it."""
        layers, layer = self.layers, self.steps.layer(index)
        node = self.graph.nodes[layer.main]
        operands = self.operands(layer.ops)
        leaves = [self.graph.nodes[each] for each in operands if not self.is_op(each)]
        guests = layers.guests.get(index, []) if self.steps.by_layer else []
        title, *details = layer.type.split("\n")
        module = layers.stated.get(index) if self.steps.by_layer else node.module
        facts = [] if self.verbatim else [relative(module, within), node.name]
        shapes = self._shapes(index, guests)
        if leaves and self.figure.params == "inline":
            facts = self._parameter_facts(layer, leaves, module, within, bool(shapes))
        values = [
            self._literal(each) for each in self.graph.inputs[index] if each in self._literals
        ]
        if values and self.figure.params != "nodes":
            facts.append(clipped(", ".join(values), _LITERALS_WIDTH))
        elif index in self._literals:
            facts.append(self._literal(index))
        facts = list(filter(None, facts))
        # Beside a name there is room for the result's shape; beside a weight's shape, none.
        if (
            shapes.startswith("→")
            and len(facts) == 1
            and (not leaves or layer.type.endswith("Norm"))
            and not values
        ):
            details.append(f"{facts[0]} {shapes}")
        else:
            details += filter(None, [" · ".join(filter(None, facts)), shapes])
        members = sorted(layer.ops + guests)
        box = Box(box_id, "op", title, details, self._tooltip(layer, members, leaves))
        box.category = layers.category(layers.layer(index) if layer.type in TYPES else layer)
        box.inferred = layer.inferred or self._has_inferred_module(index)
        return self._annotated(
            box, list(dict.fromkeys([layers.result(layer), *members, *operands]))
        )

    def _shapes(self, last: int, guests: list[int]) -> str:
        """The result's shape, between those that hidden moves make before and after."""
        nodes, moves = self.graph.nodes, self.layers.wiring.moves
        shape = nodes[last].shape
        if shape is None:
            return ""
        moved = [op for op in guests if op not in self.layers.weights.carried]
        after = [nodes[op].shape for op in moved if self.layers.origins[op] == last]
        before = [op for op in moved if self.steps.layer(self.layers.origins[op]).ops[-1] != last]
        taken = [nodes[op].shape for op in before if nodes[op].shape != nodes[moves[op]].shape]
        text = f"→ {shape_text(shape)}"
        if taken and taken[-1] is not None and taken[-1] != shape:
            text = f"{shape_text(taken[-1])} {text}"
        if after and after[-1] is not None and after[-1] != shape:
            text += f", as {shape_text(after[-1])}"
        return text

    def _tooltip(self, layer: Layer, members: list[int], leaves: list[Node]) -> str:
        nodes, last = self.graph.nodes, layer.ops[-1]
        lines = [", ".join(nodes[op].op or "" for op in members), nodes[last].name]
        lines += [nodes[last].module, nodes[layer.main].source, *map(_tensor_line, leaves)]
        lines += [f"{key} = {value}" for key, value in nodes[layer.main].attrs]
        if last in self.graph.scopes:
            lines.append(f"in block{self.graph.scopes[last].branch}")
        return "\n".join(filter(None, lines))

    def _has_inferred_module(self, op: int) -> bool:
        layers = self.layers
        return bool(self._groups) and op not in layers.stated and bool(layers.module(op))

    def tensor(self, box_id: str, index: int, within: str | None) -> Box:
        node = self.graph.nodes[index]
        title = relative(node.name, within) or self.label(index)
        facts = [node.dtype if node.shape is None else shape_text(node.shape), node.status]
        details = list(filter(None, [" · ".join(filter(None, facts))]))
        box = Box(box_id, "idle" if node.status else node.kind, title, details, _tensor_line(node))
        return self._annotated(box, [index])

    def parameters(self, box_id: str, leaves: list[int], within: str | None) -> Box:
        """One box for the parameters of a module."""
        nodes = [self.graph.nodes[leaf] for leaf in leaves]
        title = relative(nodes[0].owner, within) or "parameters"
        tooltip = "\n".join(map(_tensor_line, nodes))
        return self._annotated(Box(box_id, "leaf", title, [self.tally(leaves)], tooltip), leaves)

    def idle(self, box_id: str, status: str, leaves: list[int]) -> Box:
        """One box for parameters that take no part in the graph, for one reason."""
        nodes = [self.graph.nodes[leaf] for leaf in leaves]
        names = list(dict.fromkeys(node.owner or node.name or "?" for node in nodes))
        details = [self.tally(leaves), listed(names, most=2)]
        if cuts := list(dict.fromkeys(node.source for node in nodes if node.source)):
            details.append(f"cut at {listed(cuts, most=1)}")
        tooltip = "\n".join(map(_tensor_line, nodes))
        return self._annotated(Box(box_id, "idle", status, details, tooltip), leaves)

    def block(self, box_id: str, block: Block, nodes: list[int], within: str | None) -> Box:
        """`nodes` are the block's ops and the parameters that they use."""
        modules = [module for instance in block.instances for module in instance.modules]
        name, tooltip = relative(block.name, within), [block.name]
        if within and block.name == span_name(modules):
            name = span_name(filter(None, (relative(module, within) for module in modules)))
        details: list[str | None]
        if block.template is None:
            is_grouping = self.figure.groups is not None or block.title in CONTAINERS
            title, other = (name, block.title) if is_grouping else (block.title, name)
            details = [other if title else None, *self.contents(block, nodes)]
            title = title or other or ""
        else:
            title = block.title or name or f"Block {block.letter}"
            phrases, sharing = self._differences(block)
            count = self.graph.parameter_count(nodes)
            # A diff draws only the bodies that changed, so other pointers would lead nowhere.
            has_body = not self.figure.changes or self.change(nodes) == "changed"
            facts = [
                self.bodies.pointer(block, title) if has_body else None,
                "in parallel" if block.kind == "parallel" else None,
                " ".join(filter(None, [rounded(count), sharing, "params"])) if count else None,
            ]
            details = [name if block.title else None, " · ".join(filter(None, facts)), block.note]
            details += phrases[:_DIFFERENCES_SHOWN]
            if more := phrases[_DIFFERENCES_SHOWN:]:
                details.append(more[0] if len(more) == 1 else f"and {len(more):,} more differences")
            tooltip += [f"block {block.letter}", *phrases]
            title += f" ×{len(block.instances):,}" if len(block.instances) > 1 else ""
        text = "\n".join(filter(None, tooltip)) or title
        box = Box(box_id, "block", title, list(filter(None, details)), text)
        box.block = block
        return self._annotated(box, nodes)

    def _differences(self, block: Block) -> tuple[list[str], str | None]:
        if block not in self._variation:
            phrases, drawn = variation.differences(self.layers, block), self.bodies.drawn(block)
            if drawn.instances[0] is not block.instances[0] and not self.figure.changes:
                phrases += variation.departures(self.layers, block, drawn)
            self._variation[block] = phrases, variation.sharing(self.layers, block)
        return self._variation[block]

    def contents(self, block: Block, nodes: Sequence[int]) -> list[str]:
        """How much a module or a section holds: its parameters, then its layers or ops."""
        inside = [node for node in nodes if self.is_op(node) and self.steps.has_box(node)]
        text = counted(len(inside), self.figure.level)
        if guessed := sum(map(self._has_inferred_module, inside)):
            text += f", {guessed:,} inferred"
        if len(inside) == 1:
            text = self.label(inside[0]).partition("\n")[0]
        if group := self._groups.get(block.name or "") if block.kind == "module" else None:
            return [self.tally(group.leaves), text]
        count = self.graph.parameter_count(nodes)
        return [f"{text} · {rounded(count)} params" if count else text]

    def tally(self, leaves: Sequence[int]) -> str:
        count = self.graph.parameter_count(leaves)
        return counted(len(leaves), "tensor") + (f" · {counted(count, 'param')}" if count else "")

    def is_op(self, index: int) -> bool:
        return self.graph.nodes[index].kind == "op"

    def change(self, nodes: Sequence[int]) -> Change | None:
        """`added` or `removed` if all the ops are, and `changed` for any other difference."""
        changes = self.figure.changes
        if not changes or changes.keys().isdisjoint(nodes):
            return None
        states = {changes.get(node) for node in [n for n in nodes if self.is_op(n)] or nodes}
        return states.pop() or "changed" if len(states) == 1 else "changed"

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

    def _parameter_facts(
        self, layer: Layer, leaves: list[Node], module: str | None, within: str | None, brief: bool
    ) -> list[str | None]:
        """Such as `conv1` and `64×3×7×7 + bias`. If `brief`, a norm's vectors go unsaid."""
        if layer.type == "LoRA":
            rank = min(size or 0 for leaf in leaves for size in (leaf.shape or ())[:2])
            return [relative(module, within), f"r={rank}"]
        weights = [leaf for leaf in leaves if "bias" not in (leaf.name or "").rpartition(".")[2]]
        has_bias = len(leaves) == 2 and len(weights) == 1
        shown = weights if has_bias else leaves
        role = (shown[0].name or "").rpartition(".")[2]
        if len({leaf.owner for leaf in leaves}) == 1 and role in ("weight", ""):
            owner = shown[0].owner
            is_inside = owner and module in lineage(owner)
            name = relative(owner if is_inside else module or owner, within) or role
            is_tied = module is None and shown[0].owner and layer.main not in self.layers.stated
            name = f"tied to {name}" if is_tied else name
        else:
            name = listed([relative(leaf.name, within) or "?" for leaf in shown], most=1)
        if brief and ops.category(layer.type) == "norm":
            return [name]
        shapes = [shape_text(leaf.shape) for leaf in shown if leaf.shape is not None]
        text = ", ".join(shapes[:_OPERANDS_LISTED]) + ", …" * (len(shapes) > _OPERANDS_LISTED)
        return [name, text + " + bias" * has_bias]

    def _annotated(self, box: Box, nodes: list[int]) -> Box:
        box.nodes = nodes
        box.change = self.change(nodes)
        if self.color_by != "op":
            measure = MEASURES[self.color_by]
            box.measure = measured(self.graph, nodes, measure, box.role == "op")
            shows_count = self.color_by == "params" and box.role in ("block", "idle")
            if box.measure is not None and not shows_count:
                box.details.append(measure.phrase.format(measure.text(box.measure)))
        if self.figure.remarks and box.role != "block":
            box.details += dict.fromkeys(filter(None, map(self.figure.remarks.get, nodes)))
        if self._findings:
            found = [finding for node in nodes for finding in self._findings.get(node, ())]
            if found:
                box.severity = max((each.severity for each in found), key=get_args(Severity).index)
                rules = ", ".join(dict.fromkeys(each.rule for each in found))
                if rules == box.title:
                    box.title = f"! {rules}"
                else:
                    box.details.append(f"! {rules}")
        return box


def relative(name: str | None, within: str | None) -> str | None:
    """`name` without the modules that the surrounding frame has named already.

    >>> relative("layer1.0.conv", "layer1.0"), relative("net.layer1.0", "net.layer1")
    ('conv', 'layer1.0')
    """
    if name is None or not within or name == within:
        return None if name == within else name
    for outer in reversed(lineage(within)):
        rest = name.removeprefix(f"{outer}.")
        if rest != name and not rest[:1].isdigit():
            return rest
    return name


def _tensor_line(node: Node) -> str:
    shape = None if node.shape is None else shape_text(node.shape)
    return " ".join(filter(None, [node.name or node.kind, shape, node.dtype]))
