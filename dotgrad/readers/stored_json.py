"""dotgrad's own JSON."""

from __future__ import annotations

import json
import re
from typing import Any

from dotgrad.base import limits
from dotgrad.base.errors import DotgradError
from dotgrad.model.graph import Graph
from dotgrad.model.records import FORMAT, graph_from_data
from dotgrad.readers.source import Source

_START = re.compile(r'\{\s*"')
_MARK = re.compile(rf'"format"\s*:\s*"{FORMAT}"')
_OWN_START = re.compile(rf"\{{\s*{_MARK.pattern}")


def recognises(source: Source) -> bool:
    return _MARK.search(source.text) is not None


def read(source: Source) -> list[Graph]:
    start = _OWN_START.search(source.text) or _START.search(source.text)
    data = json_at(source.text, start.start() if start else 0)
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise DotgradError(
            "this JSON is not a dotgrad graph; write one with `dotgrad convert IN -o graph.json`"
        )
    return [graph_from_data(data)]


def json_at(text: str, position: int) -> Any:
    """The JSON value that starts at `position`."""
    try:
        return json.JSONDecoder().raw_decode(text, position)[0]
    except json.JSONDecodeError as error:
        raise DotgradError(
            f"the JSON is damaged or cut short: {error.msg}", line=error.lineno
        ) from None
    except RecursionError:
        raise limits.NESTING.refusal() from None
    except ValueError:
        raise DotgradError("the JSON holds a number that is too long") from None
