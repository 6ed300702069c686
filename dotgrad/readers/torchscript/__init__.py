"""TorchScript IR as torch has printed it since 2017, alone or inside a log.

    %y : Tensor = prim::If(%flag)
      block0():
        %a : Tensor = aten::relu(%x)
        -> (%a)
      block1():
        -> (%x)

The `If` is printed first but can only be computed last. So in the graph it follows the nodes of its
blocks, and takes what they yield as further inputs.
"""

from __future__ import annotations

import re

from dotgrad.base import limits
from dotgrad.base.errors import DotgradError
from dotgrad.model.graph import Graph, Scope
from dotgrad.model.names import lineage
from dotgrad.readers.brackets import parenthesised
from dotgrad.readers.dataflow import Dataflow, NodeResult, Use
from dotgrad.readers.source import Source
from dotgrad.readers.torchscript import syntax
from dotgrad.readers.torchscript.syntax import HEADER, TYPED_NODE, VALUE, OpCall, ScriptStatement

_COUNTER = re.compile(r"(?:^|\.)\d{1,9}$")
# A traced module that ran again has `forward1` and so on.
_FORWARD = re.compile(r"forward(\d{0,9})")
_SUBGRAPH_CALL = re.compile(r"\w+::[A-Z]\w*_\d+|prim::fork_\d+|fusion_group_\d+")
_MISPLACED = {
    "block": "this block follows no op; lines are missing",
    "yield": "this `->` ends no block; lines are missing",
    "return": "the graph returns inside a block; a `->` line is missing",
}


def recognises(source: Source) -> bool:
    return any(
        TYPED_NODE.match(line.text) or ("graph(%" in line.text and HEADER.search(line.text))
        for line in source.lines
    )


def read(source: Source) -> list[Graph]:
    graphs = []
    for body in syntax.bodies(source):
        graphs.append(_ScriptGraph(body).graph())
        source.account_for(graphs[-1], [at for each in body for at in each.positions])
    return graphs


