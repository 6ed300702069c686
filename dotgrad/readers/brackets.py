"""Finding the outer structure of printed calls, whatever their brackets and strings hold."""

from __future__ import annotations

import re
from collections.abc import Iterator

from dotgrad.model.node import Shape

# An unclosed string runs to the end, so that no match is ever tried twice.
_STRING = re.compile(r'"(?:[^"\\]+|\\.?)*"?')
_BRACKET = re.compile(r"[()\[\]]")


def without_strings(text: str) -> str:
    """The text with its double-quoted strings blanked out. Every position stays the same."""
    return _STRING.sub(lambda string: "_" * len(string[0]), text) if '"' in text else text


def depth_change(text: str) -> int:
    return text.count("(") + text.count("[") - text.count(")") - text.count("]")


def outermost(text: str) -> str:
    """The text with the inside of its brackets blanked out too.

    >>> outermost('f[a="]"](g(1), 2), b')
    'f[_____](_______), b'
    """
    text = without_strings(text)
    pieces = []
    depth = done = 0
    for bracket in _BRACKET.finditer(text):
        if bracket[0] in "([":
            depth += 1
            if depth == 1:
                pieces.append(text[done : bracket.end()])
                done = bracket.end()
        elif depth:
            depth -= 1
            if depth == 0:
                pieces.append("_" * (bracket.start() - done))
                done = bracket.start()
    return "".join(pieces) + ("_" * (len(text) - done) if depth else text[done:])


def split(text: str, separator: str = ",") -> Iterator[str]:
    """
    >>> list(split('a, [1, 2], "b, c",'))
    ['a', '[1, 2]', '"b, c"']
    """
    start = 0
    for blanked in outermost(text).split(separator):
        if part := text[start : start + len(blanked)].strip():
            yield part
        start += len(blanked) + 1


def parenthesised(text: str) -> str:
    """What the first pair of parentheses holds."""
    blanked = outermost(text)
    return text[blanked.find("(") + 1 : blanked.find(")")]


def arguments(text: str, unnamed: str) -> dict[str, str]:
    """The arguments of a call, by keyword. Those without one go together under `unnamed`.

    >>> arguments("3, 8, kernel_size=(3, 3)", "args")
    {'args': '3, 8', 'kernel_size': '(3, 3)'}
    """
    positional, named = [], {}
    for argument in split(" ".join(text.split())):
        key, equals, value = argument.partition("=")
        if equals and key.strip().isidentifier():
            named[key.strip()] = value.strip()
        else:
            positional.append(argument)
    return ({unnamed: ", ".join(positional)} if positional else {}) | named


def shape_of(sizes: str) -> Shape:
    """A printed shape, given without its brackets. A size that is no number is None.

    >>> shape_of("8L, s0, -1, 3,")
    (8, None, None, 3)
    """
    digits = (size.removesuffix("L") for size in split(sizes))
    return tuple(int(size) if size.isdecimal() and len(size) < 19 else None for size in digits)
