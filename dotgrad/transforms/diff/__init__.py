"""Compares two graphs by their structure, and says what changed.

The steps are: choose what both files record (`scope`), remove mere spelling (`normalise`), set
aside changes that are known as a whole (`refactorings`), match the nodes and derive the edits
(`match`), and put those into words (`describe`). What an op is called, and where it is, comes from
`layers`. Every step keeps the node numbers of the graphs that are compared, and `files` turns
those of calls into the files' own.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

from dotgrad.base.errors import DotgradError, require_choice
from dotgrad.base.progress import working_on
from dotgrad.base.wording import counted
from dotgrad.model.diff import Diff, Difference
from dotgrad.model.graph import Graph, require_graph
from dotgrad.structure.alignment import UNPAIRED
from dotgrad.transforms.diff.describe.details import Details
from dotgrad.transforms.diff.describe.gradient import gradient_changes
from dotgrad.transforms.diff.describe.memory import memory_notes
from dotgrad.transforms.diff.describe.notes import notes
from dotgrad.transforms.diff.describe.parameters import UnconnectedParameters
from dotgrad.transforms.diff.describe.places import Places
from dotgrad.transforms.diff.describe.regions import structural_changes
from dotgrad.transforms.diff.describe.summary import summary, unrelated
from dotgrad.transforms.diff.files import in_files
from dotgrad.transforms.diff.match.edits import Edits
from dotgrad.transforms.diff.match.search import fewest_edits
from dotgrad.transforms.diff.normalise import normalise
from dotgrad.transforms.diff.picture import figure_of
from dotgrad.transforms.diff.refactorings import Refactoring, adapters
from dotgrad.transforms.diff.refactorings.fusion import find_fusions
from dotgrad.transforms.diff.refactorings.modules import find_replaced_modules
from dotgrad.transforms.diff.refactorings.routing import find_routing
from dotgrad.transforms.diff.scope import sides_of, sources_of
from dotgrad.transforms.diff.values import compare_values
from dotgrad.transforms.diff.wrappers import without_prefix, without_wrappers, wrapper_prefix

IGNORABLE = ("shapes", "names", "values", "constants")


def diff(
    before: Graph,
    after: Graph,
    *,
    ignore: Collection[str] = (),
    strict: bool = False,
    grads: bool = False,
    tolerance: float | None = None,
    only: str | None = None,
) -> Diff:
    """Compare two graphs. Ids, devices and facts that only one of them records play no part.

    Args:
        ignore: Any of `shapes`, `names`, `values` and `constants`.
        strict: Count other spellings of the same computation as changes.
        grads: Report gradients that changed tenfold or more. Both graphs must be measured.
        tolerance: The relative distance within which values agree. By default the dtype decides.
        only: With `values`, nothing else counts as a change.
    """
    ignore = [ignore] if isinstance(ignore, str) else list(ignore)
    for word in ignore:
        if word not in IGNORABLE:
            raise DotgradError(f"cannot ignore {word!r}; choose from {', '.join(IGNORABLE)}")
    require_graph(before, "compare")
    require_graph(after, "compare")
    sketched = before.has_values(), after.has_values()
    require_choice("only", only or "values", ["values"])
    if only in ignore:
        raise DotgradError("--only values and --ignore values cannot be used together")
    if (only or tolerance is not None) and not all(sketched):
        raise DotgradError("both graphs must hold values for this; export them with --values")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise DotgradError(f"the tolerance must be a finite number, 0 or more, not {tolerance}")
    working_on("comparing the graphs")
    ours, theirs = sources_of(before, after)
    graphs = without_wrappers(ours.graph), without_wrappers(theirs.graph)
    prefixes = wrapper_prefix(*graphs), wrapper_prefix(*graphs[::-1])
    earlier, later = map(without_prefix, graphs, prefixes)
    earlier, lost_adapters = adapters.find_adapters(earlier, later)
    later, new_adapters = adapters.find_adapters(later, earlier)
    first, second = sides_of(ours._replace(graph=earlier), theirs._replace(graph=later))
    adapters.take_out(first, lost_adapters)
    adapters.take_out(second, new_adapters)
    normalise(first, second)
    refactorings = find_fusions(first, second) + find_routing(first, second, ignore)
    refactorings += find_replaced_modules(first, second)
    edits = fewest_edits(first, second, ignore)
    old, new = Places(first), Places(second)
    details, unconnected = Details(edits, old, new), UnconnectedParameters(edits)
    changes = unrelated(edits) or [
        *details.with_shapes([*structural_changes(edits, old, new), *details.attributes()]),
        *gradient_changes(edits, old, new),
        *unconnected.describe(old, new),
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
        changes[:0] = departure
    changes += details.spellings() if strict else []
    changes += details.gradients() if grads else []
    result = _result(edits, unconnected, refactorings, changes, strict)
    result.notes.extend(memory_notes(first, second, prefixes))
    for prefix in filter(None, prefixes):
        result.notes.insert(
            0, f"one graph has {prefix} before every name, which does not count as a change"
        )
    if only and values:
        uncounted = f"{counted(len(changes) - len(departure), 'change')} of structure not counted"
        note = f"only the values were compared: {uncounted}"
        result = replace(result, changes=departure, summary=values.text, notes=[note])
    elif values and values.equal:
        result.notes.insert(0, values.text)
    elif sketched[0] != sketched[1] and "values" not in ignore:
        result.notes.append("only one file holds values, so those are not compared")
    result = replace(result, values=values)
    if ours.calls and theirs.calls:
        return in_files(result, before, ours.calls, after, theirs.calls)
    return replace(result, before=before, after=after)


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
    changed = {*edits.replaced, *edits.reshaped, *edits.altered, *edits.renamed, *edits.restated}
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
        rewired=sorted({*edits.rewired, *[stop.pair for stop in edits.stops]}),
        changes=changes,
        summary=summary(edits, len(changes), removed, added),
        notes=[*notes(edits, strict, len(changes))],
        minimal=edits.matching.minimal or not changes,
        _draw=figure_of,
    )
