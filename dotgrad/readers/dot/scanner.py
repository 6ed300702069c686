"""The tokens of DOT, and errors that point at them."""

from __future__ import annotations

import re

from dotgrad.base import limits
from dotgrad.base.errors import DotgradError
from dotgrad.base.wording import clipped, printable
from dotgrad.readers.diagram import Html

KEYWORDS = frozenset({"node", "edge", "graph", "digraph", "subgraph", "strict"})

# Any character beyond ASCII is a letter, except the spaces that pastes bring.
_WORD = r"[^\s\x00-@\[-^`{-\x7f][^\s\x00-/:-@\[-^`{-\x7f]*"
STRING_BODY = r'[^"\\]*(?:\\.[^"\\]*)*'

_BLANK = re.compile(r"[\s\ufeff]+|(?://|#)[^\n]*|/\*.*?\*/", re.DOTALL)
_TOKEN = re.compile(
    rf'(?P<word>{_WORD})|(?P<number>-?(?:[0-9]+\.?[0-9]*|\.[0-9]+))|"(?P<string>{STRING_BODY})"'
    r"|(?P<mark>->|--|[{}\[\]=;,:+<])",
    re.DOTALL,
)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_ANGLE = re.compile("[<>]")
# What the text may start with where it has no token, and what that means.
_CAUSES = {
    '"': "this string is never closed; is the file cut short?",
    r"/\*": "this comment is never closed; is the file cut short?",
    "-&gt;": "`->` is escaped as `-&gt;`; copy the raw file, not the page's source",
    r"```|\.\.\.|-\s*$": "the graph stops before its closing `}`; is it cut short?",
}

ID = "an id"
END = "the end of the file"


def unquoted(body: str) -> str:
    """DOT itself resolves only these two escapes. The others belong to labels."""
    if "\\" not in body:
        return body
    return _ESCAPE.sub(lambda match: {'"': '"', "\n": ""}.get(match[1], match[0]), body)


class Scanner:
    """A cursor in DOT text. A token's kind is `ID`, `END`, a keyword, or the mark itself."""

    def __init__(self, text: str, position: int = 0) -> None:
        self.text = text
        self.position = position
        self.longest_label = limits.LABEL_LENGTH.value

    def skip_blanks(self) -> None:
        while blank := _BLANK.match(self.text, self.position):
            self.position = blank.end()

    def peek(self) -> str:
        """The kind of the next token."""
        return self._token()[0]

    def accept(self, kind: str) -> bool:
        found, _, end = self._token()
        if found == kind:
            self.position = end
        return found == kind

    def expect(self, kind: str) -> None:
        if not self.accept(kind):
            raise self.unexpected(f"`{kind}`")

    def take_id(self, wanted: str, *, is_record: bool = False) -> str:
        """An id, with any `+` continuations. `wanted` names it in the error.

        dotgrad's own record of a graph grows with the graph, so only its parts have a limit.
        """
        parts = [self._single_id(wanted)]
        while self.text[self.position - 1] in '">' and self.accept("+"):
            parts.append(self._single_id("a string after `+`"))
        longest = max(map(len, parts)) if is_record else sum(map(len, parts))
        if longest > self.longest_label:
            raise limits.LABEL_LENGTH.refusal(self.line())
        return parts[0] if len(parts) == 1 else "".join(parts)

    def line(self) -> int:
        last = len(self.text.rstrip()) - 1
        return self.text.count("\n", 0, min(self.position, last)) + 1

    def error(self, cause: str) -> DotgradError:
        return DotgradError(cause, line=self.line())

    def unexpected(self, wanted: str) -> DotgradError:
        kind, _, end = self._token()
        if kind == END:
            return self.error(f"the file ends where {wanted} should follow; is it cut short?")
        found = clipped(printable(self.text[self.position : end]), 40)
        return self.error(f"expected {wanted}, found `{found}`")

    def _single_id(self, wanted: str) -> str:
        kind, value, end = self._token()
        if kind != ID:
            raise self.unexpected(wanted)
        self.position = end
        return value

    def _token(self) -> tuple[str, str, int]:
        self.skip_blanks()
        match = _TOKEN.match(self.text, self.position)
        if match is None:
            if self.position >= len(self.text):
                return END, "", self.position
            rest = self.text[self.position : self.position + 5]
            other = f"`{printable(rest[0])}` is not allowed here; put a name that has it in quotes"
            raise self.error(next((_CAUSES[key] for key in _CAUSES if re.match(key, rest)), other))
        group, value, end = match.lastgroup, match[match.lastgroup or 0], match.end()
        if group == "string":
            return ID, unquoted(value), end
        if value == "<":
            return self._html()
        if group == "mark" or value.lower() in KEYWORDS:
            return value.lower(), value, end
        return ID, value, end

    def _html(self) -> tuple[str, str, int]:
        depth = 0
        for angle in _ANGLE.finditer(self.text, self.position):
            depth += 1 if angle[0] == "<" else -1
            if not depth:
                return ID, Html(self.text[self.position + 1 : angle.start()]), angle.end()
        raise self.error("this `<` label is never closed; is the file cut short?")
