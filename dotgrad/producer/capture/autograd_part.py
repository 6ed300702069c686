"""Turns a walked autograd graph into the first part of dotgrad's graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch

from dotgrad.base.wording import counted, listed
from dotgrad.model.builder import GraphBuilder
from dotgrad.model.graph import EdgeDetail
from dotgrad.model.node import Node, Status
from dotgrad.producer.capture import nodes
from dotgrad.producer.capture.cuts import describe_cuts, likeliest
from dotgrad.producer.capture.names import ModelNames
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.capture.reach import Reach
from dotgrad.producer.capture.records import Cut, ForwardPass, ModuleCall, Site
from dotgrad.producer.capture.trace import Trace
from dotgrad.producer.capture.walk import AutogradGraph
from dotgrad.producer.internals import sequence_number, shows_saved_tensors, storage_id
from dotgrad.producer.tensors import is_parameter, meta_of, storage_key, storage_of

_UNKNOWN, _NOWHERE = Site(), (None, None)


class AutogradPart:
    """Autograd's nodes and edges, and the parameters that they do not reach.

    Attributes:
        ops: The index in `builder` of each live op. `sites` says where each was made.
        leaves: The index of each tensor that needs a gradient, by its id.
        tensors: The live tensor of each leaf and output, by its index.
        reach: The recorded calls behind the graph, if they were recorded.
    """

    def __init__(
        self,
        outputs: Sequence[tuple[str, torch.Tensor]],
        walk: AutogradGraph,
        names: ModelNames,
        trace: Trace | None = None,
    ) -> None:
        self.builder = GraphBuilder()
        self.walk, self.names, self.trace = walk, names, trace
        self.timer = trace.timer if trace else None
        self.reach = Reach(trace.flow, walk) if trace and not trace.threaded else None
        self._passes = trace.passes_since(walk.first_number()) if trace else []
        # The passes that only the data flow leads to.
        earlier = [one for one in trace.passes if one not in self._passes] if trace else []
        self._earlier = self.reach.reached(earlier) if self.reach and earlier else []
        self._places = _places([*self._earlier, *self._passes], names)
        origins = trace.origins if trace and self.reach else {}
        self.sites = [origins.get(number, _UNKNOWN) for number in map(sequence_number, walk.ops)]

        self.ops: dict[LiveNode, int] = {}
        self.leaves: dict[int, int] = {}
        self.tensors: dict[int, torch.Tensor] = {}
        self._add_leaves()
        self._indexes = {live: self.leaves[key] for live, key in walk.accumulators.items()}
        self._add_ops()
        returned: dict[int, list[str]] = {}
        for name, tensor in outputs:
            returned.setdefault(id(tensor), []).append(name)
        for tensor in walk.outputs:
            self._add_output(tensor, *returned[id(tensor)])
        self._add_unreached()
        graph = self.builder.graph
        graph.title, graph.classes = names.classes.get(""), names.classes
        if names.parameters and names.classes:
            graph.facts.all_parameters = True
        graph.caveats += self._caveats()

    def sources(self, live: LiveNode) -> Iterator[tuple[int, int]]:
        """Yield the slot and the index of each input of an op."""
        for slot, (source, _) in enumerate(self.walk.ops[live]):
            if source is not None:
                yield slot, self._indexes[source]

    def place(self, site: Site) -> tuple[str | None, int | None, str | None]:
        """Return the `module`, `call` and `source` of a node that was made at a site."""
        module, call = _NOWHERE if site is _UNKNOWN else self._places.get(site.call, _NOWHERE)
        return module, call, site.source

    def overwriting_line(self, live: LiveNode) -> str | None:
        """Return the line that later wrote in place to a tensor that the op saved."""
        known = self.trace.writes if self.trace else {}
        keys = filter(None, map(storage_key, nodes.saved_tensors(live)))
        writes = (known[key] for key in keys if key in known)
        return next((line for number, line in writes if number > sequence_number(live)), None)

    def _tensor(self, tensor: torch.Tensor) -> Node:
        names, key = self.names, id(tensor)
        name, *aliases = names.tensors.get(key) or [""]
        module = name.rpartition(".")[0] if key in names.parameters else None
        role = names.roles.get(key) or ("parameter" if is_parameter(tensor) else None)
        meta = meta_of(tensor)
        return Node("leaf", None, name or None, *meta, module, role=role, aliases=tuple(aliases))

    def _add_leaves(self) -> None:
        """A parameter that is used both sharded and gathered, as in a penalty, gets one node."""
        for key, leaf in self.walk.leaves.items():
            named = self.names.gathered.get(key, leaf)
            if id(named) not in self.leaves:
                index = self.leaves[id(named)] = self.builder.add(self._tensor(named))
                self.tensors[index] = self.walk.leaves.get(id(named), leaf)
            self.leaves[key] = self.leaves[id(named)]

    def _add_ops(self) -> None:
        builder, indexes, is_sized = self.builder, self._indexes, shows_saved_tensors()
        # Parameters and buffers take their memory whether or not an op saves them.
        held = [parameter for parameter, _ in self.names.parameters.values()] + self.names.buffers
        known = set(map(storage_key, held))
        for (live, inputs), site in zip(self.walk.ops.items(), self.sites, strict=True):
            kind = nodes.node_type(live.__class__)
            saved = (_new_bytes(live, known) if kind.tensors else 0) if is_sized else None
            meta, attrs = nodes.result_meta(live), nodes.scalar_attributes(live, kind)
            node = Node("op", kind.name, None, *meta, *self.place(site), saved, attrs)
            plain = [indexes[source] for source, result in inputs if source and not result]
            if len(plain) == len(inputs):
                self.ops[live] = indexes[live] = builder.add(node, *plain)
                continue
            index = self.ops[live] = indexes[live] = builder.add(node)
            for slot, (source, result) in enumerate(inputs):
                if source is not None:
                    builder.connect(indexes[source], index, EdgeDetail(slot, result=result))

    def _add_output(self, tensor: torch.Tensor, name: str, *aliases: str) -> None:
        node = Node("output", None, name or None, *meta_of(tensor), aliases=aliases)
        index = self.builder.add(node)
        self.tensors[index] = tensor
        if tensor.grad_fn is not None:
            detail = EdgeDetail(result=tensor.output_nr)
            self.builder.connect(self.ops[tensor.grad_fn], index, detail)
        elif tensor.requires_grad:
            self.builder.connect(self.leaves[id(tensor)], index)

    def _add_unreached(self) -> None:
        for key, (parameter, holder) in self.names.parameters.items():
            if key in self.leaves:
                continue
            node = self._tensor(parameter)
            if not parameter.requires_grad:
                node = node._replace(kind="value", status="frozen")
            elif self.reach and not isinstance(holder, torch.jit.ScriptModule):
                status = self._statuses.get(key, "unused")
                line = self._cut_line(key) if status == "detached" else None
                node = node._replace(status=status, source=line)
            self.tensors[self.builder.add(node)] = parameter

    @cached_property
    def _statuses(self) -> dict[int, Status]:
        """Return, by id, why each tensor that some call took may be missing from the graph."""
        assert self.reach is not None
        used = [one.used for one in (*self._earlier, *self._passes)]
        used += [cut.leaves for one in self._passes for cut in one.cuts.values()]
        inside = [each for one in self._passes for each in one.used_inside.items()]
        statuses: dict[int, Status] = {}
        for ids in (*used, *[ids for _, ids in inside]):
            statuses |= dict.fromkeys(ids, "detached")
        for number, ids in inside:
            if number in self.reach.by_number:
                statuses |= dict.fromkeys(ids, "hidden")
        return statuses

    @cached_property
    def _cuts(self) -> list[Cut]:
        assert self.reach is not None
        noted = [cut for one in (*self._passes, *self._earlier) for cut in one.cuts.values()]
        return [*noted, *self.reach.discrete_cuts()]

    def _cut_line(self, leaf: int) -> str | None:
        """Return the line that cuts a leaf off, and store how, with any other likely lines."""
        if not (cuts := likeliest([cut for cut in self._cuts if leaf in cut.leaves])):
            return None
        self.builder.graph.facts.cuts[cuts[0].line] = describe_cuts(cuts)
        return cuts[0].line

    def _caveats(self) -> Iterator[str]:
        graph, leaves = self.builder.graph, self.walk.leaves
        unnamed = [leaves[key] for key in leaves.keys() - self.names.tensors.keys()]
        if graph.facts.all_parameters and (count := sum(map(is_parameter, unnamed))):
            yield (
                f"The graph uses {counted(count, 'parameter')} that the model does not register, "
                "as happens with layers in a plain list."
            )
        if self.trace and self.trace.threaded:
            yield "The model ran on several threads, so the modules and lines of ops are unknown."
        if hidden := sum(graph.nodes[index].status == "hidden" for index in self.tensors):
            yield (
                f"The ops that use {counted(hidden, 'parameter')} are hidden inside a reentrant "
                "checkpoint or another custom Function."
            )
        if kinds := {kind for kind in {*map(type, self.ops)} if nodes.node_type(kind).is_compiled}:
            compiled = (graph.nodes[at] for live, at in self.ops.items() if type(live) in kinds)
            places = {f"{x.op} at {x.source}" if x.source else str(x.op): None for x in compiled}
            yield f"Code that runs compiled is shown as one op for each call: {listed([*places])}."
        scripted = {
            path or "the model": None
            for call, (path, _) in self._places.items()
            if call and isinstance(call.module, torch.jit.ScriptModule)
        }
        if scripted:
            yield (
                f"TorchScript does not tell which inner module of {listed([*scripted])} made an "
                "op, and fuses the ops of a module that has run before."
            )


def _new_bytes(live: LiveNode, known: set[int | None]) -> int:
    """Return the size of the storages that the op keeps alive and that are not yet `known`."""
    size = 0
    for tensor in nodes.kept_for_backward(live):
        storage = storage_of(tensor)
        if storage is not tensor and (key := storage_id(storage)) not in known:
            known.add(key)
            size += int(storage.nbytes())
    return size


def _places(
    passes: list[ForwardPass], names: ModelNames
) -> dict[ModuleCall | None, tuple[str, int | None]]:
    """Return the path of each module call, and its number if the module ran more than once.

    An unregistered module counts as part of its caller, and a wrapper as the module inside it.
    """
    calls = [(call, names.modules.get(id(call.module))) for one in passes for call in one.calls]
    totals = Counter([path for call, path in calls if id(call.module) not in names.wrappers])
    so_far: Counter[str] = Counter()
    places: dict[ModuleCall | None, tuple[str, int | None]] = {None: ("", None)}
    for call, path in calls:
        if path is None:
            places[call] = places[call.parent]
        elif totals[path] > 1:
            places[call] = path, so_far[path]
            so_far[path] += id(call.module) not in names.wrappers
        else:
            places[call] = path, None
    return places
