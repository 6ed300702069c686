"""How a model is named on the command line. This imports no torch."""

from __future__ import annotations

from typing import NamedTuple


class Target(NamedTuple):
    """A file or module, and the model's name in it.

    >>> Target.parse("net.py:Net"), Target.parse(r"C:\\net.py").name
    (Target(place='net.py', name='Net'), None)
    """

    place: str
    name: str | None = None

    @classmethod
    def parse(cls, text: str) -> Target:
        place, colon, name = text.rpartition(":")
        if colon and all(part.isidentifier() for part in name.split(".")):
            return cls(place, name)
        return cls(text)

    def __str__(self) -> str:
        return f"{self.place}:{self.name}" if self.name else self.place
