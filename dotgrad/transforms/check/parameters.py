"""Parameters that no gradient can reach."""

from __future__ import annotations

import glob
import shlex
from collections.abc import Iterator

from dotgrad.model.findings import Finding
from dotgrad.model.names import sorted_span_name, without_digits
from dotgrad.transforms.check.checked_graph import CheckedGraph, finding_in

_DDP = 'DistributedDataParallel fails on this ("parameters that were not used in producing loss").'


def unused(checked: CheckedGraph) -> Iterator[Finding]:
    for places, nodes in _by_module(checked, _with_status(checked, "unused")):
        text = (
            f"The forward pass never used {checked.amount(nodes)} here. {_DDP} Call the module, "
            "delete it, or freeze it with requires_grad_(False)."
        )
        yield finding_in("unused", "warning", places, text, nodes)
    # Without a watched forward pass, all that is known is that they are not in the graph.
    unconnected = [node for node in _with_status(checked, None) if not checked.consumers[node]]
    if unconnected and checked.graph.facts.all_parameters:
        hiding = any("Checkpoint" in (node.op or "") for node in checked.graph.nodes)
        cause = (
            "They are probably inside the reentrant checkpoint, which hides its parameters."
            if hiding
            else "They were never used, or they were detached from the output."
        )
        for places, nodes in _by_module(checked, unconnected):
            text = (
                f"The graph does not include {checked.amount(nodes)} here. {cause} To see the "
                "forward pass too, use `dotgrad export` or dotgrad.capture."
            )
            yield finding_in("unused", "info" if hiding else "warning", places, text, nodes)


def detached(checked: CheckedGraph) -> Iterator[Finding]:
    """A detached parameter's `source` is the line of the cut, and a fact says what cuts there."""
    graph = checked.graph
    by_line: dict[str | None, list[int]] = {}
    for node in _with_status(checked, "detached"):
        by_line.setdefault(graph.nodes[node].source, []).append(node)
    for places, nodes in _by_module(checked, by_line.pop(None, [])):
        text = (
            f"The forward pass used {checked.amount(nodes)} here, but the output does not depend "
            "on the result. Look for a result that is never used, or that is copied through Python "
            "or NumPy. If they are in a checkpoint whose inputs need no gradient, pass "
            "use_reentrant=False."
        )
        yield finding_in("detached", "warning", places, text, nodes)
    for line, nodes in by_line.items():
        cut = graph.facts.cuts.get(line or "", line)
        places = list(checked.outermost_modules(nodes).values())
        where = sorted_span_name(places)
        text = (
            f"The forward pass used {checked.amount(nodes)} here, but {cut} stops the gradient "
            "before it reaches them. If they should learn from this loss, remove that call. If "
            "they learn from another loss, as a GAN's generator does, pass --ignore "
            f"{shlex.quote(f'detached:{glob.escape(where)}')}. If they should never learn, freeze "
            "them with requires_grad_(False)."
        )
        yield finding_in("detached", "warning", places, text, nodes)
    for places, nodes in _by_module(checked, _hidden_without_gradient(checked)):
        text = (
            f"A reentrant checkpoint or another custom Function used {checked.amount(nodes)} here, "
            "but they got no gradient. Look inside it for .detach(), torch.no_grad() or a result "
            "that is never used. With use_reentrant=False, dotgrad can name the line."
        )
        yield finding_in("detached", "warning", places, text, nodes)


def _hidden_without_gradient(checked: CheckedGraph) -> list[int]:
    """Hidden parameters without a gradient, unless the op that hides them may not have run."""
    nodes = checked.graph.nodes
    missed = [node for node in _with_status(checked, "hidden") if nodes[node].grad is None]
    if not missed or not checked.ran_backward:
        return []
    unreached = (index for index, node in enumerate(nodes) if node.op and node.grad is None)
    return [] if any(checked.category(op) == "other" for op in unreached) else missed


def frozen(checked: CheckedGraph) -> Iterator[Finding]:
    if nodes := _with_status(checked, "frozen"):
        text = (
            f"requires_grad is False for {checked.amount(nodes)}. If they should learn, call "
            "requires_grad_() on them before you create the optimizer."
        )
        yield finding_in("frozen", "info", checked.outermost_modules(nodes).values(), text, nodes)


def _with_status(checked: CheckedGraph, status: str | None) -> list[int]:
    return [
        index
        for index, node in enumerate(checked.graph.nodes)
        if node.status == status
        and (status or node.role == "parameter")
        and node.name not in checked.excused
    ]


def _by_module(checked: CheckedGraph, nodes: list[int]) -> Iterator[tuple[list[str], list[int]]]:
    """The parameters in groups: a whole module, together with its like in the other layers."""
    holders = checked.outermost_modules(nodes) if nodes else {}
    groups: dict[str, list[int]] = {}
    for node, holder in holders.items():
        groups.setdefault(without_digits(holder), []).append(node)
    for group in groups.values():
        yield [holders[node] for node in group], group
