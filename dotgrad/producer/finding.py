"""Finding the model in a file: an instance, else a factory, else the outermost class.

In a file with `Block`, `Net` (which uses `Block`), a helper `conv3x3()` and `def small(): return
Net(2)`, the model is `small`. Without that function it is `Net`.
"""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Iterable
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from dotgrad.errors import DotgradError
from dotgrad.producer.user_code import reported
from dotgrad.wording import listed

_FACTORY_NAME = re.compile(r"((get|build|make|create|load)_?)?(model|net|network)", re.IGNORECASE)


class Arguments(NamedTuple):
    args: list[Any]
    kwargs: dict[str, Any]

    def misfit(self, function: Any) -> str | None:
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
    values = vars(module)
    definitions = {
        node.name: node for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)
    }
    classes = [
        name
        for name, value in values.items()
        if _is_module_class(value) and value.__module__ == module.__name__
    ]
    parts = _used_by(classes, definitions)
    makers = {name for name, value in values.items() if _is_module_class(value)} | {"Sequential"}
    factories = [
        name
        for name, node in definitions.items()
        if name not in parts and isinstance(node, ast.FunctionDef) and _is_factory(node, makers)
    ]
    candidates = (
        ([] if any(arguments) else _instances(values))
        or [name for name in factories if not arguments.misfit(values[name])]
        or [name for name in classes if name not in parts]
        or classes
        or factories
    )
    candidates = list({id(values[name]): name for name in reversed(candidates)}.values())[::-1]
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
    return candidates[0]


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
    if misfit := arguments.misfit(found):
        raise DotgradError(f"cannot call {name}: {misfit}; pass its arguments with --arg")
    with reported(f"building {name}"):
        model = found(*arguments.args, **arguments.kwargs)
    if not isinstance(model, nn.Module):
        raise DotgradError(f"{name} returns a {type(model).__name__}, not an nn.Module")
    return model


def _is_module_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def _instances(values: dict[str, Any]) -> list[str]:
    """Modules that are part of no other. One without parameters is most likely a loss."""
    modules = {name: value for name, value in values.items() if isinstance(value, nn.Module)}
    inner = {id(part) for one in modules.values() for part in one.modules() if part is not one}
    return [name for name, one in modules.items() if id(one) not in inner and [*one.parameters()]]


def _used_by(
    users: Iterable[str], definitions: dict[str, ast.ClassDef | ast.FunctionDef]
) -> set[str]:
    """The definitions that one of `users` mentions, directly or through others."""
    used: set[str] = set()
    pending = [name for name in users if name in definitions]
    while pending:
        user = pending.pop()
        mentioned = {node.id for node in ast.walk(definitions[user]) if isinstance(node, ast.Name)}
        fresh = (mentioned & definitions.keys()) - used - {user}
        used |= fresh
        pending += fresh
    return used


def _is_factory(function: ast.FunctionDef, makers: set[str]) -> bool:
    """Whether the function returns a model, and does not train it first."""
    nodes = list(ast.walk(function))
    trains = any(isinstance(node, ast.Attribute) and node.attr == "backward" for node in nodes)
    if trains or function.name.startswith(("_", "main", "train", "test")):
        return False
    if _FACTORY_NAME.fullmatch(function.name):
        return True
    variables = {
        ast.unparse(target)
        for node in nodes
        if isinstance(node, ast.Assign) and _makes(node.value, makers)
        for target in node.targets
    }
    return any(
        _makes(node.value, makers) or ast.unparse(node.value) in variables
        for node in nodes
        if isinstance(node, ast.Return) and node.value
    )


def _makes(value: ast.expr, makers: set[str]) -> bool:
    """Whether this is `Maker(...)`, perhaps followed by the like of `.to(device)`."""
    while isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute):
        if value.func.attr in makers:
            return True
        value = value.func.value
    return isinstance(value, ast.Call) and ast.unparse(value.func) in makers
