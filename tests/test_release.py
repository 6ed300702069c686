"""Each way of installing gives a working program, with no torch and no `dot` on PATH."""

import os
import shutil
import subprocess
import sys
import venv

import pytest

from tests.support import CORPUS, ROOT, need_program
from tests.test_docs import EXAMPLE

SCRIPTS = "Scripts" if os.name == "nt" else "bin"


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A git repository of what ships, so that building leaves this one alone."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("dotgrad", "templates", "corpus"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = [need_program("git"), "-C", folder, "-c", "user.name=test", "-c", "user.email=test@test"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Add all"]):
        run(*git, *arguments)
    return folder


def test_wheel_sdist_and_git_url(checkout, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, checkout)
    (wheel,), (sdist,) = tmp_path.glob("*.whl"), tmp_path.glob("*.tar.gz")
    venv.create(tmp_path / "venv", with_pip=True)
    scripts = tmp_path / "venv" / SCRIPTS
    bare = {"cwd": tmp_path, "env": os.environ | {"PATH": str(scripts), "PYTHONPATH": ""}}
    before, after = CORPUS / "residual_cnn.dot", CORPUS / "residual_cnn_no_skip.dot"
    for source in (wheel, sdist, f"git+{checkout.as_uri()}"):
        run(scripts / "python", "-m", "pip", "install", source)
        assert "<svg" in run(scripts / "dotgrad", "collapse", before, "-f", "svg", **bare)
        assert "<html" in run(scripts / "dotgrad", "report", before, **bare)
        diff = subprocess.run(
            [scripts / "dotgrad", "diff", before, after], capture_output=True, **bare
        )
        assert (diff.returncode, b"skip connection removed" in diff.stdout) == (1, True)
        export = [scripts / "dotgrad", "export", CORPUS / "unet.py"]
        assert b"pip install torch" in subprocess.run(export, capture_output=True, **bare).stderr
        assert list((tmp_path / "venv").rglob("dotgrad/py.typed"))
        run(scripts / "python", "-m", "pip", "uninstall", "--yes", "dotgrad")


def test_the_readmes_first_command(checkout, tmp_path):
    command = EXAMPLE.search((ROOT / "README.md").read_text(encoding="utf-8"))["code"]
    shutil.copytree(checkout, tmp_path / "clone")
    run(need_program("bash"), "-ec", command, cwd=tmp_path / "clone")
    (picture,) = (tmp_path / "clone").glob("*.svg")
    assert "×" in picture.read_text(encoding="utf-8")
