"""Where DOT, JSON, SVG or CSV begins. Their content may look like anything, even like a log."""

from __future__ import annotations

import re

_OPENING = (
    r"(?i:(?:strict\s)?(?:digraph\b[^\n{]{0,200}|graph\b[^\n{(]{0,200})(?:\n[ \t]*)?\{)"
    r'|(?:\{\s{0,99})?"format": ?"dotgrad"|<svg[\s>]'
)
# In the middle of a line, "graph {" is as likely to be prose.
OPENING = rf"(?<!\w)(?<![a-z] (?=graph))(?:{_OPENING})"
_BARE_OPENING = rf"(?m)^[^\S\n]{{0,200}}(?:{_OPENING})"
_CSV_HEADING = r'(?i)(?=.*\w"?[,;\t] ?"?\w)(?=.*(?:norm|value|weight))[^:=()]*'
_TITLE_ROWS = 5
_CLOSING_BEHIND_TIME = r'[^"]{0,80}\d:\d\d:\d\d[^"]{0,200}\}$'


def is_bare_document(text: str) -> bool:
    """Whether a document starts a line. It does not count if later lines have a time before them.

    >>> is_bare_document("digraph {\\n}"), is_bare_document("digraph {\\n10:00:01 }")
    (True, False)
    """
    last_line = text[-300:].rstrip().rpartition("\n")[2]
    is_cut = ":" in last_line and re.match(_CLOSING_BEHIND_TIME, last_line)
    if not is_cut and re.search(_BARE_OPENING, text):
        return True
    return any(re.fullmatch(_CSV_HEADING, row) for row in text[:100_000].split("\n")[:_TITLE_ROWS])
