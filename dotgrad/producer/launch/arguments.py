"""Turns the texts of `--arg` into the call that builds a model."""

from __future__ import annotations

import ast
import copy
import inspect
import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dotgrad.base.errors import DotgradError
from dotgrad.base.wording import listed
from dotgrad.producer.launch.user_code import reported

Factory = Callable[..., Any]  # A class or a function.

CONFIG_SUFFIXES = (".json", ".yaml", ".yml", ".toml")
CONFIG_NAME = re.compile(r"(?i)conf|cfg|args|^opts?$|options|params|dimensions|^hps?$")
_EXPRESSION = re.compile(r"py:|[\w.]+\(|(torch|nn|F)\.\w|lambda\b.*:")
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "omegaconf"}
_WORDS = {"none": None, "true": True, "false": False}
_WRITE_FACTORY = (
    "for an object that takes more code, write a factory function that returns the model, "
    "and export model.py:FUNCTION"
)


class MissingFieldError(AttributeError, KeyError):
    """A `Config` lacks a field. The argument is its whole path, such as `config.depth`."""


class Config(dict[str, Any]):
    """Fields that can be read by attribute and by key."""

    _path = ""

    @classmethod
    def of(cls, value: Any, path: str) -> Any:
        if not isinstance(value, dict):
            return value
        config = cls({key: cls.of(part, f"{path}.{key}") for key, part in value.items()})
        vars(config)["_path"] = path
        return config

    def __missing__(self, name: str) -> Any:
        raise MissingFieldError(f"{self._path}.{name}")

    def __getattr__(self, name: str) -> Any:
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


def by_key(texts: Iterable[str], option: str) -> dict[str, str]:
    """The value of each `[key=]value`. One without a key gets its position as the key."""
    found: dict[str, str] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not (equals and re.fullmatch(r"\w+(\.\w+)*", key.strip())):
            key, value = str(sum(map(str.isdigit, found))), text
        if key.strip() in found:
            raise DotgradError(f"{option} {text}: {key} is given twice")
        found[key.strip()] = value.strip()
    return found


def value_of(text: str, scope: Mapping[str, Any]) -> Any:
    """A literal, the content of `@file`, an expression in `scope`, or else the text itself."""
    if text.startswith("@"):
        return read_config(Path(text[1:]))
    with suppress(SyntaxError, ValueError, TypeError):
        return ast.literal_eval(text)
    if _EXPRESSION.match(text):
        with reported(f"computing {text}", _WRITE_FACTORY):
            return eval(text.removeprefix("py:"), with_torch(scope))
    if text.startswith(tuple("[({'\"")):
        raise DotgradError(f"{text} is not a valid Python literal")
    return _WORDS.get(text, text)


def with_torch(scope: Mapping[str, Any]) -> dict[str, Any]:
    return {"torch": torch, "nn": nn, "F": nn.functional, **scope}


