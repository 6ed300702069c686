"""Runs Graphviz, always in a child process: layout holds the GIL, ignores Ctrl-C, and can crash."""

from __future__ import annotations

import marshal
import sys
import time
from contextlib import ExitStack, suppress
from functools import cached_property
from subprocess import PIPE, Popen
from threading import Thread, Timer
from typing import IO

from dotgrad.base import limits, signals
from dotgrad.base.errors import DotgradError
from dotgrad.base.wording import clipped

_CANNOT_LOAD = 3
# Without a font, Graphviz draws every letter as the same box.
_FONT_TEST = [f"digraph {{ {letter} [shape=plain, fontname=Helvetica] }}" for letter in "iW"]
# The child takes this process's module path, less the working folder. Importing pygraphviz takes
# longer than all the layouts, mostly for fonts and images. So where it has its libraries in a
# folder, as the Linux wheel does, the child calls those itself and loads only the plugins it needs.
_CHILD = f"""
import marshal, sys
sys.path[:], seconds, text, format = marshal.load(sys.stdin.buffer)
import faulthandler, os
faulthandler.dump_traceback_later(seconds, exit=True)  # In case the parent is killed.

def load(c, format):
    from importlib.machinery import PathFinder
    folder = os.path.dirname(PathFinder.find_spec("pygraphviz").origin) + ".libs"
    paths = {{name.partition("-")[0]: os.path.join(folder, name) for name in os.listdir(folder)}}
    plugins = []
    for name in ["core", "dot_layout", "neato_layout", *["pango"] * (format in ("png", "pdf"))]:
        library, symbol = c.CDLL(paths["libgvplugin_" + name]), "gvplugin_%s_LTX_library" % name
        plugins += symbol.encode(), c.addressof(c.c_char.in_dll(library, symbol))
    return c.CDLL(paths["libgvc"]), (c.c_char_p * (len(plugins) + 2))(*plugins)

def draw(text, format):
    try:
        import ctypes as c  # Some builds of Python lack it.
        gv, plugins = load(c, format)
    except Exception:
        try:
            from pygraphviz import AGraph
        except (ImportError, OSError) as error:
            print(error, file=sys.stderr)
            sys.exit({_CANNOT_LOAD})
        return AGraph(string=text).draw(format=format, prog="dot")
    gv.gvContextPlugins.restype = gv.agmemread.restype = c.c_void_p
    context, graph = map(c.c_void_p, (gv.gvContextPlugins(plugins, 0), gv.agmemread(text.encode())))
    data, size = c.c_void_p(), c.c_size_t()
    if not graph or gv.gvLayout(context, graph, b"dot"):
        sys.exit(1)
    if gv.gvRenderData(context, graph, format.encode(), c.byref(data), c.byref(size)):
        sys.exit(1)
    gv.gvFreeLayout(context, graph)
    gv.agclose(graph)
    return c.string_at(data, size.value)

while True:
    marshal.dump(draw(text, format), sys.stdout.buffer)
    sys.stdout.buffer.flush()
    faulthandler.cancel_dump_traceback_later()
    *_, text, format = marshal.load(sys.stdin.buffer)
    faulthandler.dump_traceback_later(seconds, exit=True)
"""


class Graphviz(ExitStack):
    """The Graphviz inside pygraphviz, or else `dot` from PATH.

    Starting a child takes ten times as long as a usual layout, so one serves a whole `with` block.
    `advice` says what a user can do if Graphviz fails or takes too long.
    """

    def __init__(self, advice: str) -> None:
        super().__init__()
        self.advice = advice
        self._program: str | None = None

    def draw(self, text: str, format: str) -> bytes:
        if format in ("png", "pdf") and len({self._run(each, "png") for each in _FONT_TEST}) == 1:
            raise DotgradError(
                f"no font is installed, so the text of a {format.upper()} would be empty boxes. "
                "Install one (`apt install fonts-liberation`, `apk add font-liberation`), "
                "or write SVG"
            )
        return self._run(text, format)

    @cached_property
    def _child(self) -> _Child:
        return self.enter_context(_Child([sys.executable, "-S", "-c", _CHILD]))

    def _run(self, text: str, format: str) -> bytes:
        if self._program is not None:
            with _Child([self._program, f"-T{format}"]) as child:
                return child.ask(text.encode(), self.advice, is_last=True)
        # Imports ignore entries that are not strings, and marshal takes no subclass of str.
        path = [str(entry) for entry in sys.path if entry and isinstance(entry, str)]
        request = marshal.dumps((path, limits.LAYOUT_SECONDS.value + 1, text, format))
        try:
            return self._child.ask(request, self.advice)
        except DotgradError:
            if self._child.returncode != _CANNOT_LOAD:
                raise
        from shutil import which

        self._program = which("dot")
        if self._program is None:
            raise DotgradError(
                f"pictures need Graphviz, and pygraphviz did not load ({self._child.error}). "
                "Install Graphviz (`apt install graphviz`, `brew install graphviz`), "
                "or write DOT, JSON or text"
            )
        return self._run(text, format)


class _Child(Popen[bytes]):
    """A process that is killed when its `with` block ends. `error` is its last line of stderr."""

    stdin: IO[bytes]
    stdout: IO[bytes]
    stderr: IO[bytes]

    def __init__(self, command: list[str]) -> None:
        super().__init__(command, stdin=PIPE, stdout=PIPE, stderr=PIPE)
        signals.children.add(self)
        self.error = ""
        self._listener = Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        for line in filter(bytes.strip, self.stderr):
            self.error = clipped(line.decode(errors="replace").strip(), 200)

    def ask(self, request: bytes, advice: str, is_last: bool = False) -> bytes:
        """Send a request and return the answer: all of stdout if it `is_last`, else one object."""
        limit, start = limits.LAYOUT_SECONDS, time.monotonic()
        timer = Timer(limit.value, self.kill)
        try:
            timer.start()
            with suppress(OSError, EOFError, ValueError):
                self.stdin.write(request)
                self.stdin.flush()
                if not is_last:
                    return bytes(marshal.load(self.stdout))
                self.stdin.close()
                if (output := self.stdout.read()) and self.wait() == 0:
                    return output
            self.wait()
        finally:
            timer.cancel()
        if time.monotonic() - start >= limit.value:
            raise DotgradError(f"{limit.refusal()}, or {advice}")
        self._listener.join()
        cause = self.error or f"exit code {self.returncode}"
        raise DotgradError(f"Graphviz failed ({cause}); {advice}")

    def __exit__(self, *error: object) -> None:
        self.kill()
        self.wait()
        signals.children.discard(self)
        self._listener.join()  # Closing stderr while it is read would raise in that thread.
        with suppress(OSError):  # A request may be left unsent.
            super().__exit__(None, None, None)
