"""An input's bytes, and its text however it was saved."""

from __future__ import annotations

import codecs
import copy
import io
import json
from collections.abc import Sequence
from typing import IO

from dotgrad.base import limits
from dotgrad.base.errors import DotgradError

_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK = 2**24

_AS_CP1252 = "dotgrad.cp1252"


def _as_cp1252(error: UnicodeError) -> tuple[str, int]:
    """A byte that is not Unicode comes from Windows, or from DOT's other charset, Latin-1."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(_AS_CP1252, _as_cp1252)


class Source:
    """What a reader is given. Readers raise errors with a line; the file name is added for them.

    Attributes:
        text: With `\\n` for every line end, and no byte order mark.
        gutter: An example of what cleaning took off the start of the lines.
        worker: The process whose lines these are, in a file that several wrote to.
        numbers: For such lines, their numbers in the file.
    """

    def __init__(self, data: bytes, name: str = "<input>") -> None:
        self.name = name
        self.data = _gunzipped(data) if data.startswith(_GZIP_MAGIC) else data
        text = self.data.decode(json.detect_encoding(self.data), _AS_CP1252).lstrip("\ufeff")
        if "\r" in text:
            text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
        self.text = text
        self.gutter = self.worker = ""
        self.numbers: Sequence[int] = ()

    @property
    def is_pdf(self) -> bool:
        return self.data[:1024].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"%PDF-")

    def with_text(
        self, text: str, gutter: str = "", worker: str = "", numbers: Sequence[int] = ()
    ) -> Source:
        other = copy.copy(self)
        other.text, other.gutter, other.worker, other.numbers = text, gutter, worker, numbers
        return other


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
