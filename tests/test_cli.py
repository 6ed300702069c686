"""The command line: streams, exit codes, limits, and what trouble leaves behind."""

import gc
import gzip
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import dotgrad
from dotgrad.cli import main
from dotgrad.writers import graphviz
from dotgrad.writers.style import Style, StyleOptions
from tests.large_nets import gru
from tests.nets import residual_cnn, torchviz_dot
from tests.support import cli, cli_process, need_module, need_program

POSIX_ONLY = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals and devices")
DOTGRAD = [sys.executable, "-m", "dotgrad"]
TEXT = torchviz_dot(residual_cnn([3]))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.dot").write_text(TEXT)
    Path("old.svg").write_text("old")


def assert_trouble(result, cause):
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr
    assert "Traceback" not in result.stderr
    assert Path("old.svg").read_text() == "old"
    assert not list(Path().glob(".dotgrad-*"))


def test_version_and_help():
    assert cli("--version").stdout == f"dotgrad {dotgrad.__version__}\n"
    for command in main.list_commands(None):
        assert f"  dotgrad {command} " in cli(command, "--help").stdout


def test_the_command_is_the_api():
    expected = dotgrad.render(dotgrad.collapse(dotgrad.read("net.dot")), "dot").decode()
    assert cli("collapse", "net.dot").stdout == expected
    assert cli("collapse", "-", stdin=gzip.compress(TEXT.encode())).stdout == expected


def test_the_extension_or_the_flag_picks_the_format():
    assert cli("convert", "net.dot", "-o", "a.JSON").exit_code == 0
    assert cli("convert", "net.dot", "-o", "b.data", "-f", "json").exit_code == 0
    assert Path("a.JSON").read_text() == Path("b.data").read_text()
    assert_trouble(cli("convert", "net.dot", "-o", "c.data"), "names no format")


def test_output_does_not_depend_on_the_hash_seed():
    arguments = "group", "net.dot", "--collapse"
    runs = [cli_process(*arguments, env=os.environ | {"PYTHONHASHSEED": n}) for n in "12"]
    assert runs[0].stdout == runs[1].stdout != ""


def test_importing_loads_nothing_heavy():
    code = "import sys, dotgrad; dotgrad.collapse(dotgrad.read('net.dot')); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "networkx", "pydot", "jinja2", "pygraphviz", "pypdf"} & set(loaded)


def test_every_public_name_exists():
    assert all(getattr(dotgrad, name).__doc__ for name in dotgrad.__all__)


def test_every_style_option_is_typed():
    assert list(StyleOptions.__annotations__) == list(Style._fields)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.dot"], "absent.dot: cannot be read: No such file"),
        (["."], "cannot be read"),
        (["old.svg"], "looks like plain text"),
        (["net.dot", "-o", "no/such/x.dot"], "does not exist"),
        (["net.dot", "-o", "./net.dot"], "is also an input"),
        (["net.dot#1", "-o", "net.dot"], "is also an input"),
    ],
)
def test_trouble_is_one_message(arguments, cause):
    assert_trouble(cli("collapse", *arguments), cause)
    assert Path("net.dot").read_text() == TEXT


def test_a_truncated_file_names_its_line():
    Path("cut.dot").write_text("\n".join(TEXT.split("\n")[:4]))
    assert_trouble(cli("collapse", "cut.dot", "-o", "old.svg"), "cut.dot:4: ")
    assert "Traceback" in cli("collapse", "cut.dot", "--debug").stderr


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        ("DOTGRAD_MAX_BYTES", gzip.compress(b" " * 9000)),
        ("DOTGRAD_MAX_NODES", TEXT),
        ("DOTGRAD_MAX_EDGES", "digraph { {a b c d e f g h} -> {a b c d e f g h} }"),
        ("DOTGRAD_MAX_NESTING", "digraph " + "{" * 70),
        ("DOTGRAD_MAX_LABEL", f'digraph {{ a [label="{"x" * 200}"] }}'),
        ("DOTGRAD_MAX_LABEL", "digraph { a [label=" + " + ".join(['"xxxxx"'] * 99) + "] }"),
        ("DOTGRAD_MAX_DRAWN", TEXT),
    ],
    ids=lambda value: value if value[:3] == "DOT" else "",
)
def test_a_refusal_names_its_limit(variable, text, monkeypatch):
    monkeypatch.setenv(variable, "50")
    assert_trouble(cli("convert", "-", "-o", "old.svg", stdin=text), variable)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"grad": {"rms": -1.0}}, "in `grad`, in `rms`, -1 is negative"),
        ({"grad": {"zero_share": 7}}, "in `zero_share`, 7 is above 1"),
        ({"time": {"forward": -2}}, "in `forward`, -2 is negative"),
        ({"saved_bytes": -4}, "in `saved_bytes`, -4 cannot be a count"),
        ({"shape": "wide"}, "in `shape`, expected list, found str"),
    ],
)
def test_an_impossible_value_is_named(fields, message):
    data = json.loads(cli("convert", "-", "-f", "json", stdin=TEXT).stdout)
    data["nodes"][1] |= fields
    assert_trouble(cli("info", "-", stdin=json.dumps(data)), message)


