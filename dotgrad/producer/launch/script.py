"""Runs a script or a module as `python` would."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import working_on
from dotgrad.producer.launch.user_code import as_program


class Script(NamedTuple):
    name: str
    args: Sequence[str] = ()
    is_module: bool = False

    def require(self) -> None:
        """Raise if it is not there. This runs none of its code."""
        if not self.is_module:
            if not Path(self.name).is_file():
                raise DotgradError("there is no such script", file=self.name)
            return
        with as_program(sys.argv, [str(Path.cwd())]):
            package = self.name.partition(".")[0]
            if not package.isidentifier() or (package != "__main__" and find_spec(package) is None):
                raise DotgradError("there is no such module", file=self.name)

    def run(self) -> None:
        working_on("")  # The script may print to the terminal that shows the progress line.
        folder = Path.cwd() if self.is_module else Path(self.name).resolve().parent
        with as_program([self.name, *self.args], [str(folder)]):
            if self.is_module:
                runpy.run_module(self.name, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(os.path.abspath(self.name), run_name="__main__")  # noqa: PTH100
