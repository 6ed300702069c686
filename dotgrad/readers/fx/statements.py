"""Cuts text into the programs of torch.fx, in any of the three ways that it prints them.

    %mul : [num_users=1] = call_function[target=operator.mul](args = (%x, 2), kwargs = {})
    call_function  mul  <built-in function mul>  (x, 2)  {}
    mul: "f32[2, 3]" = x * 2;  x = None

The last is Python, but a statement is only ever one call, so patterns take it apart.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple, cast, get_args

from dotgrad.base.errors import DotgradError
from dotgrad.readers.brackets import depth_change, outermost, without_strings
from dotgrad.readers.lines import Line, portable

# What no person's source code has: a count of users, a freed value, or a type in a string.
_ONLY_IN_FX = re.compile(
    r"%\w+ : \S{0,200} ?\[(?:num_|#)users=\d+\] = |[^;]+; +(?:\w+ = )+None$"
    r'|\w+: "?[a-z]+\d*\[[^=]{0,999} = torch\.ops\.'
)
_FREEING = re.compile(r"\(?(\w+)\)? = (?:\(?\w+\)? = )*\(?None\)?$")
_TABLE_HEADER = re.compile(r"opcode\s+name\s+target\s+args\s+kwargs$")
_HEADER = re.compile(
    rf"(?<![\w.])(?:graph\([\w, ]{{0,999}}\):$|def forward\((?:self\b|$)|{_TABLE_HEADER.pattern})"
)
_TABLE_ROW = re.compile(r"(\w+)\s+(\w+)\s+(<.{1,999}?>|\S+)\s+\((.*)\)\s+\{(.*)\}$")
_FUNCTION = re.compile(r"<((?:built-in )?\w+) '?([\w.<>]+)'?(?: .*)?>")
# A formatter breaks lines inside brackets, and adds a comma before the closing one.
_FORMATTING = re.compile(r"(?<=[(\[{])\n|,?\n(?=[)\]}])")
_CLASS = re.compile(r"class ([\w<>]+)\(torch\.nn\.Module\):$")
_TITLE = re.compile(r"={3,9} (.{1,200}?)(?:_[0-9a-f_]{36})? ={3,9}$")
_POSITION = re.compile(r"File: (.{1,999}?:\d{1,9})(?: in |, |$)")
_NODE = re.compile(
    r"%(\w+) : [^=]{0,200}(?:users=\d+\] )?= (\w+)\[target=(.{1,999}?)\](?:\((.*)\))?$"
)
_NODE_ARGUMENTS = re.compile(r"args ?= ?\((.*)\) ?, ?kwargs ?= ?\{(.*)\}")
_ASSIGNMENT = re.compile(r"(\w+) ?(?:: ?([^=]{1,999}?))? = (?!None$)(.+)")
_ITEM_ASSIGNMENT = re.compile(r"(\w+)\[(.*)\] = (.+)")
_DECLARATION = re.compile(r"""(\w+)(?: ?: ?("[^"]*"|\w+\[[^\[\]]*\]))?""")
_UNPACKING = re.compile(r"\(?([\w, ]+)\)? = \(?fx_pytree\.tree_flatten_spec\(")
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
        understood: The positions of the lines that it was read from.
        returned: None if the text stops early.
        is_listing: It comes from `print(graph)`, and is not Python.
        is_flattened: Its inputs are what the arguments of `forward` hold.
    """

    title: str | None
    start: int
    stop: int = 0
    statements: list[Statement] = field(default_factory=list)
    returned: str | None = None
    is_listing: bool = False
    is_flattened: bool = False
    understood: list[int] = field(default_factory=list)


def is_printed_by_fx(lines: list[Line]) -> bool:
    """A formatter moves the freeing of a value to the line below its last use.

    People free a value that way too, but hardly twice.
    """
    if any(_ONLY_IN_FX.match(line.text) or _TABLE_HEADER.match(line.text) for line in lines):
        return True
    freed = ((_FREEING.match(line.text), above.text) for above, line in pairwise(lines))
    return sum(found[1] in re.findall(r"\w+", above)[1:] for found, above in freed if found) > 1


def programs(lines: list[Line]) -> list[Program]:
    found: list[Program] = []
    program = title = source = None
    index = 0
    while index < len(lines):
        start, line = index, lines[index]
        index += 1
        if titled := _TITLE.search(line.text) or _CLASS.search(line.text):
            title = title if titled.re is _CLASS and title else titled[1]
            continue
        header = _HEADER.search(line.text)
        if header or (program is None and _ONLY_IN_FX.match(line.text)):
            program, title, source = Program(title, start), None, None
            found.append(program)
        if program is None:
            continue
        is_understood = True
        if position := _POSITION.search(line.text, 0, 1200):
            source = portable(position[1].replace("\\", "/").rpartition("/")[2])
        elif line.text.startswith("No stacktrace found"):
            source = None
        else:
            text, index = _joined(lines, start)
            is_taken = _take(program, text[header.start() :] if header else text, source)
            is_understood = is_taken or bool(header) or line.is_comment or line.is_rule
        program.stop = index
        program.understood += range(start, index) if is_understood else ()
        if program.returned is not None:
            program = None
    return [each for each in found if is_printed_by_fx(lines[each.start : each.stop])]


def _joined(lines: list[Line], start: int) -> tuple[str, int]:
    """A statement that an editor has wrapped, and where it stops. One cut short is empty."""
    pieces: list[str] = []
    depth = 0
    first = lines[start].text
    is_statement = first.startswith(("%", "return", "def forward")) or first.endswith(("(", "["))
    for index in range(start, len(lines)):
        text = lines[index].text
        if pieces and _ONLY_IN_FX.match(text) and (text[0] == "%" or _ASSIGNMENT.match(text)):
            raise DotgradError(
                f"this statement is still open where line {lines[index].number} starts another; "
                "part of it is missing",
                line=lines[start].number,
            )
        pieces.append(text)
        depth += depth_change(without_strings(text))
        if depth <= 0 or not (is_statement or " = torch." in first):
            return _FORMATTING.sub("", "\n".join(pieces)).replace("\n", " "), index + 1
    return "", len(lines)


def _take(program: Program, text: str, source: str | None) -> bool:
    """Add a statement to the program. False if the text is none."""
    program.is_listing = program.is_listing or text.startswith("%")
    row = _TABLE_ROW.match(text)
    if text.startswith("return") or (row and row[1] == "output"):
        program.returned = _KEY.sub("", row[4] if row else text[len("return") :])
    elif text.startswith("def forward("):
        blanked = outermost(text)
        parameters = text[blanked.index("(") + 1 : blanked.find(")")]
        program.statements += list(_declared(parameters, ","))[1:]
    elif unpacking := _UNPACKING.match(text):
        program.is_flattened = True
        types = {each.name: each.type for each in program.statements}
        program.statements = [
            each._replace(type=types.get(each.name, "")) for each in _declared(unpacking[1], ",")
        ]
    elif text.endswith('";') or re.fullmatch(r'\w+: "[^"]*"', text):
        program.statements += _declared(text, ";")
    elif not _FREEING.match(text):
        statement = _row(row) if row else _node(text) if text[:1] == "%" else _code(text)
        program.statements += [statement._replace(source=source)] if statement else []
        return statement is not None
    return True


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
    text = text.replace("'", '"')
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
