"""Finds the programs that torch.fx printed in a text, and cuts each into its statements."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from itertools import pairwise

from dotgrad.model.node import Node
from dotgrad.readers.brackets import depth_change, parenthesised, split, without_strings
from dotgrad.readers.dataflow import still_open
from dotgrad.readers.fx.statements import FxStatement, statement_of
from dotgrad.readers.lines import TextLine, file_name
from dotgrad.readers.modules import layers, modules_in

# What tells fx's output from a person's code: a count of users, a freed value, or a quoted type.
_ONLY_IN_FX = re.compile(
    r"%\w+ : \S{0,200} ?\[(?:num_|#)users=\d+\] = |[^;]+; +(?:\w+ = )+None$"
    r'|\w+: "?[a-z]+\d*\[[^=]{0,999} = torch\.ops\.'
)
_FREEING = re.compile(r"\(?(\w+)\)? = (?:\(?\w+\)? = )*\(?None\)?$")
_TABLE_HEADER = re.compile(r"opcode\s+name\s+target\s+args\s+kwargs$")
_HEADER = re.compile(
    rf"(?<![\w.])(?:graph\([\w, ]{{0,999}}\):$|def forward\((?:self\b|$)|{_TABLE_HEADER.pattern})"
)
# A formatter breaks lines inside brackets, and adds a comma before the closing one.
_FORMATTING = re.compile(r"(?<=[(\[{])\n|,?\n(?=[)\]}])")
_CLASS = re.compile(r"class ([\w<>]+)\(torch\.nn\.Module\):$")
_TITLE = re.compile(r"={3,9} (.{1,200}?)(?:_[0-9a-f_]{36})? ={3,9}$")
_POSITION = re.compile(r"File: (.{1,999}?:\d{1,9})(?: in |, |$)")
_DECLARATION = re.compile(r"""\**(\w+)(?: ?: ?("[^"]*"|\w+\[[^\[\]]*\]))?""")
_UNPACKING = re.compile(r"\(?([\w, ]+)\)? = \(?fx_pytree\.tree_flatten_spec\(")
_KEY = re.compile(r"""(?<=[{ ])(?:'[^']{0,200}'|\w+): """)
_RETURN = re.compile(r"return\b|output\s+\w+\s+output\s")
_SIGNATURE = re.compile(
    r"(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR|BUFFER_MUTATION) target='([^']+)'"
)
_OLD_SIGNATURE = re.compile(r"\.(\w+): \d>, arg=\w+\(name='(\w+)'\),")


@dataclass
class Program:
    """The text of one fx graph.

    Attributes:
        start, stop: The bounds of its lines.
        understood: The positions of the lines that it was read from.
        returned: None if the text stops early.
        is_listing: It comes from `print(graph)`, and is not Python.
        is_flattened: Its inputs are what the arguments of `forward` hold.
        signature: For an ExportedProgram, by value, its kind and the tensor's name in the model.
        layers, classes: By path, the modules that `print(traced)` lists above the code.
    """

    title: str | None
    start: int
    stop: int = 0
    statements: list[FxStatement] = field(default_factory=list)
    returned: str | None = None
    is_listing: bool = False
    is_flattened: bool = False
    understood: list[int] = field(default_factory=list)
    signature: dict[str, tuple[str, str]] = field(default_factory=dict)
    layers: dict[str | None, Node] = field(default_factory=dict)
    classes: dict[str, str] = field(default_factory=dict)

    def take(self, text: str, source: str | None) -> bool:
        """Add a statement. Returns False if the text is not one."""
        self.is_listing = self.is_listing or text.startswith("%")
        if returned := _RETURN.match(text):
            self.returned = _KEY.sub("", text[returned.end() :])
        elif text.startswith("def forward("):
            self.statements += _declared(parenthesised(text), ",")[1:]
        elif unpacking := _UNPACKING.match(text):
            self.is_flattened = True
            typed = {each.name: each for each in self.statements if each.kind == "placeholder"}
            self.statements = [typed.get(each.name, each) for each in _declared(unpacking[1], ",")]
        elif text.endswith('";') or re.fullmatch(r'\w+: "[^"]*"', text):
            self.statements += _declared(text, ";")
        elif not _FREEING.match(text):
            statement = statement_of(text)
            self.statements += [statement._replace(source=source)] if statement else []
            return statement is not None
        return True

    def take_surroundings(self, above: str, below: str) -> None:
        """Read the modules that are printed right above the program, and the signature below."""
        entries = _SIGNATURE.findall(_OLD_SIGNATURE.sub(r" \2: \1", below))
        self.signature = {name: (kind, path) for name, kind, path in entries}
        for found in modules_in(above):
            if found.children and found.end == len(above):
                self.layers = {node.module: node for node in layers(found, "", self.classes)}
        # Tracing keeps only the innermost modules, in containers of its own.
        self.classes = {path: name for path, name in self.classes.items() if name != "Module"}


