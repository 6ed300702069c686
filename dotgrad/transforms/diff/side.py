"""One graph as the comparison sees it: the same node numbers, less what is mere spelling."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import compress

from dotgrad import ops
from dotgrad.layers import Layers, layers_of
from dotgrad.model.graph import Graph
from dotgrad.model.node import Node
from dotgrad.structure.order import linear_order


class Side:
    """Edit it through `absorb`, `leave_out` and the two lists, and only then read its properties.

    Attributes:
        nodes: As in the graph, but an op that stands for several is named for what they do.
        present: Whether each node takes part.
        absorbed: For an op, the ops that are counted as part of it.
        fused_calls: Ops that stand for a whole call of a module.
        vocabulary: The op names of the graph.
        is_export: The source tells parameters from inputs, and lists those without a gradient.
        is_whole_model: It also recorded the data flow, and the scalars of ops.
        is_printout: The source is `print(model)`, so the attributes are the modules' settings.
        is_computation: Not so for a plain diagram, in which the order of edges means nothing.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = list(graph.nodes)
        self.inputs = list(graph.inputs)
        self.present = bytearray(b"\x01") * len(self.nodes)
        self.absorbed: dict[int, list[int]] = {}
        self.fused_calls: set[int] = set()
        self.tensors = [index for index, node in enumerate(self.nodes) if node.kind != "op"]
        self.vocabulary = {node.op for node in self.nodes if node.op is not None}
        self.is_export = any(self.nodes[index].role for index in self.tensors)
        self.is_whole_model = graph.facts.idle_ops is not None
        self.is_printout = graph.facts.printed_settings
        self.devices = {(self.nodes[x].device or "").partition(":")[0] for x in self.tensors} - {""}
        self.is_computation = graph.directed and (
            bool(self.tensors)
            or any("Backward" in op or ops.category(op) != "other" for op in self.vocabulary)
        )

    def leave_out(self, node: int) -> None:
        self.present[node] = 0
        self.inputs[node] = ()

    def absorb(self, host: int, parts: Iterable[int]) -> None:
        for part in parts:
            self.leave_out(part)
            self.absorbed.setdefault(host, []).extend([*self.absorbed.pop(part, ()), part])

    def with_parts(self, nodes: Iterable[int]) -> list[int]:
        """`nodes` and the ops that they absorbed, in the graph's order."""
        return sorted(part for node in nodes for part in (node, *self.absorbed.get(node, ())))

    def spelling(self, node: int) -> list[str]:
        """The ops that the source wrote for this one."""
        return [self.graph.nodes[part].op or "" for part in self.with_parts([node])]

    def is_op(self, node: int) -> bool:
        return self.nodes[node].kind == "op"

    def is_unordered(self, node: int) -> bool:
        """Whether the order of the node's inputs is of no consequence."""
        if not self.is_computation or node in self.fused_calls:
            return True
        record = self.nodes[node]
        if record.op not in self._commutative:
            return False
        attrs = dict(record.attrs)
        # TorchScript also adds lists and strings, and passes `alpha` as a third input.
        if attrs.get("type", "").endswith(("[]", "str")):
            return False
        alpha = attrs.get("alpha", "1")
        if (record.op or "").startswith("aten::") and len(self.inputs[node]) == 3:
            alpha = dict(self.nodes[self.inputs[node][2]].attrs).get("value", "unknown")
        return alpha.strip("{}") in ("1", "1.", "1.0")

    @cached_property
    def _commutative(self) -> set[str]:
        return set(filter(ops.is_commutative, self.vocabulary))

    @cached_property
    def records_results(self) -> bool:
        """Whether the source says which result of an op each edge carries."""
        is_script = any(op.startswith(("aten::", "prim::", "onnx::")) for op in self.vocabulary)
        return self.is_export or is_script or any(at.result for at in self.graph.details.values())

    @cached_property
    def tokens(self) -> list[str]:
        """What a node must share with its match to count as the same op, or kind of tensor."""
        families = {op: ops.family(op) for op in {node.op for node in self.nodes} if op is not None}
        return [families[n.op or ""] if n.kind == "op" else f"<{n.kind}>" for n in self.nodes]

    @cached_property
    def consumers(self) -> list[list[int]]:
        """For each node, the targets of its edges, once for each edge."""
        return replace(self.graph, inputs=self.inputs).consumers()

    @cached_property
    def ops(self) -> list[int]:
        """The ops in the graph's own order, which follows the order of arguments."""
        is_op = self.present.copy()
        for tensor in self.tensors:
            is_op[tensor] = 0
        return list(compress(range(len(is_op)), is_op))

    @cached_property
    def line(self) -> list[int]:
        """The ops in an order that keeps blocks whole and does not depend on that of arguments."""
        return [op for op in linear_order(self.graph) if self.present[op]]

    @cached_property
    def layers(self) -> Layers:
        """Those of the graph in its plain spelling, where a fused bias is its product's own."""
        if not self.absorbed:
            return layers_of(self.graph)
        return layers_of(replace(self.graph, nodes=self.nodes, inputs=self.inputs))

    @property
    def weights(self) -> dict[int, list[int]]:
        """For each op that computes with parameters, those."""
        return self.layers.weights.of

    def is_step(self, node: int) -> bool:
        """Whether the node is an op, and does more than prepare a weight."""
        return self.is_op(node) and not self.layers.weights.prepares(node)

    def data_inputs(self, node: int) -> list[int]:
        """The node's inputs less its weights."""
        return [x for x in self.inputs[node] if x not in self.layers.weights.carried]

    @cached_property
    def names(self) -> set[str]:
        return set(filter(None, [self.nodes[tensor].name for tensor in self.tensors]))

    @cached_property
    def unconnected(self) -> dict[str, int]:
        """The parameters that have no edges, by name."""
        found: Iterable[tuple[int, Node]] = ((index, self.nodes[index]) for index in self.tensors)
        return {node.name or f"#{index}": index for index, node in found if node.status}
