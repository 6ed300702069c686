"""Compares two graphs by their structure, and says what changed.

The steps are: choose what both files record (`scope`), remove mere spelling (`normalise`), set
aside changes that are known as a whole (`refactorings`), match the nodes and derive the edits
(`match`), and put those into words (`describe`). What an op is called, and where it is, comes from
`layers`. Every step keeps the files' own node numbers.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial

from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import working_on
from dotgrad.model.diff import Diff, Difference, Pair
from dotgrad.model.graph import Graph, require_graph
from dotgrad.structure.alignment import UNPAIRED
from dotgrad.transforms.diff.describe.details import Details
from dotgrad.transforms.diff.describe.memory import memory_notes
from dotgrad.transforms.diff.describe.parameters import UnconnectedParameters
from dotgrad.transforms.diff.describe.places import Places
from dotgrad.transforms.diff.describe.regions import structural_changes
from dotgrad.transforms.diff.describe.summary import notes, summary, unrelated
from dotgrad.transforms.diff.describe.ungraded import ungraded_changes
from dotgrad.transforms.diff.match.edits import Edits
from dotgrad.transforms.diff.match.search import fewest_edits
from dotgrad.transforms.diff.normalise import normalise
from dotgrad.transforms.diff.picture import merge
from dotgrad.transforms.diff.refactorings import Refactoring, adapters
from dotgrad.transforms.diff.refactorings.fusion import find_fusions
from dotgrad.transforms.diff.refactorings.routing import find_routing
from dotgrad.transforms.diff.scope import measured_like, sides_of
from dotgrad.transforms.diff.values import compare_values
from dotgrad.transforms.diff.wrappers import without_prefix, without_wrappers, wrapper_prefix

IGNORABLE = ("shapes", "names", "values")


def diff(
    before: Graph,
    after: Graph,
    *,
    ignore: Collection[str] = (),
    strict: bool = False,
    grads: bool = False,
    tolerance: float | None = None,
) -> Diff:
    """Compare two graphs. Ids, devices and facts that only one of them records play no part.

    Args:
        ignore: Any of `shapes`, `names` and `values`.
        strict: Count other spellings of the same computation as changes.
        grads: Report gradients that changed tenfold or more. Both graphs must be measured.
        tolerance: The relative distance within which values agree. By default the dtype decides.
    """
    ignore = [ignore] if isinstance(ignore, str) else list(ignore)
    for word in ignore:
        if word not in IGNORABLE:
            raise DotgradError(f"cannot ignore {word!r}; choose from {', '.join(IGNORABLE)}")
    require_graph(before, "compare")
    require_graph(after, "compare")
    sketched = before.has_values(), after.has_values()
    if tolerance is not None and not all(sketched):
        raise DotgradError("a tolerance needs values in both graphs; export them with --values")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise DotgradError(f"the tolerance must be a number from 0 up, not {tolerance}")
    working_on("comparing the graphs")
    ours, old_numbers = measured_like(before, after)
    theirs, new_numbers = measured_like(after, before)
    graphs = without_wrappers(ours), without_wrappers(theirs)
    prefixes = wrapper_prefix(*graphs), wrapper_prefix(*graphs[::-1])
    earlier, later = map(without_prefix, graphs, prefixes)
    earlier, lost_adapters = adapters.find_adapters(earlier, later)
    later, new_adapters = adapters.find_adapters(later, earlier)
    first, second = sides_of(earlier, later)
    adapters.take_out(first, lost_adapters)
    adapters.take_out(second, new_adapters)
    normalise(first, second)
    refactorings = find_fusions(first, second) + find_routing(first, second, ignore)
    edits = fewest_edits(first, second, ignore)
    pairs = [*edits.replaced, *edits.rewired, *edits.altered]
    old = Places(first, [*edits.removed, *[a for a, _ in pairs]])
    new = Places(second, [*edits.added, *[b for _, b in pairs]])
    details, unconnected = Details(edits, old, new), UnconnectedParameters(edits)
    changes = unrelated(edits) or [
        *details.with_shapes(structural_changes(edits, old, new)),
        *unconnected.describe(old, new),
        *details.attributes(),
        *ungraded_changes(edits),
        *details.names(),
        *details.outputs(),
    ]
    for found, places in ((lost_adapters, old), (new_adapters, new)):
        if found:
            refactorings.insert(0, adapters.describe(found, places, changes, added=places is new))
    changes = [each.change for each in refactorings] + (unrelated(edits, len(changes)) or changes)
    values = None
    if all(sketched) and "values" not in ignore:
        values, departure = compare_values(edits, tolerance, is_rewritten=bool(changes))
        changes += departure
    changes += details.spellings() if strict else []
    changes += details.gradients() if grads else []
    result = _result(edits, unconnected, refactorings, changes, strict)
    for prefix in filter(None, prefixes):
        result.notes.insert(0, f"one graph has {prefix} before every name, which is no change")
    if values is not None and values.equal:
        result.notes.insert(0, values.text)
    elif sketched[0] != sketched[1] and "values" not in ignore:
        result.notes.append("only one file holds values, so those are not compared")
    result = replace(result, values=values)
    if ours is before and theirs is after:
        return replace(result, before=before, after=after)
    if changes:
        result.notes.append(
            "only one file was made with --grads; that matters if the model tests requires_grad"
        )
    return _in_files(result, before, after, old_numbers, new_numbers)


def _in_files(
    result: Diff, before: Graph, after: Graph, old: Sequence[int], new: Sequence[int]
) -> Diff:
    """The result with the files' own node numbers, which `old` and `new` give."""

    def each(numbers: Sequence[int], nodes: Iterable[int]) -> list[int]:
        return list(dict.fromkeys(numbers[node] for node in nodes))

    def pairs(found: Iterable[Pair]) -> list[Pair]:
        return sorted({(old[a], new[b]) for a, b in found if b != UNPAIRED})

    partners, values = dict(pairs(enumerate(result.partners))), result.values
    return replace(
        result,
        before=before,
        after=after,
        partners=[partners.get(node, UNPAIRED) for node in range(len(before.nodes))],
        added=sorted(each(new, result.added)),
        removed=sorted(each(old, result.removed)),
        changed=pairs(result.changed),
        rewired=pairs(result.rewired),
        changes=[
            one._replace(before=(*each(old, one.before),), after=(*each(new, one.after),))
            for one in result.changes
        ],
        values=values
        and values._replace(distances={new[b]: far for b, far in values.distances.items()}),
        _merge=lambda _: result._merge(result),
    )