@POSIX_ONLY
@pytest.mark.parametrize("kind", ["bytes", "nesting", "edges"])
def test_default_limits_hold_in_a_gigabyte(kind):
    import resource

    nodes = "{" + " ".join(map(str, range(5000))) + "}"
    data = {
        "bytes": gzip.compress(b" " * 2**24) * 400,
        "nesting": b"digraph " + b"{" * 10**6,
        "edges": f"digraph {{ {nodes} -> {nodes} }}".encode(),
    }
    Path("large").write_bytes(data[kind])
    cap = resource.RLIMIT_DATA, (2**30, 2**30)
    result = cli_process("info", "large", preexec_fn=lambda: resource.setrlimit(*cap))
    assert result.returncode == 2
    assert f"DOTGRAD_MAX_{kind.upper()}" in result.stderr


@pytest.mark.parametrize(
    ("child", "cause"),
    [("import os; os.abort()", "Graphviz failed"), ("while True: pass", "seconds of layout")],
)
def test_a_layout_that_crashes_or_hangs(child, cause, monkeypatch):
    monkeypatch.setattr(graphviz, "_CHILD", child)
    monkeypatch.setenv("DOTGRAD_MAX_LAYOUT_SECONDS", "1" if "while" in child else "60")
    assert_trouble(cli("collapse", "net.dot", "-o", "old.svg"), cause)


def test_without_pygraphviz_the_system_draws_or_the_message_says_what_to_install(monkeypatch):
    need_program("dot")
    Path("broken").mkdir()
    Path("broken/pygraphviz.py").write_text("raise ImportError('libX11.so.6 is missing')")
    monkeypatch.syspath_prepend(Path("broken").resolve())
    assert "<svg" in cli("collapse", "net.dot", "-f", "svg").stdout
    monkeypatch.setenv("PATH", "")
    assert_trouble(cli("collapse", "net.dot", "-o", "old.svg"), "libX11.so.6 is missing")


@POSIX_ONLY
def test_a_full_disk():
    import resource

    cap = resource.RLIMIT_FSIZE, (100, 100)
    arguments = "convert", "net.dot", "-o", "old.svg", "-f", "dot"
    result = cli_process(*arguments, preexec_fn=lambda: resource.setrlimit(*cap))
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert Path("old.svg").read_text() == "old"
    assert sorted(path.name for path in Path().iterdir()) == ["net.dot", "old.svg"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_standard_output():
    with Path("/dev/full").open("wb") as full:
        result = subprocess.run(
            [*DOTGRAD, "convert", "net.dot"], stdout=full, stderr=subprocess.PIPE
        )
    assert (result.returncode, result.stderr.count(b"\n")) == (2, 1)


@POSIX_ONLY
def test_a_closed_pipe_is_silent():
    Path("big.dot").write_text(torchviz_dot(gru(2000)))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*DOTGRAD, "convert", "big.dot"], **pipes) as process:
        process.stdout.read(10)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@POSIX_ONLY
def test_long_work_shows_progress_and_obeys_ctrl_c():
    import pty

    Path("slow").mkdir()
    Path("slow/pygraphviz.py").write_text(
        "import os, time\nopen('pid', 'w').write(str(os.getpid()))\ntime.sleep(100)"
    )
    terminal, stderr = pty.openpty()
    environment = os.environ | {"PYTHONPATH": "slow", "TERM": "xterm", "NO_COLOR": ""}
    process = subprocess.Popen(
        [*DOTGRAD, "collapse", "net.dot", "-o", "old.svg"],
        stderr=stderr,
        env=environment,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(stderr)
    shown = b""
    while b"laying out" not in shown or not Path("pid").exists() or not Path("pid").read_text():
        shown += os.read(terminal, 1000)
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130
    os.close(terminal)
    assert Path("old.svg").read_text() == "old"
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("pid").read_text()), 0)


def test_shell_completion():
    words = {"_DOTGRAD_COMPLETE": "bash_complete", "COMP_WORDS": "dotgrad co", "COMP_CWORD": "1"}
    code = "from dotgrad.cli import main; main(prog_name='dotgrad')"
    listed = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | words, text=True
    )
    assert listed.split() == ["plain,collapse", "plain,convert"]


@pytest.mark.parametrize(
    "command", [["export"], ["info", "--run"], ["record", "-o", "out.dot"], ["watch"]]
)
def test_a_users_code_gets_the_cycle_collector_that_the_program_starts_without(command):
    need_module("torch")
    Path("code.py").write_text("import gc\nprint('collector', gc.isenabled())")
    gc.disable()
    try:
        assert "collector True" in cli(*command, "code.py").output
    finally:
        gc.enable()
        gc.unfreeze()
