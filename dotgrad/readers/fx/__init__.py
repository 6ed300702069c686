"""torch.fx graphs, as `symbolic_trace`, `torch.export` and the logs of `torch.compile` print them.

`programs` finds each graph's text, `statements` parses its lines, and `assembly` makes its nodes.
This file adds what is particular to AOTAutograd, which numbers its inputs and prints two graphs:

    forward(primals_1, primals_2)   returns its outputs, then what the backward pass needs
    backward(<those>, tangents_1)   returns a gradient, or None, for each input of the forward

So the backward graph, where the log has it, tells the outputs and the parameters exactly.
"""

from __future__ import annotations

from dotgrad.base.wording import counted
from dotgrad.model import ops
from dotgrad.model.graph import Graph
from dotgrad.readers.brackets import split
from dotgrad.readers.dataflow import Use
from dotgrad.readers.fx.assembly import NUMBERED_INPUT, FxGraph
from dotgrad.readers.fx.programs import is_printed_by_fx, programs
from dotgrad.readers.source import Source

# A backward graph is compiled when it is first needed, so others may come between the two.
_LOOK_BACK = 200
# The positions of the weight and the bias among the arguments of an op.
_WEIGHT_SLOTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Linear", "BatchNorm", "GroupNorm"), (1, 2)),
    "LayerNorm": (2, 3),
    "RMSNorm": (2,),
    "Embedding": (0,),
    "MatMul": (1,),
}


def recognises(source: Source) -> bool:
    """A single statement may also be a frame of a traceback."""
    if "def forward(" not in source.text and "Traceback" in source.text:
        return False
    return is_printed_by_fx(source.lines)


def read(source: Source) -> list[Graph]:
    found = list(map(FxGraph, programs(source.lines)))
    source.understood.update(at for fx in found for at in fx.program.understood)
    backwards = _backward_graphs(found)
    graphs = []
    for fx in found:
        if _is_backward(fx):
            for name in _saved_names(fx):
                fx.update_input(name, kind="saved", name=None, role=None)
            # A box for the gradient of each parameter would bury the ops.
            graphs.append(fx.graph(fx.returned(), with_outputs=False))
        else:
            _mark_numbered_inputs(fx, backwards.get(fx))
            results = _outputs(fx, backwards.get(fx)) if _is_forward(fx) else fx.returned()
            graphs.append(fx.graph(results, with_outputs=True))
        source.account_for(graphs[-1], fx.program.understood)
    return graphs


def _saved_names(backward: FxGraph) -> list[str]:
    """All that a backward graph takes, except the gradients, was saved by the forward pass."""
    return [name for name in backward.inputs if not name.startswith("tangents_")]


def _is_forward(fx: FxGraph) -> bool:
    return "primals_1" in fx.inputs and _saved_names(fx) == list(fx.inputs)


def _is_backward(fx: FxGraph) -> bool:
    """A joint graph takes gradients too, but holds the forward pass as well."""
    return _saved_names(fx) != list(fx.inputs) and not fx.program.is_flattened


def _gradients(backward: FxGraph) -> list[str]:
    return list(split((backward.program.returned or "").strip().strip("()[]")))


def _backward_graphs(found: list[FxGraph]) -> dict[FxGraph, FxGraph]:
    """A backward graph goes with the latest forward graph whose inputs and values it matches."""
    pairs: dict[FxGraph, FxGraph] = {}
    for index, backward in enumerate(found):
        if _is_backward(backward):
            count, saved = len(_gradients(backward)), set(_saved_names(backward))
            for fx in reversed(found[max(0, index - _LOOK_BACK) : index]):
                is_matching = len(fx.inputs) == count and saved <= fx.values.keys()
                if is_matching and _is_forward(fx) and fx not in pairs:
                    pairs[fx] = backward
                    break
    return pairs


def _outputs(forward: FxGraph, backward: FxGraph | None) -> list[Use]:
    """The returned values, without those that are only saved."""
    returned = forward.returned()
    if backward is None:
        # The saved values start with the inputs among them.
        inputs = set(forward.inputs.values())
        count = next((at for at, use in enumerate(returned) if use.value in inputs), 0)
        count = count or len(returned)
        rest = "probably saved for a backward graph that is not in the text"
    else:
        count = len(returned) - sum(bool(forward.values.get(name)) for name in backward.inputs)
        rest = "only saved for the backward graph"
    if 0 < count < len(returned):
        kept = counted(len(returned) - count, "returned value")
        forward.caveats.append(f"not shown as outputs: {kept}, {rest}")
    return returned[: max(count, 1)]


def _mark_numbered_inputs(fx: FxGraph, backward: FxGraph | None) -> None:
    """Decide for each whether it is a parameter, a buffer or an input of the model."""
    numbered = {
        name: value.node
        for name, value in fx.inputs.items()
        if value and NUMBERED_INPUT.fullmatch(name)
    }
    if not numbered:
        return
    weights, statistics = _weights_and_statistics(fx)
    if backward is not None:
        gradients = dict(zip(fx.inputs, _gradients(backward), strict=True))
        weights = {node for name, node in numbered.items() if gradients[name] != "None"}
        fx.caveats.append("inputs have no names, so all with a gradient count as parameters")
    elif weights.intersection(numbered.values()):
        fx.caveats.append("inputs have no names, so parameters are guessed from their use")
    for name, node in numbered.items():
        if node in weights:
            fx.update_input(name, kind="leaf")
        else:
            fx.update_input(name, role="buffer" if node in statistics else "input")


def _weights_and_statistics(fx: FxGraph) -> tuple[set[int], set[int]]:
    """Guess the roles of tensors from their use.

    A weight ends up in a layer's slot for one, or is a vector that scales or shifts. Running
    statistics are what BatchNorm takes after its bias, and what the graph overwrites.
    """
    weights: set[int] = set()
    statistics: set[int] = set()
    for index in reversed(range(len(fx.nodes))):
        op = fx.nodes[index].op or ""
        label = ops.label(op)
        slots = (0, 2) if ops.stem(op) == "Addmm" else _WEIGHT_SLOTS.get(label, ())
        for (source, _), _, slot, _ in fx.uses[index]:
            tensor = fx.nodes[source]
            is_vector = len(tensor.shape or ()) == 1 and label in ("Add", "Mul", "Unsqueeze")
            is_moved = index in weights and ops.is_move(op)
            if (slot in slots or is_vector or is_moved) and not tensor.is_discrete:
                weights.add(source)
            if (slot > 2 and label == "BatchNorm") or (slot == 0 and op == "aten::copy_"):
                statistics.add(source)
    return weights - statistics, statistics
