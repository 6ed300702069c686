"""Reads and patches the state of the whole process: attributes, live objects and warnings."""

from __future__ import annotations

import gc
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import compress
from typing import Any, TypeVar

from dotgrad.producer.frames import DOTGRAD_MODULES, plain_caller

T = TypeVar("T")

_MISSING = object()


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute for a while. If other code replaces it meanwhile, that stays."""
    original = vars(owner).get(name, _MISSING)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if vars(owner).get(name) is value:
            if original is _MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


def live_objects(kind: type[T]) -> list[T]:
    """Return every instance of `kind` in the process. This takes about 0.03 s."""
    kinds, stack = set(), [kind]
    while stack:
        kinds.add(stack[-1])
        stack += type.__subclasses__(stack.pop())
    objects = gc.get_objects()
    # `isinstance` would ask each object for its `__class__`, which lazy proxies act on.
    return [*compress(objects, map(kinds.__contains__, map(type, objects)))]


def closure_variables(function: Any) -> dict[str, Any]:
    """Return a function's closure by name. `inspect.getclosurevars` fails on an unset cell."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            variables[name] = cell.cell_contents
    return variables


@contextmanager
def warning_filter(action: Any, **matching: str) -> Iterator[None]:
    """Add one filter for a while. `catch_warnings` would also drop those that the user adds."""
    before = [*warnings.filters]
    warnings.filterwarnings(action, **matching)  # type: ignore[arg-type]
    added = warnings.filters[0]
    try:
        yield
    finally:
        if added not in before:
            with suppress(ValueError):
                warnings.filters.remove(added)  # type: ignore[attr-defined]


@contextmanager
def warnings_at_callers() -> Iterator[None]:
    """Make warnings point at the lines that they would point at without dotgrad.

    torch attributes a warning to its caller, and while a run is traced, that caller is dotgrad.
    """
    show = warnings._showwarnmsg  # type: ignore[attr-defined]

    def relocate(warning: warnings.WarningMessage) -> None:
        found = plain_caller(sys._getframe(1), warning.filename, warning.lineno)
        if found is None:
            show(warning)
            return
        blamed, caller = found
        # "Once for each line" must count the caller's lines, not the one line of dotgrad's.
        blamed.f_globals.get("__warningregistry__", {}).clear()
        warnings.warn_explicit(
            warning.message,
            warning.category,
            caller.f_code.co_filename,
            caller.f_lineno,
            caller.f_globals.get("__name__", "<string>"),
            caller.f_globals.setdefault("__warningregistry__", {}),
        )

    # By default, a DeprecationWarning outside `__main__` is dropped before it is shown.
    with (
        warning_filter("always", module=DOTGRAD_MODULES),
        patched(warnings, "_showwarnmsg", relocate),
    ):
        yield
