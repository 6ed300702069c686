"""Compares two graphs by their structure, and says what changed.

1. `scope` chooses what both files record: their torch calls, or else their ops.
2. `spellings` rewrites both so that two ways to write one computation look the same.
3. `refactorings` takes out changes that are known as a whole, such as added LoRA adapters.
4. `match` pairs the other nodes, and lists the edits between them.
5. `describe` puts those into words, and `values` compares the numbers.

Every step keeps the node numbers. Only `result` turns those of calls into the files' own.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

from dotgrad.base.collector import collector_paused
from dotgrad.base.errors import DotgradError, require_choice
from dotgrad.base.progress import working_on
from dotgrad.base.wording import counted
from dotgrad.model.diff import Diff
from dotgrad.model.graph import Graph, require_graph
from dotgrad.transforms.diff import spellings
from dotgrad.transforms.diff.describe import details, gradients, parameters, shapes
from dotgrad.transforms.diff.describe.notes import notes, unrelated
from dotgrad.transforms.diff.describe.regions import structural_changes
from dotgrad.transforms.diff.match.search import fewest_edits
from dotgrad.transforms.diff.names import without_wrappers
from dotgrad.transforms.diff.picture import values_figure
from dotgrad.transforms.diff.refactorings import adapters
from dotgrad.transforms.diff.refactorings.modules import fused_layers, replaced_modules
from dotgrad.transforms.diff.refactorings.routing import other_routing
from dotgrad.transforms.diff.result import result_of
from dotgrad.transforms.diff.scope import compared_graphs, sides_of

IGNORABLE = ("shapes", "names", "values", "constants")


@collector_paused()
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
    """Compare two graphs. Ids, devices and facts that only one of them records are ignored.

    Args:
        ignore: Any of `shapes`, `names`, `values` and `constants`.
        strict: Count other ways to write the same computation as changes.
        grads: Report gradients that changed tenfold or more. Both graphs must hold gradients.
        tolerance: The relative distance within which values agree. By default the dtype decides.
        only: With `values`, nothing else counts as a change.
    """
    ignore = [ignore] if isinstance(ignore, str) else list(ignore)
    _check_arguments(before, after, ignore, tolerance, only)
    working_on("comparing the graphs")
    old, new, prefix = without_wrappers(*compared_graphs(before, after))
    old, old_adapters = adapters.find(old, new)
    new, new_adapters = adapters.find(new, old)
    first, second = sides_of((before, after), (old, new))
    adapters.take_out(first, old_adapters)
    adapters.take_out(second, new_adapters)
    spellings.normalise(first, second)
    known = fused_layers(first, second) + other_routing(first, second, ignore)
    known += replaced_modules(first, second)

    edits = fewest_edits(first, second, ignore)
    unconnected = parameters.Unconnected(edits)
    changes = unrelated(edits) or [
        *shapes.with_shape_changes(edits, structural_changes(edits) + details.settings(edits)),
        *gradients.flow_changes(edits),
        *unconnected.describe(),
        *details.names(edits),
        *details.outputs(edits),
    ]
    for places, found in ((edits.old, old_adapters), (edits.new, new_adapters)):
        known[:0] = [adapters.describe(found, places, changes)] if found else []
    changes = known + (unrelated(edits, len(changes)) or changes)

    values, remarks = None, []
    if before.has_values() and after.has_values() and "values" not in ignore:
        from dotgrad.transforms.diff.values import compare_values  # Most files hold none.

        values, difference = compare_values(edits, tolerance, is_rewritten=bool(changes))
        changes[:0] = difference
        remarks += [values.text] if values.equal else []
    changes += details.spellings(edits) if strict else []
    changes += gradients.size_changes(edits) if grads else []
    if prefix:
        remarks += [f"one graph has {prefix} before every name, which does not count as a change"]
    remarks += notes(edits, strict, len(changes))
    result = result_of(edits, unconnected, changes, remarks, values, strict)
    if not (only and values):
        return result
    changes = [change for change in result.changes if change.kind == "values"]
    rest = len(result.changes) - len(changes)
    note = f"only the values were compared: {counted(rest, 'change')} of structure not counted"
    remarks = [note] if rest else []
    return replace(result, changes=changes, summary=values.text, notes=remarks, _draw=values_figure)


def _check_arguments(
    before: Graph, after: Graph, ignore: list[str], tolerance: float | None, only: str | None
) -> None:
    for word in ignore:
        if word not in IGNORABLE:
            raise DotgradError(f"cannot ignore {word!r}; choose from {', '.join(IGNORABLE)}")
    require_graph(before, "compare")
    require_graph(after, "compare")
    require_choice("only", only or "values", ["values"])
    if only in ignore:
        raise DotgradError("--only values and --ignore values cannot be used together")
    if (only or tolerance is not None) and not (before.has_values() and after.has_values()):
        raise DotgradError("both graphs must hold values for this; export them with --values")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise DotgradError(f"the tolerance must be a finite number, 0 or more, not {tolerance}")
