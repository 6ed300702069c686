"""Copies a model's repository at a git revision to a temporary folder, without changing it."""

from __future__ import annotations

import io
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dotgrad.base.errors import DotgradError
from dotgrad.producer.frames import is_installed
from dotgrad.producer.interpreter import patched
from dotgrad.producer.launch.target import Target

# Any other file may be large, so it is linked to the working tree's.
_TEXTS = (".py", ".md", ".json", ".yaml", ".yml", ".toml", ".txt", ".cfg", ".ini")
_LINK, _SUBMODULE = "120000", "160000"


@contextmanager
def checked_out(target: Target) -> Iterator[str]:
    """Yield the file in the copy, and move the working directory and `sys.path` there."""
    file, start = Path(target.place).resolve(), Path.cwd()
    folder = next(one for one in file.parents if one.is_dir())
    top = Path(_git(folder, "rev-parse", "--show-toplevel").rstrip("\n")).resolve()
    try:
        commit = _git(
            top, "rev-parse", "--verify", "--end-of-options", f"{target.revision}^{{commit}}"
        )
    except DotgradError:
        raise DotgradError(
            f"git has no revision {target.revision}; see `git branch -a`, and in a shallow "
            "clone fetch it first",
            file=str(target),
        ) from None
    with tempfile.TemporaryDirectory() as temporary:
        copy = Path(temporary).resolve() / top.name

        def moved(path: str | Path) -> Path:
            whole = (start / path).resolve()
            is_inside = whole.is_relative_to(top) and not is_installed(f"{whole}{os.sep}")
            return copy / whole.relative_to(top) if is_inside else whole

        _extract(top, commit.strip(), copy)
        if file.suffix == ".py" and not moved(file).exists():
            raise DotgradError(f"the file does not exist at {target.revision}", file=target.place)
        for needed in (copy / ".git", moved(start)):
            needed.mkdir(parents=True, exist_ok=True)
        is_relative = moved(start) / target.place == moved(file) or not moved(file).exists()
        os.chdir(moved(start))
        try:
            with patched(sys, "path", [str(moved(entry)) for entry in sys.path]):
                yield target.place if is_relative else str(moved(file))
        except DotgradError as error:
            raise DotgradError(
                str(error).replace(f"{copy}{os.sep}", f"{target.revision}:")
            ) from error
        finally:
            os.chdir(start)


def _extract(top: Path, commit: str, copy: Path) -> None:
    lines = _git(top, "ls-tree", "-rz", commit).split("\0")[:-1]
    entries = [(*head.split()[::2], name) for head, name in (one.split("\t", 1) for one in lines)]
    entries = [one for one in entries if {"..", ".git"}.isdisjoint(Path(one[2]).parts)]
    read = [one for one in entries if one[0] == _LINK or one[2].endswith(_TEXTS)]
    blobs = io.BytesIO(
        os.fsencode(_git(top, "cat-file", "--batch", given="".join(f"{one[1]}\n" for one in read)))
    )
    links = {}
    for mode, _, name in read:
        size = blobs.readline().split()[-1]
        if size.isdigit():  # A partial clone may lack it.
            content = blobs.read(int(size) + 1)[:-1]
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            if mode == _LINK:
                links[name] = Path(os.fsdecode(content))
            else:
                (copy / name).write_bytes(content)
    for mode, inner, name in entries:
        if mode == _SUBMODULE and (top / name / ".git").exists():
            _extract(top / name, inner, copy / name)
    # Data and checkpoints are in no revision. Code that is not in this one must not be found.
    others = _git(top, "ls-files", "-z", "--others", "--directory").split("\0")[:-1]
    others = [name for name in others if not name.endswith((".py", "__pycache__/"))]
    for name in (*(name for _, _, name in entries), *others):
        links.setdefault(name, top / name)
    for name, source in links.items():
        with suppress(OSError):  # It has been extracted, or the system allows no links.
            if (copy / name).parent.resolve().is_relative_to(copy):
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                (copy / name).symlink_to(source)


def _git(folder: Path, *words: str, given: str = "") -> str:
    try:
        done = subprocess.run(
            ["git", *words], cwd=folder, input=given.encode(), capture_output=True
        )
    except FileNotFoundError:
        raise DotgradError("a revision needs git, which is not installed") from None
    if done.returncode:
        raise DotgradError(f"git {words[0]} failed: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout)
