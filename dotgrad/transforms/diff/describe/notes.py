"""The summary of a comparison, and the notes on what it did not count or compare."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from dotgrad.base.groups import grouped
from dotgrad.base.wording import counted, listed, rounded
from dotgrad.layers.sameness import is_read
from dotgrad.model import ops
from dotgrad.model.diff import Difference, Pair
from dotgrad.model.names import sorted_span_name
from dotgrad.model.node import DATA, Node
from dotgrad.transforms.diff.describe.costs import cost_notes
from dotgrad.transforms.diff.match.edits import Edits
from dotgrad.transforms.diff.scope import is_whole_export
from dotgrad.transforms.diff.side import Side

FUSED = "attention written by hand is now fused"
BY_HAND = "fused attention is now written by hand"

# Graphs have little in common if less than this share of their ops is untouched, and it would
# take more sentences than this to list the rest.
_COMMON_SHARE = 0.45
_MANY_CHANGES = 6
_TOO_MANY_REGIONS = 2000


def unrelated(edits: Edits, changes: int = 0) -> list[Difference]:
    """One sentence in place of all `changes`, if the graphs have little in common."""
    first, sizes = edits.first, (len(edits.first.ops), len(edits.second.ops))
    touched = {*edits.removed, *[a for a, _ in (*edits.replaced, *edits.rewired)]}
    common, matched = (sizes[0] - sum(map(first.is_op, each)) for each in (touched, edits.removed))
    is_scattered = changes > _MANY_CHANGES or len(edits.regions) > _TOO_MANY_REGIONS
    is_apart = is_scattered or (min(sizes) > 8 and 2 * matched < min(sizes))
    is_one_sided = not (edits.replaced or (edits.removed and edits.added))
    is_contained = common == min(sizes) or (is_one_sided and 2 * common > min(sizes))
    if is_contained or not is_apart or 2 * common >= _COMMON_SHARE * sum(sizes):
        return []
    text = f"{counted(common, first.unit)} of {sizes[0]:,} and {sizes[1]:,} match"
    text = f"the graphs have little in common: {text}"
    before = (*edits.removed, *[a for a, _ in edits.replaced])
    after = (*edits.added, *[b for _, b in edits.replaced])
    return [Difference("unrelated", "the whole graph", text, before, after)]


def summary(edits: Edits, changes: int, removed: Iterable[int], added: Iterable[int]) -> str:
    """The last line. It counts calls if those were compared, and else autograd's ops."""
    first, second = edits.first, edits.second
    had, has = _op_count(first.whole.nodes), _op_count(second.whole.nodes)
    size = counted(has, first.unit) if had == has else f"{had:,} → {counted(has, first.unit)}"
    lost = _op_count([first.whole.nodes[a] for a in removed])
    gained = _op_count([second.whole.nodes[b] for b in added])
    parts = [f"{size} ({gained:,} added, {lost:,} removed)" if lost or gained else size]
    old, new = _trained_count(first), _trained_count(second)
    if old != new:
        change = f"{'+' if new > old else '−'}{rounded(abs(new - old))}"
        parts.append(f"{rounded(old)} → {rounded(new)} trained parameters ({change})")
    elif new:
        parts.append(f"{rounded(new)} trained parameters")
    was, now = first.file.facts.stand_in_note(), second.file.facts.stand_in_note()
    parts += [now] if was == now else [was and f"before {was}", now and f"after {now}"]
    verdict = counted(changes, "change") if changes else "no differences"
    return f"{verdict}: {', '.join(filter(None, parts))}"


def _op_count(nodes: list[Node]) -> int:
    return len([node for node in nodes if node.kind == "op" and node.op != "aten::detach"])


def _trained_count(side: Side) -> int:
    return sum(side.nodes[leaf].elements for leaf in side.tensors if side.nodes[leaf].is_trained)


