"""AOTAutograd's graphs, which take parameters as numbered inputs and also return saved tensors.

    forward(primals_1, primals_2)   returns its outputs, then what the backward pass needs
    backward(<those>, tangents_1)   returns a gradient, or None, for each input of the forward

So the backward graph, where the log has it, tells the outputs and the parameters exactly.
"""

from __future__ import annotations

from dotgrad.base.wording import counted
from dotgrad.model import ops
from dotgrad.model.node import Role
from dotgrad.readers.brackets import split
from dotgrad.readers.fx.assembly import Assembler, Operand
from dotgrad.readers.fx.tensors import is_numbered

# The positions of the weight and the bias among the arguments of an op.
_WEIGHT_SLOTS = {
    "Conv": (1, 2),
    "ConvTranspose": (1, 2),
    "BatchNorm": (1, 2),
    "GroupNorm": (1, 2),
    "LayerNorm": (2, 3),
    "RMSNorm": (2,),
    "Embedding": (0,),
    "MatMul": (1,),
    "Linear": (1, 2),
}


def is_forward(assembly: Assembler) -> bool:
    return "primals_1" in assembly.placeholders and not _takes_gradients(assembly)


def is_backward(assembly: Assembler) -> bool:
    """A joint graph takes gradients too, but holds the forward pass as well."""
    return _takes_gradients(assembly) and not assembly.program.is_flattened


def _takes_gradients(assembly: Assembler) -> bool:
    return any(name.startswith("tangents_") for name in assembly.placeholders)


def fits(forward: Assembler, backward: Assembler) -> bool:
    """Whether `backward` takes only what `forward` made, and has a result for each input."""
    saved = (name for name in backward.placeholders if not name.startswith("tangents_"))
    has_results = len(_returned(backward)) == len(forward.placeholders)
    return has_results and all(name in forward.values for name in saved)


def outputs(forward: Assembler, backward: Assembler | None) -> list[Operand]:
    returned = forward.returned()
    if backward is None:
        # What is kept starts with the inputs among it.
        inputs = set(forward.placeholders.values())
        count = next((at for at, each in enumerate(returned) if each.value.node in inputs), 0)
        count = count or len(returned)
        rest = "probably saved for a backward graph that is not in the text"
    else:
        saved = (forward.values.get(name) for name in backward.placeholders)
        count, rest = len(returned) - sum(map(bool, saved)), "only saved for the backward graph"
    if 0 < count < len(returned):
        kept = counted(len(returned) - count, "returned value")
        forward.caveats.append(f"not shown as outputs: {kept}, {rest}")
    return returned[: max(count, 1)]


def mark_parameters(assembly: Assembler, backward: Assembler | None) -> None:
    numbered = {
        node
        for name, node in assembly.placeholders.items()
        if is_numbered(name) and node is not None
    }
    if backward is not None:
        pairs = zip(assembly.placeholders.values(), _returned(backward), strict=True)
        found = numbered & {node for node, gradient in pairs if gradient != "None"}
        assembly.caveats.append("inputs have no names, so all with a gradient count as parameters")
    elif found := numbered & _used_as_weights(assembly):
        assembly.caveats.append("inputs have no names, so parameters are guessed from their use")
    for node in found:
        assembly.nodes[node] = assembly.nodes[node]._replace(kind="leaf")
    statistics = _used_as_statistics(assembly)
    for node in numbered - found:
        role: Role = "buffer" if node in statistics else "input"
        assembly.nodes[node] = assembly.nodes[node]._replace(role=role)


def mark_saved(backward: Assembler) -> None:
    """All that a backward graph takes, but for the gradients, is saved from the forward pass."""
    for name, node in backward.placeholders.items():
        if node is not None and not name.startswith("tangents_"):
            backward.nodes[node] = backward.nodes[node]._replace(kind="saved", name=None, role=None)


def _returned(assembly: Assembler) -> list[str]:
    return list(split((assembly.program.returned or "").strip().strip("()[]")))


def _used_as_weights(assembly: Assembler) -> set[int]:
    """The tensors that end up as a weight or a bias, or are vectors that scale or shift."""
    found: set[int] = set()
    nodes = assembly.nodes
    for index in reversed(range(len(nodes))):
        op = nodes[index].op or ""
        label = ops.label(op)
        slots = (0, 2) if ops.stem(op) == "Addmm" else _WEIGHT_SLOTS.get(label, ())
        for (source, _), slot, _ in assembly.operands[index]:
            is_vector = len(nodes[source].shape or ()) == 1 and label in ("Add", "Mul", "Unsqueeze")
            is_moved = index in found and ops.is_move(op)
            if (slot in slots or is_vector or is_moved) and not nodes[source].is_discrete:
                found.add(source)
    return found - _used_as_statistics(assembly)


def _used_as_statistics(assembly: Assembler) -> set[int]:
    """Running statistics: what BatchNorm takes after its bias, and what the graph overwrites."""
    return {
        source
        for node, operands in zip(assembly.nodes, assembly.operands, strict=True)
        for (source, _), slot, _ in operands
        if (slot > 2 and ops.label(node.op or "") == "BatchNorm")
        or (slot == 0 and node.op == "aten::copy_")
    }
