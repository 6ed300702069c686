"""Where DOT, JSON, SVG or CSV begins. Their content may look like anything, even like a log."""

from __future__ import annotations

import re

_OPENING = (
    r"(?i:(?:strict\s)?(?:digraph\b[^\n{]{0,200}|graph\b[^\n{(]{0,200})(?:\n[ \t]*)?\{)"
    r'|(?:\{\s{0,99})?"format": ?"dotgrad"|<svg[\s>]'
)
# In the middle of a line, "graph {" is as likely to be prose.
OPENING = re.compile(rf"(?<!\w)(?<![a-z] (?=graph))(?:{_OPENING})")
_BARE_OPENING = re.compile(rf"^[^\S\n]{{0,200}}(?:{_OPENING})", re.MULTILINE)
_CSV_HEADING = re.compile(r'(?=.*\w"?[,;\t] ?"?\w)(?=.*(?:norm|value|weight))[^:=()]*', re.I)
_TITLE_ROWS = 5
_CLOSING_BEHIND_TIME = re.compile(r'^[^\n"]{0,80}\d:\d\d:\d\d[^\n"]{0,200}\}\s*\Z', re.MULTILINE)


def is_bare_document(text: str) -> bool:
    """Whether one starts a line, and not just because the copy began behind that line's prefix.

    >>> is_bare_document("digraph {\\n}"), is_bare_document("digraph {\\n10:00:01 }")
    (True, False)
    """
    is_cut = _CLOSING_BEHIND_TIME.search(text, max(0, len(text) - 300))
    is_csv = any(map(_CSV_HEADING.fullmatch, text[:100_000].split("\n")[:_TITLE_ROWS]))
    return is_csv or (not is_cut and _BARE_OPENING.search(text) is not None)
