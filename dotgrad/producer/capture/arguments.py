"""Names the arguments of any torch call, from its Python signature or from ATen's schema.

    F.softmax(x, -1), x.softmax(2), torch.softmax(x, dim=2)       input=<tensor 0>, dim=...

Arguments are first `frozen`: made hashable, with a mark in place of each tensor. So a call keeps no
tensor alive, and the names are worked out once for each distinct call.
"""

from __future__ import annotations

import enum
import hashlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from dotgrad.model.node import DATA
from dotgrad.producer.internals import schemas_of

Frozen = Any
# A call's frozen arguments and keywords.
Given = tuple[tuple[Frozen, ...], tuple[tuple[str, Frozen], ...]]

# Marks begin with a character that no string argument does.
_MARK = "\0"
TRUE, FALSE, ELLIPSIS = f"{_MARK}True", f"{_MARK}False", f"{_MARK}..."
TENSOR, SLICE, FROM_DATA = f"{_MARK}tensor", f"{_MARK}slice", f"{_MARK}data"
REQUIRED = f"{_MARK}required"

_PLAIN = frozenset({int, float, str, type(None)})
_LONGEST_TEXT = 80
_SYNONYMS = {"axis": "dim", "keepdims": "keepdim", "train": "training", "mat2": "other"}


class Argument(NamedTuple):
    value: Frozen
    default: Frozen = REQUIRED


class _Declared(NamedTuple):
    """`type` is the schema's. In Python it is "*" for `*args`, and otherwise empty."""

    name: str
    default: Frozen
    is_positional: bool
    type: str = ""


def frozen_items(values: Iterable[Any], tensors: list[torch.Tensor]) -> tuple[Frozen, ...]:
    """Make values hashable. Each tensor is added to `tensors`, and becomes `(TENSOR, index)`."""
    items = []
    for value in values:
        if type(value) in _PLAIN:
            items.append(value)
        elif isinstance(value, torch.Tensor):
            items.append((TENSOR, len(tensors)))
            tensors.append(value)
        else:
            items.append(_frozen(value, tensors))
    return tuple(items)


def _frozen(value: Any, tensors: list[torch.Tensor]) -> Frozen:
    kind = type(value)
    if issubclass(kind, (tuple, list, range)):
        return frozen_items(value, tensors)
    if kind in _PLAIN:
        return value
    if kind is bool:
        return TRUE if value else FALSE
    if kind is slice:
        return SLICE, *frozen_items((value.start, value.stop, value.step), tensors)
    if value is ...:
        return ELLIPSIS
    if issubclass(kind, dict):
        return frozen_items(value.items(), tensors)
    if kind.__module__ == "numpy" and hasattr(kind, "tolist"):
        return _frozen(value.tolist(), tensors)
    if issubclass(kind, torch.dtype | complex | enum.Enum):
        return str(value).removeprefix("torch.")
    if plain := next((each for each in (int, float, str) if issubclass(kind, each)), None):
        return plain(value)
    return getattr(value, "__name__", None) if inspect.isroutine(value) else kind.__name__


def is_marked(value: Frozen, mark: str) -> bool:
    return type(value) is tuple and value[:1] == (mark,)


def is_list(value: Frozen) -> bool:
    return type(value) is tuple and value[:1] not in ((TENSOR,), (SLICE,), (FROM_DATA,))


def with_numbers(change: Callable[[Any], Frozen], value: Frozen) -> Frozen:
    """Apply `change` to each number inside `value`, and to each `(FROM_DATA, number)`."""
    if type(value) in (int, float) or is_marked(value, FROM_DATA):
        return change(value)
    if type(value) is not tuple or is_marked(value, TENSOR):
        return value
    return tuple([with_numbers(change, part) for part in value])


def revealed(value: Frozen) -> Frozen:
    """Remove the marks from the numbers that may come from the data."""
    return with_numbers(lambda number: number[1] if type(number) is tuple else number, value)


def tensors_of(value: Frozen) -> list[int]:
    if is_marked(value, TENSOR):
        return [value[1]]
    return [index for part in value for index in tensors_of(part)] if type(value) is tuple else []


def text_of(value: Frozen, brackets: str = "()") -> str:
    """Write a value as Python would, but `2.0` as `2`, and never a number from the data."""
    if type(value) is float and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    if type(value) is not tuple:
        return str(value).removeprefix(_MARK)
    if not is_list(value):
        if value[0] != SLICE:
            return "tensor" if value[0] == TENSOR else DATA
        start, stop, step = ("" if part is None else text_of(part) for part in value[1:])
        return f"{start}:{stop}:{step}".removesuffix(":" if not step else "")
    return brackets[:1] + ", ".join([text_of(part, brackets) for part in value]) + brackets[1:]


