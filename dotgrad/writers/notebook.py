"""What a notebook shows for a result: the live report, with a still picture as the fallback."""

from __future__ import annotations

import sys
from base64 import b64encode
from collections.abc import Callable

from dotgrad.base.errors import DotgradError
from dotgrad.model.drawable import Drawable
from dotgrad.model.inventory import Inventory
from dotgrad.model.ranking import Ranking
from dotgrad.writers import render
from dotgrad.writers.style import Style


def bundle(result: Drawable, as_report: Callable[[Drawable], Drawable]) -> dict[str, str]:
    if isinstance(result, Inventory | Ranking):
        return {"text/plain": render(result, "text", Style()).decode()}
    if _shows_only_text():
        return {"text/plain": repr(result)}
    report = as_report(result)
    try:
        html, svg = render(report, "html", Style(fragment=True)), render(report, "svg", Style())
    except DotgradError as error:
        text = repr(result) if result is report else render(result, "text", Style()).decode()
        return {"text/plain": f"{text.rstrip()}\n\nNot drawn: {error}"}
    # Jupyter prefers HTML even in a notebook that is not trusted, where it unwraps templates.
    still = f'<img src="data:image/svg+xml;base64,{b64encode(svg).decode()}" alt="Folded graph">'
    hint = "<p>The live report is shown once the notebook is trusted.</p>"
    return {
        "text/html": f"{html.decode()}<template>{still}{hint}</template>",
        "image/svg+xml": svg.decode(),
        "text/plain": repr(result),
    }


def _shows_only_text() -> bool:
    """IPython in a terminal asks for every format, and then discards all but the text."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell is not None and "text/html" not in shell.display_formatter.active_types
