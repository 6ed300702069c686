"""Finding the model in a file: an instance, else a factory, else the outermost class.

In a file with `Block`, `Net` (which uses `Block`), a helper `conv3x3()` and `def small(): return
Net(2)`, the model is `small`. Without that function it is `Net`. An instance that `Net` uses
is only a part, and a loss is taken only if there is nothing else.
"""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Iterable
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import log
from dotgrad.base.wording import listed
from dotgrad.producer.launch.factories import (
    MODEL_NAME,
    builds_model,
    is_module_class,
    passes_model_on,
)
from dotgrad.producer.launch.user_code import reported

_LOSS_NAME = re.compile(
    r"(?<!with)(?<!with_)(loss|criterion)(_?(fn|func|function))?$", re.IGNORECASE
)


class Arguments(NamedTuple):
    args: list[Any]
    kwargs: dict[str, Any]

    def mismatch(self, function: Any) -> str | None:
        """Why `function` cannot be called with these."""
        try:
            inspect.signature(function).bind(*self.args, **self.kwargs)
        except TypeError as error:
            return str(error)
        except ValueError:  # It has no signature, so only calling it will tell.
            pass
        return None


def model_name(module: ModuleType, tree: ast.Module, arguments: Arguments, file: str) -> str:
    """The one name in the file that gives its model."""
    definitions = _Definitions(module, tree, indirect=True)
    candidates = definitions.likeliest(arguments)
    if len(candidates) != 1:  # A function that only passes a model on never causes an ambiguity.
        candidates = _Definitions(module, tree, indirect=False).likeliest(arguments) or candidates
    if not candidates:
        raise DotgradError(
            f"found no nn.Module instance, factory or class; name the model as {file}:NAME",
            file=file,
        )
    if len(candidates) > 1:
        raise DotgradError(
            f"the model could be any of {listed(candidates, most=20)}; "
            f"choose one, as in {file}:{candidates[-1]}",
            file=file,
        )
    (name,) = candidates
    if others := [other for other in definitions.names if other != name]:
        log.info(
            f"taking {name} as the model; the file also has {listed(others, most=6)}, "
            f"which you can choose as in {file}:{others[0]}"
        )
    return name


class _Definitions:
    """The instances, factories and classes of a file.

    With `indirect`, a function that returns what another function makes is a factory too.
    """

    def __init__(self, module: ModuleType, tree: ast.Module, *, indirect: bool) -> None:
        values = self._values = vars(module)
        self._definitions = {
            node.name: node
            for node in tree.body
            if isinstance(node, ast.ClassDef | ast.FunctionDef)
        }
        makers = [name for name, value in values.items() if is_module_class(value)]
        self._classes = self._distinct(
            name for name in makers if values[name].__module__ == module.__name__
        )
        self._parts = _used_by(self._classes, self._definitions)
        self._instances = self._distinct(_instances(values))
        functions = {
            name: node
            for name, node in self._definitions.items()
            if name not in self._parts and isinstance(node, ast.FunctionDef)
        }
        direct = {
            name for name, one in functions.items() if builds_model(one, {*makers, "Sequential"})
        }
        # What each indirect factory uses. One that only loads or copies a model adds nothing.
        self._indirect: dict[str, set[str]] = {}
        for name in functions.keys() - direct if indirect else ():
            used = _used_by([name], self._definitions)
            uses_model = not used.isdisjoint({*direct, *self._instances})
            if passes_model_on(functions[name], values, wrapped=uses_model):
                self._indirect[name] = used
        self._factories = [name for name in functions if name in direct or name in self._indirect]
        self.names = [*self._instances, *self._factories, *self._classes]

    def likeliest(self, arguments: Arguments) -> list[str]:
        models = [name for name in self.names if not self._is_loss(name)] or self.names
        parts = self._parts.copy()
        for name in self._instances:
            held = self._classes_in(name)
            if name in _used_by({*models} - held, self._definitions):
                parts |= {name, *held}
            else:
                parts.discard(name)
        for name, used in self._indirect.items():
            if not arguments.mismatch(self._values[name]):
                parts |= used.intersection(self._factories)
        wholes = [name for name in models if name not in parts]
        outermost = [name for name in wholes if name in self._classes]
        ready = [name for name in wholes if name in self._instances and not any(arguments)] or [
            name
            for name in wholes
            if name in self._factories and not arguments.mismatch(self._values[name])
        ]
        if not ready:
            classes = [name for name in models if name in self._classes]
            return outermost or classes or [name for name in models if name in self._factories]
        if any(map(MODEL_NAME.fullmatch, ready)):
            return ready
        # A class with layers of its own that no instance or factory uses is a candidate too.
        held = set().union(*map(self._classes_in, ready))
        return ready + [
            name
            for name in outermost
            if name not in held and self._values[name].__init__ is not nn.Module.__init__
        ]

    def _distinct(self, names: Iterable[str]) -> list[str]:
        """The first name of each value."""
        first: dict[int, str] = {}
        for name in names:
            first.setdefault(id(self._values[name]), name)
        return list(first.values())

    def _is_loss(self, name: str) -> bool:
        return any(map(_LOSS_NAME.search, (name, type(self._values[name]).__name__)))

    def _classes_in(self, name: str) -> set[str]:
        """The file's classes that an instance holds, or that a factory mentions."""
        if name not in self._instances:
            return _used_by([name], self._definitions).intersection(self._classes)
        types = {base for part in self._values[name].modules() for base in type(part).__mro__}
        return {one for one in self._classes if self._values[one] in types}


