"""What each box says."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import cast, get_args

from dotgrad.base.wording import counted, listed, rounded, shape_text
from dotgrad.layers import TYPES, Layers
from dotgrad.model.findings import Finding, Severity
from dotgrad.model.hierarchy import Block, Change, Figure, Instance, Item, blocks_in, ops_in
from dotgrad.model.names import CONTAINERS, relative, short_path, span_name
from dotgrad.view import variation
from dotgrad.view.block_text import BlockText
from dotgrad.view.bodies import Bodies, class_of
from dotgrad.view.layer_text import LayerText, tensor_line
from dotgrad.view.measures import scale_of
from dotgrad.view.parts import Box, ColorBy, Role
from dotgrad.view.steps import Steps
from dotgrad.view.tidying import in_lines

_DIFFERENCES_SHOWN = 2
_LONG_NAME = 24


class BoxMaker:
    """Names are shown relative to `within`, the module that the surrounding frame is."""

    def __init__(self, figure: Figure, color_by: ColorBy, is_tidied: bool = False) -> None:
        self.figure, self.color_by, self.is_tidied = figure, color_by, is_tidied
        self.steps = Steps(figure)
        self.graph, self.layers = self.steps.graph, self.steps.layers
        self.bodies = Bodies(figure, self.layers)
        self.text = BlockText(self.steps)
        self._returned = self.steps.names(None, of_results=True)
        self._scale = None if color_by == "op" else scale_of(figure.graph, color_by)
        self.verbatim = self.graph.facts.verbatim_labels
        self._groups = {group.module: group for group in figure.groups or ()}
        self._findings: dict[int, list[Finding]] = {}
        self._variation: dict[Block, tuple[list[str], str | None]] = {}
        for finding in figure.findings:
            for node in finding.nodes:
                self._findings.setdefault(node, []).append(finding)

    def label(self, index: int) -> str:
        node = self.graph.nodes[index]
        if node.kind == "leaf" and self.graph.inputs[index] and not node.name:
            return "requires_grad_()"
        return self.steps.layer(index).type if node.op else node.name or node.kind

    def op(self, box_id: str, index: int, within: str | None) -> Box:
        """The box of an op, or of the layer that ends in it."""
        layers, text = self.layers, LayerText(self.steps, index, self.figure.params)
        layer, (title, *details) = text.layer, text.lines(within)
        box = Box(box_id, "op", title, details, text.tooltip(), frozen=text.is_frozen)
        box.category = layers.category(layers.layer(index) if layer.type in TYPES else layer)
        box.inferred = layer.inferred or self._has_inferred_module(index)
        nodes = [layers.result(layer), *text.members, *text.operands]
        return self._annotated(box, list(dict.fromkeys(nodes)))

    def _has_inferred_module(self, op: int) -> bool:
        layers = self.layers
        return bool(self._groups) and op not in layers.stated and bool(layers.module(op))

    def tensor(self, box_id: str, index: int, within: str | None) -> Box:
        node = self.graph.nodes[index]
        title = relative(node.name, within) or self.label(index)
        if node.kind == "output" and (node.name or "0").isdigit() and self.figure.items:
            returned = (
                self._returned.get(self.steps.origin(each)) for each in self.graph.inputs[index]
            )
            title = next(returned, None) or f"output {node.name or ''}".strip()
        spelled = shape_text if node.is_parameter else self.steps.shape_text
        facts = [None if node.shape is None else spelled(node.shape)]
        is_learned = index in self.steps.learned
        if is_learned:
            title = ".".join(title.removesuffix(".weight").split(".")[-1:])
            facts.append(None if node.status else "learned")
        facts += [node.dtype if node.shape is None or node.role == "input" else None, node.status]
        details = list(filter(None, [" · ".join(filter(None, facts))]))
        if self.is_tidied and len(title) > _LONG_NAME and "." in title and node.kind == "output":
            start = max(title.rstrip("0123456789.").rfind("."), 0)
            details[:0], title = [title[:start]] * bool(start), title[start:].lstrip(".")
        details += [f"also {listed(node.aliases)}"] * bool(node.aliases and node.kind == "output")
        role = "idle" if node.status else cast("Role", node.kind)
        box = Box(box_id, role, title, details, tensor_line(node))
        box.category = "linear" if is_learned and not node.status else None
        return self._annotated(box, [index])

    def parameters(self, box_id: str, leaves: list[int], within: str | None) -> Box:
        """One box for the parameters of a module."""
        nodes = [self.graph.nodes[leaf] for leaf in leaves]
        title = relative(nodes[0].owner, within) or "parameters"
        tooltip = "\n".join(map(tensor_line, nodes))
        return self._annotated(Box(box_id, "leaf", title, [self.tally(leaves)], tooltip), leaves)

    def idle(self, box_id: str, status: str, leaves: list[int]) -> Box:
        """One box for parameters that take no part in the graph, for one reason."""
        nodes = [self.graph.nodes[leaf] for leaf in leaves]
        names = list(dict.fromkeys(node.owner or node.name or "?" for node in nodes))
        details = [self.tally(leaves), listed(names, most=2)]
        if cuts := list(dict.fromkeys(node.source for node in nodes if node.source)):
            details.append(f"cut at {listed(cuts, most=1)}")
        tooltip = "\n".join(map(tensor_line, nodes))
        return self._annotated(Box(box_id, "idle", status, details, tooltip), leaves)

    def block(self, box_id: str, block: Block, nodes: list[int], within: str | None) -> Box:
        """`nodes` are the block's ops and the parameters that they use."""
        modules = [module for instance in block.instances for module in instance.modules]
        name, tooltip = relative(block.name, within), [block.name]
        if within and block.name == span_name(modules):
            name = span_name(filter(None, (relative(module, within) for module in modules)))
        trained, frozen = self._trained_and_frozen(nodes)
        details: list[str | None]
        if block.template is None:
            is_grouping = self.figure.groups is not None or block.title in CONTAINERS
            title, other = (name, block.title) if is_grouping else (block.title, name)
            details = [other if title else None, *self.contents(block, nodes)]
            title = title or other or ""
            if self.figure.groups is None:
                details += [", ".join(self.text.words(block)), self.text.result(block)]
        else:
            kind = class_of(block)
            title = kind or name or block.title or f"Block {block.letter}"
            phrases, sharing = self._differences(block)
            # A diff draws only the bodies that changed, so other pointers would lead nowhere.
            has_body = not self.figure.changes or self.change(nodes) == "changed"
            types = None if kind else self.text.layer_types(block)
            has_pointer = has_body and not (block.is_closed or types)
            facts = [
                self.bodies.pointer(block, title) if has_pointer else None,
                "in parallel" if block.kind == "parallel" else None,
                _parameter_text(trained, frozen, sharing),
            ]
            words = [block.note, *self.text.words(block)]
            summary = " ".join(
                filter(None, [" · ".join(filter(None, facts)), self.text.result(block)])
            )
            details = [name and short_path(name) if kind else types]
            details += [*in_lines(words), summary]
            details += phrases[:_DIFFERENCES_SHOWN]
            if more := phrases[_DIFFERENCES_SHOWN:]:
                details.append(more[0] if len(more) == 1 else f"and {len(more):,} more differences")
            tooltip += [None if block.name else f"block {block.letter}", *phrases]
            if len(block.instances) > 1:
                title = f"({title})" if " × " in title else title
                title += f" ×{len(block.instances):,}"
        text = "\n".join(filter(None, tooltip)) or title
        box = Box(box_id, "block", title, list(filter(None, details)), text)
        box.block, box.frozen = block, bool(frozen and not trained)
        constants = self.layers.wiring.constants
        box.is_constant = bool(constants) and constants.issuperset(block.ops())
        box.repeats = len(block.instances)
        return self._annotated(box, nodes)

    def _differences(self, block: Block) -> tuple[list[str], str | None]:
        if block not in self._variation:
            model = self.bodies.drawn(block)
            own = _compared(block, self.layers)
            drawn = _compared(replace(model, instances=model.instances[:1]), self.layers)
            phrases = variation.differences(self.layers, own)
            is_drawn = any(drawn.instances[0] == each for each in own.instances[:2])
            # A class's panel says which instance it shows, and claims nothing of the others.
            is_told = self.is_tidied and self.layers.has_modules
            is_told = is_told and bool(class_of(block) or self.text.layer_types(block))
            if not is_drawn and not is_told and not self.figure.changes:
                phrases += variation.departures(self.layers, own, drawn)
            self._variation[block] = phrases, variation.sharing(self.layers, own)
        return self._variation[block]

    def contents(self, block: Block, nodes: Sequence[int]) -> list[str]:
        """How much a module or a section holds: its parameters, then its layers or ops."""
        inside = [node for node in nodes if self.is_op(node) and self.steps.has_box(node)]
        text = counted(len(inside), self.figure.level)
        if guessed := sum(map(self._has_inferred_module, inside)):
            text += f", {guessed:,} inferred"
        if len(inside) == 1:
            text = self.label(inside[0]).partition("\n")[0]
            text = "" if text in (block.title or "") else text
        if group := self._groups.get(block.name or "") if block.kind == "module" else None:
            return [self.tally(group.leaves), text]
        return [" · ".join(filter(None, [text, _parameter_text(*self._trained_and_frozen(nodes))]))]

    def _trained_and_frozen(self, nodes: Sequence[int]) -> tuple[int, int]:
        held = self.layers.weights.carried.keys() & nodes
        frozen = [leaf for leaf in held if self.graph.nodes[leaf].status == "frozen"]
        count = self.graph.parameter_count
        return count(held.difference(frozen)), count(frozen)

    def tally(self, leaves: Sequence[int]) -> str:
        count = self.graph.parameter_count(leaves)
        return counted(len(leaves), "tensor") + (f" · {counted(count, 'param')}" if count else "")

    def is_op(self, index: int) -> bool:
        return self.graph.nodes[index].kind == "op"

    def change(self, nodes: Sequence[int], *, is_block: bool = True) -> Change | None:
        """`added` or `removed` if all the ops are, and `changed` for any other difference."""
        changes, hidden = self.figure.changes, self.steps.hidden
        if not changes or changes.keys().isdisjoint(nodes):
            return None
        if not is_block and {changes.get(node) for node in nodes} <= {"rewired", None}:
            return None
        own = [n for n in nodes if self.is_op(n) and n not in hidden]
        # A diff takes constants for arguments, and does not mark the ops that build them.
        own = [n for n in own if n in changes or n not in self.layers.wiring.constants]
        states = {changes.get(node) for node in own or nodes}
        whole: tuple[Change, ...] = ("added", "removed")
        return next((state for state in whole if states == {state}), "changed")

    def _annotated(self, box: Box, nodes: list[int]) -> Box:
        box.nodes = nodes
        if nodes and box.block is None and self.graph.nodes[nodes[0]].role != "input":
            box.is_constant = nodes[0] in self.layers.wiring.constants
        box.change = self.change(nodes, is_block=box.role == "block")
        if self._scale is not None:
            measure, box.measure = self._scale.measure, self._scale.of(nodes, box.role == "op")
            shows_count = self.color_by == "params" and box.role in ("block", "idle")
            if box.measure is not None and not shows_count:
                box.details.append(measure.phrase.format(measure.text(box.measure)))
        if self.figure.remarks and box.role != "block":
            box.details += dict.fromkeys(filter(None, map(self.figure.remarks.get, nodes)))
        if self._findings:
            found = [finding for node in nodes for finding in self._findings.get(node, ())]
            # A box says itself what is frozen, and an adapter beside frozen weights is trained.
            if found := [each for each in found if each.rule != "frozen" or box.role == "idle"]:
                box.severity = max((each.severity for each in found), key=get_args(Severity).index)
                rules = ", ".join(dict.fromkeys(each.rule for each in found))
                if rules == box.title:
                    box.title = f"! {rules}"
                else:
                    box.details.append(f"! {rules}")
        return box


def _compared(block: Block, layers: Layers) -> Block:
    """A block less its experts, which differ with the data, and less the moves of any learned
    tensor, which the last of its users hosts."""

    def kept(items: Sequence[Item]) -> list[Item]:
        routed = {op for each in blocks_in(items) if each.title == "Experts" for op in each.ops()}
        own = (op for op in ops_in(items) if op not in routed)
        return [op for op in own if layers.weights.carried.get(op) not in layers.learned]

    if block.title == "Experts" and block.kind == "routing":
        return replace(block, instances=[Instance(None, [])])
    if not (layers.learned or layers.mixtures):
        return block
    return replace(
        block, instances=[each._replace(items=kept(each.items)) for each in block.instances]
    )


def _parameter_text(trained: int, frozen: int, sharing: str | None = None) -> str | None:
    count = " ".join(filter(None, [rounded(trained + frozen), sharing, "params"]))
    if frozen:
        return f"{count}, {rounded(trained)} trained" if trained else f"{count}, frozen"
    return count if trained else None
