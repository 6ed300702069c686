"""Runs Graphviz, always in a child process: layout holds the GIL, ignores Ctrl-C, and can crash."""

from __future__ import annotations

import marshal
import subprocess
import sys
from collections.abc import Sequence

from dotgrad import limits, signals
from dotgrad.errors import DotgradError
from dotgrad.wording import clipped

_CANNOT_LOAD = 3
# Without a font, Graphviz draws every letter as the same box.
_FONT_TEST = [(f"digraph {{ {each} [shape=plain, fontname=Helvetica] }}", "png") for each in "iW"]
# The child takes this process's module path, less the working folder.
_CHILD = f"""
import marshal, sys
sys.path[:], seconds, jobs = marshal.load(sys.stdin.buffer)
import faulthandler, gc, os
faulthandler.dump_traceback_later(seconds, exit=True)  # In case the parent is killed.
gc.disable()
try:
    import pygraphviz
except (ImportError, OSError) as error:
    print(error, file=sys.stderr)
    sys.exit({_CANNOT_LOAD})
drawn = [pygraphviz.AGraph(string=text).draw(format=format, prog="dot") for text, format in jobs]
marshal.dump(drawn, sys.stdout.buffer)
sys.stdout.buffer.flush()
os._exit(0)  # Tearing down takes a tenth of the time.
"""


def lay_out(texts: Sequence[str], format: str) -> list[bytes]:
    """Draw each DOT text, with the Graphviz inside pygraphviz or else with `dot` from PATH."""
    jobs = [(text, format) for text in texts]
    if format not in ("png", "pdf"):
        return _draw(jobs)
    *drawn, one_letter, another = _draw([*jobs, *_FONT_TEST])
    if one_letter == another:
        raise DotgradError(
            f"no font is installed, so the text of a {format.upper()} would be empty boxes. "
            "Install one (`apt install fonts-liberation`, `apk add font-liberation`), or write SVG"
        )
    return drawn


def _draw(jobs: list[tuple[str, str]]) -> list[bytes]:
    """A job is a DOT text and a format."""
    # Imports ignore entries that are not strings, and marshal takes no subclass of str.
    path = [str(entry) for entry in sys.path if entry and isinstance(entry, str)]
    request = marshal.dumps((path, limits.LAYOUT_SECONDS.value + 1, jobs))
    child = _run([sys.executable, "-S", "-c", _CHILD], request)
    if child.returncode != _CANNOT_LOAD:
        drawn: list[bytes] = marshal.loads(_output(child))
        return drawn
    from shutil import which

    program = which("dot")
    if program is None:
        raise DotgradError(
            f"pictures need Graphviz, and pygraphviz did not load ({_last_words(child)}). Install "
            "Graphviz (`apt install graphviz`, `brew install graphviz`), or write DOT, JSON or text"
        )
    return [_output(_run([program, f"-T{format}"], text.encode())) for text, format in jobs]


def _run(command: list[str], request: bytes) -> subprocess.CompletedProcess[bytes]:
    limit = limits.LAYOUT_SECONDS
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as child:
        try:
            signals.children.add(child)
            output, errors = child.communicate(request, timeout=limit.value)
        except subprocess.TimeoutExpired:
            raise DotgradError(
                f"{limit.refusal()}, or draw less with `dotgrad collapse --depth 0`"
            ) from None
        finally:
            # After Ctrl-C, `subprocess.run` would not wait for the child to be gone.
            child.kill()
            child.wait()
            signals.children.discard(child)
    return subprocess.CompletedProcess(command, child.returncode, output, errors)


def _output(child: subprocess.CompletedProcess[bytes]) -> bytes:
    if child.returncode != 0 or not child.stdout:
        cause = _last_words(child) or f"exit code {child.returncode}"
        raise DotgradError(
            f"Graphviz failed ({cause}); draw less with `dotgrad collapse --depth 0`, or write DOT"
        )
    return child.stdout


def _last_words(child: subprocess.CompletedProcess[bytes]) -> str:
    return clipped(child.stderr.decode(errors="replace").strip().rpartition("\n")[2], 200)
