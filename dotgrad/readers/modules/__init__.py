"""`print(model)`, or a printed list of layers, as a chain.

A printout gives the order in which modules were assigned, and nothing of `forward`.
"""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate

from dotgrad.base.errors import DotgradError
from dotgrad.model.graph import Graph
from dotgrad.readers.chains import Chain
from dotgrad.readers.modules.printout import (
    ModuleMatch,
    PrintedModule,
    is_torch_layer,
    layers,
    modules_in,
)
from dotgrad.readers.source import Source

_CHAIN = (
    "the edges are a guess: the layers are joined in the order in which they are printed. A "
    "printed model does not show skip connections, functional calls, reused layers or parameters"
)
_CUT_SHORT = "the printout is only an excerpt, so layers may be missing"
_PIECE_OF_A_LAYER = re.compile(r"\w\s?\)\s?:\s?[\w\s.]+\(")
_COMMA = re.compile(r",\s*")


def recognises(source: Source) -> bool:
    return next(_printouts(source.joined), None) is not None


def read(source: Source) -> list[Graph]:
    text = source.joined
    starts = [0, *accumulate(len(line.text) + 1 for line in source.lines)]

    def positions(start: int, end: int) -> range:
        return range(bisect_right(starts, start) - 1, bisect_left(starts, end))

    graphs = []
    for found in _printouts(text):
        understood = set(positions(found.start, found.end))
        for start, end in found.strays:
            stray = text[start:end].lstrip()
            lines = positions(end - len(stray), end - len(stray) + len(stray.rstrip()))
            understood.difference_update(lines)
            is_unclosed = text[start - 1] == "(" and not text[start].isspace()
            if is_unclosed or _PIECE_OF_A_LAYER.search(stray):
                raise DotgradError(
                    "this printed model has a broken line, as if a terminal had wrapped, cut or "
                    "garbled it; write `str(model)` to a file",
                    line=source.lines[lines[0]].number,
                )
        if (graph := _chain(found)).nodes:
            source.account_for(graph, understood)
            graphs.append(graph)
    return graphs


def _printouts(text: str) -> Iterator[ModuleMatch]:
    """Whole models, and lists of layers as a model with no class."""
    for run in _runs(text):
        modules = [found.module for found in run]
        if len(run) == 1 and modules[0].children:
            yield run[0]
        elif (len(run) > 1 or _is_whole_text(run[0], text)) and any(map(_is_distinctive, modules)):
            for index, module in enumerate(modules):
                module.key = str(index)
            whole = PrintedModule("", children=modules, size=sum(module.size for module in modules))
            cut = text.startswith(",", run[-1].end)
            yield ModuleMatch(whole, run[0].start, run[-1].end, run[-1].complete and not cut)


def _is_distinctive(module: PrintedModule) -> bool:
    return bool(module.children) or is_torch_layer(module)


def _is_whole_text(found: ModuleMatch, text: str) -> bool:
    return found.start <= 1 and found.end >= len(text) - 1


def _runs(text: str) -> Iterator[list[ModuleMatch]]:
    """Modules with only a comma between them, or plain layers on lines of their own."""
    run: list[ModuleMatch] = []
    for found in modules_in(text):
        if run:
            gap = text[run[-1].end : found.start]
            plain = not (found.module.children or run[-1].module.children)
            if not (_COMMA.fullmatch(gap) or (plain and gap == "\n")):
                yield run
                run = []
        run.append(found)
    if run:
        yield run


def _chain(found: ModuleMatch) -> Graph:
    chain = Chain()
    graph = chain.graph
    for node in layers(found.module, "", graph.classes):
        chain.append(node)
    graph.title = found.module.class_name or None
    if graph.title is None:
        del graph.classes[""]
    graph.facts.printed_settings = True
    graph.caveats = [_CHAIN] if found.complete else [_CHAIN, _CUT_SHORT]
    return chain.build(keep_order=True)