def notes(edits: Edits, strict: bool, changes: int) -> Iterator[str]:
    first, second = edits.first, edits.second
    if not strict:
        yield from _spellings(edits)
    if recurrent := sorted(second.contracted - second.explained):
        modules = sorted_span_name(second.nodes[op].module or "the model" for op in recurrent)
        rest = "so there only the weights and the neighbouring layers are compared"
        yield f"the devices run {modules} with different ops, {rest}"
    is_stated = first.is_export and second.is_export
    if first.is_computation and not is_stated and not changes and edits.outputs_reordered:
        yield "the files list their outputs in another order, which may be only how they were saved"
    for a, b in edits.renumbered[:1]:
        example = f"{first.nodes[a].name} → {second.nodes[b].name}"
        amount = counted(len(edits.renumbered), "parameter tensor is", "parameter tensors are")
        yield f"{amount} renumbered, which does not count as a change ({example})"
    if not changes and (unseen := _unrecorded(first, second) or _unread(edits)):
        yield f"not compared: {unseen}"
    if changes and not edits.matching.minimal:
        rest = "this diff is correct but may not be minimal, and the graphs may even be equal"
        yield f"the search was stopped early: {rest}"
    for name, side in (("before", first), ("after", second)):
        yield from (f"{name}: {caveat}" for caveat in side.file.caveats)
    yield from cost_notes(edits)
    if first.file.has_values() != second.file.has_values() and "values" not in edits.ignore:
        yield "only one file holds values, so those are not compared"


def _spellings(edits: Edits) -> Iterator[str]:
    second = edits.second
    for words, pairs in grouped(edits.respelled, lambda pair: fusion_words(edits, pair)).items():
        if words:
            where = sorted_span_name(filter(None, [second.nodes[b].module for _, b in pairs]))
            yield f"{words}{where and f' in {where}'}, and computes the same"
        else:
            amount = counted(len(pairs), f"{second.unit} is", f"{second.unit}s are")
            yield f"{amount} written differently, with the same result; --strict lists them"


def fusion_words(edits: Edits, pair: Pair) -> str:
    """What to say if one of the two is an attention kernel and the other is attention by hand."""
    sides = zip((edits.first, edits.second), pair, strict=True)
    was, now = ("Attention" in map(ops.label, side.spelling(op)) for side, op in sides)
    return "" if was == now else FUSED if now else BY_HAND


def _unrecorded(first: Side, second: Side) -> str:
    """What a file of ops cannot hold, and how to get one that does."""
    if first.calls or not (first.is_computation and first.ops and second.ops):
        return ""
    lacking = [side.file for side in (first, second) if not side.file.calls]
    which = "the second file" if first.file.calls else "the first file"
    which = "both files" if len(lacking) == 2 else which
    advice = f"; to compare these too, make {which} again with `dotgrad export`"
    if first.file.facts.printed_settings and second.file.facts.printed_settings:
        return f"the code of forward, which a printed model does not show{advice}"
    missing = ["constants", "indices", "some arguments"]
    if not first.has_flow:
        missing = ["frozen layers", "masks", "constants", "arguments such as a dropout rate"]
    elif first.unseen or second.unseen:
        missing.append("the frozen layers that only --grads gave a gradient")
    reason = " (an older export)" if all(map(is_whole_export, lacking)) else ""
    return listed(missing, most=4) + reason + advice


def _unread(edits: Edits) -> str:
    """What could not be compared although both exports have calls."""
    tables, numbers = [], []
    for node in [side.nodes[op] for side in (edits.first, edits.second) for op in side.ops]:
        if node.constants and not all(is_read(constant) for _, constant in node.constants):
            tables.append(node.module or "the model")
        if node.attrs and DATA in dict(node.attrs).values():
            numbers.append(node.module or "the model")
    found = []
    if tables and "constants" not in edits.ignore:
        what = "the values of constants that were not read (as on the meta device)"
        found.append(f"{what} in {sorted_span_name(tables)}")
    if numbers:
        found.append(f"numbers that come from the data in {sorted_span_name(numbers)}")
    if any(side.file.facts.idle_ops for side in (edits.first, edits.second)):
        found.append("calls whose results reach no output")
    return "; ".join(found)
