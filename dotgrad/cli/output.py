"""Writes a command's result where `-o` says, and never over one of its inputs."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from dotgrad.api.files import render, split_number, write
from dotgrad.base.errors import DotgradError
from dotgrad.cli.console import allows_color, stop_progress
from dotgrad.model.drawable import Drawable
from dotgrad.writers import format_of
from dotgrad.writers.files import refuse_overwriting, write_standard_output, write_whole
from dotgrad.writers.style import Style


class Output:
    """Takes `-o`, `-f`, `--save-grads` and the style out of a command's `options`, and checks them.

    Args:
        inputs: The files that the result is made from.
        words: Those of the command line that may name further inputs, as `--config=a.json` does.

    Attributes:
        path: `-` is standard output.
    """

    def __init__(
        self, options: dict[str, Any], default: str, inputs: Iterable[str], words: Iterable[str]
    ) -> None:
        path = options.pop("output")
        self.path: str = "-" if path is None else path
        self.gradients_path: str | None = options.pop("save_grads", None)
        self.inputs, self._words = [*inputs], [*words]
        self._names = [self.path, *filter(None, [self.gradients_path])]
        self._check(self._names, Path())
        self.format: str = options.pop("format") or format_of(self.path, default)
        self.style = {name: options.pop(name) for name in Style._fields if name in options}

    def write(self, result: Drawable) -> None:
        refuse_overwriting(self.path, [split_number(source)[0] for source in self.inputs])
        if self.format == "html":
            from dotgrad.api.reporting import titled

            result = titled(result, self.inputs)
        if self.path != "-":
            write(result, self.path, format=self.format, **self.style)
            return
        if self.format in ("png", "pdf") and sys.stdout is not None and sys.stdout.isatty():
            raise DotgradError(
                f"{self.format} is binary; write it to a file with -o OUT.{self.format}"
            )
        data = render(result, self.format, color=allows_color(sys.stdout), **self.style)
        stop_progress()
        write_standard_output(data)

    def _check(self, outputs: Iterable[str], folder: Path) -> None:
        """Refuse outputs that would replace each other, Python code, or an input in `folder`."""
        values = [word.partition("=")[2].strip("@'\"") for word in self._words]
        seen: set[str] = set()
        for name in outputs:
            refuse_overwriting(name, [str(folder / each) for each in (*self._words, *values)])
            file = os.path.realpath(name)
            if file.endswith(".py") and os.path.lexists(file):
                raise DotgradError("is Python code; choose another name for the output", file=name)
            if file in seen:
                raise DotgradError("cannot hold both the graph and the gradients", file=name)
            seen.add(file)


class RunOutput(Output):
    """The output of `export`, `record` or `watch`. `{rank}` in a name is replaced by the rank."""

    def __init__(self, options: dict[str, Any], default: str, words: Iterable[str]) -> None:
        super().__init__(options, default, (), words)
        self._start = Path.cwd()  # The user's code may change the working directory.

    def require_file_for_each_rank(self) -> None:
        for name in self._names:
            if os.environ.get("WORLD_SIZE", "1") != "1" and "{rank}" not in name:
                cause = "every rank would write this file; put {rank} in its name"
                raise DotgradError(cause, file=name)

    @cached_property
    def names_for_rank(self) -> list[str]:
        """They are kept, since a script has left its process group by the time it ends."""
        from dotgrad.producer.ranks import rank

        names = [name.replace("{rank}", str(rank())) for name in self._names]
        self._check(map(self._absolute, names), self._start)
        return names

    def write(self, result: Drawable) -> None:
        self.path = self._absolute(self.names_for_rank[0])
        super().write(result)

    def write_gradients(self, gradients: dict[str, Any]) -> None:
        from dotgrad.producer.measure.saliency import array_file

        path = self._absolute(self.names_for_rank[1])
        write_whole(path, array_file(gradients, path))

    def _absolute(self, name: str) -> str:
        # `Path` would drop a final slash.
        return name if name == "-" else os.path.join(self._start, name)  # noqa: PTH118
