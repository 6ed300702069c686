"""One graph as the comparison sees it: the same node numbers, less what is mere spelling."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, compress
from typing import NamedTuple

from dotgrad.layers import Layers, layers_of
from dotgrad.layers.attention import Port
from dotgrad.model import ops
from dotgrad.model.calls import CallGraph
from dotgrad.model.flow import forward_graph, stored_graph
from dotgrad.model.graph import PLAIN_EDGE, EdgeDetail, Graph
from dotgrad.model.node import Constant, Node
from dotgrad.structure.order import linear_order


class Source(NamedTuple):
    """
    Attributes:
        file: As it was given.
        graph: What is compared: the file's ops, or the graph of its `calls`.
    """

    file: Graph
    graph: Graph
    calls: CallGraph | None = None


class Side:
    """Edit it through its methods and `nodes`, and only then read its other properties.

    Attributes:
        file: The whole graph of `origin`.
        unseen: Its nodes that are not compared.
        stored: The graph less those.
        graph: The same, with the ops and edges that need no gradient as ordinary ones.
        has_flow: Both graphs record what needs no gradient, and the scalars of ops.
        has_calls: The ops are torch calls, with all their arguments.
        seeds: The names of the inputs that need a gradient, where the graph does not say.
        nodes: As in the graph, but an op that stands for several is named for what they do.
        present: Whether each node takes part.
        absorbed: For an op, the ops that are counted as part of it.
        contracted: Those hosts that stand for ops of any kind, with any number of results.
        explained: The nodes that a refactoring already describes.
        fused_calls: The hosts that stand for a whole call of a module.
        vocabulary: The op names of the graph.
        is_export: The source tells parameters from inputs, and lists those without a gradient.
        is_printout: The source is `print(model)`, so the attributes are the modules' settings.
        is_computation: Not so for a plain diagram, in which the order of edges means nothing.
    """

    def __init__(
        self, origin: Source, stored: Graph, unseen: Collection[int] = (), *, has_flow: bool = False
    ) -> None:
        self.origin, self.file, self.stored, self.unseen = origin, origin.graph, stored, unseen
        self.has_flow, self.has_calls = has_flow, origin.calls is not None
        self.unit = "call" if self.has_calls else "op"
        self.seeds: Collection[str | None] = ()
        self.graph = graph = forward_graph(stored)
        self.details = dict(graph.details)
        self.nodes = list(graph.nodes)
        self.inputs = list(graph.inputs)
        self.present = bytearray(b"\x01") * len(self.nodes)
        self.absorbed: dict[int, list[int]] = {}
        self._hosts: dict[int, int] = {}
        self.contracted: set[int] = set()
        self.explained: set[int] = set()
        self.fused_calls: set[int] = set()
        self.tensors = [index for index, node in enumerate(self.nodes) if node.kind != "op"]
        self.op_counts = Counter([node.op for node in self.nodes if node.op is not None])
        self.vocabulary = set(self.op_counts)
        self.is_export = self.has_calls or any(self.nodes[index].role for index in self.tensors)
        self.is_printout = graph.facts.printed_settings
        self.is_computation = graph.directed and (
            bool(self.tensors)
            or any("Backward" in op or ops.category(op) != "other" for op in self.vocabulary)
        )

        for node in unseen:
            self.present[node] = 0
        for tensor in self.tensors if has_flow else ():
            if self.nodes[tensor].status == "frozen":  # It is a weight like any other.
                self.nodes[tensor] = self.nodes[tensor]._replace(kind="leaf")

    def leave_out(self, node: int) -> None:
        self.present[node] = 0
        self._set_inputs(node, [])

    def set_aside(self, nodes: Iterable[int]) -> None:
        for node in nodes:
            self.leave_out(node)
            self.explained.add(node)

    def absorb(self, host: int, parts: Iterable[int], inputs: Sequence[Port]) -> None:
        """Count `parts` as part of `host`, which then takes what arrived at `inputs`."""
        self._set_inputs(host, inputs)
        self.vocabulary.update(filter(None, [self.nodes[host].op]))
        absorbed = self.absorbed.setdefault(host, [])
        for part in parts:
            self.leave_out(part)
            self._hosts[part] = host
            absorbed += [*self.absorbed.pop(part, ()), part]

    def contract(self, members: Sequence[int], node: Node) -> None:
        """Make one op of `members`, in the place of the last. It takes what they took."""
        *parts, host = members
        inside = set(members)
        ports = [port for member in members for port in self.ports(member)]
        taken = {self.source(port): port for port in ports if self.source(port) not in inside}
        for user in self.users_of(parts):
            self.redirect(user, inside, host)
        self.nodes[host] = node
        self.absorb(host, parts, list(taken.values()))
        self.contracted.add(host)

    def users_of(self, nodes: Iterable[int]) -> set[int]:
        """The consumers that these nodes had in the file, or the ops that absorbed those."""
        return {self.host_of(user) for node in nodes for user in self._first_consumers[node]}

    def host_of(self, node: int) -> int:
        while not self.present[node] and node in self._hosts:
            node = self._hosts[node]
        return node

    def redirect(self, user: int, old: Collection[int], new: int) -> None:
        self.inputs[user] = tuple(new if each in old else each for each in self.inputs[user])
        self._first_consumers[new].append(user)

    def _set_inputs(self, node: int, ports: Sequence[Port]) -> None:
        edges = [(self.source(port), self.detail(port)) for port in ports]
        for port in self.ports(node):
            self.details.pop(port, None)
        self.inputs[node] = tuple(source for source, _ in edges)
        for at, (_, detail) in enumerate(edges):
            if (detail := detail._replace(slot=None)) != PLAIN_EDGE:
                self.details[node, at] = detail

    def ports(self, node: int) -> list[Port]:
        return [(node, at) for at in range(len(self.inputs[node]))]

    def detail(self, port: Port) -> EdgeDetail:
        return self.details.get(port, PLAIN_EDGE)

    def source(self, port: Port) -> int:
        return self.inputs[port[0]][port[1]]

    @cached_property
    def _first_consumers(self) -> list[list[int]]:
        return self.graph.consumers()

    @cached_property
    def uses(self) -> Counter[int]:
        """How many edges leave each node in the file."""
        return Counter(chain(self.graph.outputs, *self.graph.inputs))

    def is_private(self, node: int, family: str | None = None) -> bool:
        """Whether `node` is an op, of that family if one is given, and has one consumer."""
        op = self.nodes[node].op
        return op is not None and family in (None, ops.family(op)) and self.uses[node] == 1

    def only_user(self, node: int) -> int | None:
        return next(iter(self.users_of([node])), None) if self.is_private(node) else None

    def family(self, node: int) -> str:
        return ops.family(self.nodes[node].op or "")

    def has(self, *families: str) -> bool:
        return any(ops.family(op) in families for op in self.vocabulary)

    def spelled(self, accepts: Callable[[str], bool]) -> list[int]:
        """The ops whose name passes the test."""
        names = set(filter(accepts, self.vocabulary))
        found = enumerate(self.nodes) if names else ()
        return [index for index, node in found if node.op in names and self.present[index]]

    def of_family(self, family: str) -> list[int]:
        return self.spelled(lambda op: ops.family(op) == family)

    def with_parts(self, nodes: Iterable[int]) -> list[int]:
        """`nodes` and the ops that they absorbed, in the graph's order."""
        return sorted(part for node in nodes for part in (node, *self.absorbed.get(node, ())))

    def spelling(self, node: int) -> list[str]:
        """The ops that the source wrote for this one."""
        return [self.graph.nodes[part].op or "" for part in self.with_parts([node])]

    def is_op(self, node: int) -> bool:
        return self.nodes[node].kind == "op"

    def is_vector(self, node: int) -> bool:
        record = self.nodes[node]
        return (record.kind == "leaf" or record.is_parameter) and len(record.shape or ()) == 1

    def is_move(self, node: int) -> bool:
        """Whether the op only reshapes its input or takes a part of it."""
        op = self.nodes[node].op or ""
        return ops.is_move(op) and ops.label(op) != "Cast"

    def needs_gradient(self, node: int) -> bool:
        if self.has_calls:
            return node in self._trained
        record = self.stored.nodes[node]
        return record.kind in ("op", "output") or (record.kind == "leaf" and not record.status)

    @cached_property
    def _trained(self) -> set[int]:
        """What needs a gradient among calls, which are in forward order."""
        found: set[int] = set()
        for index, node in enumerate(self.nodes):
            flowing = (port for port in self.ports(index) if not self.detail(port).forward)
            is_seed = node.status != "frozen" if node.is_parameter else node.name in self.seeds
            if is_seed or (not node.is_discrete and any(self.source(x) in found for x in flowing)):
                found.add(index)
        return found

    def is_unordered(self, node: int) -> bool:
        """Whether the order of the node's inputs is of no consequence."""
        if not self.is_computation or node in self.contracted:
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
        if not (self.absorbed or self.explained):
            return self.layers_as_stored
        edited = replace(self.graph, nodes=self.nodes, inputs=self.inputs, details=self.details)
        return layers_of(stored_graph(edited, self.forward))

    @cached_property
    def layers_as_stored(self) -> Layers:
        return layers_of(self.stored)

    @cached_property
    def forward(self) -> set[int]:
        """The ops that need no gradient."""
        nodes = self.stored.nodes if self.has_flow else ()
        return {index for index, node in enumerate(nodes) if node.kind == "forward"}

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
        tensors = (tensor for tensor in self.tensors if tensor not in self.explained)
        return set(filter(None, [self.nodes[tensor].name for tensor in tensors]))

    @cached_property
    def buffers(self) -> dict[str | None, Constant]:
        """The content of the buffers that constants are made of, by name."""
        return {
            node.name: node.constants[0][1] for node in self.origin.file.nodes if node.constants
        }

    @cached_property
    def unconnected(self) -> dict[str, int]:
        """The parameters that have no edges, by name."""
        return {
            name: index
            for name, index in self.idle.items()
            if not self.present[index] and index not in self.explained
        }

    @cached_property
    def idle(self) -> dict[str, int]:
        """The parameters that get no gradient, by name."""
        found: Iterable[tuple[int, Node]] = ((index, self.nodes[index]) for index in self.tensors)
        return {node.name or f"#{index}": index for index, node in found if node.status}
