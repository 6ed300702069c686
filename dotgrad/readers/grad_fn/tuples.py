"""Printed `next_functions` tuples.

    <AddBackward0 object at 0x10>
    ((<LogBackward0 object at 0x20>, 0), (<ExpBackward0 object at 0x30>, 0))
    ((<AccumulateGrad object at 0x10>, 0),)

Nothing says whether the last line belongs to the Log or the Exp, unless the expression that printed
it is there too. People mostly go depth first, so that is the guess.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from dotgrad.base.errors import DotgradError
from dotgrad.base.wording import listed
from dotgrad.readers.grad_fn import printed
from dotgrad.readers.grad_fn.printed import IS_OP, LEAF, REPR, Dump, PrintedNode
from dotgrad.readers.lines import TextLine
from dotgrad.readers.source import Source

_ENTRY = re.compile(rf"[ \t]*\((?:{REPR.pattern}|None), ?(\d{{1,9}})L?\),?")
OPENING = re.compile(rf"\((?={_ENTRY.pattern})")
_PATH = re.compile(r"grad_fn((?:\.next_functions\[\d{1,9}\]\[0\])*)(\.next_functions(?!\[))?")
_GUESSED = "the printout does not say which op each tuple belongs to; dashed edges are guesses"
# How far back to look for an op that a tuple can belong to.
_LOOK_BACK = 50

# The slots in `y.grad_fn.next_functions[1][0].next_functions[0][0]`.
SlotPath = tuple[int, ...]
Entries = list[PrintedNode | None]


def dumps_of(source: Source) -> list[Dump]:
    linker = _TupleLinker()
    path = None
    remaining = iter(source.lines)
    for line in remaining:
        if expression := _PATH.search(line.text):
            path = tuple(map(int, re.findall(r"s\[(\d+)", expression[1])))
            # A caption such as `y.grad_fn` over a tuple does not give the tuple's path.
            path = path if expression[2] or path else None
            source.understood.add(line.position)
        opening, length = OPENING.search(line.text), 1
        found = REPR.search(line.text, 0, opening.start() if opening else len(line.text))
        if found and IS_OP(found[1]):
            linker.mention(PrintedNode(found[1], line.position, found[2]), path)
        elif not opening and line.text != "()":
            continue
        if opening:
            entries, length = _tuple(line, opening.end(), remaining)
            linker.expand(entries, path)
        source.understood.update(range(line.position, line.position + length))
        path = None
    return linker.finish()


def _tuple(line: TextLine, position: int, remaining: Iterator[TextLine]) -> tuple[Entries, int]:
    """Its entries, and how many lines it takes. A notebook prints one entry to a line."""
    entries: Entries = []
    text, length = line.text, 1
    while not text.startswith(")", position):
        if entry := _ENTRY.match(text, position):
            op, address, result = entry.groups()
            entries.append(PrintedNode(op, line.position, address, int(result)) if op else None)
            position = entry.end()
        elif following := next(remaining, None) if length <= 2 * len(entries) + 1 else None:
            text, position, length = f"{text[position:]} {following.text}".lstrip(), 0, length + 1
        else:
            raise DotgradError("this next_functions tuple is cut short", line=line.number)
    return entries, length


class _TupleLinker:
    """Attaches each printed tuple to the op whose inputs it lists."""

    def __init__(self) -> None:
        self._dumps: list[Dump] = []
        self._unexpanded: list[PrintedNode] = []
        self._mentioned: PrintedNode | None = None
        self._seen: set[str] = set()
        self._unconnected: set[str] = set()

    def mention(self, node: PrintedNode, path: SlotPath | None) -> None:
        """Take a node that is printed alone. If a tuple follows, it lists this node's inputs."""
        self._drop_mention()
        self._mentioned = self._at(path) or node

    def expand(self, entries: Entries, path: SlotPath | None) -> None:
        owner, inferred = self._owner(len(entries), path)
        self._mentioned = None
        nodes = list(filter(None, entries))
        if owner is None:
            self._start(nodes)
        elif owner.inputs:
            return
        else:
            owner.inputs = entries
            for node in nodes:
                node.is_guessed = inferred
            if inferred and _GUESSED not in self._dumps[-1].caveats:
                self._dumps[-1].caveats.append(_GUESSED)
        self._seen.update(node.op for node in nodes)
        self._unexpanded += [node for node in reversed(nodes) if node.op != LEAF]

    def finish(self) -> list[Dump]:
        self._drop_mention()
        dumps = [dump for dump in self._dumps if dump.roots]
        if dumps and self._unconnected:
            dumps[-1].caveats.append(printed.UNCONNECTED.format(listed(sorted(self._unconnected))))
        return dumps

    def _owner(self, length: int, path: SlotPath | None) -> tuple[PrintedNode | None, bool]:
        """The op that a tuple belongs to, and whether that is a guess."""
        mentioned = self._mentioned
        if (path or mentioned is None) and (owner := self._at(path)) and (path or not owner.inputs):
            return owner, False
        while self._unexpanded and self._unexpanded[-1].inputs:
            self._unexpanded.pop()
        waiting = [node for node in self._unexpanded[: -_LOOK_BACK - 1 : -1] if not node.inputs]
        if mentioned is None or mentioned.op == LEAF:
            return next((node for node in waiting if node.can_take(length)), None), True
        if mentioned in waiting:
            return mentioned, False
        if alike := [node for node in waiting if node.op == mentioned.op]:
            return next((node for node in alike if node.id == mentioned.id), alike[0]), True
        self._start([mentioned])
        return mentioned, False

    def _at(self, path: SlotPath | None) -> PrintedNode | None:
        if path is None or not self._dumps or len(self._dumps[-1].roots) != 1:
            return None
        node: PrintedNode | None = self._dumps[-1].roots[0]
        for slot in path:
            node = node.inputs[slot] if node and slot < len(node.inputs) else None
        return node if node and node.op != LEAF else None

    def _start(self, roots: list[PrintedNode]) -> None:
        self._dumps.append(Dump(roots, [printed.NOT_SHARED]))
        self._unexpanded = []
        self._seen.update(root.op for root in roots)

    def _drop_mention(self) -> None:
        if self._mentioned and self._mentioned.op not in self._seen:
            self._unconnected.add(self._mentioned.op)
