"""The text that Graphviz would show for a label: plain, record or HTML."""

from __future__ import annotations

import re

from dotgrad.readers.diagram import Attributes, Html

_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_RECORD_PART = re.compile(r"\\.|<[^<>]*>|[{}|]", re.DOTALL)
_TAG = re.compile(r"</?(\w*)[^<>]*>")
_ENTITY = re.compile(r"&(?:#[0-9]{1,7}|#[xX][0-9a-fA-F]{1,6}|\w{2,10});")
_BREAKING_TAGS = frozenset({"br", "td", "tr", "table", "hr"})


def node_lines(attributes: Attributes, node_id: str = "") -> list[str]:
    r"""A node's label as stripped lines. Each field of a record and each cell of a table is one.

    >>> node_lines({"label": r"{<in> a|b\nc}", "shape": "record"})
    ['a', 'b', 'c']
    """
    label = attributes.get("label", r"\N")
    if not isinstance(label, Html) and attributes.get("shape", "").lower() in ("record", "mrecord"):
        label = _RECORD_PART.sub(lambda part: part[0] if part[0][0] == "\\" else "\n", label)
    return label_lines(label, node_id)


def label_lines(label: str, node_id: str = "") -> list[str]:
    """The lines of a plain or HTML label that hold any text."""
    if isinstance(label, Html):
        flowed = " ".join(label.split())
        text = _TAG.sub(lambda tag: "\n" if tag[1].lower() in _BREAKING_TAGS else "", flowed)
    elif "\\" not in label:
        text = label
    else:
        escapes = {"n": "\n", "l": "\n", "r": "\n", "G": "", "E": "", "T": "", "H": ""}
        label = _ESCAPE.sub(lambda escape: node_id if escape[1] == "N" else escape[0], label)
        text = _ESCAPE.sub(lambda escape: escapes.get(escape[1], escape[1]), label)
    if "&" in text:
        from html import unescape

        text = _ENTITY.sub(lambda entity: unescape(entity[0]), text)
    return [line for part in text.replace("\xa0", " ").split("\n") if (line := part.strip())]