def shortened(text: str) -> str:
    """Cut a long text, and end it with a digest of the whole so that differences still show."""
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[: _LONGEST_TEXT - 12]}… {digest(text)}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:10]


def named(
    function: Any, operator: str, args: tuple[Frozen, ...], kwargs: Mapping[str, Frozen]
) -> dict[str, Argument]:
    """Name the arguments, in the order of the signature. The first tensor is called `input`.

    Args:
        function: Its signature is used if it is written in Python, and else a schema of `operator`.
    """
    kwargs = {_SYNONYMS.get(name, name): value for name, value in kwargs.items()}
    options = _python_signature(function) or _schemas(operator)
    numbers = next((at for at in range(len(args), 0, -1) if not _is_integer(args[at - 1])), 0)
    # torch lets the items of a last list stand alone, and takes a number for a tensor.
    for given in (args, (*args[:numbers], args[numbers:])):
        for is_strict in (True, False):
            for parameters in options:
                if (found := _bound(parameters, given, kwargs, is_strict)) is not None:
                    return found
    by_position = {f"argument {at}" if at else "input": value for at, value in enumerate(args)}
    return {name: Argument(value) for name, value in (by_position | kwargs).items()}


def _bound(
    parameters: tuple[_Declared, ...],
    args: tuple[Frozen, ...],
    kwargs: Mapping[str, Frozen],
    is_strict: bool,
) -> dict[str, Argument] | None:
    value: Frozen
    left, keywords, found = list(args), dict(kwargs), {}
    for name, default, is_positional, kind in parameters:
        if kind == "*":
            value, left = tuple(left), []
        elif is_positional and left:
            value = left.pop(0)
        else:
            value = keywords.pop(name, default)
        if value == REQUIRED or (value != default and not _fits(value, kind, is_strict)):
            return None
        found[name] = Argument(value, default)
    # A schema lacks some of the keywords that Python takes.
    if left or (is_strict and keywords.keys() - {"out", "requires_grad"}):
        return None
    return found | {name: Argument(value) for name, value in keywords.items()}


def _is_integer(value: Frozen) -> bool:
    return type(revealed(value)) is int


def _fits(value: Frozen, kind: str, is_strict: bool) -> bool:
    if kind in ("", "*") or value is None:
        return not kind.isidentifier()
    kind = kind.removeprefix("Optional[").removesuffix("]" * kind.startswith("Optional["))
    if is_marked(value, TENSOR):
        return kind == "Tensor" or not is_strict
    if is_list(value):
        return kind.startswith("List")
    if value in (TRUE, FALSE):
        return kind in ("bool", "number") or not is_strict
    if type(value) is str:
        return kind != "Tensor"  # A schema's dtype is an integer.
    if kind == "Tensor":
        return not is_strict
    return kind in ("number", "float") or ("int" in kind.lower() and _is_integer(value))


@lru_cache(maxsize=1024)
def _python_signature(function: Any) -> tuple[tuple[_Declared, ...], ...]:
    if not inspect.isfunction(function) or not inspect.isfunction(inspect.unwrap(function)):
        return ()
    parameters = [
        _Declared(
            one.name,
            REQUIRED if one.default is one.empty else _frozen(one.default, []),
            one.kind != one.KEYWORD_ONLY,
            "*" * (one.kind == one.VAR_POSITIONAL),
        )
        for one in inspect.signature(function).parameters.values()
        if one.kind != one.VAR_KEYWORD
    ]
    is_wrapper = all(one.type == "*" for one in parameters)
    return () if is_wrapper else (_with_usual_names(parameters),)


@lru_cache(maxsize=1024)
def _schemas(operator: str) -> tuple[tuple[_Declared, ...], ...]:
    found = []
    for schema in schemas_of(operator):
        parameters = [
            _Declared(
                one.name,
                _frozen(one.default_value, []) if one.has_default_value() else REQUIRED,
                not one.kwarg_only,
                str(one.type),
            )
            for one in schema.arguments
        ]
        if not any(one.is_out for one in schema.arguments):
            found.append(_with_usual_names(parameters))
    return tuple(found)


def _with_usual_names(parameters: list[_Declared]) -> tuple[_Declared, ...]:
    return tuple(
        one._replace(name="input")
        if at == 0 and one.name in ("self", "tensor")
        else one._replace(name=_SYNONYMS.get(one.name, one.name))
        for at, one in enumerate(parameters)
    )
