"""The table of output formats.

A writer is a function `write_FORMAT(result, style) -> str | bytes`. Each kind of result has its
own for text, JSON and Markdown; anything that has a figure can be drawn.
"""

from __future__ import annotations

import os
from importlib import import_module
from pathlib import Path

from dotgrad.base.collector import collector_paused
from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import working_on
from dotgrad.model.drawable import Drawable
from dotgrad.writers.style import Style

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

_PICTURES = {"dot": "dot", **dict.fromkeys(["svg", "png", "pdf"], "pictures"), "html": "html"}
_TEXTS = ["json", "text", "markdown"]
_GRAPHS = _PICTURES | {"json": "stored_json", "text": "outline", "markdown": "mermaid"}
# By the class of a result, the module that writes each format. Only the one in use is imported.
_WRITERS = {
    "Graph": _GRAPHS,
    "Figure": _GRAPHS,
    "Diff": _PICTURES | dict.fromkeys(_TEXTS, "diff"),
    "Checkup": _PICTURES | dict.fromkeys(_TEXTS, "check"),
    "Report": _PICTURES,
    "Ranking": dict.fromkeys([*_TEXTS, "csv", "latex"], "top"),
    "Inventory": dict.fromkeys(["json", "text"], "info"),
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
    cause = f"the extension names no format; use one of {known}, or choose with -f"
    raise DotgradError(cause, file=str(path))


@collector_paused()
def render(result: Drawable, format: str, style: Style) -> bytes:
    writers = _WRITERS.get(type(result).__name__)
    if writers is None:
        raise DotgradError(f"cannot write a {type(result).__name__}; pass a result of dotgrad")
    if format not in writers:
        raise DotgradError(f"cannot write this as {format}; choose from {', '.join(writers)}")
    working_on(f"writing {format}")
    module = import_module(f"{__name__}.{writers[format]}")
    output: str | bytes = getattr(module, f"write_{format}")(result, style)
    return output if isinstance(output, bytes) else output.encode("utf-8", "backslashreplace")
