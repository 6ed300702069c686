"""Cuts text into the programs of torch.fx, in either of the two ways that it prints them.

    %mul : [num_users=1] = call_function[target=operator.mul](args = (%x, 2), kwargs = {})
    mul: "f32[2, 3]" = x * 2;  x = None

The second is Python, but a line is only ever one call, so patterns take it apart.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from dotgrad.base.errors import DotgradError
from dotgrad.readers.brackets import depth_change, outermost, without_strings
from dotgrad.readers.cleaning.pasted import PastedLine, portable

# What no person's source code has: a count of users, a freed value, or a type in a string.
SURE = re.compile(
    r"%\w+ : \S{0,200} ?\[(?:num_|#)users=\d+\] = |[^;]+; +(?:\w+ = )+None$"
    r'|\w+: "?[a-z]+\d*\[[^=]{0,999} = torch\.ops\.'
)
_HEADER = re.compile(r"(?<![\w.])(?:graph\([\w, ]{0,999}\):$|def forward\(self\b)")
_CLASS = re.compile(r"class ([\w<>]+)\(torch\.nn\.Module\):$")
_TITLE = re.compile(r"={3,9} (.{1,200}?)(?:_[0-9a-f_]{36})? ={3,9}$")
_POSITION = re.compile(r"File: (.{1,999}?:\d{1,9})(?: in |, |$)")
_NODE = re.compile(
    r"%(\w+) : [^=]{0,200}(?:users=\d+\] )?= (\w+)\[target=(.{1,999}?)\](?:\((.*)\))?$"
)
_NODE_ARGUMENTS = re.compile(r"args = \((.*)\), kwargs = \{(.*)\}")
_ASSIGNMENT = re.compile(r"(\w+) ?(?:: ?([^=]{1,999}?))? = (?!None$)(.+)")
_ITEM_ASSIGNMENT = re.compile(r"(\w+)\[(.*)\] = (.+)")
_DECLARATION = re.compile(r"""(\w+)(?: ?: ?("[^"]*"|\w+\[[^\[\]]*\]))?""")
_UNPACKING = re.compile(r"([\w, ]+) = fx_pytree\.tree_flatten_spec\(")
_KEY = re.compile(r"""(?<=[{ ])(?:'[^']{0,200}'|\w+): """)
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


@dataclass
class Program:
    """
    Attributes:
        start, stop: The bounds of its lines.
        returned: None if the text stops early.
        is_sure: It is no person's source code.
        is_listing: It comes from `print(graph)`, and is not Python.
        is_flattened: Its inputs are what the arguments of `forward` hold.
    """

    title: str | None
    start: int
    stop: int = 0
    statements: list[Statement] = field(default_factory=list)
    returned: str | None = None
    is_sure: bool = False
    is_listing: bool = False
    is_flattened: bool = False
    used: int = 0


def programs(lines: list[PastedLine]) -> list[Program]:
    found: list[Program] = []
    program = title = source = None
    index = 0
    while index < len(lines):
        start, text = index, lines[index].text
        index += 1
        if titled := _TITLE.search(text) or _CLASS.search(text):
            title = title if titled.re is _CLASS and title else titled[1]
            continue
        header = _HEADER.search(text)
        if header or (program is None and SURE.match(text)):
            program, title, source = Program(title, start), None, None
            found.append(program)
        if program is None:
            continue
        if position := _POSITION.search(text, 0, 1200):
            source = portable(position[1].replace("\\", "/").rpartition("/")[2])
        elif text.startswith("No stacktrace found"):
            source = None
        else:
            text, index = _joined(lines, start)
            _take(program, text[header.start() :] if header else text, source)
        program.stop, program.used = index, program.used + index - start
        if program.returned is not None:
            program = None
    return [each for each in found if each.is_sure]


def _joined(lines: list[PastedLine], start: int) -> tuple[str, int]:
    """A statement that an editor has wrapped, and where it stops. One cut short is empty."""
    pieces: list[str] = []
    depth = 0
    first = lines[start].text
    is_statement = first.startswith(("%", "return", "def forward")) or " = torch." in first
    for index in range(start, len(lines)):
        text = lines[index].text
        if pieces and SURE.match(text) and (text[0] == "%" or _ASSIGNMENT.match(text)):
            raise DotgradError(
                f"this statement is still open where line {lines[index].number} starts another; "
                "part of it is missing",
                line=lines[start].number,
            )
        pieces.append(text)
        depth += depth_change(without_strings(text))
        if depth <= 0 or not is_statement:
            return " ".join(pieces), index + 1
    return "", len(lines)


def _take(program: Program, text: str, source: str | None) -> None:
    program.is_sure = program.is_sure or SURE.match(text) is not None
    program.is_listing = program.is_listing or text.startswith("%")
    if text.startswith("return"):
        program.returned = _KEY.sub("", text[len("return") :])
    elif text.startswith("def forward("):
        program.statements += _declared(text[len("def forward(self") :].rpartition(")")[0], ",")
    elif unpacking := _UNPACKING.match(text):
        program.is_flattened = True
        types = {each.name: each.type for each in program.statements}
        program.statements = [
            each._replace(type=types.get(each.name, "")) for each in _declared(unpacking[1], ",")
        ]
    elif text.endswith('";'):
        program.statements += _declared(text, ";")
    elif statement := _node(text) if text.startswith("%") else _code(text.replace("'", '"')):
        program.statements.append(statement._replace(source=source))


def _declared(text: str, separator: str) -> Iterator[Statement]:
    for part in split(text, separator):
        if found := _DECLARATION.match(part.lstrip("*")):
            yield Statement("placeholder", found[1], type=found[2] or "")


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


def _node(text: str) -> Statement | None:
    found = _NODE.match(text)
    if found is None or found[2] not in get_args(Kind):
        return None
    name, kind, target, rest = found.groups()
    arguments = ""
    if parts := _NODE_ARGUMENTS.fullmatch(rest or ""):
        keywords = (each.replace(": ", " = ", 1) for each in split(parts[2]))
        arguments = ", ".join([*split(parts[1]), *keywords])
    return Statement(kind, name, target, arguments)  # type: ignore[arg-type]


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
