"""What many tests need: outside programs, sample files and the command line."""

import importlib
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner

from dotgrad.cli import main
from dotgrad.model.builder import renumbered
from dotgrad.model.flow import forward_only

ROOT = Path(__file__).resolve().parent.parent
CORPUS = ROOT / "corpus"
GOLDEN = ROOT / "tests" / "golden"
SHARED = ROOT.parent / "shared"


def _lacking(what):
    """Skip for want of something, except in CI, which must have everything."""
    if os.environ.get("CI"):
        pytest.fail(f"CI must provide {what}", pytrace=False)
    pytest.skip(f"needs {what}", allow_module_level=True)


def need_module(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        return _lacking(name)


def need_program(name):
    return shutil.which(name) or _lacking(name)


def shared(relative):
    """A third-party sample. These are not part of the repository."""
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"the third-party sample {relative} is not beside the checkout")
    return path


def cli(*arguments, stdin=None):
    """Run a command in this process; the result has `exit_code`, `stdout` and `stderr`."""
    runs_script = not {"record", "watch"}.isdisjoint(arguments[:1])
    return CliRunner().invoke(_InProcess if runs_script else main, [*map(str, arguments)], stdin)


class _Ended(BaseException):
    pass


class _InProcess:
    """The program, but stopping a script raises, where it would end the process of the tests."""

    name = main.name

    @staticmethod
    def main(**options):
        def end_process(status):
            raise _Ended(status)

        try:
            with mock.patch("dotgrad.producer.launch.script.end_process", end_process):
                main.main(**options)
        except _Ended as ended:
            sys.exit(*ended.args)


def cli_process(*arguments, **options):
    """Run a command in a process of its own."""
    command = [sys.executable, "-m", "dotgrad", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, **options)


def graphviz(text, *arguments, program="dot"):
    """The output of one of the system's Graphviz programs for DOT `text`."""
    data = text if isinstance(text, bytes) else text.encode()
    command = [need_program(program), *arguments]
    return subprocess.run(command, input=data, capture_output=True, check=True).stdout.decode()


def backward_graph(graph):
    """Autograd's graph alone, with the parameters that it does not reach."""
    gone = forward_only(graph)
    links = [link for link in graph.links if link.kind != "forward"]
    kept = [index for index in range(len(graph.nodes)) if index not in gone]
    return renumbered(replace(graph, links=links), kept)
