"""`unused`, `detached` and `frozen`: parameters that no gradient can reach."""

from __future__ import annotations

import glob
import shlex
from collections import defaultdict
from collections.abc import Iterator

from dotgrad.base.groups import grouped
from dotgrad.model.findings import Finding, Severity
from dotgrad.model.names import without_digits
from dotgrad.transforms.check.checked_graph import CheckedGraph


def unused(checked: CheckedGraph) -> Iterator[Finding]:
    text = (
        'The forward pass never used {} here. DistributedDataParallel fails on this ("parameters '
        'that were not used in producing loss"). Call the module, delete it, or freeze it with '
        "requires_grad_(False)."
    )
    yield from _by_module(checked, _with_status(checked, "unused"), text)
    if checked.facts.all_parameters:
        # Without a trace of the forward pass, all that is known is that they are not in the graph.
        nodes = [node for node in _with_status(checked, None) if not checked.consumers[node]]
        may_hide = any("Checkpoint" in label for label in set(checked.labels))
        cause = (
            "They are probably inside the reentrant checkpoint, which hides its parameters."
            if may_hide
            else "They were never used, or they were detached from the output."
        )
        text = (
            f"The graph does not include {{}} here. {cause} To see the forward pass too, use "
            "`dotgrad export` or dotgrad.capture."
        )
        yield from _by_module(checked, nodes, text, "info" if may_hide else "warning")


def detached(checked: CheckedGraph) -> Iterator[Finding]:
    """Report detached parameters. Their `source` is the line that cuts them off."""
    by_line = grouped(_with_status(checked, "detached"), lambda node: checked.nodes[node].source)
    text = (
        "The forward pass used {} here, but the output does not depend on the result. Look for a "
        "result that is never used, or that is copied through Python or NumPy. If they are in a "
        "checkpoint whose inputs need no gradient, pass use_reentrant=False."
    )
    yield from _by_module(checked, by_line.pop(None, []), text)
    for line, nodes in by_line.items():
        finding = checked.finding(nodes, "", places=checked.outermost_modules(nodes))
        yield finding._replace(
            text=f"The forward pass used {checked.amount(nodes)} here, but "
            f"{checked.facts.cuts.get(line or '', line)} stops the gradient before it reaches "
            "them. If they should learn from this loss, remove that call. If they learn from "
            "another loss, as a GAN's generator does, pass --ignore "
            f"{shlex.quote(f'detached:{glob.escape(finding.where)}')}. If they should never "
            "learn, freeze them with requires_grad_(False)."
        )
    text = (
        "A reentrant checkpoint or another custom Function used {} here, but they got no gradient. "
        "Look inside it for .detach(), torch.no_grad() or a result that is never used. With "
        "use_reentrant=False, dotgrad can name the line."
    )
    missed = [node for node in _with_status(checked, "hidden") if not checked.nodes[node].grad]
    # The op that hides them may not have been part of the backward pass.
    not_run = (index for index, node in enumerate(checked.nodes) if node.op and not node.grad)
    if missed and checked.ran_backward and "other" not in map(checked.category, not_run):
        yield from _by_module(checked, missed, text)


def frozen(checked: CheckedGraph) -> Iterator[Finding]:
    if nodes := _with_status(checked, "frozen"):
        text = (
            f"requires_grad is False for {checked.amount(nodes)}. If they should learn, call "
            "requires_grad_() on them before you create the optimizer."
        )
        yield checked.finding(nodes, text, "info", checked.outermost_modules(nodes))


def _with_status(checked: CheckedGraph, status: str | None) -> list[int]:
    return [
        index
        for index, node in enumerate(checked.nodes)
        if node.status == status and (status or node.role == "parameter")
        if node.name not in checked.excused
    ]


def _by_module(
    checked: CheckedGraph, nodes: list[int], text: str, severity: Severity = "warning"
) -> Iterator[Finding]:
    """One finding for each module and its repeats. `{}` in the text stands for the parameters."""
    groups: dict[str, dict[int, str]] = defaultdict(dict)
    for node, module in zip(nodes, checked.outermost_modules(nodes) if nodes else (), strict=True):
        groups[without_digits(module)][node] = module
    for group in groups.values():
        words = text.format(checked.amount(group))
        yield checked.finding([*group], words, severity, group.values())
