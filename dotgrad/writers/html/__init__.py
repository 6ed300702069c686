"""The interactive report: one file that needs no network and no layout engine.

`dotgrad.page` finds what the reader can open, `picture` lays it out and draws it, and `page` adds
the words, tables and plots. The templates make HTML of all that. What only the script needs goes
along as compressed JSON.
"""

from __future__ import annotations

import base64
import hashlib
import json
import traceback
import zlib
from functools import partial

import jinja2

from dotgrad.base.errors import DotgradError
from dotgrad.model.report import Report
from dotgrad.page.bodies import BodyTable
from dotgrad.page.nodes import NodeTable
from dotgrad.view.measures import not_recorded
from dotgrad.view.tidying import renamed
from dotgrad.writers.html.page import PageContent
from dotgrad.writers.html.picture import Picture, cards_of, screen_share
from dotgrad.writers.html.script import linked_script
from dotgrad.writers.html.templates import environment, source
from dotgrad.writers.labels import CHANGE_SIGNS
from dotgrad.writers.style import Style
from dotgrad.writers.theme import FAMILY_NAMES, THEMES


def write_html(result: Report, style: Style) -> str:
    jinja = environment(style.templates)
    try:
        html = _rendered(result, style, jinja)
    except Exception as error:
        _report_template_error(error)
        raise
    if not style.fragment:
        return html
    # Markdown ends a block of HTML at a blank line, and takes an indented one for code.
    return "".join(f"{text}\n" for line in html.split("\n") if (text := line.strip()))


def _rendered(report: Report, style: Style, jinja: jinja2.Environment) -> str:
    screen = partial(screen_share, rankdir=style.rankdir)
    tables = [BodyTable(NodeTable(page.figure), screen) for page in report.pages]
    cards, macros = cards_of(tables, style.rankdir), jinja.get_template("parts/picture.svg").module
    pictures = [Picture(table, cards, macros, style.rankdir) for table in tables]
    pages = [
        PageContent(number, page, pictures[number], style.color_by, report.diff is not None)
        for number, page in enumerate(report.pages)
    ]
    if style.color_by != "op" and all(page.color_by == "op" for page in pages):
        raise not_recorded(style.color_by)
    # A diff has the pages Both, Before and After, of which the first shows the last one's graph.
    others = [pages[2 if page.number == 1 else 1] if report.diff else None for page in pages]
    data = json.dumps(list(map(PageContent.data, pages, others)), separators=(",", ":")).encode()
    script = linked_script(partial(source, jinja))
    graph_title = report.figure.graph.title if len(pages) == 1 else None
    graph_title = graph_title and renamed(graph_title, report.figure.controls.names)
    return jinja.get_template("fragment.html" if style.fragment else "page.html").render(
        title=report.title or graph_title or _usual_title(report),
        subtitle=graph_title if report.title else None,
        pages=pages,
        diff=report.diff,
        report_notes=list(report.notes),
        style=style,
        themes={name: (theme, theme.shades()) for name, theme in THEMES.items()},
        family_names=FAMILY_NAMES,
        signs=CHANGE_SIGNS,
        data=base64.b64encode(zlib.compress(data)).decode(),
        id=_digest(data),
        script=script,
        script_id=_digest(script.encode()),
    )


def _usual_title(report: Report) -> str:
    if report.diff is None:
        return "Autograd graph"
    before, after = report.diff.before.title, report.diff.after.title
    return f"{before or 'Graph'} (before) → {after or 'graph'} (after)"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]


def _report_template_error(error: Exception) -> None:
    """If a template is at fault, say which line. Jinja puts those lines in the traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    inside = [frame for frame in frames if not frame.filename.endswith((".py", ">"))]
    if not inside or not (isinstance(error, jinja2.TemplateError) or inside[-1] is frames[-1]):
        return
    is_missing = isinstance(error, jinja2.TemplateNotFound)
    cause = f"there is no template {error}" if is_missing else f"bad template: {error.args[0]}"
    raise DotgradError(cause, file=inside[-1].filename, line=inside[-1].lineno) from None
