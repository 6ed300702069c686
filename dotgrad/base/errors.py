"""The one exception that dotgrad raises on purpose."""

from __future__ import annotations

from collections.abc import Collection

TROUBLE = 2  # The exit status after an error. 1 is for differences and findings.


class DotgradError(Exception):
    """A problem that the user can fix. The message names the cause and what to do.

    >>> print(DotgradError("a string is never closed", file="net.dot", line=7))
    net.dot:7: a string is never closed
    """

    def __init__(self, cause: str, *, file: str | None = None, line: int | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.file = file
        self.line = line

    def __str__(self) -> str:
        if self.file is None:
            return self.cause if self.line is None else f"line {self.line}: {self.cause}"
        place = self.file if self.line is None else f"{self.file}:{self.line}"
        return f"{place}: {self.cause}"


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise DotgradError(f"{name} cannot be {value!r}; choose from {', '.join(choices)}")
