"""Telling from its source whether a function returns a model. Calling it to see could do harm.

    def small(): return Net(2)                          builds one itself
    def tuned(): return get_peft_model(small(), conf)   passes on another function's
    def size(): return count(Net(2))                    neither

Another function returns a model if its annotation, its name or its own source says so.
"""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from torch import nn

MODEL_NAME = re.compile(r"((get|build|make|create|load)_?)?(model|net|network)", re.IGNORECASE)

_BUILDER = re.compile(r"(get|build|make|create|load|wrap|prepare)_(\w+_)?model(_for_\w+)?")
_LOADERS = ("from_pretrained", "from_config")
# Functions of torch and Python that return the model they are given, but do not declare it.
_TRANSFORMS = ("compile", "script", "trace", "deepcopy")
_RETURN_SELF = re.compile("to|cpu|cuda|train|eval|float|half|bfloat16|double|apply|requires_grad_")
_MOST_CALLS_FOLLOWED = 3


def is_module_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def builds_model(function: ast.FunctionDef, classes: Collection[str]) -> bool:
    """Whether the function is named for a model, or returns an instance of one of `classes`."""
    if not _may_be_factory(function):
        return False
    if MODEL_NAME.fullmatch(function.name):
        return True
    built = {
        ast.unparse(target)
        for node in ast.walk(function)
        if isinstance(node, ast.Assign) and _instantiates(node.value, classes)
        for target in node.targets
    }
    return any(
        _instantiates(value, classes) or ast.unparse(value) in built for value in _results(function)
    )


def passes_model_on(
    function: ast.FunctionDef, scope: Mapping[str, Any], *, wrapped: bool = False
) -> bool:
    """Whether the function returns a model from anywhere.

    Args:
        scope: Its global variables.
        wrapped: Count only a model that is made of another one.
    """
    source = _Source(function, scope, set(), 0)
    is_factory = _may_be_factory(function) and source.returns_model()
    return is_factory and (not wrapped or source.wraps_model())


def _may_be_factory(function: ast.FunctionDef) -> bool:
    nodes = ast.walk(function)
    trains = any(isinstance(node, ast.Attribute) and node.attr == "backward" for node in nodes)
    return not trains and not function.name.startswith(("_", "main", "train", "test"))


def _results(function: ast.FunctionDef) -> list[ast.expr]:
    return [
        node.value for node in ast.walk(function) if isinstance(node, ast.Return) and node.value
    ]


def _instantiates(value: ast.expr, classes: Collection[str]) -> bool:
    """Whether this is `Class(...)`, perhaps followed by the like of `.to(device)`."""
    while isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute):
        if value.func.attr in classes:
            return True
        value = value.func.value
    return isinstance(value, ast.Call) and ast.unparse(value.func) in classes


class _Source:
    """One function. `models` are its arguments that hold a model."""

    def __init__(
        self, function: ast.FunctionDef, scope: Mapping[str, Any], models: set[str], depth: int
    ) -> None:
        self._function = function
        self._scope = scope
        self._models = models
        self._depth = depth

    def returns_model(self) -> bool:
        if self._function.returns is not None and self._names_model(self._function.returns):
            return True
        assignments = [one for one in ast.walk(self._function) if isinstance(one, ast.Assign)]
        for assignment in sorted(assignments, key=lambda one: one.lineno):
            if self._is_model(assignment.value):
                self._models.update(map(ast.unparse, assignment.targets))
        return any(map(self._is_model, _results(self._function)))

    def wraps_model(self) -> bool:
        calls = (one for one in ast.walk(self._function) if isinstance(one, ast.Call))
        return any(
            ast.unparse(call.func).rpartition(".")[2] not in _TRANSFORMS
            and any(map(self._is_model, (*call.args, *(one.value for one in call.keywords))))
            and self._is_model(call)
            for call in calls
        )

    def _names_model(self, annotation: ast.expr) -> bool:
        """Whether an annotation is a class of modules, or a union with one."""
        if isinstance(annotation, ast.BinOp):
            return self._names_model(annotation.left) or self._names_model(annotation.right)
        if isinstance(annotation, ast.Subscript) and ast.unparse(annotation.value).endswith(
            "Union"
        ):
            return any(map(self._names_model, getattr(annotation.slice, "elts", ())))
        return is_module_class(self._value(annotation))

    def _value(self, expression: ast.expr) -> Any:
        """What a dotted name stands for, or None."""
        first, *attributes = ast.unparse(expression).strip("'").split(".")
        value = self._scope.get(first)
        for attribute in attributes:
            value = getattr(value, attribute, None) if inspect.ismodule(value) else None
        return value

    def _is_model(self, value: ast.expr) -> bool:
        if not isinstance(value, ast.Call):
            return ast.unparse(value) in self._models or isinstance(self._value(value), nn.Module)
        path, _, name = ast.unparse(value.func).rpartition(".")
        callee = self._value(value.func)
        if isinstance(value.func, ast.Attribute):
            owner = value.func.value
            if name in _LOADERS:
                return "Model" in path or is_module_class(self._value(owner))
            if self._is_model(owner):
                return bool(_RETURN_SELF.fullmatch(name))
        if isinstance(callee, type):
            return is_module_class(callee)
        if _BUILDER.fullmatch(name):
            return True
        if name in _TRANSFORMS:
            return any(map(self._is_model, value.args))
        return self._call_returns_model(value, callee)

    def _call_returns_model(self, call: ast.Call, callee: Any) -> bool:
        if not inspect.isfunction(callee) or self._depth >= _MOST_CALLS_FOLLOWED:
            return False
        with suppress(OSError, TypeError, SyntaxError):
            callee = inspect.unwrap(callee)
            function = ast.parse(textwrap.dedent(inspect.getsource(callee))).body[0]
            if isinstance(function, ast.FunctionDef):
                names = [one.arg for one in (*function.args.posonlyargs, *function.args.args)]
                given = dict(zip(names, call.args, strict=False))
                given |= {one.arg: one.value for one in call.keywords if one.arg}
                models = {name for name, value in given.items() if self._is_model(value)}
                return _Source(
                    function, callee.__globals__, models, self._depth + 1
                ).returns_model()
        return False
