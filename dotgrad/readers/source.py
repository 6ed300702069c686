"""An input's text, however it was saved, and a record of which of its lines were read."""

from __future__ import annotations

import codecs
import io
import json
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import accumulate
from typing import IO, TYPE_CHECKING

from dotgrad.base import limits
from dotgrad.base.errors import DotgradError
from dotgrad.base.wording import clipped, counted
from dotgrad.model.graph import Graph

if TYPE_CHECKING:
    from dotgrad.readers.lines import TextLine

_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK = 2**24

_AS_CP1252 = "dotgrad.cp1252"


def _as_cp1252(error: UnicodeError) -> tuple[str, int]:
    """A byte that is not valid Unicode mostly comes from Windows, or from DOT in Latin-1."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(_AS_CP1252, _as_cp1252)


class Source:
    """What a reader is given. Readers raise errors with a line; the file name is added for them.

    Attributes:
        text: With `\\n` for every line end, and no byte order mark.
        prefix: An example of what was removed from the start of the lines.
        worker: The process whose lines these are, in a file that several wrote to.
        numbers: For such lines, their numbers in the file.
        understood: The positions in `lines` that the reader has made sense of.
        notes: What to tell the user about the reading, if it gives a graph.
    """

    def __init__(self, data: bytes, name: str = "<input>") -> None:
        self.name = name
        self.data = _gunzipped(data) if data.startswith(_GZIP_MAGIC) else data
        text = self.data.decode(json.detect_encoding(self.data), _AS_CP1252).lstrip("\ufeff")
        if "\r" in text:
            text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
        self.text = text
        self.prefix = self.worker = ""
        self.numbers: Sequence[int] = ()
        self.understood: set[int] = set()
        self.notes: list[str] = []

    @property
    def is_pdf(self) -> bool:
        return self.data[:1024].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"%PDF-")

    @cached_property
    def lines(self) -> list[TextLine]:
        from dotgrad.readers.lines import lines_in  # DOT and JSON do not need its patterns.

        return lines_in(self.text)

    @cached_property
    def joined(self) -> str:
        """The texts of `lines` as one string, for what may span several."""
        return "\n".join(line.text for line in self.lines)

    @cached_property
    def offsets(self) -> list[int]:
        """Where each line starts in `joined`."""
        return [0, *accumulate(len(line.text) + 1 for line in self.lines)]

    def line_at(self, offset: int) -> TextLine:
        """The line that holds `joined[offset]`."""
        return self.lines[bisect_right(self.offsets, offset) - 1]

    def positions(self, start: int, end: int) -> range:
        """The positions of the lines that hold `joined[start:end]`."""
        return range(bisect_right(self.offsets, start) - 1, bisect_left(self.offsets, end))

    def with_text(
        self, text: str, prefix: str = "", worker: str = "", numbers: Sequence[int] = ()
    ) -> Source:
        other = Source(b"", self.name)
        other.text, other.notes = text, self.notes
        other.prefix, other.worker, other.numbers = prefix, worker, numbers
        return other

    def account_for(self, graph: Graph, positions: Collection[int]) -> None:
        """Note the lines that `graph` was read from. It gets a caveat if others lie among them.

        A line beside them counts too, if it says that something was cut out.
        """
        self.understood.update(positions)
        first, last = min(positions, default=0), max(positions, default=-2)
        gaps = [
            line
            for line in self.lines[max(first - 1, 0) : last + 2]
            if line.position not in self.understood and not line.is_rule
            if line.marks_a_cut or first < line.position < last
        ]
        if any(line.marks_a_cut for line in gaps):
            graph.caveats.append("the text is only an excerpt: a line says that a part was cut out")
        elif gaps:
            amount = counted(len(gaps), "line inside was", "lines inside were")
            graph.caveats.append(f"{amount} not understood, so the graph may be incomplete")
        # Only the note quotes the line, which could hold a path or training data.
        if gaps and not any(note.startswith("not understood") for note in self.notes):
            number = self._number_in_file(gaps[0].number)
            self.notes.append(f"not understood: line {number}, `{clipped(gaps[0].text, 60)}`")

    def closing_error(self) -> str | None:
        """The last exception after the lines that were understood."""
        rest = self.lines[max(self.understood, default=0) + 1 :]
        return next((line.error for line in reversed(rest) if line.error), None)

    def note_skipped(self) -> None:
        if self.understood and (skipped := len(self.lines) - len(self.understood)):
            self.notes.append(f"skipped {counted(skipped, 'line')} of other text")

    def locate(self, error: DotgradError) -> None:
        """Give an error the line number in the file, and say which prefix was removed."""
        error.line = error.line and self._number_in_file(error.line)
        if self.prefix:
            whose = f"the lines of {self.worker}" if self.worker else "the lines"
            error.cause += f"\n{whose} were read without a prefix like `{self.prefix}`"

    def _number_in_file(self, number: int) -> int:
        return self.numbers[min(number, len(self.numbers)) - 1] if self.numbers else number


def check_total(graph: Graph, what: str, found: float, stated: float, tolerance: float) -> None:
    """Give `graph` a caveat if a total that its file states is not what was read."""
    if abs(found - stated) > tolerance:
        graph.caveats.append(
            f"{what} add up to {found:,.10g}, but the total is {stated:,.10g}, "
            "so a part may be cut out"
        )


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
