"""TorchScript IR as torch has printed it since 2017, alone or inside a log.

    %y : Tensor = prim::If(%flag)
      block0():
        %a : Tensor = aten::relu(%x)
        -> (%a)
      block1():
        -> (%x)

The `If` is printed first but can only be computed last. So an op waits until its blocks are read,
follows their nodes in the graph, and takes what they yield as further inputs.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from dotgrad.base import limits
from dotgrad.base.errors import DotgradError
from dotgrad.base.wording import listed
from dotgrad.model.builder import GraphBuilder
from dotgrad.model.graph import EdgeDetail, Graph, Scope
from dotgrad.model.node import Node
from dotgrad.readers.brackets import parenthesised
from dotgrad.readers.mutations import Mutations, NodeResult
from dotgrad.readers.source import Source
from dotgrad.readers.torchscript import syntax
from dotgrad.readers.torchscript.statements import HEADER, TYPED_NODE, Statement, statements

_COUNTER = re.compile(r"(?:^|\.)\d{1,9}$")
# A traced module that ran again has `forward1` and so on.
_FORWARD = re.compile(r"forward(\d{0,9})")
_SUBGRAPH_CALL = re.compile(r"\w+::[A-Z]\w*_\d+|prim::fork_\d+|fusion_group_\d+")


def recognises(source: Source) -> bool:
    return any(
        TYPED_NODE.match(line.text) or ("graph(%" in line.text and HEADER.search(line.text))
        for line in source.lines
    )


def read(source: Source) -> list[Graph]:
    bodies: list[list[Statement]] = []
    for statement in statements(source.lines):
        source.understood.update(statement.positions)
        if statement.kind != "brace":
            if not bodies or statement.kind == "graph" or bodies[-1][-1].kind == "return":
                bodies.append([])
            bodies[-1].append(statement)
    graphs = []
    for body in bodies:
        assembler = _GraphAssembler()
        for statement in body:
            assembler.take(statement)
        graphs.append(assembler.finish(complete=body[-1].kind == "return"))
        source.account_for(graphs[-1], [at for each in body for at in each.positions])
    return graphs


class _Input(NamedTuple):
    value: NodeResult
    label: str | None = None
    inferred: bool = False


@dataclass
class _PendingOp:
    """An op that may still get blocks. `written` are the outer values that those change."""

    call: syntax.OpCall
    inputs: list[_Input]
    written: list[NodeResult] = field(default_factory=list)
    nested: list[tuple[int, int]] = field(default_factory=list)
    blocks: int = 0


class _GraphAssembler:
    """One graph, statement by statement."""

    def __init__(self) -> None:
        self._builder = GraphBuilder()
        self._values: dict[str, NodeResult] = {}
        self._types: dict[str, str] = {}
        self._mutations = Mutations()
        self._paths: dict[str, str] = {}
        self._holders: dict[str, tuple[tuple[str, str], ...]] = {}
        self._undefined: list[str] = []
        self._owners: list[_PendingOp] = []
        self._pending: _PendingOp | None = None
        self._stage: tuple[tuple[str, str], ...] = ()

    def take(self, statement: Statement) -> None:
        if statement.kind == "block":
            self._open_block(statement)
        else:
            self._place_pending()
        match statement.kind:
            case "graph" | "block":
                if statement.kind == "graph":
                    self._builder.graph.title = statement.remark or None
                for name, type_text in syntax.declared_values(parenthesised(statement.text)):
                    self._declare(name, type_text, numbered=statement.kind == "graph")
            case "node":
                call = self._with_module(syntax.call(statement))
                self._pending = _PendingOp(call, [self._input(name) for name in call.inputs])
            case "yield":
                self._close_block(statement)
            case "return":
                self._return(statement)
            case "stage":
                self._stage = (("stage", statement.text.split()[2]),)

    def finish(self, *, complete: bool) -> Graph:
        self._place_pending()
        while self._owners:
            self._pending = self._owners.pop()
            self._place_pending()
        graph = self._builder.build(keep_order=True)
        if not complete:
            graph.caveats.append("the text stops before the graph's `return`, so ops are missing")
        if self._undefined:
            graph.caveats.append(
                f"lines are missing: nothing defines {listed(self._undefined)} (shown as inputs)"
            )
        if any(detail.inferred for detail in graph.details.values()):
            graph.caveats.append(
                "a value is changed in place, so later ops take it from that change"
            )
        ops = dict.fromkeys(node.op for node in graph.nodes)
        if calls := [op for op in ops if op and _SUBGRAPH_CALL.fullmatch(op)]:
            graph.caveats.append(f"what runs inside {listed(calls)} is a separate graph")
        return graph

    def _with_module(self, call: syntax.OpCall) -> syntax.OpCall:
        """A call of a submodule's `forward` as an op of that module's class."""
        node, attrs = call.node, dict(call.node.attrs)
        owner = call.inputs[0] if call.inputs else ""
        if node.op == "prim::GetAttr" and call.results:
            path = f"{self._paths.get(owner, '')}.{attrs.get('name', '')}".lstrip(".")
            limits.NESTING.enforce(path.count("."))
            self._paths[call.results[0][0]] = path
            if self._types.get(owner, "").startswith("__torch__"):
                holder = (self._paths.get(owner, ""), self._types[owner].rpartition(".")[2])
                self._holders[call.results[0][0]] = (*self._holders.get(owner, ()), holder)
        method = _FORWARD.fullmatch(attrs.pop("name", ""))
        if node.op != "prim::CallMethod" or method is None or owner not in self._paths:
            return call
        path, class_name = self._paths[owner], self._types[owner].rpartition(".")[2]
        node = node._replace(
            op=class_name or node.op,
            module=path,
            call=int(method[1]) if method[1] else None,
            attrs=tuple(attrs.items()),
        )
        return call._replace(node=node, classes=(*self._holders.get(owner, ()), (path, class_name)))

    def _open_block(self, statement: Statement) -> None:
        if self._pending is None:
            raise DotgradError("this block follows no op; lines are missing", line=statement.line)
        self._pending.blocks += 1
        self._owners.append(self._pending)
        self._mutations.open_block(len(self._builder.graph.nodes))
        self._pending = None
        limits.NESTING.enforce(len(self._owners), statement.line)

    def _close_block(self, statement: Statement) -> None:
        if not self._owners:
            raise DotgradError("this `->` ends no block; lines are missing", line=statement.line)
        owner = self._owners[-1]
        label = f"block{owner.blocks - 1}"
        yielded = [self._input(name, label) for name in syntax.used_values(statement.text)]
        written = self._mutations.close_block()
        stated = {each.value for each in yielded}
        unstated = [value for value in dict.fromkeys(written.values()) if value not in stated]
        owner.inputs += yielded + [_Input(value, label, inferred=True) for value in unstated]
        owner.written += written
        self._pending = self._owners.pop()

    def _return(self, statement: Statement) -> None:
        if self._owners:
            raise DotgradError(
                "the graph returns inside a block; a `->` line is missing", line=statement.line
            )
        for name in syntax.used_values(parenthesised(statement.text)):
            source = self._input(name)
            output = syntax.typed(self._types[name])._replace(kind="output", name=_shown(name))
            self._connect(source, self._add(output))

    def _place_pending(self) -> None:
        if self._pending is None:
            return
        waiting, self._pending = self._pending, None
        node = waiting.call.node
        index = self._add(node._replace(attrs=tuple(dict(node.attrs + self._stage).items())))
        for source in waiting.inputs:
            self._connect(source, index)
        graph = self._builder.graph
        graph.scopes.update((inner, Scope(index, branch)) for inner, branch in waiting.nested)
        graph.classes.update(waiting.call.classes)
        for name in waiting.call.inputs[:1]:
            self._mutations.note(node.op or "", NodeResult(index), self._values[name])
        for result, (name, type_text) in enumerate(waiting.call.results):
            self._values[name], self._types[name] = NodeResult(index, result), type_text
        # What a block changed leaves it through its owner, as a further result.
        for result, value in enumerate(dict.fromkeys(waiting.written), len(waiting.call.results)):
            self._mutations.write(value, NodeResult(index, result))

    def _input(self, name: str, label: str | None = None) -> _Input:
        if name not in self._values:
            self._undefined.append(f"%{name}")
            self._declare(name, "")
        current = self._mutations.current(self._values[name])
        return _Input(current, label, inferred=current != self._values[name])

    def _declare(self, name: str, type_text: str, *, numbered: bool = False) -> None:
        """The number of a graph's input is its position, so it can serve as a name."""
        shown = f"%{name}" if numbered and name.isdecimal() else _shown(name)
        node = syntax.typed(type_text)._replace(name=shown)
        if name.endswith((".weight", ".bias")):
            node = node._replace(role="parameter")
        self._values[name], self._types[name] = NodeResult(self._add(node)), type_text

    def _add(self, node: Node) -> int:
        index = self._builder.add(node)
        if self._owners:
            self._owners[-1].nested.append((index, self._owners[-1].blocks - 1))
        return index

    def _connect(self, source: _Input, target: int) -> None:
        detail = EdgeDetail(None, source.inferred, source.label, source.value.result)
        self._builder.connect(source.value.node, target, detail)


def _shown(name: str) -> str | None:
    """`%x.1` is `x` and `%7` has no name: the numbers shift with every edit of the model."""
    return _COUNTER.sub("", name) or None
