"""Finds printed modules in text, on one line or many, and lists their layers."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from dotgrad.base import limits
from dotgrad.model import ops
from dotgrad.model.node import Node
from dotgrad.readers.brackets import arguments
from dotgrad.readers.lines import portable

_KEY = r"\((?P<key>[^\s()]{1,200})\):\s"
_PACKAGE = r"(?:\w{1,80}\.){0,8}"
_CHILD = re.compile(rf"{_KEY}(?:(?P<repeats>\d{{1,9}})\sx\s)?{_PACKAGE}(?P<class>\w{{1,200}})\s?\(")
# An excerpt may start at a child. `nn.Linear(…)` is source code, unless a child follows.
_ROOT = re.compile(
    rf"(?P<child>{_CHILD.pattern})"
    r"|(?:(?<![\w.])|(?<=\.)(?=\w{1,200}\(\s{1,80}\(\w{1,200}\): ))(?P<root>\w{1,200}) ?\("
)
_OWN_TEXT = re.compile(r"(?:[^()]|\((?![^\s()]{1,200}\):\s)(?:[^()]|\([^()]*\))*\)){0,5000}")
_OTHER_CHILD = re.compile(_KEY)
# Before its children, a module's settings start on a new line, unless all is on one line.
_SETTINGS = re.compile(r"(?=[^=,]*[=,])(?:\s.*|[^\n]*)", re.DOTALL)
_MORE = re.compile(rf"\n(?:{_KEY}|\)$)", re.MULTILINE)


@dataclass(repr=False, eq=False)
class PrintedModule:
    """A module. `(0-11): 12 x Block(…)` has the key `0-11` and 12 repeats."""

    class_name: str
    key: str = ""
    repeats: int = 1
    arguments: str = ""
    children: list[PrintedModule] = field(default_factory=list)
    size: int = 1


@dataclass
class ModuleMatch:
    """An outermost module, where it stands in the text, and whether all of it is there.

    `strays` are the spans between its modules that are neither settings nor parameters.
    """

    module: PrintedModule
    start: int
    end: int
    complete: bool = False
    strays: list[tuple[int, int]] = field(default_factory=list)


def modules_in(text: str) -> Iterator[ModuleMatch]:
    position = 0
    while root := _ROOT.search(text, position):
        module = PrintedModule(root["root"] or "")
        found = ModuleMatch(module, root.start(), root.start() if root["child"] else root.end())
        _read_inside(found, text)
        is_code = not module.class_name[:1].isupper() or text.endswith("= ", 0, root.start())
        position = root.end()
        if module.children or (found.complete and not is_code):
            # More of a printout follows if a line that opened a module was cut out.
            found.complete &= not (root["child"] or _MORE.match(text, found.end))
            position = found.end
            yield found


def _read_inside(found: ModuleMatch, text: str) -> None:
    """Read on from `found.end`, until the module closes or the text stops making sense."""
    unclosed = [found.module]
    is_entry = False
    while unclosed:
        module = unclosed[-1]
        own = _OWN_TEXT.match(text, found.end)
        assert own is not None
        child, entry = _CHILD.match(text, own.end()), _OTHER_CHILD.match(text, own.end())
        if not (entry or text.startswith(")", own.end())):
            for inner, outer in pairwise(reversed(unclosed)):
                outer.size += inner.size * inner.repeats
            return
        if module.children or (entry and not _SETTINGS.fullmatch(own[0])):
            found.strays += [own.span()] if own[0].strip(", \n") and not is_entry else []
        elif not is_entry:
            module.arguments = own[0]
        found.end = (child or entry or own).end() + (entry is None)
        is_entry = bool(entry and not child)  # Such as an item of a ParameterList.
        if child:
            repeats = max(1, int(child["repeats"] or 1))
            unclosed.append(PrintedModule(child["class"], child["key"], repeats))
            module.children.append(unclosed[-1])
            limits.NESTING.enforce(len(unclosed))
        elif not entry:
            unclosed.pop()
            if unclosed:
                unclosed[-1].size += module.size * module.repeats
    found.complete = True


def is_torch_layer(module: PrintedModule) -> bool:
    name = module.class_name
    return ops.category(name) != "other" or name in ("Sequential", "Identity")


def layers(root: PrintedModule, path: str, classes: dict[str, str]) -> Iterator[Node]:
    """An op for each layer, in printed order. `classes` gains the class of each module."""
    limits.NODES.enforce(root.size)
    stack = [(root, path)]
    while stack:
        module, path = stack.pop()
        classes[path] = module.class_name
        if _computes(module):
            attrs = arguments(portable(module.arguments), "args")
            yield Node("op", module.class_name, module=path, attrs=tuple(attrs.items()))
        for child in reversed(module.children):
            stack += [(child, f"{path}.{key}" if path else key) for key in reversed(_keys(child))]


def _computes(module: PrintedModule) -> bool:
    """Whether the module does work of its own, beyond calling its children."""
    name = module.class_name
    if module.children:
        return name == "MultiheadAttention" or (
            bool(module.arguments.strip()) and is_torch_layer(module) and name != "Sequential"
        )
    return name not in ("Sequential", "ModuleList", "ModuleDict", "ParameterList", "ParameterDict")


def _keys(module: PrintedModule) -> list[str]:
    first = module.key.partition("-")[0]
    if module.repeats == 1 or not (first.isdecimal() and len(first) < 10):
        return [module.key]
    return [str(int(first) + offset) for offset in range(module.repeats)]
