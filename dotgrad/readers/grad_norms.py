"""A log of gradient norms by parameter, as a chain of their modules. Each step is one graph.

    step 3 | stem.weight: grad_norm=3.1e-12
    Gradient norm of head.weight: tensor(0.41)
    grad_norm/head.bias 0.02

A parameter is a leaf with its norm. Its module is an op, with the norm of all of its parameters.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from dotgrad.base.errors import DotgradError
from dotgrad.base.wording import listed
from dotgrad.model.graph import Graph
from dotgrad.model.names import numbers_in, without_digits
from dotgrad.model.node import Gradient, Node
from dotgrad.readers.chains import Chain, op_of_module
from dotgrad.readers.cleaning import pasted
from dotgrad.readers.hook_log.values import NUMERIC, unread_norm, value_at
from dotgrad.readers.source import Source

_NORM = (
    r"(?<![a-z])(?:grad(?:ient)?s?(?:[_ .-]{0,2}(?:l2|2\.0|data))?[_ .-]{0,2}norms?(?:\(2?\))?"
    r"|norms? of (?:the )?grad(?:ient)?s?|gnorm|\|\|? ?grad ?\|?\|)"
)
_NAME = r"(?P<name>\w[\w.]{0,500})"
_TO_VALUE = r"""['"]?(?: is|[ \t]{0,80}(?:[:=|,]|->))?[ \t]{0,80}"""
_MENTION = re.compile(_NORM, re.IGNORECASE)
_NAME_AFTER = re.compile(
    rf"""(?:[/_.]| (?:of|for|in) (?:(?:layer|param\w*) )?| ?\[| (?=[\w.]+ ?[:=]))"""
    rf"""['"]?{_NAME}\]?{_TO_VALUE}"""
)
_BEFORE_VALUE = re.compile(_TO_VALUE)
_WORD = re.compile(r"\w[\w.]{0,500}")
_SETTING = re.compile(
    r"(?:torch\.Size)?[(\[][\d\[\], ]{1,200}[)\]]"
    r"|(?<![\w.])\w+ ?[:=] ?[-+]?\d+(?:\.\d+)?(?:e[-+]?\d+)?(?![\w.])"
)
_PARAMETER = re.compile(r"(?:^|\.)\w{0,40}(?:weight|bias|gamma|beta)\w{0,40}$")
_STEP = re.compile(
    r"""(?<![\w.])(epoch|step|iter(?:ation)?|batch)['"]?[ :=#\[]{1,3}(\d{1,12})""", re.I
)
_CAPTIONS = frozenset({"layer", "name", "param", "parameter", "module", "has", "the", "l2"})
_OF_THE_MODEL = re.compile(
    r"(?:total|global|overall|avg|average|mean|max|min|clip\w*|before|after|pre|post|train\w*|loss)"
    r"(?:_\w*)?|\d+\.[\de]+|.*\.py",
    re.IGNORECASE,
)
_LIGHTNING_SUFFIX = re.compile("_(?:step|epoch)$")
_LOOK_BACK = 1000
_BARE_ROW = re.compile(rf"""[\W\s]{{0,9}}{_NAME}{_TO_VALUE}""")
_CELLS = re.compile(r"\s*[|,;\t│]\s*|\s{2,}")
_CHAIN = (
    "a log of norms has no edges: the modules are chained in {} order, and each one's gradient "
    "is the norm over its parameters"
)


@dataclass
class _Step:
    title: str | None
    norms: dict[str, Gradient] = field(default_factory=dict)


def recognises(source: Source) -> bool:
    """A single norm under a plain word is that of the whole model."""
    if not _MENTION.search(source.text):
        return False
    steps, _, _ = _steps(pasted.lines_of(source))
    return any(len(step.norms) > 1 or any(map(_PARAMETER.search, step.norms)) for step in steps)


def read(source: Source) -> list[Graph]:
    lines = pasted.lines_of(source)
    steps, used, end = _steps(lines)
    if not steps:
        raise DotgradError(
            "no parameter's gradient norm is here, such as `fc.weight: grad_norm=0.25`"
        )
    graphs = [_graph(step) for step in steps]
    if len(graphs) > 1:
        for number, graph in enumerate(graphs, 1):
            graph.title = graph.title or f"backward pass {number}"
    graphs[-1].facts.error = pasted.closing_error(lines[end:])
    pasted.note_skipped(source, used)
    return graphs


def _steps(lines: list[pasted.PastedLine]) -> tuple[list[_Step], int, int]:
    """The steps, how many lines they took, and where the last of those ends."""
    steps: list[_Step] = []
    counters: dict[str, str] = {}
    heading = None
    used = end = 0
    for index, line in enumerate(lines):
        counters |= {word.lower(): number for word, number in _STEP.findall(line.text)}
        line = line._replace(text=_STEP.sub("", line.text))
        norms = list(_stated(line)) or list(_listed(line, heading))
        if not norms:
            heading = line.text if _is_heading(line.text) else heading
            continue
        used, end = used + 1, index + 1
        title = ", ".join(f"{word} {number}" for word, number in counters.items()) or None
        for name, gradient in norms:
            if not steps or steps[-1].title != title or name in steps[-1].norms:
                steps.append(_Step(title))
            steps[-1].norms[name] = gradient
    return steps, used, end


def _is_heading(text: str) -> bool:
    mention = _MENTION.search(text)
    return (
        mention is not None
        and not re.search(r"\d", text[mention.end() :])
        and "(" not in text[: mention.start()]
    )


def _stated(line: pasted.PastedLine) -> Iterator[tuple[str, Gradient]]:
    """The norms that a line itself says are of gradients, with the name before or after that."""
    text, done = line.text, 0
    for mention in _MENTION.finditer(text):
        name: str | None
        found = _NAME_AFTER.match(text, mention.end())
        if found and (_PARAMETER.search(found["name"]) or value_at(text, found.end(), "norm")):
            name = _LIGHTNING_SUFFIX.sub("", found["name"])
        else:
            name = _name_in(text[max(done, mention.start() - _LOOK_BACK) : mention.start()])
            found = _BEFORE_VALUE.match(text, mention.end())
        is_named = name and not _OF_THE_MODEL.fullmatch(name)
        if name and is_named and found and (value := _norm_at(line, found.end())):
            yield name, value[0]
            done = value[1]


def _name_in(text: str) -> str | None:
    """The parameter that text names: the word that looks like one, or else the only word."""
    words: list[str] = [word.rstrip(".") for word in _WORD.findall(text)]
    if likely := [word for word in words if "." in word and _PARAMETER.search(word)]:
        return likely[-1]
    words = [word.rstrip(".") for word in _WORD.findall(_SETTING.sub("", text))]
    words = [word for word in words if word.lower() not in (*_CAPTIONS, "shape", "size")]
    if not words and (numbered := re.fullmatch(r"\W*layer\W*(\d+)\W*", text, re.IGNORECASE)):
        return numbered[1]
    return words[0] if len(words) == 1 else None


def _listed(line: pasted.PastedLine, heading: str | None) -> Iterator[tuple[str, Gradient]]:
    """A row under a heading such as `Gradient norms:`, or of a table with such a column."""
    if heading is None:
        return
    titles, cells = (_CELLS.split(text.strip("|│ ")) for text in (heading, line.text))
    if 1 < len(titles) == len(cells):
        name = next((cell for cell in cells if _is_path(cell)), None)
        cell = next(
            (cell for title, cell in zip(titles, cells, strict=True) if _MENTION.search(title)), ""
        )
        if name and (value := _norm_at(line._replace(text=cell), 0)):
            yield name, value[0]
        return
    row = _BARE_ROW.match(line.text)
    if row and _is_path(row["name"]) and (value := _norm_at(line, row.end())):
        yield row["name"], value[0]


def _is_path(text: str) -> bool:
    is_dotted = "." in text and not _OF_THE_MODEL.fullmatch(text)
    return bool(_WORD.fullmatch(text) and (is_dotted or _PARAMETER.search(text)))


def _norm_at(line: pasted.PastedLine, position: int) -> tuple[Gradient, int] | None:
    value = value_at(line.text, position, "norm")
    if value is None and NUMERIC.match(line.text, position):
        raise unread_norm(line.text[position:], line.number)
    return value


def _graph(step: _Step) -> Graph:
    modules: dict[str, list[Node]] = {}
    for name, gradient in step.norms.items():
        module = name.rpartition(".")[0] if _PARAMETER.search(name) else name
        grad = None if gradient == Gradient() else gradient
        modules.setdefault(module or name, []).append(
            Node("leaf", name=name, grad=grad, role="parameter")
        )
    is_reversed = _counts_down(list(modules))
    paths = list(modules)[:: -1 if is_reversed else 1]
    chain = Chain()
    for path in paths:
        grad = _together([leaf.grad for leaf in modules[path] if leaf.grad])
        chain.append(Node("op", op_of_module(path), module=path, grad=grad), *modules[path])
    graph = chain.graph
    graph.title = step.title
    graph.facts.records = tuple(paths)
    graph.caveats = [_CHAIN.format("reverse printed" if is_reversed else "printed")]
    if missing := [name for name, gradient in step.norms.items() if gradient == Gradient()]:
        graph.caveats.append(f"frozen or unused, since the gradient is None: {listed(missing)}")
    return chain.build()


def _together(gradients: list[Gradient]) -> Gradient | None:
    norm = math.hypot(*(math.inf if each.norm is None else each.norm for each in gradients))
    if not gradients:
        return None
    return Gradient(norm) if math.isfinite(norm) else Gradient(finite=False)


def _counts_down(paths: list[str]) -> bool:
    """Hooks print the last layer first, which shows in the numbers of like modules."""
    series: dict[str, list[tuple[int, ...]]] = {}
    for path in paths:
        series.setdefault(without_digits(path), []).append(numbers_in(path))
    falls = [later < earlier for numbers in series.values() for earlier, later in pairwise(numbers)]
    return 2 * sum(falls) > len(falls)
