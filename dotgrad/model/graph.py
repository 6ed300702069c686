"""The graph that every reader makes and every transform takes.

A node is an index into `nodes` and `inputs`. Edges run forward, from a value to its consumer.
Details that few edges have are in a separate dictionary, so that a million nodes stay cheap.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import Literal, NamedTuple

from dotgrad.base.errors import DotgradError
from dotgrad.base.groups import grouped
from dotgrad.model.drawable import Drawable
from dotgrad.model.facts import Facts
from dotgrad.model.invocations import Invocation
from dotgrad.model.node import Node, Shape
from dotgrad.model.run import Run

# The values of `Call.mode`, which are also the labels of the edges into such a call.
NO_GRAD_MODES = ("no_grad", "inference_mode")


class EdgeDetail(NamedTuple):
    """What is known about a data edge beyond its two ends.

    Attributes:
        slot: The true argument position, where inputs without a gradient were skipped.
        inferred: The input did not state this edge.
        result: Which result of a multi-output op the edge carries.
        forward: No gradient flows back along it. Only `flow.forward_graph` sets this.
    """

    slot: int | None = None
    inferred: bool = False
    label: str | None = None
    result: int = 0
    forward: bool = False


PLAIN_EDGE = EdgeDetail()


class Edge(NamedTuple):
    """An edge with all its details, which mean what they do in `EdgeDetail`.

    Attributes:
        kind: Only a `data` edge carries a gradient. The others are called links: from a `saved`
            tensor to its op, from a `view`'s base to the view, or a `forward` flow of data.
        label: On a `forward` link, what stops the gradient, such as `detach`.
    """

    source: int
    target: int
    slot: int = 0
    kind: Literal["data", "saved", "view", "forward"] = "data"
    inferred: bool = False
    label: str | None = None
    result: int = 0


class Scope(NamedTuple):
    """The nested block that holds a node, such as branch 1 of an `If`."""

    owner: int
    branch: int


class Operand(NamedTuple):
    """A tensor that a call takes.

    Attributes:
        source: A tensor's node, or `~i` for call `i`.
        slot: Its place among the function's arguments. Each item of a list has one.
        result: Which result of that call it is.
    """

    source: int
    slot: int = 0
    result: int = 0


class Call(NamedTuple):
    """An outermost torch call. It is the same whether or not it needs a gradient.

    Attributes:
        node: The function as `op`, its arguments, its place and its first result. For an output,
            which takes its value as a call does, just the kind.
        ops: The nodes that it made, oldest first. Where autograd has one node for several calls,
            as for a write into a view or the inside of a custom Function, each of them lists it.
        shapes: Those of its results, if it has several.
        mode: `no_grad` or `inference_mode`, if gradients were off.
    """

    node: Node
    operands: tuple[Operand, ...]
    ops: tuple[int, ...]
    shapes: tuple[Shape | None, ...] = ()
    mode: str | None = None

    def renumbered(self, new: Sequence[int]) -> Call:
        operands = [one if one[0] < 0 else Operand(new[one[0]], *one[1:]) for one in self.operands]
        return Call(self.node, tuple(operands), tuple([new[op] for op in self.ops]), *self[3:])


@dataclass(repr=False)
class Graph(Drawable):
    """A computation graph. Treat it as read-only: transforms share it.

    Attributes:
        inputs: For each node, the sources of its data edges, in argument order.
        details: By (target, position in its inputs), for the edges that are not plain.
        outputs: The results, in order. An op is one where the source has no output tensors.
        scopes: For nested nodes. The nodes inside an owner directly precede it.
        classes: The class of each module, by path.
        facts: Statements about the whole graph, such as the `error` that ended a log.
        caveats: What is guessed or missing. Every output repeats these.
        run: What `watch` saw of the training run, if the graph is one step of a run.
        calls: In an export, the torch calls behind the outputs, each after those that feed it.
        invocations: In an export, the runs of modules and helper functions that made its ops.
        reader: The format that the graph came from. It is not part of the graph's identity.
    """

    nodes: list[Node] = field(default_factory=list)
    inputs: list[tuple[int, ...]] = field(default_factory=list)
    details: dict[tuple[int, int], EdgeDetail] = field(default_factory=dict)
    links: list[Edge] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    scopes: dict[int, Scope] = field(default_factory=dict)
    classes: dict[str, str] = field(default_factory=dict)
    facts: Facts = field(default_factory=Facts)
    caveats: list[str] = field(default_factory=list)
    title: str | None = None
    directed: bool = True
    reader: str | None = field(default=None, compare=False)
    run: Run | None = None
    calls: list[Call] = field(default_factory=list)
    invocations: list[Invocation] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes):,} nodes and {self.edge_count():,} edges>"

    def edges(self) -> Iterator[Edge]:
        """Every edge, by target. Its data edges come by slot, and then its links."""
        links = grouped(self.links, attrgetter("target"))
        for target, sources in enumerate(self.inputs):
            slot = -1
            for position, source in enumerate(sources):
                detail = self.details.get((target, position), PLAIN_EDGE)
                slot = position if detail.slot is None else detail.slot
                yield Edge(
                    source, target, slot, "data", detail.inferred, detail.label, detail.result
                )
            for extra, link in enumerate(links.get(target, ()), slot + 1):
                yield link if link.kind == "forward" else link._replace(slot=extra)

    def detail(self, target: int, position: int) -> EdgeDetail:
        """The detail of the edge from `inputs[target][position]`."""
        return self.details.get((target, position), PLAIN_EDGE)

    def slot(self, target: int, position: int) -> int:
        """The argument position of that edge."""
        slot = self.details.get((target, position), PLAIN_EDGE).slot
        return position if slot is None else slot

    def edge_count(self) -> int:
        return sum(map(len, self.inputs)) + len(self.links)

    def has_values(self) -> bool:
        """Whether the graph was captured with sketches of its tensors."""
        return any(map(attrgetter("values"), self.nodes))

    def kind_counts(self) -> Counter[str]:
        return Counter([node.kind for node in self.nodes])

    def consumers(self) -> list[list[int]]:
        """For each node, the targets of its data edges, once for each edge."""
        consumers: list[list[int]] = [[] for _ in self.nodes]
        for target, sources in enumerate(self.inputs):
            for source in sources:
                consumers[source].append(target)
        return consumers

    def parameter_count(self, among: Iterable[int] | None = None) -> int:
        """Elements in all parameters, or in those `among` the given nodes. Each counts once."""
        nodes = self.nodes if among is None else map(self.nodes.__getitem__, set(among))
        return sum(node.elements for node in nodes if node.kind != "op" and node.is_parameter)

    def validate(self) -> None:
        """Raise `DotgradError` unless the parts of the graph agree with each other."""
        for fault in self._faults():
            raise DotgradError(f"the graph is not valid: {fault}")

    def _faults(self) -> Iterator[str]:
        ids = range(len(self.nodes))
        if len(self.inputs) != len(ids):
            yield "nodes and inputs differ in number"
        for target, position in self.details:
            if target not in ids or position not in range(len(self.inputs[target])):
                yield f"node {target} has no input {position}"
        for target in {target for target, _ in self.details}:
            slots = [self.slot(target, position) for position in range(len(self.inputs[target]))]
            if slots != sorted(set(slots)):
                yield f"the inputs of node {target} are out of order"
        references: dict[str, Sequence[Sequence[int]]] = {
            "an input": self.inputs,
            "the end of a link": [link[:2] for link in self.links],
            "an output": [self.outputs],
            "an op of a call": [call.ops for call in self.calls],
        }
        for what, rows in references.items():
            if not all(map(ids.__contains__, chain.from_iterable(rows))):
                yield f"{what} is not a node"
        for index, node in enumerate(self.nodes):
            if node.kind in ("op", "forward") and node.op is None:
                yield f"op {index} has no name"
        for index, call in enumerate(self.calls):
            if not call.ops:
                yield f"call {index} made no node"
            if any(not -index <= source < len(ids) for source, _, _ in call.operands):
                yield f"an operand of call {index} is neither a node nor an earlier call"
        yield from self._scope_faults()

    def _scope_faults(self) -> Iterator[str]:
        if any(not 0 <= node < owner < len(self.nodes) for node, (owner, _) in self.scopes.items()):
            yield "a nested node does not precede its owner"
        open_owners: list[int] = []
        for index in reversed(range(len(self.nodes))) if self.scopes else ():
            scope = self.scopes.get(index)
            while open_owners and (scope is None or open_owners[-1] != scope.owner):
                open_owners.pop()
            if scope is not None and not open_owners:
                yield f"node {index} is not next to the block that holds it"
            open_owners.append(index)


def require_graph(value: object, verb: str) -> None:
    """Refuse a path, or the result of another transform, where a graph is needed."""
    if not isinstance(value, Graph):
        raise DotgradError(f"cannot {verb} a {type(value).__name__}; pass what `read` returns")
