"""Runs Graphviz, always in a child process: layout holds the GIL, ignores Ctrl-C, and can crash."""

from __future__ import annotations

import marshal
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from dotgrad.base import limits, signals
from dotgrad.base.errors import DotgradError
from dotgrad.base.wording import clipped


class Job(NamedTuple):
    """A DOT text, to be laid out once and written in each of some formats."""

    text: str
    formats: tuple[str, ...]


_CANNOT_LOAD = 3
# Without a font, Graphviz draws every letter as the same box.
_FONT_TEST = [
    Job(f"digraph {{ {each} [shape=plain, fontname=Helvetica] }}", ("png",)) for each in "iW"
]
# The child takes this process's module path, less the working folder. Importing pygraphviz takes
# longer than most layouts, so where it can, the child loads only the C extension inside it.
_CHILD = f"""
import marshal, sys
sys.path[:], seconds, jobs = marshal.load(sys.stdin.buffer)
import faulthandler, gc, os
faulthandler.dump_traceback_later(seconds, exit=True)  # In case the parent is killed.
gc.disable()
try:
    from importlib.machinery import PathFinder
    sys.path += PathFinder.find_spec("pygraphviz").submodule_search_locations
    from _graphviz import agread, gvContextWithBuiltins, gvLayout, gvRenderData
    context, file = gvContextWithBuiltins(), os.memfd_create("dot")

    def draw(text, formats):
        with open(file, "w+b", closefd=False) as stream:
            stream.truncate(stream.seek(0))
            stream.write(text.encode())
            stream.seek(0)
            graph = agread(stream, None)
        if gvLayout(context, graph, b"dot"):
            sys.exit(1)
        results = [gvRenderData(context, graph, format.encode()) for format in formats]
        return [sys.exit(1) if result[0] else result[1] for result in results]
except Exception:
    try:
        from pygraphviz import AGraph
    except (ImportError, OSError) as error:
        print(error, file=sys.stderr)
        sys.exit({_CANNOT_LOAD})

    def draw(text, formats):
        return [AGraph(string=text).draw(format=format, prog="dot") for format in formats]
marshal.dump([draw(*job) for job in jobs], sys.stdout.buffer)
sys.stdout.buffer.flush()
os._exit(0)  # Tearing down takes a tenth of the time.
"""


def draw(jobs: Sequence[Job], advice: str = "write JSON or text") -> list[list[bytes]]:
    """With the Graphviz inside pygraphviz, or else with `dot` from PATH.

    `advice` is what a user can do if Graphviz fails or takes too long.
    """
    painted = [format for job in jobs for format in job.formats if format in ("png", "pdf")]
    if not painted:
        return _draw(jobs, advice)
    *drawn, one_letter, another = _draw([*jobs, *_FONT_TEST], advice)
    if one_letter == another:
        raise DotgradError(
            f"no font is installed, so the text of a {painted[0].upper()} would be empty boxes. "
            "Install one (`apt install fonts-liberation`, `apk add font-liberation`), or write SVG"
        )
    return drawn


def _draw(jobs: Sequence[Job], advice: str) -> list[list[bytes]]:
    # Imports ignore entries that are not strings, and marshal takes no subclass of str or tuple.
    path = [str(entry) for entry in sys.path if entry and isinstance(entry, str)]
    request = marshal.dumps((path, limits.LAYOUT_SECONDS.value + 1, list(map(tuple, jobs))))
    child = _run([sys.executable, "-S", "-c", _CHILD], request, advice)
    if child.returncode != _CANNOT_LOAD:
        drawn: list[list[bytes]] = marshal.loads(_output(child, advice))
        return drawn
    from shutil import which

    program = which("dot")
    if program is None:
        raise DotgradError(
            f"pictures need Graphviz, and pygraphviz did not load ({_last_error(child)}). Install "
            "Graphviz (`apt install graphviz`, `brew install graphviz`), or write DOT, JSON or text"
        )
    return [
        [_output(_run([program, f"-T{each}"], text.encode(), advice), advice) for each in formats]
        for text, formats in jobs
    ]


def _run(command: list[str], request: bytes, advice: str) -> subprocess.CompletedProcess[bytes]:
    limit = limits.LAYOUT_SECONDS
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as child:
        try:
            signals.children.add(child)
            output, errors = child.communicate(request, timeout=limit.value)
        except subprocess.TimeoutExpired:
            raise DotgradError(f"{limit.refusal()}, or {advice}") from None
        finally:
            # After Ctrl-C, `subprocess.run` would not wait for the child to be gone.
            child.kill()
            child.wait()
            signals.children.discard(child)
    return subprocess.CompletedProcess(command, child.returncode, output, errors)


def _output(child: subprocess.CompletedProcess[bytes], advice: str) -> bytes:
    if child.returncode != 0 or not child.stdout:
        cause = _last_error(child) or f"exit code {child.returncode}"
        raise DotgradError(f"Graphviz failed ({cause}); {advice}")
    return child.stdout


def _last_error(child: subprocess.CompletedProcess[bytes]) -> str:
    return clipped(child.stderr.decode(errors="replace").strip().rpartition("\n")[2], 200)
