"""Signals, closed streams, and the child process that runs Graphviz."""

import os
import select
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import dotgrad
from tests.support import CORPUS, cli, cli_process, need_module

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals and descriptors")

NET = CORPUS / "residual_cnn.dot"
DOTGRAD = [sys.executable, "-m", "dotgrad"]
# The FIFO tells the test when the child starts and, by closing, when it ends.
ENDLESS_LAYOUT = "import time\nfifo = open('fifo', 'wb', 0)\nfifo.write(b'.')\ntime.sleep(100)"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def with_module(name, text):
    """An environment in which importing `name` runs `text`."""
    Path("modules").mkdir()
    Path(f"modules/{name}.py").write_text(text)
    path = filter(None, ["modules", os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(path)}


def default_signals():
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@pytest.mark.parametrize(
    ("command", "name", "status"),
    [
        ([*DOTGRAD, "collapse", NET, "-o", "out.svg"], "SIGTERM", -15),
        ([*DOTGRAD, "collapse", NET, "-o", "out.svg"], "SIGKILL", -9),
        ([*DOTGRAD, "report", NET, "-o", "out.html"], "SIGHUP", -1),
        ([*DOTGRAD, "report", NET, "-o", "out.html"], "SIGINT", 130),
        (
            [sys.executable, "-c", f"import dotgrad as d; d.write(d.report('{NET}'), 'out.html')"],
            "SIGTERM",
            -15,
        ),
    ],
)
def test_a_signal_ends_the_layout_child_too(command, name, status):
    environment = with_module("pygraphviz", ENDLESS_LAYOUT)
    environment["DOTGRAD_MAX_LAYOUT_SECONDS"] = "2" if name == "SIGKILL" else "100"
    os.mkfifo("fifo")
    options = {"env": environment, "preexec_fn": default_signals, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **options) as process, Path("fifo").open("rb", 0) as fifo:
        fifo.read(1)
        process.send_signal(signal.Signals[name])
        assert b"Traceback" not in process.communicate(timeout=30)[1]
        assert process.returncode == status
        while True:
            assert select.select([fifo], [], [], 30)[0], "the child lives on"
            if not fifo.read(1):
                break
    assert not list(Path().glob("out.*"))


def test_sigterm_while_writing_leaves_only_the_old_file():
    Path("out.dot").write_text("old")
    code = (
        "import os, signal, sys, dotgrad; os.fsync = lambda _: signal.raise_signal(signal.SIGTERM);"
        "dotgrad.write(dotgrad.read(sys.argv[1]), 'out.dot')"
    )
    assert subprocess.run([sys.executable, "-c", code, NET]).returncode == -signal.SIGTERM
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"out.dot": "old"}


def test_a_programs_own_handlers_and_threads_are_respected():
    graph = dotgrad.read(NET)
    for handler in (print, signal.SIG_DFL):
        before = signal.signal(signal.SIGTERM, handler)
        dotgrad.write(graph, "out.dot")
        with ThreadPoolExecutor() as pool:
            pool.submit(dotgrad.write, graph, "out.dot").result()
        assert signal.signal(signal.SIGTERM, before) is handler


IN_A_CLASS = """
class Field:
    def __set_name__(self, owner, name):
        raise KeyboardInterrupt
class Owner:
    field = Field()
"""


@pytest.mark.parametrize("text", ["raise KeyboardInterrupt", IN_A_CLASS], ids=["plain", "wrapped"])
@pytest.mark.parametrize(
    ("module", "argument"), [("typing", "info"), ("click", "info"), ("dataclasses", "--help")]
)
def test_ctrl_c_during_start_up(module, argument, text):
    result = cli_process(argument, env=with_module(module, text))
    assert (result.returncode, "Traceback" in result.stderr) == (130, False)


def test_ctrl_c_that_the_import_of_torch_would_swallow():
    text = "import signal\ntry: signal.raise_signal(signal.SIGINT)\nexcept: pass"
    options = {"env": with_module("torch", text), "preexec_fn": default_signals}
    result = cli_process("export", "model.py", **options)
    assert (result.returncode, result.stderr) == (130, "")


@pytest.mark.parametrize(
    ("closed", "arguments", "status", "cause"),
    [
        ([0], ["info", "-"], 2, "standard input is closed"),
        ([1], ["collapse", NET, "-f", "png"], 2, "standard output is closed"),
        ([1], ["info", NET, "-o", "/dev/stdout"], 2, "cannot be written"),
        ([2], ["info", "absent.dot", "--debug"], 2, ""),
        ([0, 1, 2], ["collapse", NET, "-o", "out.svg"], 0, ""),
        ([0, 1, 2], ["export", CORPUS / "unrolled_rnn.py", "out.dot"], 0, ""),
    ],
)
def test_closed_standard_streams(closed, arguments, status, cause):
    if "export" in arguments:
        need_module("torch")
    result = cli_process(*arguments, preexec_fn=lambda: list(map(os.close, closed)))
    assert (result.returncode, result.stdout, cause in result.stderr) == (status, "", True)
    assert bool(list(Path().glob("out.*"))) == (status == 0)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("arguments", [["--help"], ["info"], ["info", "absent.dot"]])
def test_a_message_that_cannot_be_written_is_still_trouble(arguments):
    with Path("/dev/full").open("wb") as full:
        assert subprocess.run([*DOTGRAD, *arguments], stdout=full, stderr=full).returncode == 2


def test_anything_may_be_in_the_module_path(monkeypatch):
    subclass = type("Text", (str,), {})
    monkeypatch.setattr(sys, "path", [*map(subclass, sys.path), Path(), b"bytes", None])
    assert b"<svg" in dotgrad.render(dotgrad.collapse(dotgrad.read(NET)), "svg")


@pytest.mark.skipif(sys.platform != "linux", reason="hides the fonts through fontconfig")
@pytest.mark.parametrize(("output", "status"), [("out.png", 2), ("out.pdf", 2), ("out.svg", 0)])
def test_without_a_font_the_message_says_what_to_install(output, status, monkeypatch):
    Path("fonts.conf").write_text("<fontconfig/>")
    monkeypatch.setenv("FONTCONFIG_FILE", str(Path("fonts.conf").absolute()))
    result = cli("collapse", NET, "-o", output)
    assert (result.exit_code, Path(output).exists()) == (status, status == 0)
    assert ("fonts-liberation" in result.stderr) == (status == 2)
