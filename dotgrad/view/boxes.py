"""What each box says."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import chain
from typing import get_args

from dotgrad import ops
from dotgrad.model.findings import Finding, Severity
from dotgrad.model.hierarchy import Block, Change, Figure
from dotgrad.model.measures import MEASURES
from dotgrad.model.names import lineage
from dotgrad.model.node import Node
from dotgrad.view.measures import measured
from dotgrad.view.parts import Box, ColorBy
from dotgrad.wording import clipped, counted, listed, rounded, shape_text

_OPERAND_PREPARATIONS = ("Transpose", "Expand", "Cast")
_OPERANDS_LISTED = 3
_LITERALS_WIDTH = 40
_LONG_FLOAT = re.compile(r"-?[0-9]+\.[0-9]{8,}(?:e[-+][0-9]+)?")
_TENSOR_TITLES = {"leaf": "leaf", "output": "output", "saved": "saved", "value": "value"}


class BoxMaker:
    """Names are shown relative to `within`, the module that the surrounding frame is."""

    def __init__(self, figure: Figure, color_by: ColorBy) -> None:
        self.figure, self.graph, self.color_by = figure, figure.graph, color_by
        self.verbatim = self.graph.facts.verbatim_labels
        self._literals = ops.literals([node.op for node in self.graph.nodes], self.graph.inputs)
        self._groups = {group.module: group for group in figure.groups or ()}
        self._findings: dict[int, list[Finding]] = {}
        for finding in figure.findings:
            for node in finding.nodes:
                self._findings.setdefault(node, []).append(finding)

    def label(self, node: Node) -> str:
        if node.op is None:
            return node.name or _TENSOR_TITLES[node.kind]
        return node.op if self.verbatim else ops.label(node.op)

    def is_inline(self, index: int, used: bool = True) -> bool:
        """Whether a node is written inside the box of its user: a parameter, or a constant."""
        node = self.graph.nodes[index]
        if self.figure.params == "nodes" or self.verbatim:
            return False
        if index in self._literals or not used:
            return index in self._literals
        if node.op is None:
            return node.kind == "leaf" and node.is_parameter
        sources = self.graph.inputs[index]
        return (
            len(sources) == 1
            and ops.label(node.op) in _OPERAND_PREPARATIONS
            and self.graph.nodes[sources[0]].kind == "leaf"
            and self.graph.nodes[sources[0]].is_parameter
        )

    def operands(self, op: int) -> list[int]:
        """The nodes that are written inside an op's box."""
        direct = [source for source in self.graph.inputs[op] if self.is_inline(source)]
        behind = [self.graph.inputs[each] for each in direct if each not in self._literals]
        return list(dict.fromkeys(chain(direct, *behind)))

    def op(self, box_id: str, index: int, within: str | None) -> Box:
        node, operands = self.graph.nodes[index], self.operands(index)
        inline = [self.graph.nodes[operand] for operand in operands]
        leaves = [each for each in inline if each.op is None]
        title, *details = self.label(node).split("\n")
        facts = [relative(node.module, within), node.name if not self.verbatim else None]
        if self.verbatim:
            facts = []
        elif leaves:
            weight = max(leaves, key=lambda leaf: len(leaf.shape or ()))
            title = "Linear" if title == "MatMul" and len(weight.shape or ()) == 2 else title
            if self.figure.params == "inline":
                facts = [*self._parameter_facts(leaves, node.module, within)]
        values = [
            self._literal(each) for each in self.graph.inputs[index] if each in self._literals
        ]
        if values and self.figure.params != "nodes":
            facts.append(clipped(", ".join(values), _LITERALS_WIDTH))
        elif index in self._literals:
            facts.append(self._literal(index))
        details += filter(None, [" · ".join(filter(None, facts))])
        if node.shape is not None:
            # Beside a module's name there is room for the result's shape; beside a weight's, none.
            before = details.pop() if details and not inline else ""
            details.append(f"{before} → {shape_text(node.shape)}".lstrip())
        tooltip = [node.op, node.name, node.module, node.source, *map(_tensor_line, leaves)]
        tooltip += [f"{key} = {value}" for key, value in node.attrs]
        if index in self.graph.scopes:
            tooltip.append(f"in block{self.graph.scopes[index].branch}")
        box = Box(box_id, "op", title, details, "\n".join(filter(None, tooltip)))
        box.category = "other" if self.verbatim else ops.category(node.op or "")
        box.inferred = index in self.figure.inferred and bool(self.figure.modules[index])
        return self._annotated(box, [index, *operands])

    def tensor(self, box_id: str, index: int, within: str | None) -> Box:
        node = self.graph.nodes[index]
        title = relative(node.name, within) or self.label(node)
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
        name = relative(block.name, within)
        repeats = f" ×{len(block.instances):,}" if len(block.instances) > 1 else ""
        details: list[str | None]
        if block.template is None:
            title = name or block.title or ""
            details = [block.title if name else None, *self.contents(block, nodes)]
        else:
            title = (block.title or name or f"Block {block.letter}") + repeats
            count = self.graph.parameter_count(nodes)
            # A diff draws only the bodies that changed, so other letters would point nowhere.
            has_body = not self.figure.changes or self.change(nodes) == "changed"
            facts = [
                f"block {block.letter}" if has_body and (block.title or name) else None,
                "in parallel" if block.kind == "parallel" else None,
                f"{rounded(count)} params" if count else None,
            ]
            details = [name if block.title else None, " · ".join(filter(None, facts)), block.note]
        box = Box(box_id, "block", title, list(filter(None, details)), block.name or title)
        box.block = block
        return self._annotated(box, nodes)

    def contents(self, block: Block, nodes: Sequence[int]) -> list[str]:
        """How much a module or a section holds: its parameters, then its ops."""
        inside = [node for node in nodes if self.is_op(node)]
        guessed = len(self.figure.inferred.intersection(inside))
        text = counted(len(inside), "op") + (f", {guessed:,} inferred" if guessed else "")
        if len(inside) <= 2:
            text = self.label(self.graph.nodes[inside[-1]]).partition("\n")[0] if inside else text
        group = self._groups.get(block.name or "") if block.kind == "module" else None
        return [self.tally(group.leaves), text] if group else [text]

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
        self, leaves: list[Node], module: str | None, within: str | None
    ) -> list[str | None]:
        """Such as `conv1` and `64×3×7×7 + bias`."""
        weights = [leaf for leaf in leaves if "bias" not in (leaf.name or "").rpartition(".")[2]]
        has_bias = len(leaves) == 2 and len(weights) == 1
        shown = weights if has_bias else leaves
        role = (shown[0].name or "").rpartition(".")[2]
        if len({leaf.owner for leaf in leaves}) == 1 and role in ("weight", ""):
            name = relative(module or shown[0].owner, within) or role
        else:
            name = listed([relative(leaf.name, within) or "?" for leaf in shown], most=1)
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
            return rest[1:-1] if rest.startswith("{") and rest.endswith("}") else rest
    return name


def _tensor_line(node: Node) -> str:
    shape = None if node.shape is None else shape_text(node.shape)
    return " ".join(filter(None, [node.name or node.kind, shape, node.dtype]))