class _ScriptGraph(Dataflow):
    """Reads the statements of one graph."""

    def __init__(self, statements: list[ScriptStatement]) -> None:
        super().__init__()
        self._unread = statements[::-1]
        self._types: dict[str, str] = {}
        self._scopes: dict[int, Scope] = {}
        self._classes: dict[str, str] = {}
        self._stage: dict[str, str] = {}
        # What `prim::GetAttr` has shown: the dotted path of each value, and the class at each path.
        self._paths: dict[str, str] = {}
        self._attribute_classes: dict[str, str] = {}

    def graph(self) -> Graph:
        title = self._unread[-1].remark if self._unread[-1].kind == "graph" else ""
        end = self._read_block(depth=0)
        for name in VALUE.findall(parenthesised(end.text) if end else ""):
            use = self._use(name)
            output = syntax.typed(self._types[name])._replace(kind="output", name=_shown(name))
            self.add(output, [use])
        builder = self.builder(range(len(self.nodes)), has_return=end is not None)
        graph = builder.build(keep_order=True)
        graph.title, graph.scopes, graph.classes = title or None, self._scopes, self._classes
        if any(detail.inferred for detail in graph.details.values()):
            graph.caveats.append(
                "a value is changed in place, so later ops take it from that change"
            )
        return graph

    def _read_block(self, depth: int) -> ScriptStatement | None:
        """Read on to the `->` or `return` that ends the block, and return that, if it is there."""
        first = self._unread[-1]
        limits.NESTING.enforce(depth, first.line)
        if depth or first.kind == "graph":
            for name, type_text in syntax.declared_values(parenthesised(self._unread.pop().text)):
                self._declare(name, type_text, is_argument=not depth)
        while self._unread:
            statement = self._unread.pop()
            if statement.kind == "node":
                self._read_op(self._with_module(syntax.call(statement)), depth)
            elif statement.kind == "stage":
                self._stage = {"stage": statement.text.split()[2]}
            elif statement.kind == ("yield" if depth else "return"):
                return statement
            else:
                raise DotgradError(_MISPLACED[statement.kind], line=statement.line)
        return None

    def _read_op(self, call: OpCall, depth: int) -> None:
        uses = [self._use(name) for name in call.inputs]
        blocks: list[range] = []
        changed: dict[NodeResult, NodeResult] = {}
        while self._unread and self._unread[-1].kind == "block":
            start, label = len(self.nodes), f"block{len(blocks)}"
            with self.branch() as writes:
                end = self._read_block(depth + 1)
                yielded = [
                    self._use(name, label) for name in VALUE.findall(end.text if end else "")
                ]
            outer = {storage: writer for storage, writer in writes.items() if storage.node < start}
            stated = {use.value for use in yielded}
            unstated = [writer for writer in dict.fromkeys(outer.values()) if writer not in stated]
            uses += yielded + [Use(writer, inferred=True, label=label) for writer in unstated]
            changed |= outer
            blocks.append(range(start, len(self.nodes)))

        attrs = dict(call.node.attrs) | self._stage
        op, _ = self.add(call.node._replace(attrs=tuple(attrs.items())), uses)
        for branch, block in enumerate(blocks):
            for inner in block:
                self._scopes.setdefault(inner, Scope(op, branch))
        self._classes.update(call.classes)
        kind = call.node.op or ""
        if _SUBGRAPH_CALL.fullmatch(kind):
            self.subgraphs.append(kind)
        if kind.startswith("aten::") and call.inputs:
            self.note_effect(
                kind.removeprefix("aten::"), NodeResult(op), self._value(call.inputs[0])
            )
        for result, (name, type_text) in enumerate(call.results):
            self.values[name], self._types[name] = NodeResult(op, result), type_text
        # What a block changed in place becomes a further result of the op.
        for result, storage in enumerate(changed, len(call.results)):
            self.last_writers[storage] = NodeResult(op, result)

    def _with_module(self, call: OpCall) -> OpCall:
        """Turn a call of a submodule's `forward` into an op of that module's class."""
        if call.node.op not in ("prim::GetAttr", "prim::CallMethod") or not call.inputs:
            return call
        attrs, owner = dict(call.node.attrs), call.inputs[0]
        name, path = attrs.pop("name", ""), self._paths.get(owner, "")
        classes = self._attribute_classes
        if self._types.get(owner, "").startswith("__torch__"):
            classes[path] = self._types[owner].rpartition(".")[2]
        if call.node.op == "prim::GetAttr":
            self._paths.update((result, f"{path}.{name}".lstrip(".")) for result, _ in call.results)
            limits.NESTING.enforce(path.count("."))
        elif path and path in classes and (method := _FORWARD.fullmatch(name)):
            number = int(method[1]) if method[1] else None
            node = call.node._replace(
                op=classes[path], module=path, call=number, attrs=tuple(attrs.items())
            )
            around = {each: classes[each] for each in ("", *lineage(path)) if each in classes}
            return call._replace(node=node, classes=around)
        return call

    def _use(self, name: str, label: str | None = None) -> Use:
        return self.use(self._value(name), label=label)

    def _value(self, name: str) -> NodeResult:
        if value := self.values.get(name):
            return value
        self.undefined.append(f"%{name}")
        return self._declare(name, "")

    def _declare(self, name: str, type_text: str, *, is_argument: bool = False) -> NodeResult:
        """Add an input. The number of a graph's argument is its position, so it can be its name."""
        node = syntax.typed(type_text)._replace(
            name=f"%{name}" if is_argument and name.isdecimal() else _shown(name),
            role="parameter" if name.endswith((".weight", ".bias")) else None,
        )
        self.values[name] = value = self.add(node)
        self._types[name] = type_text
        return value


def _shown(name: str) -> str | None:
    """`%x.1` is `x` and `%7` has no name: the numbers shift with every edit of the model."""
    return _COUNTER.sub("", name) or None
