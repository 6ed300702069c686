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
from dotgrad.readers.cleaning.pasted import portable

_KEY = r"\((?P<key>[^\s()]{1,200})\): "
_PACKAGE = r"(?:\w{1,80}\.){0,8}"
_CHILD = re.compile(rf"{_KEY}(?:(?P<repeats>\d{{1,9}}) x )?{_PACKAGE}(?P<class>\w{{1,200}}) ?\(")
# An excerpt may start at a child. `nn.Linear(…)` is source code, unless a child follows.
_ROOT = re.compile(
    rf"(?P<child>{_CHILD.pattern})"
    r"|(?:(?<![\w.])|(?<=\.)(?=\w{1,200}\(\s{1,80}\(\w{1,200}\): ))(?P<root>\w{1,200}) ?\("
)
_OWN_TEXT = re.compile(r"(?:[^()]|\((?![^\s()]{1,200}\): )(?:[^()]|\([^()]*\))*\)){0,5000}")
_OTHER_CHILD = re.compile(_KEY)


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
    """An outermost module, where it stands in the text, and whether all of it is there."""

    module: PrintedModule
    start: int
    end: int
    complete: bool


def modules_in(text: str) -> Iterator[ModuleMatch]:
    position = 0
    while root := _ROOT.search(text, position):
        module = PrintedModule(root["root"] or "")
        end, complete = _read_inside(module, text, root.start() if root["child"] else root.end())
        is_code = not module.class_name[:1].isupper() or text.endswith("= ", 0, root.start())
        if module.children or (complete and not is_code):
            whole = complete and not root["child"] and text.find("\n...\n", root.end(), end) < 0
            yield ModuleMatch(module, root.start(), end, whole)
            position = end
        else:
            position = root.end()


def _read_inside(root: PrintedModule, text: str, position: int) -> tuple[int, bool]:
    unclosed = [root]
    while unclosed:
        module = unclosed[-1]
        own = _OWN_TEXT.match(text, position)
        assert own is not None
        if text.startswith(")", own.end()):
            position = own.end() + 1
            unclosed.pop()
            if unclosed:
                unclosed[-1].size += module.size * module.repeats
        elif child := _CHILD.match(text, own.end()):
            position = child.end()
            unclosed.append(
                PrintedModule(child["class"], child["key"], max(1, int(child["repeats"] or 1)))
            )
            module.children.append(unclosed[-1])
            limits.NESTING.enforce(len(unclosed))
        elif other := _OTHER_CHILD.match(text, own.end()):
            # An entry of a ParameterList. Its text is no argument either.
            position = other.end()
            module.arguments = module.arguments or " "
            continue
        else:
            for inner, outer in pairwise(reversed(unclosed)):
                outer.size += inner.size * inner.repeats
            return position, False
        module.arguments = module.arguments or own[0] or " "
    return position, True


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
