"""Writes bytes to a file whole or not at all, and never over an input."""

from __future__ import annotations

import errno
import os
import re
import stat
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from dotgrad.base.errors import DotgradError
from dotgrad.base.signals import cleanup_on_signal

# Where /dev/stdout and its like lead, on macOS and on Linux.
_DESCRIPTOR = re.compile(r"(?:/dev|/proc/(?P<process>\d+)(?:/task/\d+)?)/fd/(?P<number>\d{1,9})")

# The fingerprint of what was last read from each pipe, by the name that was given for it.
_piped: dict[str, tuple[int, int]] = {}


def note_piped(name: str, data: bytes) -> None:
    """Remember what a pipe delivered, since it does not say which file feeds it.

    That is needed to refuse `cat x.dot | dotgrad collapse - -o x.dot`.
    """
    _piped[name] = len(data), hash(data)


def refuse_overwriting(output: str, inputs: Collection[str]) -> None:
    """Raise if `output` is one of the `inputs`, by any name. `-` is a standard stream."""
    written = _identity(sys.stdout if output == "-" else output)
    if written and any(
        _identity(sys.stdin if each == "-" else each) == written or _was_piped(output, each)
        for each in inputs
    ):
        name = "<stdout>" if output == "-" else output
        raise DotgradError("is also an input; choose another name for the output", file=name)


def _was_piped(output: str, pipe: str) -> bool:
    size, digest = _piped.get(pipe, (None, None))
    with suppress(OSError):
        return Path(output).stat().st_size == size and hash(Path(output).read_bytes()) == digest
    return False


def _identity(file: str | TextIO | None) -> object:
    """Equal for the names and streams of one file. None for a terminal, a pipe or no file."""
    if file is None:
        return None
    with suppress(OSError, ValueError):
        status = os.stat(file if isinstance(file, str) else file.fileno())  # noqa: PTH116
        if stat.S_ISREG(status.st_mode):
            # Some volumes on Windows give every file the number 0.
            return status.st_dev, status.st_ino or os.path.realpath(str(file))
    return None


def write_whole(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace the file at `path`, or leave it as it was. A device or a stream is written to."""
    name = os.fspath(path)
    try:
        try:
            status = os.stat(name)  # noqa: PTH116 (Path drops a final slash)
        except FileNotFoundError:
            status = None
        target = _link_target(name)
        if descriptor := _DESCRIPTOR.fullmatch(str(target)):
            _write_to_descriptor(descriptor, data)
        elif status is None or stat.S_ISREG(status.st_mode):
            _replace(target, status, data)
        else:
            target.write_bytes(data)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise DotgradError(f"cannot be written: {error.strerror}", file=name) from None


def _link_target(name: str) -> Path:
    """Follow links, but not past a descriptor: the file behind /dev/stdout is the shell's.

    The caller's `stat` has refused a loop of links.
    """
    while True:
        folder, file = os.path.split(name)
        if not os.path.isdir(folder or "."):  # noqa: PTH112 (`absent/..` is no folder either)
            raise OSError(errno.ENOENT, f"the folder {folder} does not exist")
        target = Path(os.path.realpath(folder), file)
        if _DESCRIPTOR.fullmatch(str(target)) or not target.is_symlink():
            return target
        name = str(target.parent / target.readlink())


def _write_to_descriptor(descriptor: re.Match[str], data: bytes) -> None:
    """Add to what the descriptor has received so far. Opening it by name would lose its offset."""
    if descriptor["process"] in (None, str(os.getpid())):
        if sys.stdout is not None:
            sys.stdout.flush()
        with open(int(descriptor["number"]), "wb", closefd=False) as stream:
            stream.write(data)
    else:
        with Path(descriptor[0]).open("ab") as stream:
            stream.write(data)


def _replace(target: Path, old: os.stat_result | None, data: bytes) -> None:
    if old is not None:
        os.close(os.open(target, os.O_WRONLY))  # Renaming would ignore that it is read-only.
    temporary = target.with_name(f".dotgrad-{os.urandom(6).hex()}.tmp")
    with cleanup_on_signal():
        try:
            with temporary.open("xb") as stream:
                if old is not None:
                    _copy_permissions(target, old, temporary)
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
            temporary.replace(target)
        except PermissionError as error:
            raise OSError(error.errno, f"{error.strerror} in its folder") from None
        finally:
            with suppress(OSError):
                temporary.unlink()


def _copy_permissions(source: Path, status: os.stat_result, target: Path) -> None:
    """Owner, group, mode and access lists, as far as the user and the file system allow."""
    import shutil

    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(target, -1, status.st_gid)
            os.chown(target, status.st_uid, -1)
    with suppress(PermissionError):
        shutil.copystat(source, target)


def write_standard_output(data: bytes) -> None:
    if sys.stdout is None:
        raise DotgradError("standard output is closed; name a file with -o OUT")
    try:
        sys.stdout.flush()
        rest = memoryview(data)
        while rest:
            rest = rest[sys.stdout.buffer.write(rest) :]
        sys.stdout.buffer.flush()
    except OSError as error:
        if error.errno in (errno.EPIPE, errno.EINVAL):  # Windows has the latter for a closed pipe.
            raise BrokenPipeError from None
        raise DotgradError(f"standard output cannot be written: {error.strerror}") from None
