"""An input's bytes, and its text however it was saved."""

from __future__ import annotations

import codecs
import io
from functools import cached_property
from typing import IO

from dotgrad import limits
from dotgrad.errors import DotgradError

_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK = 2**24


class Source:
    """What a reader is given. Readers raise errors with a line; the file name is added for them."""

    def __init__(self, data: bytes, name: str = "<input>") -> None:
        self.name = name
        self.data = _gunzipped(data) if data.startswith(_GZIP_MAGIC) else data

    @cached_property
    def text(self) -> str:
        """The decoded text, with `\\n` for every line end and no byte order mark."""
        text = _decoded(self.data).lstrip("\ufeff")
        if "\r" in text:
            text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
        return text


def read_bounded(stream: IO[bytes] | io.BufferedIOBase) -> bytes:
    """All of a stream, refused as soon as it passes the size limit."""
    chunks = []
    size = 0
    while chunk := stream.read(_CHUNK):
        size += len(chunk)
        limits.FILE_BYTES.enforce(size)
        chunks.append(chunk)
    return b"".join(chunks)


def _gunzipped(data: bytes) -> bytes:
    import gzip
    import zlib

    try:
        return read_bounded(gzip.GzipFile(fileobj=io.BytesIO(data)))
    except (OSError, EOFError, zlib.error) as error:
        raise DotgradError(f"the gzip data is damaged or cut short ({error})") from None


def _decoded(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return data.decode("utf-32", "replace")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    if data[1:8:2] == bytes(4):
        return data.decode("utf-16-le", "replace")
    if data[0:8:2] == bytes(4):
        return data.decode("utf-16-be", "replace")
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        # DOT's other charset is Latin-1, which this code page extends.
        return data.decode("cp1252", "replace")
