"""Getting bytes out: whole or not at all."""

from __future__ import annotations

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

from dotgrad.errors import DotgradError


def same_file(one: str, other: str) -> bool:
    try:
        return Path(one).samefile(other)
    except OSError:
        return False


def write_whole(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace the file at `path`, or leave it as it was."""
    target = Path(path)
    try:
        if target.exists() and not target.is_file():
            target.write_bytes(data)  # A device or a pipe cannot be replaced.
        else:
            _replace(target.resolve(), data)
    except BrokenPipeError:
        raise
    except FileNotFoundError:
        raise DotgradError(f"the folder {target.parent} does not exist", file=str(path)) from None
    except OSError as error:
        raise DotgradError(f"cannot be written: {error.strerror}", file=str(path)) from None


def _replace(target: Path, data: bytes) -> None:
    draft = target.with_name(f".dotgrad-{os.urandom(6).hex()}.tmp")
    try:
        with draft.open("xb") as stream:
            stream.write(data)
        with suppress(FileNotFoundError):
            draft.chmod(stat.S_IMODE(target.stat().st_mode))
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write_standard_output(data: bytes) -> None:
    try:
        sys.stdout.flush()
        rest = memoryview(data)
        while rest:
            rest = rest[sys.stdout.buffer.write(rest) :]
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        abandon_standard_output()
        raise DotgradError(f"standard output cannot be written: {error.strerror}") from None


def abandon_standard_output() -> None:
    """After a failed write. Otherwise the interpreter fails again when it flushes on exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
