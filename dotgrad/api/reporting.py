"""Makes a report from input files, for the API, the command line, Sphinx and MkDocs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import TYPE_CHECKING, cast

from dotgrad.api.files import GraphSource, read_all, read_pair
from dotgrad.base.errors import DotgradError
from dotgrad.model.checkup import Checkup
from dotgrad.model.diff import Diff
from dotgrad.model.drawable import Drawable
from dotgrad.model.hierarchy import Figure, Level
from dotgrad.model.report import Report
from dotgrad.transforms.collapse.controls import ControlOptions, wording
from dotgrad.transforms.report import as_report, report_of_diff, report_of_graphs

if TYPE_CHECKING:
    from typing_extensions import Unpack


def report(
    source: GraphSource | Sequence[GraphSource] | Figure | Diff | Checkup,
    after: GraphSource | None = None,
    *,
    format: str | None = None,
    title: str | None = None,
    level: Level = "layer",
    **controls: Unpack[ControlOptions],
) -> Report:
    """Prepare the interactive page of every graph in `source`, or of its diff with `after`.

    Write the result to an `.html` file, or show it in a notebook.

    Args:
        source: Anything that `read` takes, a graph, or a list of these; or the result of
            `collapse`, `group`, `diff` or `check`.
        format: The name of an input format, to skip detection.
        title: The page's heading. By default it is made from the files' names.
        level: Whether a box is a `layer` or an `op`.
        controls: `focus`, `close`, `hide`, `rename`, `dim` and `legend`, as for `collapse`. A diff
            takes the last three.
    """
    if after is not None:
        from dotgrad.transforms.diff import diff

        result = diff(*read_pair(cast("GraphSource", source), after, format))
        return report_of_diff(
            result, title or _title_of([source, after]), level, wording(**controls)
        )
    if isinstance(source, Diff):
        return report_of_diff(source, title, level, wording(**controls))
    if isinstance(source, Figure | Checkup):
        if controls:
            raise DotgradError(f"{next(iter(controls))} is for a graph; pass it to `collapse`")
        return replace(cast("Report", as_report(source)), title=title)
    sources = (
        source if isinstance(source, Sequence) and not isinstance(source, str | bytes) else [source]
    )
    graphs = [graph for each in sources for graph in read_all(each, format=format)]
    if not graphs:
        raise DotgradError("a report needs at least one graph")
    return report_of_graphs(graphs, title or _title_of([source]), level, **controls)


def titled(result: Drawable, sources: Sequence[str]) -> Drawable:
    """The report of a command's result, headed by the names of the files that it came from."""
    made = as_report(result)
    is_new = isinstance(made, Report) and made is not result
    return replace(cast("Report", made), title=_title_of(sources)) if is_new else result


def _title_of(sources: Sequence[object]) -> str | None:
    """The files' names, with as many of their folders as it takes to tell them apart.

    >>> _title_of(["runs/old/net.dot", "runs/new/net.dot"]), _title_of(["a/net.dot", "-"])
    ('old/net.dot → new/net.dot', 'net.dot → standard input')
    """
    paths = [PurePath(each).parts for each in sources if isinstance(each, str | os.PathLike)]
    if len(paths) < len(sources) or set(paths) <= {("-",)}:
        return None
    kept = 1
    while len({path[-kept:] for path in paths}) < len(set(paths)):
        kept += 1
    names = [PurePath(*path[-kept:]).as_posix() for path in paths]
    return " → ".join("standard input" if name == "-" else name for name in names)
