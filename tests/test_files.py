"""No way of naming an input or an output damages a file."""

import os
import re
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import dotgrad
from dotgrad.writers.files import write_whole
from tests.nets import residual_cnn, torchviz_dot
from tests.support import ROOT, cli, need_module, need_program

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses POSIX links, modes and devices")

TEXT = torchviz_dot(residual_cnn([3]))
NOBODY = 65534
MODEL = """
import os, torch
model, example_inputs = torch.nn.Linear(2, 2), torch.ones(1, 2)
os.chdir("elsewhere")
if __name__ == "__main__":
    model(example_inputs).sum().backward()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    Path("net.dot").write_text(TEXT)


def shell(line):
    command = [need_program("bash"), "-c", line]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    "line",
    [
        "dotgrad collapse - -o net.dot < net.dot",
        "dotgrad collapse /dev/stdin -o net.dot < net.dot",
        "dotgrad collapse net.dot >> net.dot",
        "dotgrad collapse net.dot -o /dev/stdout >> net.dot",
    ],
)
def test_a_redirected_input_is_not_overwritten(line):
    result = shell(line)
    assert (result.returncode, Path("net.dot").read_text()) == (2, TEXT)
    assert "is also an input" in result.stderr


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("hard.dot", "is also an input"),
        ("soft.dot", "is also an input"),
        ("absent/../net.dot", "does not exist"),
        ("roundabout.dot", "does not exist"),
        ("net.dot/", "Not a directory"),
        ("absent/", "does not exist"),
        ("loop.dot", "symbolic links"),
        ("loop.dot/x.dot", "symbolic links"),
        (".", "Is a directory"),
    ],
)
def test_an_output_that_is_refused_changes_nothing(output, cause):
    os.link("net.dot", "hard.dot")
    for link, target in ("soft", "net"), ("roundabout", "absent/../net"), ("loop", "loop"):
        Path(f"{link}.dot").symlink_to(f"{target}.dot")
    before = sorted(Path().iterdir())
    result = cli("collapse", "net.dot", "-o", output)
    assert (result.exit_code, cause in result.stderr) == (2, True)
    assert (Path("net.dot").read_text(), sorted(Path().iterdir())) == (TEXT, before)


def test_a_report_does_not_replace_its_template():
    Path("report.html").write_text("mine")
    result = cli("report", "net.dot", "--templates", ".", "-o", "report.html")
    assert (result.exit_code, Path("report.html").read_text()) == (2, "mine")


def test_a_descriptor_is_written_where_it_stands():
    Path("log").write_text("old\n")
    Path("link").symlink_to("/dev/stdout")
    info = "dotgrad info net.dot -o"
    shell(f"{info} /dev/stdout >> log; {{ echo a; {info} link; echo b; }} > new")
    shell(f"{info} /dev/fd/5 5>> log")
    text = cli("info", "net.dot").stdout
    assert Path("log").read_text() == f"old\n{text}{text}"
    assert Path("new").read_text() == f"a\n{text}b\n"


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs /proc")
def test_the_descriptor_of_another_process_is_appended_to():
    with Path("log").open("w") as log:
        print("old", file=log, flush=True)
        shell(f"dotgrad info net.dot -o /proc/{os.getpid()}/fd/{log.fileno()}")
    assert Path("log").read_text() == f"old\n{cli('info', 'net.dot').stdout}"


def test_a_fifo_and_a_link_stay_what_they_are():
    os.mkfifo("fifo")
    reader = os.open("fifo", os.O_RDONLY | os.O_NONBLOCK)
    write_whole("fifo", b"new")
    assert os.read(reader, 9) == b"new"
    os.close(reader)
    Path("link").symlink_to("net.dot")
    write_whole("link", b"new")
    assert (Path("link").is_symlink(), Path("net.dot").read_text()) == (True, "new")


def test_a_replaced_file_keeps_its_mode_and_owner():
    file = Path("net.dot")
    file.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(file, NOBODY, NOBODY)
    os.utime(file, (0, 0))
    old = file.stat()
    write_whole(file, b"new")
    new = file.stat()
    assert (stat.S_IMODE(new.st_mode), new.st_uid, new.st_gid) == (0o640, old.st_uid, old.st_gid)
    assert new.st_mtime > 0


def test_a_read_only_file_is_refused():
    user = os.geteuid()
    os.seteuid(user or NOBODY)  # Root may write to anything.
    try:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "kept.dot")
            write_whole(file, b"old")
            file.chmod(0o444)
            with pytest.raises(dotgrad.DotgradError, match="Permission denied"):
                write_whole(file, b"new")
            assert file.read_text() == "old"
    finally:
        os.seteuid(user)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("export model.py:model -f dot -o model.py", "is also an input"),
        ("export package.net:Net -f dot -o model.py", "is Python code"),
        ("export model.py --arg weights='w.pt' --save-grads w.pt", "is also an input"),
        ("export model.py -f dot -o g.npz --save-grads g.npz", "both the graph and"),
        ("record -f dot -o model.py model.py", "is also an input"),
        ("record -o 0.json model.py --config 0.json", "is also an input"),
        ("record -o {rank}.json model.py --config=0.json", "is also an input"),
    ],
)
def test_what_a_model_is_made_from_is_not_overwritten(arguments, cause):
    need_module("torch")
    files = {"model.py": MODEL, "w.pt": "weights", "0.json": "{}"}
    for name, text in files.items():
        Path(name).write_text(text)
    here = Path.cwd()
    Path("elsewhere").mkdir()
    result = cli(*arguments.split())
    assert (result.exit_code, cause in result.stderr) == (2, True)
    assert {name: (here / name).read_text() for name in files} == files


def test_a_model_that_changes_folder_does_not_move_the_output(tmp_path):
    need_module("torch")
    Path("model.py").write_text(MODEL)
    Path("elsewhere").mkdir()
    assert cli("export", "model.py:model", "out.dot").exit_code == 0
    assert list(tmp_path.rglob("out.dot")) == [tmp_path / "out.dot"]


def test_the_manuals_git_recipes_on_added_empty_and_deleted_files(monkeypatch):
    need_program("git")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    manual = (ROOT / "docs/reference/git.md").read_text(encoding="utf-8")
    recipes = re.findall(r"(?m)^(?:git config|echo '\*\.dot).*", manual)
    history = ["true", ": > m.dot", "echo '<<<' > m.dot", "cp net.dot m.dot", "rm m.dot"]
    commit = "git -c user.name=test -c user.email=test@test commit -q --allow-empty -m next"
    steps = [f"{step} && git add -A && {commit}" for step in history]
    assert shell(" && ".join(["git init -q", *recipes, *steps])).returncode == 0
    log = shell("git log -p -- m.dot")
    assert (log.returncode, log.stderr) == (0, "")
    assert re.search(r"(?ms)^-.*×3.*^\+.*×3.*^\+<<<$", log.stdout)
    for commits, word in ("HEAD~4 HEAD~1", "added"), ("HEAD~1 HEAD", "removed"):
        tool = shell(f"git difftool -y -t dotgrad {commits} -- m.dot")
        assert (tool.returncode, tool.stderr, word in tool.stdout) == (0, "", True)
