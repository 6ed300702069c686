r"""Records as DOT attribute values.

DOT parsers disagree about quotes and backslashes, so a packed record is JSON with neither:

>>> print(packed({"name": 'a "b"', "shape": [3]}))
{'name':'a %5C'b%5C'','shape':[3]}
"""

from __future__ import annotations

import json
from typing import Any

ATTRIBUTE = "dotgrad"

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def packed(record: dict[str, Any]) -> str:
    text = _encode(record)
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
