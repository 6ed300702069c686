"""Compares two graphs by their structure, and says what changed.

The steps are: remove mere spelling (`normalise`), match the nodes and derive the edits (`match`),
and put those into words (`describe`). What an op is called, and where it is, comes from `layers`.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

from dotgrad.errors import DotgradError
from dotgrad.model.diff import Diff, Difference
from dotgrad.model.flow import backward_graph
from dotgrad.model.graph import Graph, require_graph
from dotgrad.progress import working_on
from dotgrad.structure.alignment import UNPAIRED
from dotgrad.transforms.diff.describe.details import Details
from dotgrad.transforms.diff.describe.memory import memory_notes
from dotgrad.transforms.diff.describe.parameters import UnconnectedParameters
from dotgrad.transforms.diff.describe.places import Places
from dotgrad.transforms.diff.describe.regions import structural_changes
from dotgrad.transforms.diff.describe.summary import notes, summary, unrelated
from dotgrad.transforms.diff.match.edits import Edits
from dotgrad.transforms.diff.match.search import fewest_edits
from dotgrad.transforms.diff.normalise import normalised
from dotgrad.transforms.diff.picture import merge
from dotgrad.transforms.diff.wrappers import without_wrappers

IGNORABLE = ("shapes", "names")


def diff(
    before: Graph,
    after: Graph,
    *,
    ignore: Collection[str] = (),
    strict: bool = False,
    grads: bool = False,
) -> Diff:
    """Compare two graphs. Ids, devices and facts that only one of them records play no part.

    Args:
        ignore: Any of `shapes` and `names`.
        strict: Count other spellings of the same computation as changes.
        grads: Report gradients that changed tenfold or more. Both graphs must be measured.
    """
    ignore = [ignore] if isinstance(ignore, str) else list(ignore)
    for word in ignore:
        if word not in IGNORABLE:
            raise DotgradError(f"cannot ignore {word!r}; choose from {', '.join(IGNORABLE)}")
    require_graph(before, "compare")
    require_graph(after, "compare")
    working_on("comparing the graphs")
    first, second = normalised(
        *[without_wrappers(backward_graph(each)) for each in (before, after)]
    )
    edits = fewest_edits(first, second, ignore)
    old, new = Places(first), Places(second)
    details, unconnected = Details(edits, old, new), UnconnectedParameters(edits)
    changes = unrelated(edits) or [
        *details.with_shapes(structural_changes(edits, old, new)),
        *unconnected.describe(old, new),
        *details.attributes(),
        *details.names(),
        *details.outputs(),
    ]
    changes = unrelated(edits, len(changes)) or changes
    changes += details.spellings() if strict else []
    changes += details.gradients() if grads else []
    return _result(edits, unconnected, changes, strict)


def _result(
    edits: Edits, unconnected: UnconnectedParameters, changes: list[Difference], strict: bool
) -> Diff:
    first, second = edits.first, edits.second
    partners = list(edits.forward)
    removed = {*first.with_parts(edits.removed), *unconnected.removed}
    added = {*second.with_parts(edits.added), *unconnected.added}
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
        if b != UNPAIRED and first.spelling(a) == second.spelling(b):
            for part, twin in zip(first.absorbed[a], second.absorbed.get(b, ()), strict=False):
                partners[part] = twin
    return Diff(
        before=first.graph,
        after=second.graph,
        partners=partners,
        added=sorted(added),
        removed=sorted(removed),
        changed=sorted(changed),
        rewired=edits.rewired,
        changes=changes,
        summary=summary(edits, len(changes)),
        notes=notes(edits, strict, len(changes)) + memory_notes(first.graph, second.graph),
        minimal=edits.matching.minimal or not changes,
        _merge=partial(merge, edits),
    )
