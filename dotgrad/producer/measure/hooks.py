"""Hooks into a backward pass that cannot make it fail."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from dotgrad.producer.internals import without_dispatch_modes, without_torch_function


class Hooks(ExitStack):
    """Leaving the `with` block removes the hooks. They return nothing, so no gradient changes."""

    _failure: Exception | None = None

    def add(self, register: Callable[..., Any], hook: Callable[..., None], *bound: Any) -> None:
        def guarded(*gradients: Any) -> None:
            try:
                with without_torch_function(), without_dispatch_modes():
                    hook(*bound, *gradients)
            except Exception as error:
                self._failure = self._failure or error

        self.callback(register(guarded).remove)

    def require_success(self) -> None:
        """Raise the first error that was caught in a hook."""
        if self._failure is not None:
            raise self._failure