def read_config(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix not in CONFIG_SUFFIXES:
        raise DotgradError("a config must be a .json, .yaml or .toml file", file=str(path))
    try:
        text = path.read_text(encoding="utf-8-sig")
        if suffix == ".json":
            return json.loads(text)
        if suffix == ".toml":
            return import_module("tomllib" if sys.version_info >= (3, 11) else "tomli").loads(text)
        # PyYAML takes 1e-5 for a string.
        return import_module("yaml").safe_load(re.sub(r"(?<=\s)(\d+)(e-\d)", r"\1.0\2", text))
    except Exception as error:  # Each parser has its own.
        cause = getattr(error, "strerror", None) or error
        raise DotgradError(f"cannot be read: {cause}", file=str(path)) from None


def parameters(factory: Factory) -> dict[str, inspect.Parameter]:
    """The named parameters. A class that takes `**kwargs` has those of its bases too."""
    found: dict[str, inspect.Parameter] = {}
    for each in getattr(factory, "__mro__", [factory]):
        try:
            declared = inspect.signature(each).parameters.values()
        except (TypeError, ValueError):
            break
        named = [one for one in declared if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        found |= {one.name: one for one in named if one.name not in found}
        if named or not declared:
            break
    return found


def required(factory: Factory) -> list[str]:
    return [name for name, one in parameters(factory).items() if one.default is one.empty]


def named(factory: Factory, texts: Mapping[str, str]) -> dict[str, str]:
    """`texts`, with names in place of the positions that have one."""
    names = dict(enumerate(parameters(factory)))
    return {names.get(int(key), key) if key.isdigit() else key: text for key, text in texts.items()}


def accepts(factory: Factory, texts: Iterable[str]) -> bool:
    """Whether `factory` has a parameter for each of these keys."""
    keys = {key.partition(".")[0] for key in texts} - parameters(factory).keys()
    try:
        kinds = {one.kind.name for one in inspect.signature(factory).parameters.values()}
    except (TypeError, ValueError):  # It has no signature, so only calling it will tell.
        return True
    return all(("VAR_POSITIONAL" if key.isdigit() else "VAR_KEYWORD") in kinds for key in keys)


@lru_cache(maxsize=64)
def source_of(factory: Any) -> str:
    try:
        return inspect.getsource(factory)
    except (OSError, TypeError, SyntaxError):
        return ""


def fields_read(name: str, source: str) -> set[str]:
    """The fields of the object `name` that `source` reads, by attribute or by key."""
    return set(re.findall(rf"""\b{re.escape(name)}(?:\.(?=\w+\b(?!\())|\[["'])(\w+)""", source))


def is_config(name: str, factory: Factory) -> bool:
    source = source_of(factory)
    is_called = re.search(rf"\b{re.escape(name)}\(", source)
    return bool(CONFIG_NAME.search(name) or fields_read(name, source)) and not is_called


def class_for(name: str, factory: Factory) -> Any:
    """The class of a parameter that takes an object: as annotated, or else one of the file's."""
    scope = getattr(sys.modules.get(getattr(factory, "__module__", "")), "__dict__", {})
    annotation = getattr(parameters(factory).get(name), "annotation", "")
    classes: dict[str, Any] = {
        key: one
        for key, one in scope.items()
        if isinstance(one, type) and one.__module__.partition(".")[0] not in _LIBRARIES
    }
    source = source_of(factory)
    words = re.findall(r"\w+", str(annotation))
    words += re.findall(rf"isinstance\({name}, (\w+)\)", source)
    words += [key for key in classes if key.lower() == name and f"self.{name}(" in source]
    if re.search(rf"(?<![\w.]){name}\(", source):  # It takes the class itself.
        return None
    if found := [classes[word] for word in words if classes.get(word, factory) is not factory]:
        return found[0]
    if not is_config(name, factory) or re.search(rf"\b{re.escape(name)}\[", source):
        return None
    read = fields_read(name, source)  # A config class must have at least half of these.
    shared = {
        one: len(read & {*parameters(one), *dir(one), *fields_read("self", source_of(one))})
        for key, one in classes.items()
        if CONFIG_NAME.search(key) and not issubclass(one, nn.Module)
    }
    best = max(shared, key=shared.__getitem__, default=None)
    return best if best and 2 * shared[best] >= len(read) else None


def missing(factory: Factory, texts: Mapping[str, str]) -> dict[str, Factory]:
    """The keys that need a value, each with the class or function that takes it."""
    keys: dict[str, Factory] = {}
    for name in (name for name in required(factory) if name not in texts):
        if kind := class_for(name, factory):
            inner = missing(kind, _inside(name, texts))
            keys |= {f"{name}.{key}": taker for key, taker in inner.items()}
        elif not is_config(name, factory) and not _inside(name, texts):
            keys[name] = factory
    return keys


def call(factory: Factory, texts: Mapping[str, str], scope: Mapping[str, Any]) -> Any:
    """Call `factory` with the texts of `--arg`. A key such as `config.depth` sets a field."""
    values = {key: value_of(text, scope) for key, text in texts.items()}
    files = [key for key, text in texts.items() if text.startswith("@")]
    return _call(factory, values | {key: Config.of(values[key], key) for key in files})


def _call(factory: Factory, values: Mapping[str, Any]) -> Any:
    declared = parameters(factory)
    given = {key: value for key, value in values.items() if "." not in key}
    defaults = {name: one.default for name, one in declared.items() if one.default is not one.empty}
    for name in dict.fromkeys([*required(factory), *(key.partition(".")[0] for key in values)]):
        fields = _inside(name, values)
        if fields or name not in given or isinstance(given[name], Config):
            base = given.get(name, copy.deepcopy(defaults.get(name)))
            given[name] = _object(name, factory, base, fields)
    # A position that has no name goes to `*args`, and all before it must then be positional too.
    last = max((int(key) for key in given if key.isdigit()), default=-1)
    only = [name for name, one in declared.items() if one.kind == one.POSITIONAL_ONLY]
    order = [*declared, *map(str, range(len(declared), last + 1))][: max(last + 1, len(only))]
    return factory(*[given.pop(key) for key in order if key in given], **given)


def _object(name: str, factory: Factory, base: Any, fields: Mapping[str, Any]) -> Any:
    """The argument `name`: `base`, or else a new object, with `fields` set."""
    kind = class_for(name, factory) if base is None or isinstance(base, Config) else None
    if kind is not None:
        values, takes = {**(base or {}), **fields}, parameters(kind)
        made = _call(kind, {key: values[key] for key in values if key.partition(".")[0] in takes})
        for key in (base or {}).keys() - takes.keys():
            object.__setattr__(made, key, values[key])
        base, fields = made, {key: fields[key] for key in fields if key.split(".")[0] not in takes}
    elif base is None or isinstance(base, dict):
        base = Config.of(base or {}, name)
    for key, value in fields.items():
        owner, (*path, last) = base, key.split(".")
        for part in path:
            if isinstance(owner, Config) and part not in owner:
                owner[part] = Config.of({}, f"{owner._path}.{part}")
            owner = getattr(owner, part)
        if not (isinstance(owner, dict) or hasattr(owner, last)):
            raise AttributeError(f"{name}.{key}: {no_such(last, owner, type(owner).__name__)}")
        setattr(owner, last, Config.of(value, f"{name}.{key}"))
    return base


def no_such(name: str, owner: Any, title: str) -> str:
    """The message for a name that `owner` lacks."""
    close = get_close_matches(name, dir(owner), cutoff=0.5)
    hint = f"; the nearest names are {listed(close)}" if close else ""
    return f"there is no {name} in {title}{hint}"


def _inside(name: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """The values whose keys are fields of `name`, by those fields."""
    prefix = f"{name}."
    return {key.removeprefix(prefix): one for key, one in values.items() if key.startswith(prefix)}
