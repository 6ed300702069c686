"""dotgrad's own JSON."""

from __future__ import annotations

import json
import re

from dotgrad.base import limits
from dotgrad.base.errors import DotgradError
from dotgrad.model.graph import Graph
from dotgrad.model.records import FORMAT, graph_from_data
from dotgrad.readers.source import Source

_START = re.compile(r'\{\s*"')
_OWN_START = re.compile(rf'\{{\s*"format"\s*:\s*"{FORMAT}"')
_FIRST = re.compile(r'\s*(?:```\w*\s*)?\{\s*"')
_MARK = re.compile(rf'"format"\s*:\s*"{FORMAT}"')


def recognises(source: Source) -> bool:
    """Any JSON, so that its refusal says why; among other text, only dotgrad's."""
    return bool(_FIRST.match(source.text) or _MARK.search(source.text))


def read(source: Source) -> list[Graph]:
    text = source.text
    start = _OWN_START.search(text) or _START.search(text)
    try:
        data, _ = json.JSONDecoder().raw_decode(text, start.start() if start else 0)
    except json.JSONDecodeError as error:
        raise DotgradError(
            f"the JSON is damaged or cut short: {error.msg}", line=error.lineno
        ) from None
    except RecursionError:
        raise limits.NESTING.refusal() from None
    except ValueError:
        raise DotgradError("the JSON holds a number that is too long") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise DotgradError(
            "this JSON is not a dotgrad graph; write one with `dotgrad convert IN -o graph.json`"
        )
    return [graph_from_data(data)]
