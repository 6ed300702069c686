"""Running a model's file, even one that is no more than a pasted class."""

from __future__ import annotations

import ast
import codecs
import linecache
import math
import re
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import torch

from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import log
from dotgrad.producer.launch.user_code import as_program, reported

_MODULE_CLASS = re.compile(r"^class \w+\(.*\):.*\n(?:[ \t].*\n|\n)*", re.MULTILINE)


@contextmanager
def loaded(path: Path, device: torch.device) -> Iterator[tuple[ModuleType, ast.Module]]:
    """The file as a module that is not `__main__`, with its siblings importable meanwhile."""
    tree = _parsed(path)
    file = path.resolve()
    name = f"_dotgrad_{file.stem}" if file.stem in sys.modules else file.stem
    module = ModuleType(name)
    module.__file__ = str(file)
    top = file.parent
    while (top.parent / "__init__.py").exists() and top != top.parent:
        top = top.parent
    folders = [str(file.parent), str(Path.cwd())]
    if (top / "__init__.py").exists() or _imports_relatively(tree):
        folders.append(str(top.parent))
    if _imports_relatively(tree):
        module.__package__ = ".".join(file.parent.relative_to(top.parent).parts)
    # Names that a pasted class uses without importing them. The file's own replace them.
    vars(module).update(torch=torch, nn=torch.nn, F=torch.nn.functional, math=math, device=device)
    sys.modules[name] = module
    try:
        with as_program([str(path)], folders):
            with reported(f"running {path}"):
                exec(compile(tree, str(file), "exec", dont_inherit=True), vars(module))
            yield module, tree
    finally:
        sys.modules.pop(name, None)


def _imports_relatively(tree: ast.Module) -> bool:
    return any(isinstance(node, ast.ImportFrom) and node.level for node in ast.walk(tree))


def _parsed(path: Path) -> ast.Module:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DotgradError(f"cannot be read: {error.strerror}", file=str(path)) from None
    try:
        return ast.parse(data, str(path))
    except (SyntaxError, ValueError):
        text = _cleaned(data)
    if path.suffix != ".py" and _MODULE_CLASS.search(text):
        log.info(f"{path} is not Python as a whole; running only its classes")
        text = _only_classes(text)
    # TorchScript and tracebacks look the source up again.
    file = str(path.resolve())
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    try:
        return ast.parse(text, str(path))
    except (SyntaxError, ValueError) as error:
        cause = getattr(error, "msg", error)
        line = getattr(error, "lineno", None)
        raise DotgradError(f"not valid Python: {cause}", file=str(path), line=line) from None


def _cleaned(data: bytes) -> str:
    """The text without what editors and web pages add. Line numbers stay as they were."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", "replace")
    text = re.sub(r"\r\n?", "\n", text).replace("\xa0", " ").replace("\u200b", "")
    return textwrap.dedent(re.sub(r"(?m)^[ \t]*```.*$", "", text)) + "\n"


def _only_classes(text: str) -> str:
    kept = ""
    for match in _MODULE_CLASS.finditer(text):
        kept += "\n" * (text.count("\n", 0, match.start()) - kept.count("\n")) + match[0]
    return kept
