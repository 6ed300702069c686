"""The MkDocs plugin. Add `dotgrad` to `plugins`, and a fenced block becomes a report.

```dotgrad
graph: before.dot
after: after.dot
```
"""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Callable
from pathlib import Path

import yaml  # type: ignore[import-untyped, unused-ignore]
from mkdocs.config.base import LegacyConfig
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.livereload import LiveReloadServer
from mkdocs.plugins import BasePlugin
from mkdocs.structure.files import Files
from mkdocs.structure.pages import Page

from dotgrad.base.errors import DotgradError
from dotgrad.integrations.embedding import Embedding

# Any fenced block, so that an example inside another block stays an example.
_FENCE = re.compile(
    r"^(?P<quote>(?:[ \t]*>)*)(?P<indent>[ \t]*)"
    r"(?P<fence>(?P<mark>[`~])(?P=mark){2,})(?!(?P=mark))(?P<info>[^`\n]*)\n"
    r"(?P<body>.*?)^(?P=quote)[ \t]*(?P=fence)(?P=mark)*[ \t]*$",
    re.MULTILINE | re.DOTALL,
)
# `dotgrad`, `dotgrad title="A"` or `{ .dotgrad title="A" }`.
_INFO = re.compile(r"\s*\{?\s*\.?dotgrad(?![\w.-])\}?(?P<options>.*?)\}?\s*")
_SLOT = re.compile(r'(<p>)?<div data-dotgrad-slot="(?P<key>\w+)"></div>(?(1)</p>)')


class DotgradPlugin(BasePlugin[LegacyConfig]):  # type: ignore[no-untyped-call]
    """Each block first becomes an empty slot, so that Markdown and the search skip the report.

    Any finished page may hold any slot, since a blog shows its posts on other pages too.
    """

    def __init__(self) -> None:
        self._reports: dict[str, str] = {}
        self._files: set[Path] = set()
        self._server: LiveReloadServer | None = None

    def on_startup(self, *, command: str, dirty: bool) -> None:
        """Having this hook keeps the plugin, and so its server, from one rebuild to the next."""

    def on_serve(
        self, server: LiveReloadServer, /, *, config: MkDocsConfig, builder: Callable[[], None]
    ) -> LiveReloadServer:
        self._server = server
        self._watch(sorted(self._files))
        return server

    def on_page_markdown(
        self, markdown: str, /, *, page: Page, config: MkDocsConfig, files: Files
    ) -> str:
        docs = Path(config.docs_dir)

        def resolve(name: str) -> Path:
            folder = docs if name.startswith("/") else (docs / page.file.src_uri).parent
            return Path(os.path.realpath(folder / name.lstrip("/")))  # `resolve` raises on a loop.

        def replace(block: re.Match[str]) -> str:
            info = _INFO.fullmatch(block["info"])
            if info is None:
                return block[0]
            body = re.sub(f"(?m)^{block['quote']}", "", block["body"])
            try:
                embedding = _embedding(info["options"], body, resolve)
                self._watch([file for file in embedding.files() if file not in self._files])
                self._reports[embedding.key] = embedding.html()
            except DotgradError as error:
                # Counted from the end, since `markdown` lacks the page's front matter.
                below = markdown[block.start() :].count("\n")
                line = page.file.content_string.count("\n") - below + 1
                raise PluginError(f"{page.file.src_uri}:{line}: {error}") from None
            lines = "", f'<div data-dotgrad-slot="{embedding.key}"></div>', ""
            return "\n".join(block["quote"] + block["indent"] + line for line in lines)

        return _FENCE.sub(replace, markdown)

    def on_post_page(self, output: str, /, *, page: Page, config: MkDocsConfig) -> str:
        return _SLOT.sub(lambda slot: self._reports.get(slot["key"], slot[0]), output)

    def _watch(self, files: list[Path]) -> None:
        for file in filter(Path.exists, files):
            self._files.add(file)
            if self._server is not None:
                self._server.watch(str(file))


def _embedding(info: str, body: str, resolve: Callable[[str], Path]) -> Embedding:
    try:
        options = yaml.load(textwrap.dedent(body), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise DotgradError(f"the block is not YAML: {' '.join(str(error).split())}") from None
    if isinstance(options, str):
        options = {"graph": options}
    is_flat = isinstance(options, dict) and all(isinstance(v, str) for v in options.values())
    if not is_flat or "graph" not in options:
        raise DotgradError("the block needs a line `graph: FILE`, and one value for each option")
    for key, *quoted in re.findall(r"""([\w-]+)(?:=(?:"(.*?)"|'(.*?)'|(\S*)))?""", info):
        options.setdefault(key, "".join(quoted))
    names = [options.pop(key) for key in ("graph", "after") if key in options]
    return Embedding.of(names, options, resolve)
