"""`print(model)`, or a printed list of layers, on one line or many. It is read as a chain.

A printout gives the order in which modules were assigned, and nothing of `forward`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from dotgrad.base import limits
from dotgrad.base.errors import DotgradError
from dotgrad.model import ops
from dotgrad.model.graph import Graph
from dotgrad.model.names import CONTAINERS
from dotgrad.model.node import Node
from dotgrad.readers.brackets import arguments
from dotgrad.readers.chains import Chain
from dotgrad.readers.lines import portable
from dotgrad.readers.source import Source

_KEY = r"\((?P<key>[^\s()]{1,200})\):\s"
_PACKAGE = r"(?:\w{1,80}\.){0,8}"
_CHILD = re.compile(rf"{_KEY}(?:(?P<repeats>\d{{1,9}})\sx\s)?{_PACKAGE}(?P<class>\w{{1,200}})\s?\(")
# An excerpt may start at a child. `nn.Linear(…)` is source code, unless a child follows.
_ROOT = re.compile(
    rf"(?P<child>{_CHILD.pattern})"
    r"|(?:(?<![\w.])|(?<=\.)(?=\w{1,200}\(\s{1,80}\(\w{1,200}\): ))(?P<root>\w{1,200}) ?\("
)
_OWN_TEXT = re.compile(r"(?:[^()]|\((?![^\s()]{1,200}\):\s)(?:[^()]|\([^()]*\))*\)){0,5000}")
_ENTRY = re.compile(_KEY)
# Before its children, a module's settings start on a new line, unless all is on one line.
_SETTINGS = re.compile(r"(?=[^=,]*[=,])(?:\s.*|[^\n]*)", re.DOTALL)
_MORE = re.compile(rf"\n(?:{_KEY}|\)$)", re.MULTILINE)
_PIECE_OF_A_LAYER = re.compile(r"\w\s?\)\s?:\s?[\w\s.]+\(")
_CHAIN = (
    "the edges are a guess: the layers are joined in the order in which they are printed. A "
    "printed model does not show skip connections, functional calls, reused layers or parameters"
)
_CUT_SHORT = "the printout is only an excerpt, so layers may be missing"


@dataclass(repr=False, eq=False)
class PrintedModule:
    """`(0-11): 12 x Block(…)` has the key `0-11` and 12 repeats.

    Attributes:
        start, end: Its place in the text. Only an outermost module has these and what follows.
        size: How many modules it stands for, with all repeats.
        strays: The spans between its modules that are neither settings nor parameters.
    """

    class_name: str
    key: str = ""
    repeats: int = 1
    arguments: str = ""
    children: list[PrintedModule] = field(default_factory=list)
    start: int = 0
    end: int = 0
    size: int = 1
    is_complete: bool = False
    strays: list[tuple[int, int]] = field(default_factory=list)

    @property
    def is_torch_layer(self) -> bool:
        name = self.class_name
        return ops.category(name) != "other" or name in ("Sequential", "Identity")

    @property
    def computes(self) -> bool:
        """Whether it does work of its own, beyond calling its children."""
        if self.class_name in CONTAINERS:
            return False
        has_settings = bool(self.arguments.strip()) and self.is_torch_layer
        return not self.children or has_settings or self.class_name == "MultiheadAttention"

    def keys_of_repeats(self) -> list[str]:
        first = self.key.partition("-")[0]
        if self.repeats == 1 or not (first.isdecimal() and len(first) < 10):
            return [self.key]
        return [str(int(first) + offset) for offset in range(self.repeats)]


def recognises(source: Source) -> bool:
    return any(_models(source.joined))


def read(source: Source) -> list[Graph]:
    text, graphs = source.joined, []
    for model in _models(text):
        understood = set(source.positions(model.start, model.end))
        for start, end in model.strays:
            stray = text[start:end].lstrip()
            positions = source.positions(end - len(stray), end - len(stray) + len(stray.rstrip()))
            understood.difference_update(positions)
            is_unclosed = text[start - 1] == "(" and not text[start].isspace()
            if is_unclosed or _PIECE_OF_A_LAYER.search(stray):
                raise DotgradError(
                    "this printed model has a broken line, as if a terminal had wrapped, cut or "
                    "garbled it; write `str(model)` to a file",
                    line=source.lines[positions[0]].number,
                )
        chain = Chain(_CHAIN, *([] if model.is_complete else [_CUT_SHORT]))
        for node in layers(model, "", chain.graph.classes):
            chain.append(node)
        if (graph := chain.build(keep_order=True)).nodes:
            graph.title, graph.facts.printed_settings = model.class_name or None, True
            source.account_for(graph, understood)
            graphs.append(graph)
    return graphs


def _models(text: str) -> Iterator[PrintedModule]:
    """Whole models, and each list of layers as a model without a class."""
    for run in _runs(text):
        start, end = run[0].start, run[-1].end
        is_list = len(run) > 1 or (start <= 1 and end >= len(text) - 1)
        if len(run) == 1 and run[0].children:
            yield run[0]
        elif is_list and any(module.children or module.is_torch_layer for module in run):
            for index, module in enumerate(run):
                module.key = str(index)
            whole = PrintedModule("", children=run, start=start, end=end)
            whole.size = sum(module.size for module in run)
            whole.is_complete = run[-1].is_complete and not text.startswith(",", end)
            yield whole


def _runs(text: str) -> Iterator[list[PrintedModule]]:
    """Modules with only a comma between them, or plain layers on lines of their own."""
    run: list[PrintedModule] = []
    for module in modules_in(text):
        if run:
            gap = text[run[-1].end : module.start]
            are_plain = not (module.children or run[-1].children)
            if not (gap.rstrip() == "," or (are_plain and gap == "\n")):
                yield run
                run = []
        run.append(module)
    if run:
        yield run


def modules_in(text: str) -> Iterator[PrintedModule]:
    """The outermost modules that are printed anywhere in the text."""
    position = 0
    while found := _ROOT.search(text, position):
        start, position = found.span()
        root = PrintedModule(found["root"] or "", start=start)
        root.end = start if found["child"] else position
        _read_inside(root, text)
        is_code = not root.class_name[:1].isupper() or text.endswith("= ", 0, start)
        if root.children or (root.is_complete and not is_code):
            # More of a printout follows if a line that opened a module was cut out.
            root.is_complete &= not (found["child"] or _MORE.match(text, root.end))
            position = root.end
            yield root


def _read_inside(root: PrintedModule, text: str) -> None:
    """Read on from `root.end`, until the module closes or the text stops making sense."""
    unclosed = [(root, 1)]  # Each open module, and how many copies of it there are.
    is_item = False
    while unclosed:
        module, copies = unclosed[-1]
        own = _OWN_TEXT.match(text, root.end)
        assert own is not None
        child, entry = _CHILD.match(text, own.end()), _ENTRY.match(text, own.end())
        if not (entry or text.startswith(")", own.end())):
            return
        if module.children or (entry and not _SETTINGS.fullmatch(own[0])):
            root.strays += [own.span()] if own[0].strip(", \n") and not is_item else []
        elif not is_item:
            module.arguments = own[0]
        root.end = (child or entry or own).end() + (entry is None)
        is_item = bool(entry and not child)  # Such as an item of a ParameterList.
        if child:
            repeats = max(1, int(child["repeats"] or 1))
            module.children.append(PrintedModule(child["class"], child["key"], repeats))
            unclosed.append((module.children[-1], copies * repeats))
            root.size += copies * repeats
            limits.NESTING.enforce(len(unclosed))
        elif not entry:
            unclosed.pop()
    root.is_complete = True


def layers(root: PrintedModule, path: str, classes: dict[str, str]) -> Iterator[Node]:
    """An op for each layer, in printed order. `classes` gains the class of each module."""
    limits.NODES.enforce(root.size)
    stack = [(root, path)]
    while stack:
        module, path = stack.pop()
        if module.class_name:
            classes[path] = module.class_name
        if module.computes:
            attrs = arguments(portable(module.arguments), "args")
            yield Node("op", module.class_name, module=path, attrs=tuple(attrs.items()))
        children = [(child, key) for child in module.children for key in child.keys_of_repeats()]
        stack += [(child, f"{path}.{key}" if path else key) for child, key in reversed(children)]
