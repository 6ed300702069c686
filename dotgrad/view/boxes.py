"""Makes the boxes of a figure, and marks them with changes, measures and findings."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import cast, get_args

from dotgrad.base.wording import listed, shape_text
from dotgrad.model.findings import Finding, Severity
from dotgrad.model.hierarchy import Block
from dotgrad.model.names import relative
from dotgrad.view.block_boxes import BlockBoxes, parameter_text
from dotgrad.view.bodies import Bodies
from dotgrad.view.layer_boxes import LayerBoxes, tensor_line
from dotgrad.view.measures import scale_of
from dotgrad.view.parts import Box, BoxRole, ColorBy, dotted
from dotgrad.view.visible import Visible

_LONG_NAME = 24


class BoxMaker:
    """Names are shown relative to `within`, the module that the surrounding frame is."""

    def __init__(self, visible: Visible, color_by: ColorBy) -> None:
        self.visible, self.graph, self.color_by = visible, visible.graph, color_by
        self.bodies = Bodies(visible)
        self.blocks, self._layers = BlockBoxes(visible, self.bodies), LayerBoxes(visible)
        # A block's box takes a pass over all its ops, and fitting a page draws it many times.
        self._block = cache(lambda block, within: self._marked(self.blocks.box(block, within)))
        self._returned = visible.names(None, of_results=True)
        self._scale = None if color_by == "op" else scale_of(visible.figure.graph, color_by)
        self._findings: dict[int, list[Finding]] = {}
        for finding in visible.figure.findings:
            for node in finding.nodes:
                self._findings.setdefault(node, []).append(finding)

    def node(self, index: int, within: str | None) -> Box:
        """The box of a tensor, of an op, or of the layer that ends in that op."""
        make = self._layers.box if self.visible.is_op(index) else self._tensor
        return self._marked(make(index, within))

    def block(self, block: Block, within: str | None) -> Box:
        box = self._block(block, within)
        return replace(box, details=[*box.details])

    def _tensor(self, index: int, within: str | None) -> Box:
        visible, node = self.visible, self.graph.nodes[index]
        title = relative(node.name, within) or visible.label(index)
        is_output = node.kind == "output"
        if is_output and (node.name or "0").isdigit() and visible.figure.items:
            returned = (self._returned.get(visible.origin(it)) for it in self.graph.inputs[index])
            title = next(returned, None) or f"output {node.name or ''}".strip()
        spelled = shape_text if node.is_parameter else visible.shape_text
        facts = [None if node.shape is None else spelled(node.shape)]
        if is_learned := index in visible.learned:
            title = title.removesuffix(".weight").rpartition(".")[2]
            facts.append(None if node.status else "learned")
        facts += [node.dtype if node.shape is None or node.role == "input" else None, node.status]
        details = [dotted(*facts)]
        if visible.is_picture and len(title) > _LONG_NAME and is_output:
            start = max(title.rstrip("0123456789.").rfind("."), 0)
            details[:0], title = [title[:start]], title[start:].lstrip(".")
        details += [f"also {listed(node.aliases)}"] * bool(node.aliases and is_output)
        role = "idle" if node.status else cast("BoxRole", node.kind)
        box = Box(role, title, [*filter(None, details)], tensor_line(node), [index])
        box.category = "linear" if is_learned and not node.status else None
        return box

    def parameters(self, leaves: list[int], within: str | None, status: str | None = None) -> Box:
        """One box for the parameters of a module, or for all that one `status` keeps unused."""
        nodes = [self.graph.nodes[leaf] for leaf in leaves]
        title = status or relative(nodes[0].owner, within) or "parameters"
        details = [parameter_text(leaves, self.graph.parameter_count(leaves))]
        if status:
            details.append(listed([*{node.owner or node.name or "?": 0 for node in nodes}], most=2))
            if cuts := list(dict.fromkeys(node.source for node in nodes if node.source)):
                details.append(f"cut at {listed(cuts, most=1)}")
        tooltip = "\n".join(map(tensor_line, nodes))
        return self._marked(Box("idle" if status else "leaf", title, details, tooltip, leaves))

    def _marked(self, box: Box) -> Box:
        nodes, remarks = box.nodes, self.visible.figure.remarks
        if box.block is None and self.graph.nodes[nodes[0]].role != "input":
            box.is_constant = nodes[0] in self.visible.constants
        box.change = self.visible.change(nodes, is_block=box.role == "block")
        if self._scale is not None:
            measure, box.measure = self._scale.measure, self._scale.of(nodes, box.role == "op")
            shows_count = self.color_by == "params" and box.role in ("block", "idle")
            if box.measure is not None and not shows_count:
                box.details.append(measure.phrase.format(measure.text(box.measure)))
        if remarks and not (box.block and box.change):
            box.details += dict.fromkeys(filter(None, map(remarks.get, nodes)))
        found = [it for node in nodes if self._findings for it in self._findings.get(node, ())]
        # A box says itself what is frozen, and an adapter beside frozen weights is trained.
        if found := [each for each in found if each.rule != "frozen" or box.role == "idle"]:
            box.severity = max((each.severity for each in found), key=get_args(Severity).index)
            rules = ", ".join(dict.fromkeys(each.rule for each in found))
            if rules == box.title:
                box.title = f"! {rules}"
            else:
                box.details.append(f"! {rules}")
        return box
