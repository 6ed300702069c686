"""Finds the templates, and sets Jinja up for them."""

from __future__ import annotations

import os
import re
from functools import cache, partial
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from dotgrad.base import wording
from dotgrad.base.errors import DotgradError
from dotgrad.model.measures import MEASURES

_PACKAGE = Path(__file__).resolve().parents[2]
_COMMENT = re.compile(r"^ */\*(?:[^*]|\*(?!/))*\*/\n", re.MULTILINE)


def built_in_folder() -> Path:
    """A checkout has the templates beside the package, and a wheel has them inside it."""
    inside = _PACKAGE / "templates"
    return inside if inside.is_dir() else _PACKAGE.parent / "templates"


def overriding_files(overrides: str | None) -> list[str]:
    """The paths in `overrides` at which a file would replace a built-in template."""
    names = jinja2.FileSystemLoader(built_in_folder()).list_templates()
    return [] if overrides is None else [str(Path(overrides, name)) for name in names]


def environment(overrides: str | os.PathLike[str] | None) -> jinja2.Environment:
    """A name is looked up in `overrides` first. `dotgrad/NAME` is always the built-in one."""
    # Compiling takes longer than most reports do, and a site has many. A user's files may change.
    return _environment(None) if overrides is None else _environment.__wrapped__(overrides)


@cache
def _environment(overrides: str | os.PathLike[str] | None) -> jinja2.Environment:
    built_in = jinja2.FileSystemLoader(built_in_folder())
    loaders = [jinja2.PrefixLoader({"dotgrad": built_in}), built_in]
    if overrides is not None:
        if not Path(overrides).is_dir():
            raise DotgradError("this is not a folder of templates", file=os.fspath(overrides))
        loaders.insert(0, jinja2.FileSystemLoader(overrides))
    jinja = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    jinja.filters.update(
        counted=wording.counted,
        rounded=wording.rounded,
        byte_size=wording.byte_size,
        duration=wording.duration,
        with_code=_with_code,
        shape=wording.shape_text,
        clipped=wording.clipped,
        thousands="{:,}".format,
        gradient=MEASURES["grad"].number_text,
    )
    jinja.globals["stylesheet"] = partial(_stylesheet, jinja)
    return jinja


def source(jinja: jinja2.Environment, name: str) -> tuple[str, str]:
    """The text and the path of a file that is no Jinja template."""
    assert jinja.loader is not None
    text, path, _ = jinja.loader.get_source(jinja, name)
    return text, path or name


def _stylesheet(jinja: jinja2.Environment, name: str) -> Markup:
    return Markup(_COMMENT.sub("", source(jinja, f"css/{name}")[0]))


def _with_code(text: str) -> Markup:
    """Messages put commands in backticks."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", escape(wording.printable(text))))


def _as_text(value: object) -> object:
    """Control characters would pass through escaping, and break the SVG."""
    return wording.printable(value) if type(value) is str else value
