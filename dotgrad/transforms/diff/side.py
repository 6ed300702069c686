"""One of the two graphs, as it is compared. Rewriting it changes no node's number."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, compress

from dotgrad.layers import Layers, layers_of
from dotgrad.layers.attention import Port
from dotgrad.model import ops
from dotgrad.model.calls import CallGraph
from dotgrad.model.flow import forward_graph
from dotgrad.model.graph import PLAIN_EDGE, EdgeDetail, Graph
from dotgrad.model.node import Constant, Node
from dotgrad.structure.order import linearise


@dataclass(eq=False, repr=False)
class Side:
    """Rewrite it through its methods and `nodes` first, and only then read its properties.

    Attributes:
        file: The graph that the caller gave.
        whole: The graph of the file's `calls`, if those are compared, or else of its ops.
        stored: `whole` without the `unseen` nodes, which the other file cannot have.
        has_flow: Both graphs record what needs no gradient, and the scalars of ops.
        trained_inputs: The names of the inputs that need a gradient, which calls do not tell.
        graph: `stored`, with the ops and edges that need no gradient as ordinary ones.
        nodes: Those of `graph`, as rewritten. So are `inputs` and `details`.
        present: Whether each node takes part in the matching.
        absorbed: For an op, the ops that count as part of it.
        contracted: The ops that stand for a whole module, with any number of results.
        explained: The nodes that a refactoring already describes.
        exclusive: Those of them that count as added or removed.
        is_export: The file tells parameters from inputs, and lists those without a gradient.
        is_computation: False for a plain diagram, in which the order of edges means nothing.
    """

    file: Graph
    whole: Graph
    stored: Graph
    is_second: bool
    calls: CallGraph | None
    has_flow: bool = True
    unseen: Collection[int] = ()
    trained_inputs: Collection[str | None] = ()

    def __post_init__(self) -> None:
        self.graph = graph = forward_graph(self.stored)
        self.nodes, self.inputs, self.details = [*graph.nodes], [*graph.inputs], {**graph.details}
        self.present = bytearray(b"\x01") * len(self.nodes)
        self.absorbed: dict[int, list[int]] = {}
        self._hosts: dict[int, int] = {}
        self.contracted, self.explained, self.exclusive = set[int](), set[int](), set[int]()
        self.tensors = [index for index, node in enumerate(self.nodes) if node.kind != "op"]
        self.op_counts = Counter([node.op for node in self.nodes if node.op is not None])
        self.unit = "call" if self.calls else "op"
        self.is_export = bool(self.calls) or any(self.nodes[index].role for index in self.tensors)
        self.is_computation = graph.directed and (
            bool(self.tensors)
            or any("Backward" in op or ops.category(op) != "other" for op in self.op_counts)
        )
        for node in self.unseen:
            self.present[node] = 0
        for tensor in self.tensors if self.has_flow else ():
            if self.nodes[tensor].status == "frozen":  # It is a weight like any other.
                self.nodes[tensor] = self.nodes[tensor]._replace(kind="leaf")

    def leave_out(self, node: int) -> None:
        self.present[node] = 0
        self.set_inputs(node, [])

    def absorb(self, host: int, parts: Sequence[int], ports: Sequence[Port] | None = None) -> None:
        """Count `parts` as part of `host`, which then takes the edges `ports`, or else its own.

        An edge that comes from a part is replaced by the edges into that part.
        """
        edges: list[Port] = []
        for port in self.ports(host) if ports is None else ports:
            edges += self.ports(self.source(port)) if self.source(port) in parts else [port]
        self.set_inputs(host, edges)
        self.op_counts.setdefault(self.nodes[host].op or "", 0)
        absorbed = self.absorbed.setdefault(host, [])
        for part in parts:
            self.leave_out(part)
            self._hosts[part] = host
            absorbed += [*self.absorbed.pop(part, ()), part]

    def contract(self, members: Sequence[int], op: str, module: str) -> list[int]:
        """Make one op of `members`, in the place of the last. Returns all that it stands for."""
        *parts, host = members
        inside, ports = set(members), self.ports_into(members)
        for user in self.users_of(parts):
            self.redirect(user, inside, host)
        self.nodes[host] = Node("op", op, module=module, call=self.nodes[host].call)
        self.absorb(host, parts, ports)
        self.contracted.add(host)
        return self.with_parts([host])

    def redirect(self, user: int, old: Collection[int], new: int) -> None:
        self.inputs[user] = tuple(new if each in old else each for each in self.inputs[user])
        self._first_consumers[new].append(user)

    def set_inputs(self, node: int, ports: Sequence[Port]) -> None:
        edges = [(self.source(port), self.detail(port)) for port in ports]
        for port in self.ports(node):
            self.details.pop(port, None)
        self.inputs[node] = tuple(source for source, _ in edges)
        for at, (_, detail) in enumerate(edges):
            if detail[1:] != PLAIN_EDGE[1:]:
                self.details[node, at] = detail._replace(slot=None)

    def ports(self, node: int) -> list[Port]:
        return [(node, at) for at in range(len(self.inputs[node]))]

    def ports_into(self, members: Sequence[int]) -> list[Port]:
        """One edge for each value that these nodes take from outside."""
        inside, ports = set(members), chain.from_iterable(map(self.ports, members))
        return [*{self.source(x): x for x in ports if self.source(x) not in inside}.values()]

    def detail(self, port: Port) -> EdgeDetail:
        return self.details.get(port, PLAIN_EDGE)

    def source(self, port: Port) -> int:
        return self.inputs[port[0]][port[1]]

    def users_of(self, nodes: Iterable[int]) -> set[int]:
        """The consumers that these nodes had in the file, or the ops that absorbed those."""
        return {self.host_of(user) for node in nodes for user in self._first_consumers[node]}

    def host_of(self, node: int) -> int:
        while node in self._hosts:
            node = self._hosts[node]
        return node

    def is_op(self, node: int) -> bool:
        return self.nodes[node].kind == "op"

    def family(self, node: int) -> str:
        return ops.family(self.nodes[node].op or "")

    def is_private(self, node: int, family: str) -> bool:
        """Whether the node is an op of that family, and has one consumer."""
        return self.family(node) == family and self.uses[node] == 1

    def of_family(self, *families: str) -> list[int]:
        names = {op for op in self.op_counts if ops.family(op) in families}
        found = enumerate(self.nodes) if names else ()
        return [index for index, node in found if node.op in names and self.present[index]]

    def with_parts(self, nodes: Iterable[int]) -> list[int]:
        """`nodes` and the ops that they absorbed, in the graph's order."""
        return sorted(part for node in nodes for part in (node, *self.absorbed.get(node, ())))

    def spelling(self, node: int) -> list[str]:
        """The ops that the file has for this one."""
        return [self.graph.nodes[part].op or "" for part in self.with_parts([node])]

    def in_file(self, nodes: Iterable[int]) -> tuple[int, ...]:
        """The nodes of the file that these stand for."""
        held = (x for node in nodes for x in self.calls.held[node]) if self.calls else nodes
        return tuple(dict.fromkeys(held))

    def place(self, node: int) -> int:
        """The one node of the file that best stands for this one."""
        return self.calls.places[node] if self.calls else node

    def needs_gradient(self, node: int) -> bool:
        if self.calls:
            return node in self._trained_calls
        record = self.stored.nodes[node]
        return record.kind in ("op", "output") or (record.kind == "leaf" and not record.status)

    def is_unordered(self, node: int) -> bool:
        """Whether the order of the node's inputs does not matter."""
        if not self.is_computation or node in self.contracted:
            return True
        record = self.nodes[node]
        if not ops.is_commutative(record.op or ""):
            return False
        attrs = dict(record.attrs)
        # TorchScript also adds lists and strings, and passes `alpha` as a third input.
        if attrs.get("type", "").endswith(("[]", "str")):
            return False
        alpha = attrs.get("alpha", "1")
        if (record.op or "").startswith("aten::") and len(self.inputs[node]) == 3:
            alpha = dict(self.nodes[self.inputs[node][2]].attrs).get("value", "unknown")
        return alpha.strip("{}") in ("1", "1.", "1.0")

    def is_step(self, node: int) -> bool:
        """Whether the node is an op, and does more than prepare a weight."""
        return self.is_op(node) and not self.layers.weights.prepares(node)

    def data_inputs(self, node: int) -> list[int]:
        """The node's inputs without its weights."""
        return [x for x in self.inputs[node] if x not in self.layers.weights.carried]

    @cached_property
    def uses(self) -> Counter[int]:
        """How many edges leave each node in the file."""
        return Counter(chain(self.graph.outputs, *self.graph.inputs))

    @cached_property
    def _first_consumers(self) -> list[list[int]]:
        return self.graph.consumers()

    @cached_property
    def _trained_calls(self) -> set[int]:
        found: set[int] = set()
        for index, node in enumerate(self.nodes):  # Calls are in forward order.
            sources = (self.source(x) for x in self.ports(index) if not self.detail(x).forward)
            is_trained_input = node.name in self.trained_inputs
            is_start = node.status != "frozen" if node.is_parameter else is_trained_input
            if is_start or not (node.is_discrete or found.isdisjoint(sources)):
                found.add(index)
        return found

    @cached_property
    def records_results(self) -> bool:
        """Whether the file says which result of an op each edge carries."""
        is_script = any(op.startswith(("aten::", "prim::", "onnx::")) for op in self.op_counts)
        return self.is_export or is_script or any(at.result for at in self.graph.details.values())

    @cached_property
    def tokens(self) -> list[str]:
        """What a node must share with its match to count as the same op, or kind of tensor."""
        families = {op: ops.family(op or "") for op in {node.op for node in self.nodes}}
        return [families[x.op] if x.kind == "op" else f"<{x.kind}>" for x in self.nodes]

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
        return [op for op in linearise(self.graph).ops if self.present[op]]

    @cached_property
    def layers_as_stored(self) -> Layers:
        return layers_of(self.stored)

    @cached_property
    def layers(self) -> Layers:
        """The layers of the rewritten graph."""
        if not (self.absorbed or self.explained):
            return self.layers_as_stored
        nodes = [
            node._replace(kind="forward") if stored.kind == "forward" else node
            for node, stored in zip(self.nodes, self.stored.nodes, strict=True)
        ]
        return layers_of(replace(self.graph, nodes=nodes, inputs=self.inputs, details=self.details))

    @property
    def weights(self) -> dict[int, list[int]]:
        """The parameters of each op that computes with any."""
        return self.layers.weights.of

    @cached_property
    def names(self) -> set[str]:
        tensors = (tensor for tensor in self.tensors if tensor not in self.explained)
        return set(filter(None, [self.nodes[tensor].name for tensor in tensors]))

    @cached_property
    def buffers(self) -> dict[str | None, Constant]:
        """The content of the buffers that constants are made of, by name."""
        return {node.name: node.constants[0][1] for node in self.file.nodes if node.constants}

    @cached_property
    def unconnected(self) -> dict[str, int]:
        """The parameters that have no edges, by name."""
        idle = (x for x in self.tensors if self.nodes[x].status and x not in self.explained)
        return {self.nodes[x].name or f"#{x}": x for x in idle if not self.present[x]}