def built_model(module: ModuleType, name: str, arguments: Arguments) -> nn.Module:
    """The instance called `name`, or what the class or factory of that name makes."""
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            from difflib import get_close_matches

            close = get_close_matches(part, dir(found), cutoff=0.5)
            advice = f"; the nearest names are {listed(close)}" if close else ""
            raise DotgradError(f"there is no {name} in {module.__name__}{advice}")
        found = getattr(found, part)
    if isinstance(found, nn.Module):
        if any(arguments):
            raise DotgradError(f"{name} is already built, so --arg has no use; name its class")
        return found
    if not callable(found):
        raise DotgradError(f"{name} is a {type(found).__name__}, not a model, class or factory")
    if mismatch := arguments.mismatch(found):
        raise DotgradError(f"cannot call {name}: {mismatch}; pass its arguments with --arg")
    with reported(f"building {name}"):
        model = found(*arguments.args, **arguments.kwargs)
    if not isinstance(model, nn.Module):
        raise DotgradError(f"{name} returns a {type(model).__name__}, not an nn.Module")
    return model


def _instances(values: dict[str, Any]) -> list[str]:
    """Modules that are part of no other. One without parameters is most likely a loss."""
    modules = {name: value for name, value in values.items() if isinstance(value, nn.Module)}
    inner = {id(part) for one in modules.values() for part in one.modules() if part is not one}
    return [name for name, one in modules.items() if id(one) not in inner and [*one.parameters()]]


def _used_by(
    users: Iterable[str], definitions: dict[str, ast.ClassDef | ast.FunctionDef]
) -> set[str]:
    """The global names that one of `users` mentions, directly or through other definitions."""
    used: set[str] = set()
    pending = list(users)
    while pending:
        if (user := pending.pop()) in definitions:
            fresh = _globals_in(definitions[user]) - used - {user}
            used |= fresh
            pending += fresh
    return used


def _globals_in(definition: ast.AST) -> set[str]:
    nodes = list(ast.walk(definition))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    local = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    local |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    defaults = {  # As in `def __init__(self, backbone=backbone)`.
        default.id
        for node in nodes
        if isinstance(node, ast.arguments)
        for default in (*node.defaults, *node.kw_defaults)
        if isinstance(default, ast.Name)
    }
    return ({node.id for node in names} - local) | defaults
