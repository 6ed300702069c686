"""Runs every shell and Python example in the README and the docs, page by page."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import CORPUS, ROOT, need_module, need_program

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# These two install the project. tests/test_release.py runs the first, and CI the second.
SET_UP = "python3 -m venv"


def script_of(page):
    """The page as one Python program, which hands its shell examples to bash."""
    parts = ["import subprocess as _subprocess"]
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            parts.append(code)
        elif not code.startswith(SET_UP):
            code = re.sub(r"(?m)^(.*?)\s*# exits 1$", r"s=0; \1 || s=$?; test $s = 1", code)
            parts.append(f"_subprocess.run(['bash', '-ec', {code!r}], check=True)")
    return "\n".join(parts) if len(parts) > 1 else None


@pytest.mark.parametrize("page", [*filter(script_of, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    need_program("bash")
    script = script_of(page)
    if re.search(r"import torch|dotgrad (export|record|watch)", script):
        need_module("torch")
    shutil.copytree(CORPUS, tmp_path / "corpus")
    (tmp_path / "page_examples.py").write_text(script, encoding="utf-8")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        [sys.executable, "page_examples.py"],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_ci_runs_the_readmes_test_command():
    blocks = [code for _, code in BLOCK.findall(PAGES[0].read_text(encoding="utf-8"))]
    (command,) = [code for code in blocks if "pytest" in code]
    assert command in (ROOT / ".ci" / "run").read_text()
