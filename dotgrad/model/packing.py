r"""Records as DOT attribute values.

DOT parsers disagree about quotes and backslashes, so a packed record is JSON with neither:

>>> print(packed({"name": 'a "b"', "shape": [3]}))
{'name':'a %5C'b%5C'','shape':[3]}
"""

from __future__ import annotations

import json
import re
import zlib
from functools import lru_cache
from typing import Any

ATTRIBUTE = "dotgrad"
CHECKSUM = "crc"

_NOT_WORDS = re.compile(r"(?:<[^>]*>)+|[^\w<]+")
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


@lru_cache(maxsize=4096)
def checksum(label: str) -> int:
    """Of a label's words, without its markup. It lets the reader notice a label that was edited."""
    return zlib.crc32(_NOT_WORDS.sub("", label).encode()) % 2**16


def packed(record: dict[str, Any], label: str = "") -> str:
    text = _encode(record | {CHECKSUM: checksum(label)} if label else record)
    return text.replace("%", "%25").replace("'", "%27").replace("\\", "%5C").replace('"', "'")


def unpacked(text: str) -> dict[str, Any]:
    """The reverse of `packed`. Raises ValueError for anything else."""
    text = text.replace("'", '"').replace("%5C", "\\").replace("%27", "'").replace("%25", "%")
    try:
        record = json.loads(text)
    except RecursionError:
        record = None
    if not isinstance(record, dict):
        raise ValueError("not a record")
    return record
