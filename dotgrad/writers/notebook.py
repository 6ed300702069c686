"""What a notebook shows for a result: the live report, with a still picture as the fallback."""

from __future__ import annotations

from base64 import b64encode

from dotgrad.base.errors import DotgradError
from dotgrad.model.drawable import Drawable
from dotgrad.model.report import Report
from dotgrad.writers import render
from dotgrad.writers.style import Style


def bundle(result: Drawable, report: Drawable) -> dict[str, str]:
    """`report` is the result's report, or the result itself if it has no picture."""
    if not isinstance(report, Report):
        return {"text/plain": render(result, "text", Style()).decode()}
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
