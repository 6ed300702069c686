"""Notes, warnings, and the name of the step that is running.

The library only records them. The command line decides how they are shown.
"""

from __future__ import annotations

import logging

log = logging.getLogger("dotgrad")

_activity = "starting"


def working_on(activity: str) -> None:
    """Name the current step, such as "reading net.dot", for the progress line. "" hides it."""
    global _activity
    _activity = activity


def current_activity() -> str:
    return _activity
