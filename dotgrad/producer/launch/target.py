"""How a model is named on the command line. This imports no torch."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

_NAME = r"(?::((?!\d)\w+(?:\.\w+)*))"
_FORMS = (
    rf"(hf:.+?){_NAME}?(?:@([^/\\]+))?",
    rf"(.+?\.py){_NAME}?(?:@(.+))?",
    rf"(.+?){_NAME}(?:@(.+))?",
)


class Target(NamedTuple):
    """A file, a module or `hf:NAME`; the model's name in it; and a revision.

    >>> Target.parse("net.py:Net@HEAD~2"), Target.parse("hf:org/tiny").hub_name
    (Target(place='net.py', name='Net', revision='HEAD~2'), 'org/tiny')
    """

    place: str
    name: str | None = None
    revision: str | None = None

    @classmethod
    def parse(cls, text: str) -> Target:
        match = next(filter(None, (re.fullmatch(form, text) for form in _FORMS)), None)
        return cls(*match.groups()) if match and not os.path.lexists(text) else cls(text)

    @property
    def hub_name(self) -> str | None:
        return self.place.removeprefix("hf:") if self.place.startswith("hf:") else None

    @property
    def is_code(self) -> bool:
        """Whether this names a model rather than a stored graph."""
        return bool(self.name or self.hub_name) or self.place.endswith(".py")

    def __str__(self) -> str:
        named = f"{self.place}:{self.name}" if self.name else self.place
        return f"{named}@{self.revision}" if self.revision else named
