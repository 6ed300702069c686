"""The table of output formats.

A writer is a function `(result, style) -> str | bytes`. Each kind of result names its own
writers for text, JSON and Markdown; anything that has a figure can be drawn.
"""

from __future__ import annotations

import os
from importlib import import_module
from pathlib import Path

from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import working_on
from dotgrad.model.drawable import Drawable
from dotgrad.writers.style import Style

Result = Drawable

OUTPUT_FORMATS = {
    "dot": (".dot", ".gv"),
    "svg": (".svg",),
    "png": (".png",),
    "pdf": (".pdf",),
    "json": (".json",),
    "text": (".txt", ".text"),
    "html": (".html", ".htm"),
    "markdown": (".md", ".markdown"),
    "csv": (".csv",),
    "latex": (".tex",),
}

_PICTURES = {
    "dot": "dot:write",
    "svg": "pictures:write_svg",
    "png": "pictures:write_png",
    "pdf": "pictures:write_pdf",
    "html": "html:write",
}
_GRAPHS = _PICTURES | {
    "json": "stored_json:write",
    "text": "outline:write",
    "markdown": "mermaid:write",
}

# By the class name of the result, so that only the writer in use is imported.
_WRITERS = {
    "Graph": _GRAPHS,
    "Figure": _GRAPHS,
    "Diff": _PICTURES
    | {"json": "diff:write_json", "text": "diff:write_text", "markdown": "diff:write_markdown"},
    "Checkup": _PICTURES
    | {"json": "check:write_json", "text": "check:write_text", "markdown": "check:write_markdown"},
    "Report": _PICTURES,
    "Ranking": {
        "json": "top:write_json",
        "text": "top:write_text",
        "markdown": "top:write_markdown",
        "csv": "top:write_csv",
        "latex": "top:write_latex",
    },
    "Inventory": {"json": "info:write_json", "text": "info:write_text"},
}


def format_of(path: str | os.PathLike[str], default: str | None = None) -> str:
    """The format that a file name asks for. `default` serves for a name with no extension."""
    suffix = Path(path).suffix.lower()
    for name, suffixes in OUTPUT_FORMATS.items():
        if suffix in suffixes:
            return name
    if not suffix and default is not None:
        return default
    known = ", ".join(suffixes[0] for suffixes in OUTPUT_FORMATS.values())
    raise DotgradError(
        f"the extension names no format; use one of {known}, or choose with -f", file=str(path)
    )


def render(result: Result, format: str, style: Style) -> bytes:
    writers = _WRITERS.get(type(result).__name__)
    if writers is None:
        raise DotgradError(f"cannot write a {type(result).__name__}; pass a result of dotgrad")
    if format not in writers:
        raise DotgradError(f"cannot write this as {format}; choose from {', '.join(writers)}")
    working_on(f"writing {format}")
    module, function = writers[format].split(":")
    output: str | bytes = getattr(import_module(f"{__name__}.{module}"), function)(result, style)
    return output if isinstance(output, bytes) else output.encode("utf-8", "backslashreplace")
