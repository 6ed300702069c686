"""Ops in a row that serve one consumer, matched by a regular expression over their families."""

from __future__ import annotations

import re

from dotgrad.model import ops
from dotgrad.transforms.diff.side import Port, Side

_LONGEST = 12


class Chains:
    """Attributes: parts: The ops that were passed so far, and that one op may absorb."""

    def __init__(self, side: Side) -> None:
        self.side = side
        self.parts: list[int] = []

    def back(self, start: Port, pattern: str) -> tuple[Port, list[int]]:
        """The edge into the ops before `start` that fit `pattern`, and those ops, last first.

        In the pattern a space follows each family, as in `(Mul )?Transpose `.
        """
        side, node = self.side, self.side.source(start)
        chain: list[int] = []
        while len(chain) < _LONGEST and side.is_private(node) and len(side.inputs[node]) == 1:
            chain.append(node)
            node = side.inputs[node][0]
        found = re.match(pattern, "".join(f"{self.family(op)} " for op in chain))
        passed = chain[: found[0].count(" ")] if found else []
        self.parts += passed
        return (passed[-1], 0) if passed else start, passed

    def onward(self, op: int, family: str) -> int | None:
        """The one consumer of an op, if it is of that family and from the same line of code."""
        side = self.side
        user = side.only_user(op)
        if user is None or self.family(user) != family or len(side.inputs[user]) != 1:
            return None
        ours, theirs = side.nodes[op], side.nodes[user]
        if (ours.module, ours.source) != (theirs.module, theirs.source):
            return None
        self.parts.append(op)
        return user

    def family(self, node: int) -> str:
        return ops.family(self.side.nodes[node].op or "")

    def setting(self, node: int, name: str) -> str | None:
        return dict(self.side.nodes[node].attrs).get(name)
