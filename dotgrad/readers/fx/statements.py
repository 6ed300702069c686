"""One statement of torch.fx, in any of the three ways that it is printed.

    %mul : [num_users=1] = call_function[target=operator.mul](args = (%x, 2), kwargs = {})
    call_function  mul  <built-in function mul>  (x, 2)  {}
    mul: "f32[2, 3]" = x * 2;  x = None

The last is Python, but a statement is only ever one call, so patterns take it apart.
"""

from __future__ import annotations

import operator
import re
from typing import Literal, NamedTuple, cast, get_args

from dotgrad.readers.brackets import outermost, split

_TABLE_ROW = re.compile(r"(\w+)\s+(\w+)\s+(<.{1,999}?>|\S+)\s+\((.*)\)\s+\{(.*)\}$")
_FUNCTION = re.compile(r"<((?:built-in )?\w+) '?([\w.<>]+)'?(?: .*)?>")
_NODE = re.compile(
    r"%(\w+) : [^=]{0,200}(?:users=\d+\] )?= (\w+)\[target=(.{1,999}?)\](?:\((.*)\))?$"
)
_NODE_ARGUMENTS = re.compile(r"args ?= ?\((.*)\) ?, ?kwargs ?= ?\{(.*)\}")
_ASSIGNMENT = re.compile(r"(\w+) ?(?:: ?([^=]{1,999}?))? = (?!None$)(.+)")
_ITEM_ASSIGNMENT = re.compile(r"(\w+)\[(.*)\] = (.+)")
_GETATTR = re.compile(r'getattr\(([\w.]+), "([\w.-]+)"\)')
_CALL = re.compile(r"([\w.-]+)\((_*)\)")
_SUBSCRIPT = re.compile(r"(\w+)\[(_*)\]")
_OPERATORS = {
    "+": "add",
    "-": "sub",
    "*": "mul",
    "/": "truediv",
    "//": "floordiv",
    "%": "mod",
    "**": "pow",
    "@": "matmul",
    "&": "and_",
    "|": "or_",
    "^": "xor",
    "<<": "lshift",
    ">>": "rshift",
    "==": "eq",
    "!=": "ne",
    "<": "lt",
    "<=": "le",
    ">": "gt",
    ">=": "ge",
}
_SIGNS = "|".join(map(re.escape, _OPERATORS))
_BINARY = re.compile(rf"(\S+) ({_SIGNS}) (\S+)")
_AUGMENTED = re.compile(rf"(\w+) ({_SIGNS})= ([^;]+); +(\w+)(?:: ?([^=]{{1,999}}?))? = \1\b")
_UNARY = {"-": "neg", "+": "pos", "~": "invert"}
_DEEPEST_GETATTR = 100

Kind = Literal["placeholder", "get_attr", "call_module", "call_method", "call_function", "alias"]


class Statement(NamedTuple):
    """One node. A method's `arguments` begin with its tensor, and `type` is as printed."""

    kind: Kind
    name: str
    target: str = ""
    arguments: str = ""
    type: str = ""
    source: str | None = None


def statement_of(text: str) -> Statement | None:
    if row := _TABLE_ROW.match(text):
        return _row(row)
    return _node(text) if text.startswith("%") else _code(text.replace("'", '"'))


def _node(text: str) -> Statement | None:
    found = _NODE.match(text)
    parts = found and _NODE_ARGUMENTS.fullmatch(found[4] or "")
    if found is None or (found[2].startswith("call") and not parts):
        return None
    return _statement(found[2], found[1], found[3], *(parts.groups() if parts else ("", "")))


def _row(found: re.Match[str]) -> Statement | None:
    """A table shows a function's `repr`, which names no module. Most are torch's or operators."""
    kind, name, target, arguments, keywords = found.groups()
    if function := _FUNCTION.fullmatch(target):
        # A function that torch makes at run time is only named by its node.
        target = name.rstrip("0123456789_") if "<" in function[2] else function[2].split(".")[-1]
        is_operator = function[1] == "built-in function" and hasattr(operator, target)
        space = "operator" if is_operator else "builtins" if target == "getattr" else "torch"
        target = f"{space}.{target}"
    elif kind == "call_function" and target.count(".") == 2:
        target = f"torch.ops.{target}"
    keywords = re.sub(r"'(\w+)': ", r"\1: ", keywords)
    return _statement(kind, name, target, arguments.replace("'", '"'), keywords.replace("'", '"'))


def _statement(kind: str, name: str, target: str, args: str, kwargs: str) -> Statement | None:
    keywords = (each.replace(": ", " = ", 1) for each in split(kwargs))
    arguments = ", ".join([*split(args), *keywords])
    return Statement(cast(Kind, kind), name, target, arguments) if kind in get_args(Kind) else None


def _code(text: str) -> Statement | None:
    if found := _AUGMENTED.match(text):
        target = f"operator.{_OPERATORS[found[2]]}"
        return Statement(
            "call_function", found[4], target, f"{found[1]}, {found[3]}", found[5] or ""
        )
    text = next(split(text, ";"), "")
    if found := _ASSIGNMENT.fullmatch(text):
        return _expression(found[1], found[3].strip())._replace(type=found[2] or "")
    if found := _ITEM_ASSIGNMENT.fullmatch(text):
        arguments = ", ".join(found.groups())
        return Statement("call_function", "", "operator.setitem", arguments)
    return None


def _expression(name: str, text: str) -> Statement:
    # A child with a number for a name is `getattr(self.layer1, "0")`.
    for _ in range(_DEEPEST_GETATTR if text.startswith("getattr(") else 0):
        text, count = _GETATTR.subn(r"\1.\2", text, count=1)
        if not count:
            break
    blanked = outermost(text)
    if re.fullmatch(r"\(_*\)", blanked):  # A formatter has put it on a line of its own.
        text = text[1:-1]
        blanked = outermost(text)
    if found := _CALL.fullmatch(blanked):
        callee, arguments = found[1], text[found.start(2) : found.end(2)]
        if callee.startswith("self."):
            return Statement("call_module", name, callee.removeprefix("self."), arguments)
        return Statement("call_function", name, callee, arguments)
    if found := _SUBSCRIPT.fullmatch(blanked):
        arguments = f"{found[1]}, {text[found.start(2) : found.end(2)]}"
        return Statement("call_function", name, "operator.getitem", arguments)
    if found := _BINARY.fullmatch(blanked):
        arguments = f"{text[: found.end(1)]}, {text[found.start(3) :]}"
        return Statement("call_function", name, f"operator.{_OPERATORS[found[2]]}", arguments)
    if text[:1] in _UNARY:
        return Statement("call_function", name, f"operator.{_UNARY[text[0]]}", text[1:])
    owner, dot, attribute = text.partition(".")
    if owner == "self":
        return Statement("get_attr", name, attribute)
    if dot and attribute.isidentifier():
        return Statement("call_function", name, "builtins.getattr", f"{owner}, {attribute}")
    if text.isidentifier():
        return Statement("alias", name, arguments=text)
    return Statement("call_function", name, "builtins.expression", text)
