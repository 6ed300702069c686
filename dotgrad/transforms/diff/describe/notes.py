"""The notes under a comparison: what was not counted as a change, and what was not compared."""

from __future__ import annotations

from collections.abc import Iterator

from dotgrad.base.wording import counted, listed
from dotgrad.layers.sameness import is_read
from dotgrad.model import ops
from dotgrad.model.diff import Pair
from dotgrad.model.names import sorted_span_name
from dotgrad.model.node import DATA
from dotgrad.transforms.diff.match.edits import Edits
from dotgrad.transforms.diff.scope import is_whole
from dotgrad.transforms.diff.side import Side

FUSED, SPELLED_OUT = (
    "attention written by hand is now fused",
    "fused attention is now written by hand",
)


def notes(edits: Edits, strict: bool, changes: int) -> Iterator[str]:
    first, second = edits.first, edits.second
    if not strict:
        yield from _spellings(edits)
    if calls := sorted(second.fused_calls):
        modules = sorted_span_name(second.nodes[call].module or "the model" for call in calls)
        yield (
            f"the devices run {modules} with different ops, "
            "so there only the weights and the neighbouring layers are compared"
        )
    is_stated = first.is_export and second.is_export
    if first.is_computation and not is_stated and not changes and edits.outputs_reordered:
        yield "the files list their outputs in another order, which may be only how they were saved"
    if edits.renumbered:
        a, b = edits.renumbered[0]
        example = f"{first.nodes[a].name} → {second.nodes[b].name}"
        amount = counted(len(edits.renumbered), "parameter tensor is", "parameter tensors are")
        yield f"{amount} renumbered, which does not count as a change ({example})"
    if not changes and (unseen := _unrecorded(first, second) or _unread(edits)):
        yield f"not compared: {unseen}"
    if changes and not edits.matching.minimal:
        yield (
            "the search was stopped early: this diff is correct but may not be minimal, "
            "and the graphs may even be equal"
        )
    for name, side in (("before", first), ("after", second)):
        yield from (f"{name}: {caveat}" for caveat in side.origin.file.caveats)


def _spellings(edits: Edits) -> Iterator[str]:
    second, fusions = edits.second, dict[str, list[int]]()
    for pair in edits.respelled:
        fusions.setdefault(fusion_words(edits, pair), []).append(pair[1])
    for words, nodes in fusions.items():
        if words:
            where = sorted_span_name(filter(None, [second.nodes[b].module for b in nodes]))
            yield f"{words}{where and f' in {where}'}, and computes the same"
        else:
            amount = counted(len(nodes), f"{second.unit} is", f"{second.unit}s are")
            yield f"{amount} written differently, with the same result; --strict lists them"


def fusion_words(edits: Edits, pair: Pair) -> str:
    """What to say if one of the two is an attention kernel and the other is attention by hand."""
    if edits.second.tokens[pair[1]] != "Attention":
        return ""
    sides = zip((edits.first, edits.second), pair, strict=True)
    was, now = ("Attention" in map(ops.label, side.spelling(op)) for side, op in sides)
    return "" if was == now else FUSED if now else SPELLED_OUT


def _unrecorded(first: Side, second: Side) -> str:
    """What a file of ops cannot hold, and how to get one that does."""
    sides = first, second
    if first.has_calls or not all(side.is_computation and side.ops for side in sides):
        return ""
    lacking = [side for side in sides if not side.origin.file.calls]
    which = (
        "both files"
        if len(lacking) == 2
        else "the first file"
        if first in lacking
        else "the second file"
    )
    renewal = f"; to compare these too, make {which} again with `dotgrad export`"
    if first.is_printout and second.is_printout:
        return f"the code of forward, which a printed model does not show{renewal}"
    missing = ["constants", "indices", "some arguments"]
    if not first.has_flow:
        missing = ["frozen layers", "masks", "constants", "arguments such as a dropout rate"]
    elif first.unseen or second.unseen:
        missing.append("the frozen layers that only --grads gave a gradient")
    if all(is_whole(side.origin.file) for side in lacking):
        renewal = f" (an older export){renewal}"
    return listed(missing, most=4) + renewal


def _unread(edits: Edits) -> str:
    """What could not be compared although both exports have calls."""
    tables: list[str] = []
    numbers: list[str] = []
    for side in (edits.first, edits.second):
        for node in map(side.nodes.__getitem__, side.ops):
            if "constants" not in edits.ignore and not all(is_read(c) for _, c in node.constants):
                tables.append(node.module or "the model")
            if any(value == DATA for _, value in node.attrs):
                numbers.append(node.module or "the model")
    found = {
        "the values of constants that were not read (as on the meta device)": tables,
        "numbers that come from the data": numbers,
    }
    return "; ".join(f"{what} in {sorted_span_name(at)}" for what, at in found.items() if at)