def _result(
    edits: Edits,
    unconnected: UnconnectedParameters,
    refactorings: list[Refactoring],
    changes: list[Difference],
    strict: bool,
) -> Diff:
    first, second = edits.first, edits.second
    partners = list(edits.forward)
    removed = {*first.with_parts(edits.removed), *unconnected.removed}
    added = {*second.with_parts(edits.added), *unconnected.added}
    removed.update(*[each.removed for each in refactorings])
    added.update(*[each.added for each in refactorings])
    changed = {*edits.replaced, *edits.reshaped, *edits.altered, *edits.renamed}
    for a, b in (*unconnected.connected_in_one, *unconnected.changed):
        partners[a] = b
        removed.discard(a)
        added.discard(b)
        changed.add((a, b))
    if strict:
        changed.update(
            (a, b) for a, b in edits.respelled if first.spelling(a) != second.spelling(b)
        )
    for a in first.absorbed:
        b = edits.forward[a]
        if a in removed or b in added:
            partners[a] = UNPAIRED
        elif b != UNPAIRED and a not in first.explained and first.spelling(a) == second.spelling(b):
            for part, twin in zip(first.absorbed[a], second.absorbed.get(b, ()), strict=False):
                partners[part] = twin
    return Diff(
        before=first.file,
        after=second.file,
        partners=partners,
        added=sorted(added),
        removed=sorted(removed),
        changed=sorted(changed),
        rewired=edits.rewired,
        changes=changes,
        summary=summary(edits, len(changes), removed, added),
        notes=notes(edits, strict, len(changes)) + memory_notes(first.stored, second.stored),
        minimal=edits.matching.minimal or not changes,
        _merge=partial(merge, edits),
    )
