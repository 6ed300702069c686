"""dotgrad's own JSON."""

from __future__ import annotations

import re

from dotgrad import limits
from dotgrad.errors import DotgradError
from dotgrad.model.graph import Graph
from dotgrad.model.records import FORMAT, graph_from_data
from dotgrad.readers.source import Source

_START = re.compile(r'\s*(?:```\w*\s*)?(\{)\s*"')


def recognises(source: Source) -> bool:
    return _START.match(source.text) is not None


def read(source: Source) -> list[Graph]:
    import json

    start = _START.match(source.text)
    try:
        data, _ = json.JSONDecoder().raw_decode(source.text, start.start(1) if start else 0)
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
