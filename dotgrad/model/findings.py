"""What `check` says about a graph."""

from __future__ import annotations

from typing import Literal, NamedTuple

Severity = Literal["info", "warning", "error"]


class Finding(NamedTuple):
    """One cause of trouble, however many nodes it touches.

    Attributes:
        where: The module, parameter or op, as a person would name it.
        text: The evidence, and what to do.
        nodes: The nodes that a picture marks; the first is where the trouble starts.
    """

    rule: str
    severity: Severity
    where: str
    text: str
    nodes: tuple[int, ...] = ()
