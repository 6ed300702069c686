"""Reads and writes files, for both the public API and the command line."""

from __future__ import annotations

import os
import re
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from dotgrad import writers
from dotgrad.base import limits
from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import log
from dotgrad.base.signals import cleanup_on_signal
from dotgrad.base.wording import printable
from dotgrad.model.drawable import Drawable
from dotgrad.model.graph import Graph
from dotgrad.readers import read_graphs
from dotgrad.readers.source import Source, read_bounded
from dotgrad.writers.files import note_piped, write_whole
from dotgrad.writers.style import StyleOptions, checked_style

if TYPE_CHECKING:
    from typing_extensions import Unpack

_NUMBERED = re.compile(r"(.+)#([0-9]{1,9})", re.DOTALL)


class _File(Protocol):
    def read(self, size: int, /) -> str | bytes: ...


class _PydotGraph(Protocol):
    def to_string(self) -> str: ...


class _NetworkxGraph(Protocol):
    def is_multigraph(self) -> bool: ...


class _GraphvizGraph(Protocol):
    @property
    def source(self) -> str: ...


# Protocols stand for the other libraries' graphs, so that none of them has to be imported.
GraphSource = str | os.PathLike[str] | Graph | _File | _PydotGraph | _NetworkxGraph | _GraphvizGraph


def read(source: GraphSource, *, format: str | None = None) -> Graph:
    """Read one graph.

    Args:
        source: A path, `-` for standard input, a file object, a graph of pydot, networkx or
            pygraphviz, or the `Digraph` that torchviz returns.
            `"log.txt#2"` is a file's second graph.
        format: The name of an input format, to skip detection.
    """
    graphs = read_all(source, format=format)
    if len(graphs) > 1:
        name = _name_of(source)
        log.warning(f"{name} holds {len(graphs)} graphs; taking the first ({name}#2 is the next)")
    for caveat in graphs[0].caveats:
        log.warning(f"{_name_of(source)}: {printable(caveat)}")
    return graphs[0]


def read_all(source: GraphSource, *, format: str | None = None) -> list[Graph]:
    """Read every graph of a source, or the one that `#N` picks. Arguments are as for `read`."""
    if isinstance(source, Graph):
        return [source]
    if hasattr(source, "is_multigraph"):
        from dotgrad.readers.from_networkx import from_networkx

        return [from_networkx(source)]
    number = None
    if isinstance(source, str | os.PathLike):
        path, number = split_number(source)
        source = path if number is not None else source  # Path("-") is a file, not a stream.
    name = _name_of(source)
    try:
        graphs = read_graphs(Source(_content(source), name), format)
        if number is not None and not 1 <= number <= len(graphs):
            raise DotgradError(f"there is no graph #{number}; the last is #{len(graphs)}")
    except DotgradError as error:
        error.file = error.file or name
        raise
    return graphs if number is None else [graphs[number - 1]]


def read_pair(before: GraphSource, after: GraphSource, format: str | None) -> tuple[Graph, Graph]:
    """The two sides of a diff. git passes the null device for a file that is added or deleted."""
    if before == after == "-":
        raise DotgradError("only one of the two graphs can come from standard input")
    first, second = (
        Graph() if _name_of(source) in ("/dev/null", os.devnull) else read(source, format=format)
        for source in (before, after)
    )
    return first, second


def render(result: Drawable, format: str, **style: Unpack[StyleOptions]) -> bytes:
    """The bytes that `write` would put in a file."""
    if format == "html":
        from dotgrad.transforms.report import as_report

        result = as_report(result)
    with cleanup_on_signal():
        return writers.render(result, format, checked_style(style))


def notebook_bundle(result: Drawable) -> dict[str, str]:
    """What a notebook shows for a result, by MIME type."""
    from dotgrad.transforms.report import as_report
    from dotgrad.writers.notebook import bundle

    with cleanup_on_signal():
        return bundle(result, as_report)


def write(
    result: Drawable,
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    **style: Unpack[StyleOptions],
) -> None:
    """Write a graph, or the result of a transform. The file is written whole or not at all.

    Args:
        format: `dot`, `svg`, `png`, `pdf`, `json`, `text`, `html` or `markdown`. By default
            the extension of `path` decides.
        style: `theme` (`light`, `dark`), `rankdir` (`TB`, `BT`, `LR`, `RL`), `color_by` (`op`,
            `grad`, `params`, `saved`); for HTML also `fragment` and `templates`.
    """
    write_whole(path, render(result, format or writers.format_of(path), **style))


def split_number(path: str | os.PathLike[str]) -> tuple[str, int | None]:
    """`log.txt#2` as the path and the number, unless a file really has that name."""
    name = os.fspath(path)
    match = _NUMBERED.fullmatch(name)
    if match and not os.path.exists(name):  # noqa: PTH110 (Path.exists can raise)
        return match[1], int(match[2])
    return name, None


def _name_of(source: GraphSource) -> str:
    if isinstance(source, str | os.PathLike):
        return "<stdin>" if source == "-" else os.fsdecode(source)
    name = getattr(source, "name", None)
    return name if isinstance(name, str) and hasattr(source, "fileno") else "<input>"


def _content(source: Any) -> bytes:
    if isinstance(source, str | os.PathLike):
        return _file_content(source)
    if hasattr(source, "to_string"):  # An `AGraph` also has a `read`, which is no file's.
        text = source.to_string()
    elif hasattr(source, "read"):
        if isinstance(source.read(0), bytes):
            return read_bounded(source)
        text = source.read(limits.FILE_BYTES.value + 1)
    elif isinstance(getattr(source, "source", None), str):
        text = source.source
    else:
        raise DotgradError(
            f"cannot read a {type(source).__name__}; pass a path, a file object, "
            "or a graph of pydot, networkx, graphviz or pygraphviz"
        )
    limits.FILE_BYTES.enforce(len(text))
    return str(text).encode("utf-8", "replace")


def _file_content(path: str | os.PathLike[str]) -> bytes:
    if path == "-" and sys.stdin is None:
        raise DotgradError("standard input is closed; name a file")
    if "\n" in os.fspath(path):
        raise DotgradError("this is text, not a path; wrap it in io.StringIO", file="<input>")
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as stream:
            size = 0 if path == "-" else os.fstat(stream.fileno()).st_size
            limits.FILE_BYTES.enforce(size)
            data = read_bounded(stream)
    except OSError as error:
        raise DotgradError(f"cannot be read: {error.strerror}") from None
    if size != len(data):
        note_piped(os.fspath(path), data)
    return data
