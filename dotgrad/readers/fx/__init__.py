"""torch.fx graphs, as `symbolic_trace`, `torch.export` and the logs of `torch.compile` print them.

programs    text -> programs
statements  one of their lines, whichever way it was printed
tensors     names and types -> parameters, buffers and shapes
assembly    a program -> a graph
aot         what the forward and backward graphs of a log say of each other
"""

from __future__ import annotations

from dotgrad.model.graph import Graph
from dotgrad.model.node import Node
from dotgrad.readers.fx import aot, tensors
from dotgrad.readers.fx.assembly import Assembler
from dotgrad.readers.fx.programs import is_printed_by_fx, programs
from dotgrad.readers.lines import Line
from dotgrad.readers.modules.printout import layers, modules_in
from dotgrad.readers.source import Source

_GUESSED_PATHS = "the dots in parameter names are guessed; print the ExportedProgram instead"
# A backward graph is compiled when it is first needed, so others may come between the two.
_LOOK_BACK = 200


def recognises(source: Source) -> bool:
    """A single statement may also be a frame of a traceback."""
    if "def forward(" not in source.text and "Traceback" in source.text:
        return False
    return is_printed_by_fx(source.lines)


def read(source: Source) -> list[Graph]:
    lines = source.lines
    found = programs(lines)
    source.understood.update(at for program in found for at in program.understood)
    starts = [program.start for program in found[1:]] + [len(lines)]
    assemblies, classes, above = [], [], 0
    for program, following in zip(found, starts, strict=False):
        classes.append(dict[str, str]())
        modules = _printed_modules(lines[above : program.start], classes[-1])
        signature = tensors.signature_in(_text(lines[program.stop : following]))
        assemblies.append(Assembler(program, signature, modules))
        if not signature.inputs and any(
            name.startswith("p_") for name in assemblies[-1].placeholders
        ):
            assemblies[-1].caveats.append(_GUESSED_PATHS)
        above = program.stop
    backwards = _backward_graphs(assemblies)
    graphs = []
    for index, assembly in enumerate(assemblies):
        graphs.append(_graph(assembly, backwards.get(index)))
        graphs[-1].classes = classes[index]
        source.account_for(graphs[-1], assembly.program.understood)
    return graphs


def _graph(assembly: Assembler, backward: Assembler | None) -> Graph:
    if aot.is_backward(assembly):
        aot.mark_saved(assembly)
        # A box for the gradient of each parameter would bury the ops.
        return assembly.graph(assembly.returned(), with_outputs=False)
    aot.mark_parameters(assembly, backward)
    is_forward = aot.is_forward(assembly)
    return assembly.graph(aot.outputs(assembly, backward) if is_forward else assembly.returned())


def _text(lines: list[Line]) -> str:
    return "\n".join(line.text for line in lines)


def _printed_modules(lines: list[Line], classes: dict[str, str]) -> dict[str, Node]:
    """`print(traced)` lists the modules right above the code. `classes` gains their classes."""
    text = _text(lines)
    for found in modules_in(text):
        if found.module.children and found.end == len(text):
            printed = {node.module or "": node for node in layers(found.module, "", classes)}
            # Tracing keeps only the leaves, in containers of its own.
            for path in [path for path, name in classes.items() if name == "Module"]:
                del classes[path]
            return printed
    return {}


def _backward_graphs(assemblies: list[Assembler]) -> dict[int, Assembler]:
    """By the position of a forward graph, the backward graph that belongs to it."""
    pairs: dict[int, Assembler] = {}
    waiting: list[int] = []
    for index, assembly in enumerate(assemblies):
        if aot.is_forward(assembly):
            waiting = [*waiting[-_LOOK_BACK:], index]
        elif aot.is_backward(assembly):
            fitting = (at for at in reversed(waiting) if aot.fits(assemblies[at], assembly))
            if (forward := next(fitting, None)) is not None:
                waiting.remove(forward)
                pairs[forward] = assembly
    return pairs
