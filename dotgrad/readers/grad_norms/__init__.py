"""A log of gradient norms by parameter, as a chain of their modules. Each step is one graph.

    step 3 | stem.weight: grad_norm=3.1e-12
    Gradient norm of head.weight: tensor(0.41)
    grad_norm/head.bias 0.02

A parameter is a leaf with its norm. Its module is an op, with the norm of all of its parameters.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

from dotgrad.base.groups import grouped
from dotgrad.base.wording import listed
from dotgrad.model.graph import Graph
from dotgrad.model.names import numbers_in, without_digits
from dotgrad.model.node import Gradient, Node
from dotgrad.readers.chains import Chain, op_of_module
from dotgrad.readers.grad_norms import sentences
from dotgrad.readers.grad_norms.sentences import MENTION, PARAMETER, TOTAL, Norm
from dotgrad.readers.grad_norms.tables import as_sentences
from dotgrad.readers.lines import TextLine
from dotgrad.readers.printed_values import NO_GRADIENT, with_norm
from dotgrad.readers.source import Source, check_total

_COUNTERS = ("epoch", "step", "iter", "iteration", "batch")
_STEP = re.compile(rf"""(?<![\w.])({"|".join(_COUNTERS)})['"]?[ :=#\[]{{1,3}}(\d{{1,12}})""", re.I)
_HEADING = re.compile(r"\W*(\w+(?:[ '(\[:-]{1,3}\w+){0,11}?)(?: at| \([^()]*\d\.\d[^()]*\))?\W*")
_FIRST_LAYER = re.compile(r"\D*\b(?:stem|wte|wpe|\w*embed\w*)\b", re.IGNORECASE)
_LAST_LAYER = re.compile(r"\D*\b(?:\w*head|classifier)\b|(?:fc|out|output)$", re.IGNORECASE)
_ROUNDING = 0.1
_CHAIN = (
    "the edges are a guess: the modules are joined in {}. The gradient shown for a module is "
    "the norm over its parameters"
)


class _LoggedNorm(NamedTuple):
    """One norm. `model` is the heading above it, with the words before its name."""

    step: str
    model: str
    name: str
    gradient: Gradient
    position: int

    @property
    def module(self) -> str:
        return (self.name.rpartition(".")[0] if PARAMETER.search(self.name) else "") or self.name


def recognises(source: Source) -> bool:
    """It takes a parameter's name or two other names, as one norm may be the whole model's."""
    names = set()
    is_named_so = MENTION.search(source.name) is not None
    if is_named_so or MENTION.search(source.text):
        for entry in _entries(source.with_text(source.text), all_are_norms=is_named_so):
            names.add(entry.name)
            if PARAMETER.search(entry.name) or len(names - {TOTAL}) > 1:
                return True
    return False


def read(source: Source) -> list[Graph]:
    entries = list(_entries(source, all_are_norms=not MENTION.search(source.text)))
    source.understood.update(entry.position for entry in entries)
    totals = {each.step: each.gradient.norm for each in entries if each.name == TOTAL and each.step}
    chains = [
        chain
        for step in _steps([entry for entry in entries if entry.name != TOTAL])
        for chain in _models(step)
    ]
    graphs_of_step = Counter(chain[0].step for chain in chains)
    has_models = len({chain[0].model for chain in chains}) > 1
    graphs = list(map(_graph, chains))
    for number, (graph, chain) in enumerate(zip(graphs, chains, strict=True), 1):
        step = chain[0].step
        model = chain[0].model if has_models and graphs_of_step[step] > 1 else ""
        numbered = f"backward pass {number}" if len(graphs) > 1 else None
        graph.title = ", ".join(filter(None, [step, model])) or numbered
        source.account_for(graph, [entry.position for entry in chain])
        found, total = (_total(chain) or NO_GRADIENT).norm, totals.get(step)
        if found and total and total > found and graphs_of_step[step] == 1:
            check_total(graph, "the norms", float(f"{found:.3g}"), total, _ROUNDING * total)
    return graphs


def _entries(source: Source, *, all_are_norms: bool) -> Iterator[_LoggedNorm]:
    counters: dict[str, str] = {}
    heading, is_list = "", False
    for line, text in as_sentences(source, all_are_norms=all_are_norms):
        counters |= {word.lower(): number for word, number in _STEP.findall(text)}
        step = ", ".join(f"{word} {counters[word]}" for word in _COUNTERS if word in counters)
        text = _STEP.sub("", text)
        norms: list[Norm] = []
        if sentences.has_number(text):
            norms += sentences.norms_in(text, line.number)
            if not norms and (is_list or all_are_norms):
                norms += sentences.listed_norm(text, line.number)
        elif "norm" in text.lower():
            is_list = MENTION.search(text) is not None
        for name, gradient, model in norms:
            yield _LoggedNorm(step, f"{heading} {model}".strip(), name, gradient, line.position)
        if not norms and (words := _heading_in(line, text)):
            heading = words
            source.understood.add(line.position)


def _heading_in(line: TextLine, text: str) -> str | None:
    """A heading is a word or two, or else is set off by a colon, a rule or brackets."""
    found = None if line.marks_a_cut else _HEADING.fullmatch(text)
    words = re.findall(r"\w+", found[1]) if found else []
    return " ".join(words) if len(words) <= 2 or line.is_comment or text[-1] in ":=-*#]" else None


def _steps(entries: list[_LoggedNorm]) -> list[list[_LoggedNorm]]:
    """A step ends where the counters change, or where a name comes again."""
    steps: list[dict[str, _LoggedNorm]] = []
    for before, entry in zip([None, *entries], entries, strict=False):
        if before is None or before.step != entry.step or entry.name in steps[-1]:
            steps.append({})
        steps[-1][entry.name] = entry
    return [list(step.values()) for step in steps]


def _models(step: list[_LoggedNorm]) -> list[list[_LoggedNorm]]:
    """Split a step into models at its headings, unless the headings belong to single layers."""
    parts = [list(part) for _, part in groupby(step, lambda entry: entry.model)]
    labels = {part[0].model for part in parts}
    sizes = [len({entry.module for entry in part}) for part in parts]
    are_models = len(labels) == len(parts) and (max(sizes) if all(labels) else min(sizes)) > 1
    return parts if are_models else [step]


def _graph(entries: list[_LoggedNorm]) -> Graph:
    modules = grouped(entries, lambda entry: entry.module)
    order, paths = _forward_order(list(modules))
    chain = Chain(_CHAIN.format(order))
    for path in paths:
        own = sorted(modules[path], key=lambda entry: entry.name.lower().endswith("bias"))
        leaves = [Node("leaf", name=e.name, grad=_total([e]), role="parameter") for e in own]
        chain.append(Node("op", op_of_module(path), module=path, grad=_total(own)), *leaves)
    chain.graph.facts.records = tuple(paths)
    if names := listed([entry.name for entry in entries if entry.gradient == NO_GRADIENT]):
        chain.graph.caveats.append(
            f"these are frozen or unused, as their gradient is None: {names}"
        )
    return chain.build()


def _total(entries: list[_LoggedNorm]) -> Gradient | None:
    """The norm over several parameters; None if none of them has a gradient."""
    known = [entry.gradient for entry in entries if entry.gradient != NO_GRADIENT]
    norm = math.hypot(*(math.inf if each.norm is None else each.norm for each in known))
    return with_norm(norm) if known else None


def _forward_order(paths: list[str]) -> tuple[str, list[str]]:
    """The modules from input to output, and words for that order.

    Hooks print the last layer first, and some loggers sort by name, even `10` before `2`.
    """
    series = grouped(paths, without_digits).values()
    falls = [numbers_in(b) < numbers_in(a) for alike in series for a, b in pairwise(alike)]
    if paths == sorted(paths) and (any(falls) or len(series) > 2):
        return "the order that their names suggest", sorted(paths, key=_place_by_name)
    falls = falls or [bool(_LAST_LAYER.match(paths[0]) and _FIRST_LAYER.match(paths[-1]))]
    if 2 * sum(falls) > len(falls):
        return "reverse printed order", paths[::-1]
    return "printed order", paths


def _place_by_name(path: str) -> tuple[int, str]:
    """Sorts a stem or an embedding first, a head last, and the rest by name and number."""
    stage = 0 if _FIRST_LAYER.match(path) else 2 if _LAST_LAYER.match(path) else 1
    return stage, re.sub(r"\d+", lambda number: number[0].zfill(9), path)