def is_printed_by_fx(lines: list[TextLine]) -> bool:
    """Whether the lines have a mark of fx, or set two values to None right after their last use.

    The second is how fx's code looks after a formatter. People rarely write that twice.
    """
    if any(_ONLY_IN_FX.match(line.text) or _TABLE_HEADER.match(line.text) for line in lines):
        return True
    freed = ((_FREEING.match(line.text), above.text) for above, line in pairwise(lines))
    return sum(found[1] in re.findall(r"\w+", above)[1:] for found, above in freed if found) > 1


def programs(lines: list[TextLine]) -> list[Program]:
    found = [each for each in _candidates(lines) if is_printed_by_fx(lines[each.start : each.stop])]
    stops, starts = [0, *(each.stop for each in found)], [*(each.start for each in found), None]
    gaps = ("\n".join(line.text for line in lines[a:b]) for a, b in zip(stops, starts, strict=True))
    for program, (above, below) in zip(found, pairwise(gaps), strict=True):
        program.take_surroundings(above, below)
    return found


def _candidates(lines: list[TextLine]) -> list[Program]:
    """Everything that reads like a program, even a person's own `forward`."""
    found: list[Program] = []
    title = source = None
    index = 0
    while index < len(lines):
        start, line = index, lines[index]
        index += 1
        if titled := _TITLE.search(line.text) or _CLASS.search(line.text):
            title = title if titled.re is _CLASS and title else titled[1]
            continue
        header, is_inside = _HEADER.search(line.text), found and found[-1].returned is None
        if header or (not is_inside and _ONLY_IN_FX.match(line.text)):
            found.append(Program(title, start))
            title = source = None
        elif not is_inside:
            continue
        program, is_understood = found[-1], True
        if position := _POSITION.search(line.text, 0, 1200):
            source = file_name(position[1])
        elif line.text.startswith("No stacktrace found"):
            source = None
        else:
            text, index = _joined(lines, start)
            is_taken = program.take(text[header.start() :] if header else text, source)
            is_understood = is_taken or bool(header) or line.is_comment or line.is_rule
        program.stop = index
        program.understood += range(start, index) if is_understood else ()
    return found


def _joined(lines: list[TextLine], start: int) -> tuple[str, int]:
    """A statement that an editor has wrapped, and where it stops. One cut short is empty."""
    pieces: list[str] = []
    depth = 0
    first = lines[start].text
    is_statement = first.startswith(("%", "return", "def forward")) or first.endswith(("(", "["))
    for index in range(start, len(lines)):
        text = lines[index].text
        if pieces and _ONLY_IN_FX.match(text) and (text[0] == "%" or statement_of(text)):
            raise still_open(lines[start], lines[index])
        pieces.append(text)
        depth += depth_change(without_strings(text))
        if depth <= 0 or not (is_statement or " = torch." in first):
            return _FORMATTING.sub("", "\n".join(pieces)).replace("\n", " "), index + 1
    return "", len(lines)


def _declared(text: str, separator: str) -> list[FxStatement]:
    declarations = filter(None, map(_DECLARATION.match, split(text, separator)))
    return [FxStatement("placeholder", found[1], type=found[2] or "") for found in declarations]
