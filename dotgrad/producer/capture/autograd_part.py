"""Turning a walked autograd graph into dotgrad's graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from dotgrad.base.wording import counted, listed
from dotgrad.model.builder import GraphBuilder
from dotgrad.model.graph import EdgeDetail
from dotgrad.model.node import Node, Role, Status
from dotgrad.producer.capture import nodes
from dotgrad.producer.capture.cuts import describe_cuts, likeliest
from dotgrad.producer.capture.names import ModelNames
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.capture.records import ForwardPass, ModuleCall
from dotgrad.producer.capture.trace import OpOrigin, Trace
from dotgrad.producer.capture.walk import AutogradGraph, is_accumulator
from dotgrad.producer.capture.wrappers import unwrapped
from dotgrad.producer.internals import sequence_number, shows_saved_tensors
from dotgrad.producer.tensors import TensorMeta, local_part, meta_of, storage_key

_UNKNOWN_ORIGIN = OpOrigin(None, None)


class AutogradPart:
    """Autograd's nodes and edges, and the parameters that they do not reach.

    Attributes:
        ops: The index in `builder` of each live op.
        leaves: The same for each tensor that needs a gradient, by its id.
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
        self.ops: dict[LiveNode, int] = {}
        self.names = names
        self.trace = trace
        self.timer = trace.timer if trace else None
        self.walk = walk
        self._writes = trace.writes if trace else {}
        self._origins = trace.origins if trace and not trace.threaded else {}
        self._passes = trace.passes_since(walk.first_number()) if trace else []
        reach = self.reach = trace.reach(walk) if trace else None
        self._cuts = [cut for one in self._passes for cut in one.cuts.values()]
        self._earlier: list[ForwardPass] = []  # Those that only the data flow leads to.
        if trace and reach:
            self._earlier = [one for one in reach.reached(trace.passes) if one not in self._passes]
            self._cuts += [cut for one in self._earlier for cut in one.cuts.values()]
            self._cuts += reach.discrete_cuts()
        self._places = _places([*self._earlier, *self._passes], names)
        self._counted = _resident_storages(names)

        self.leaves: dict[int, int] = {}
        self.tensors: dict[int, torch.Tensor] = {}
        self._add_leaves(walk)
        self._add_ops(walk)
        returned: dict[int, list[str]] = {}
        for name, tensor in outputs:
            returned.setdefault(id(tensor), []).append(name)
        for tensor in walk.outputs:
            self._add_output(tensor, *returned[id(tensor)])
        self._add_unreached(traced=trace is not None and not trace.threaded)
        self._describe(walk, threaded=trace is not None and trace.threaded)

    def sources(self, live: LiveNode) -> Iterator[tuple[int, int]]:
        """The slot and the index of each input of an op."""
        for slot, (source, _) in enumerate(self.walk.ops[live]):
            if source is not None:
                yield slot, self.index_of(source)

    def overwriting_line(self, live: LiveNode) -> str | None:
        """Where a tensor that the op saved was later written in place."""
        keys = filter(None, map(storage_key, nodes.saved_tensors(live)))
        writes = (self._writes[key] for key in keys if key in self._writes)
        return next((line for number, line in writes if number > sequence_number(live)), None)

    def _tensor(self, tensor: torch.Tensor) -> Node:
        names = self.names
        name, *aliases = names.tensors.get(id(tensor)) or [""]
        role: Role | None = "parameter" if isinstance(tensor, nn.Parameter) else None
        return Node(
            "leaf",
            None,
            name or None,
            *meta_of(tensor),
            module=name.rpartition(".")[0] if id(tensor) in names.parameters else None,
            role=names.roles.get(id(tensor)) or role,
            aliases=tuple(aliases),
        )

    def _add_leaves(self, walk: AutogradGraph) -> None:
        """A parameter that is used both sharded and gathered, as with a penalty, is one node."""
        for key, leaf in walk.leaves.items():
            named = self.names.gathered.get(key, leaf)
            if id(named) not in self.leaves:
                index = self.leaves[id(named)] = self.builder.add(self._tensor(named))
                self.tensors[index] = walk.leaves.get(id(named), leaf)
            self.leaves[key] = self.leaves[id(named)]

    def _add_ops(self, walk: AutogradGraph) -> None:
        sized = shows_saved_tensors()
        for live, inputs in walk.ops.items():
            origin = self.origin_of(live)
            module, call = (None, None) if origin is _UNKNOWN_ORIGIN else self.place_of(origin.call)
            meta = nodes.result_meta(live) or TensorMeta()
            index = self.ops[live] = self.builder.add(
                Node(
                    "op",
                    type(live).__name__,
                    None,
                    *meta,
                    module=module,
                    call=call,
                    source=origin.source,
                    saved_bytes=self._newly_saved(live) if sized else None,
                    attrs=nodes.scalar_attributes(live),
                )
            )
            for slot, (source, result) in enumerate(inputs):
                if source is not None:
                    detail = EdgeDetail(slot, result=result)
                    self.builder.connect(self.index_of(source), index, detail)

    def origin_of(self, live: LiveNode) -> OpOrigin:
        return self._origins.get(sequence_number(live), _UNKNOWN_ORIGIN)

    def place_of(self, call: ModuleCall | None) -> tuple[str | None, int | None]:
        return ("", None) if call is None else self._places.get(call, (None, None))

    def index_of(self, live: LiveNode) -> int:
        return self.leaves[id(live.variable)] if is_accumulator(live) else self.ops[live]

    def _newly_saved(self, live: LiveNode) -> int:
        """The bytes that this op is the first to keep alive."""
        size = 0
        for tensor in nodes.kept_for_backward(live):
            key = storage_key(tensor)
            if key is not None and key not in self._counted:
                self._counted.add(key)
                size += int(local_part(tensor).untyped_storage().nbytes())
        return size

    def _add_output(self, tensor: torch.Tensor, name: str, *aliases: str) -> None:
        index = self.builder.add(
            Node("output", None, name or None, *meta_of(tensor), aliases=aliases)
        )
        self.tensors[index] = tensor
        if tensor.grad_fn is not None:
            detail = EdgeDetail(result=tensor.output_nr)
            self.builder.connect(self.ops[tensor.grad_fn], index, detail)
        elif tensor.requires_grad:
            self.builder.connect(self.leaves[id(tensor)], index)

    def _add_unreached(self, *, traced: bool) -> None:
        in_graph = {sequence_number(live) for live in self.ops}
        uses: dict[int, Status] = {}
        for one in self._passes:
            behind_cuts = (cut.leaves for cut in one.cuts.values())
            used = one.used.union(*one.used_inside.values(), *behind_cuts)
            uses |= dict.fromkeys(used, "detached")
        for one in self._passes:
            for number in one.used_inside.keys() & in_graph:
                uses |= dict.fromkeys(one.used_inside[number], "hidden")
        used_earlier = set().union(*(one.used for one in self._earlier))
        for key, (parameter, holder) in self.names.parameters.items():
            if key in self.leaves:
                continue
            node = self._tensor(parameter)
            if not parameter.requires_grad:
                node = node._replace(kind="value", status="frozen")
            elif traced and not isinstance(holder, torch.jit.ScriptModule):
                node = node._replace(
                    status=uses.get(key, "detached" if key in used_earlier else "unused")
                )
            if node.status == "detached":
                node = node._replace(source=self._cut_line(key))
            self.tensors[self.builder.add(node)] = parameter

    def _cut_line(self, leaf: int) -> str | None:
        """The line that cuts a leaf off. A fact under that line says how, and names any rivals."""
        if not (cuts := likeliest([cut for cut in self._cuts if leaf in cut.leaves])):
            return None
        self.builder.graph.facts.cuts[cuts[0].line] = describe_cuts(cuts)
        return cuts[0].line

    def _describe(self, walk: AutogradGraph, *, threaded: bool) -> None:
        graph, names = self.builder.graph, self.names
        graph.title = names.title
        graph.classes = names.classes
        if names.parameters and names.classes:
            graph.facts.all_parameters = True
            unregistered = sum(
                isinstance(leaf, nn.Parameter) and key not in names.tensors
                for key, leaf in walk.leaves.items()
            )
            if unregistered:
                graph.caveats.append(
                    f"The graph uses {counted(unregistered, 'parameter')} that the model does not "
                    "register, as happens with layers in a plain list."
                )
        if threaded:
            graph.caveats.append(
                "The model ran on several threads, so the modules and lines of ops are unknown."
            )
        if hidden := sum(node.status == "hidden" for node in graph.nodes):
            graph.caveats.append(
                f"The ops that use {counted(hidden, 'parameter')} are hidden inside a reentrant "
                "checkpoint or another custom Function."
            )
        if compiled := [
            graph.nodes[at] for live, at in self.ops.items() if nodes.is_compiled(live)
        ]:
            places = {
                f"{one.op} at {one.source}" if one.source else str(one.op): None for one in compiled
            }
            graph.caveats.append(
                f"Code that runs compiled is shown as one op for each call: {listed([*places])}."
            )
        scripted = {
            place[0] or "the model": None
            for call, place in self._places.items()
            if isinstance(call.module, torch.jit.ScriptModule)
        }
        if scripted:
            graph.caveats.append(
                f"TorchScript does not tell which inner module of {listed([*scripted])} made an "
                "op, and fuses the ops of a module that has run before."
            )


def _places(
    passes: list[ForwardPass], names: ModelNames
) -> dict[ModuleCall, tuple[str, int | None]]:
    """The path and number of each call. An unregistered module counts as part of its caller."""
    calls = [call for one in passes for call in one.calls]
    paths = {
        call: names.modules[id(call.module)] for call in calls if id(call.module) in names.modules
    }
    # A wrapper's call and the call inside it count as one.
    counted_calls = {call for call in paths if unwrapped(call.module) is call.module}
    totals = Counter(paths[call] for call in counted_calls)
    so_far: Counter[str] = Counter()
    places: dict[ModuleCall, tuple[str, int | None]] = {}
    for call in calls:
        if call in paths:
            path = paths[call]
            places[call] = (path, so_far[path] if totals[path] > 1 else None)
            so_far[path] += call in counted_calls
        else:
            places[call] = ("", None) if call.parent is None else places[call.parent]
    return places


def _resident_storages(names: ModelNames) -> set[int | None]:
    """Memory that is taken whether or not an op saves it."""
    held = [parameter for parameter, _ in names.parameters.values()]
    return {storage_key(tensor) for tensor in (*held, *names.buffers)}
