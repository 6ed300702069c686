"""One statement of torch.fx, in any of the three ways that it is printed.

    %mul : [num_users=1] = call_function[target=operator.mul](args = (%x, 2), kwargs = {})
    call_function  mul  <built-in function mul>  (x, 2)  {}
    mul: "f32[2, 3]" = x * 2;  x = None

The last is Python, but a statement is only ever one call, so patterns take it apart.
"""

from __future__ import annotations

import operator
import re
from typing import NamedTuple

from dotgrad.readers.brackets import outermost, split

_TABLE_ROW = re.compile(r"(\w+)\s+(\w+)\s+(<.{1,999}?>|\S+)\s+\((.*)\)\s+\{(.*)\}$")
_FUNCTION = re.compile(r'<((?:built-in )?\w+) "?([\w.<>]+)"?(?: .*)?>')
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
_KINDS = ("placeholder", "get_attr", "call_module", "call_function")


class FxStatement(NamedTuple):
    """One node. `kind` is one of `_KINDS`, or `alias`. `type` is as printed."""

    kind: str
    name: str
    target: str = ""
    arguments: str = ""
    type: str = ""
    source: str | None = None


def statement_of(text: str) -> FxStatement | None:
    if text.startswith("%"):
        found = _NODE.match(text)
        parts = found and _NODE_ARGUMENTS.fullmatch(found[4] or "")
        if found is None or (found[2].startswith("call") and not parts):
            return None
        return _statement(found[2], found[1], found[3], *(parts.groups() if parts else ("", "")))
    text = text.replace("'", '"')
    return _table_row(*row.groups()) if (row := _TABLE_ROW.match(text)) else _code(text)


def _table_row(kind: str, name: str, target: str, args: str, kwargs: str) -> FxStatement | None:
    """A table shows a function's `repr`, which names no module. Most are torch's or operators."""
    if function := _FUNCTION.fullmatch(target):
        # A function that torch makes at run time is only named by its node.
        target = name.rstrip("0123456789_") if "<" in function[2] else function[2].split(".")[-1]
        is_operator = function[1] == "built-in function" and hasattr(operator, target)
        target = f"{'operator' if is_operator else 'torch'}.{target}"
    elif kind == "call_function" and target.count(".") == 2:
        target = f"torch.ops.{target}"
    return _statement(kind, name, target, args, re.sub(r'"(\w+)": ', r"\1: ", kwargs))


def _statement(kind: str, name: str, target: str, args: str, kwargs: str) -> FxStatement | None:
    if kind == "call_method":
        kind, target = "call_function", f"Tensor.{target}"
    keywords = (each.replace(": ", " = ", 1) for each in split(kwargs))
    arguments = ", ".join([*split(args), *keywords])
    return FxStatement(kind, name, target, arguments) if kind in _KINDS else None


def _code(text: str) -> FxStatement | None:
    if found := _AUGMENTED.match(text):
        left, sign, right, name, type_text = found.groups("")
        return FxStatement(*_expression(name, f"{left} {sign} {right}"), type_text)
    text = next(split(text, ";"), "")
    if found := _ASSIGNMENT.fullmatch(text):
        return FxStatement(*_expression(found[1], found[3].strip()), found[2] or "")
    if found := _ITEM_ASSIGNMENT.fullmatch(text):
        return FxStatement("call_function", "", "operator.setitem", ", ".join(found.groups()))
    return None


def _expression(name: str, text: str) -> tuple[str, str, str, str]:
    """The kind, name, target and arguments of the statement `name = text`."""
    # A child with a number for a name is `getattr(self.layer1, "0")`.
    for _ in range(min(text.count("getattr("), _DEEPEST_GETATTR)):
        text = _GETATTR.sub(r"\1.\2", text, count=1) if text.startswith("getattr(") else text
    # A formatter may have put it in parentheses, on a line of its own.
    if text.startswith("(") and re.fullmatch(r"\(_*\)", outermost(text)):
        text = text[1:-1]
    blanked = outermost(text)
    owner, dot, attribute = text.partition(".")
    if found := _CALL.fullmatch(blanked):
        target, arguments = found[1], text[found.start(2) : -1]
        if owner == "self":
            return "call_module", name, target.removeprefix("self."), arguments
    elif found := _SUBSCRIPT.fullmatch(blanked):
        target, arguments = "operator.getitem", f"{found[1]}, {text[found.start(2) : -1]}"
    elif found := _BINARY.fullmatch(blanked):
        target = f"operator.{_OPERATORS[found[2]]}"
        arguments = f"{text[: found.end(1)]}, {text[found.start(3) :]}"
    elif text[:1] in _UNARY:
        target, arguments = f"operator.{_UNARY[text[0]]}", text[1:]
    elif owner == "self":
        return "get_attr", name, attribute, ""
    elif dot and attribute.isidentifier():
        target, arguments = "builtins.getattr", f"{owner}, {attribute}"
    elif text.isidentifier():
        return "alias", name, "", text
    else:
        target, arguments = "builtins.expression", text
    return "call_function", name, target, arguments
