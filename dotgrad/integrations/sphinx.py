"""The `dotgrad` directive. Add `dotgrad.integrations.sphinx` to `extensions` in conf.py.

.. dotgrad:: before.dot after.dot
   :title: One more block
"""

from __future__ import annotations

import shlex
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

from docutils import nodes
from docutils.parsers.rst import directives
from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective

from dotgrad import __version__
from dotgrad.base.errors import DotgradError
from dotgrad.integrations.embedding import OPTIONS, Embedding

if TYPE_CHECKING:
    from sphinx.util.typing import ExtensionMetadata
    from sphinx.writers.html5 import HTML5Translator

logger = logging.getLogger(__name__)


class ReportNode(nodes.General, nodes.Element):
    """Holds `embedding` and `html`, or else `error`.

    It is no `raw` node, since the search index would take in every word of that.
    """


class DotgradDirective(SphinxDirective):
    required_arguments = 1
    final_argument_whitespace = True
    option_spec = dict.fromkeys(OPTIONS, directives.unchanged_required)

    def run(self) -> list[nodes.Node]:
        node = ReportNode()
        self.set_source_info(node)
        try:
            embedding = Embedding.of(self._names(), self.options, self._resolve)
            for file in embedding.files():
                self.env.note_dependency(str(file))
            node["html"], node["embedding"] = embedding.html(), embedding
        except DotgradError as error:
            # This may be a worker process, which cannot fail the build.
            node["error"] = str(error)
            self.env.note_reread()
        return [node]

    def _names(self) -> list[str]:
        try:
            names = [name.strip("\"'") for name in shlex.split(self.arguments[0], posix=False)]
        except ValueError:
            raise DotgradError("a quote around a file's name is never closed") from None
        if len(names) > 2:
            raise DotgradError("give one graph file or two; put quotes around a name with spaces")
        return names

    def _resolve(self, name: str) -> Path:
        return Path(self.env.relfn2path(name)[1])


def _replace_reports(app: Sphinx, doctree: nodes.document, docname: str) -> None:
    is_interactive = app.builder.format == "html" and app.builder.name != "epub"
    for node in list(doctree.findall(ReportNode)):
        try:
            if "error" in node:
                raise DotgradError(node["error"])
            if not is_interactive:
                node.replace_self(_static_image(app, node["embedding"], docname))
        except DotgradError as error:
            logger.error("dotgrad: %s", error, location=node)
            app.statuscode = 1
            node.replace_self([])


def _write_report(translator: HTML5Translator, node: ReportNode) -> None:
    translator.body.append(node["html"])
    raise nodes.SkipNode


def _static_image(app: Sphinx, embedding: Embedding, docname: str) -> nodes.Node:
    format = "pdf" if "application/pdf" in app.builder.supported_image_types else "png"
    path = Path(app.doctreedir, "dotgrad", f"dotgrad-{embedding.key}.{format}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(embedding.render(format))
    app.env.images.add_file(docname, str(path))
    alt = embedding.options.get("title") or " → ".join(
        Path(each).name for each in embedding.sources
    )
    return nodes.image(uri=str(path), candidates={"*": str(path)}, alt=alt, align="center")


def setup(app: Sphinx) -> ExtensionMetadata:
    app.require_sphinx("7.3")
    app.add_node(ReportNode, html=(_write_report, None))
    app.add_directive("dotgrad", DotgradDirective)
    app.connect("doctree-resolved", _replace_reports)
    return {
        "version": __version__,
        # Sphinx keeps the reports among its parsed pages, until this number changes.
        "env_version": zlib.crc32(__version__.encode()),
        "parallel_read_safe": True,
        "parallel_write_safe": True,
    }
