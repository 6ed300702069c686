"""Turns untrusted JSON values into the model's types, and checks them against the annotations.

>>> from dotgrad.model.node import Gradient
>>> reader_of(Gradient)({"norm": 2, "shape": [3, None], "unknown": "is skipped"})[:2]
(2.0, (3, None))

A wrong value raises `TypeError` or `ValueError`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from dotgrad.base import limits
from dotgrad.model.node import Shape, Share, Sketch
from dotgrad.model.run import Point

Reader = Callable[[Any], Any]

# Shorter text is within any limit, and need not be checked.
_SHORT_TEXT = 100


@cache
def reader_of(hint: Any) -> Reader:
    """The function that reads one value of this type."""
    origin, arguments = get_origin(hint), get_args(hint)
    if hint in _READERS:
        return _READERS[hint]
    if origin is None:  # A named tuple or a dataclass is stored as an object.
        return lambda record: hint(**read_fields(hint, record))
    if origin is Literal:
        return partial(_choice, arguments)
    if origin is dict:
        read = reader_of(arguments[1])
        return lambda table: {text(key): read(each) for key, each in typed(table, dict).items()}
    if get_origin(arguments[0]) is tuple and origin is tuple:  # Pairs are stored as an object too.
        read = reader_of(get_args(arguments[0])[1])
        return lambda table: tuple([(text(key), read(x)) for key, x in typed(table, dict).items()])
    read = reader_of(arguments[0])
    if origin in (Union, UnionType):
        return lambda value: None if value is None else read(value)
    return lambda values: origin(map(read, typed(values, list)))


def read_fields(owner: type, record: Any) -> dict[str, Any]:
    """The fields of `owner` that have a value in the record. An error names its field."""
    readers, fields = _field_readers(owner), {}
    for key, stored in record.items():
        try:
            if stored is not None and key in readers and (x := readers[key](stored)) is not None:
                fields[key] = x
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(f"in `{key}`, {error}") from None
    return fields


@cache
def _field_readers(owner: type) -> dict[str, Reader]:
    return {
        key: reader_of(get_args(hint)[0] if type(None) in get_args(hint) else hint)
        for key, hint in get_type_hints(owner, include_extras=True).items()
    }


def typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def text(value: Any) -> str:
    if type(value) is not str or len(value) > _SHORT_TEXT:
        limits.LABEL_LENGTH.enforce(len(typed(value, str)))
    return value  # type: ignore[no-any-return]


def count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"{typed(value, int)} cannot be a count")
    return value


def finite(value: Any) -> float | None:
    """JSON has no infinity and no NaN, so it holds None for them."""
    return None if value is None or not math.isfinite(value) else float(value)


def _or_infinity(value: Any) -> float:
    return math.inf if finite(value) is None else float(value)


def _magnitude(value: Any, most: float = math.inf) -> float | None:
    number = finite(value)
    if number is not None and not 0 <= number <= most:
        raise ValueError(f"{number:g} is {'negative' if number < 0 else f'above {most:g}'}")
    return number


@lru_cache(maxsize=1024)
def _shape(sizes: tuple[Any, ...]) -> Shape:
    """A model has few distinct shapes and attributes, so each is checked and held only once."""
    return tuple([None if size is None else count(size) for size in sizes])


@lru_cache(maxsize=1024)
def _attributes(pairs: tuple[Any, ...]) -> tuple[tuple[str, str], ...]:
    return tuple([(text(key), text(value)) for key, value in pairs])


def _point(pair: Any) -> Point:
    step, value = pair
    return Point(count(step), _or_infinity(value))


def _choice(choices: tuple[str, ...], value: Any) -> Any:
    if value not in choices:
        raise ValueError(f"{value!r} is none of {', '.join(choices)}")
    return value


_READERS: dict[Any, Reader] = {
    str: text,
    int: count,
    bool: partial(typed, kind=bool),
    float: _magnitude,
    Share: partial(_magnitude, most=1),
    Sketch: lambda values: tuple(map(_or_infinity, typed(values, list))),
    Shape: lambda sizes: _shape(tuple(typed(sizes, list))),
    tuple[tuple[str, str], ...]: lambda table: _attributes(tuple(typed(table, dict).items())),
    Point: _point,
}
