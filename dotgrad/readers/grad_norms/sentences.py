"""The norms that a line states, with the parameter's name before or after the words `grad norm`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from dotgrad.model.node import Gradient
from dotgrad.readers.printed_values import norm_at, value_at

MENTION = re.compile(
    r"(?<![a-z])(?:grad(?:ient)?s?(?:[_ .-]{0,2}(?:l2|2\.0|data))?[_ .-]{0,2}norms?(?:\(2?\))?"
    r"|norms? of (?:the )?grad(?:ient)?s?|gnorm|\|\|? ?grad ?\|?\|)",
    re.IGNORECASE,
)
PARAMETER = re.compile(r"(?:^|\.)\w{0,40}(?:weight|bias|gamma|beta)\w{0,40}$", re.IGNORECASE)
NUMBER = re.compile(r"(?<![\w.-])[-+]?(?:\.?\d[\d.e+-]*|nan|inf(?:inity)?|none)(?![\w.])", re.I)
TOTAL = "total"

_WORD = re.compile(r"\w[\w.]{0,500}")
_TO_VALUE = r"""['"]?(?: is|[ \t]{0,80}(?:[:=|,]|->))?[ \t]{0,80}"""
_NAME_AFTER = re.compile(
    rf"""(?:[/_.]| (?:of|for|in) (?:(?:layer|param\w*) )?| ?\[| (?=[\w.]+ ?[:=]))"""
    rf"""['"]?(?P<model>(?:\w+/)*)(?P<name>{_WORD.pattern})\]?{_TO_VALUE}""",
    re.IGNORECASE,
)
_BEFORE_VALUE = re.compile(_TO_VALUE)
_BARE_ROW = re.compile(rf"\W{{0,9}}({_WORD.pattern}){_TO_VALUE}")
_SETTING = re.compile(
    r"(?:torch\.Size)?[(\[][\d\[\], ]{1,200}[)\]]"
    r"|(?<![\w.])\w+ ?[:=] ?[-+]?\d+(?:\.\d+)?(?:e[-+]?\d+)?(?![\w.])"
)
_CAPTION = re.compile(r"layer|name|param(?:eter)?|module|has|the|l2|shape|size", re.IGNORECASE)
_OF_THE_MODEL = re.compile(
    r"(?:total|global|overall|avg|average|mean|max|min|clip\w*|before|after|pre|post|train\w*|loss)"
    r"(?:_\w*)?|\d+\.[\de]+|.*\.py|.*__(?:min|max)",
    re.IGNORECASE,
)
_LIGHTNING_SUFFIX = re.compile("_(?:step|epoch)$", re.IGNORECASE)
_LOOK_BACK = 1000


class Norm(NamedTuple):
    """`model` is the other words before the name, which may say whose parameter it is."""

    name: str
    gradient: Gradient
    model: str = ""


def norms_in(text: str, line: int) -> Iterator[Norm]:
    """The norm of the whole model has the name `TOTAL`. `line` is for errors.

    >>> [(n.model, n.name) for n in norms_in("[G] fc.bias grad_norm=1, total grad norm: 2", 1)]
    [('G', 'fc.bias'), ('', 'total')]
    """
    done = 0
    for mention in MENTION.finditer(text):
        before = text[max(done, mention.start() - _LOOK_BACK) : mention.start()]
        words = _words(before)
        found = _NAME_AFTER.match(text, mention.end())
        if found and (PARAMETER.search(found["name"]) or value_at(text, found.end(), "norm")):
            name = _LIGHTNING_SUFFIX.sub("", found["name"])
            name = TOTAL if name.lower() == TOTAL else name
            words += _words(found["model"])
        else:
            name = _name_in(before, words)
            found = _BEFORE_VALUE.match(text, mention.end())
        if not (name and found) or (name != TOTAL and _OF_THE_MODEL.fullmatch(name)):
            continue
        end = found.end()
        if value := value_at(text, end, "norm") if name == TOTAL else norm_at(text, end, line):
            model = " ".join(word for word in words if word != name and word[0].isalpha())
            yield Norm(name, value[0], model)
            done = value[1]


def listed_norm(text: str, line: int) -> Iterator[Norm]:
    """A name and a number, in a row under a heading such as `Gradient norms:`."""
    row = _BARE_ROW.match(text)
    if row and is_path(row[1]) and (value := norm_at(text, row.end(), line)):
        yield Norm(row[1], value[0])


def has_number(text: str) -> bool:
    """The 2.0 in `grad 2.0 norm` does not count."""
    return NUMBER.search(MENTION.sub("", text)) is not None


def is_path(text: str) -> bool:
    """Whether the text could be the name of a parameter or a module."""
    is_dotted = "." in text and not _OF_THE_MODEL.fullmatch(text)
    return bool(_WORD.fullmatch(text) and (is_dotted or PARAMETER.search(text)))


def _words(text: str) -> list[str]:
    words = (word.rstrip("._") for word in _WORD.findall(_SETTING.sub("", text)))
    return [word for word in words if word and not _CAPTION.fullmatch(word)]


def _name_in(text: str, words: list[str]) -> str:
    """The word that looks like a parameter's name, or else the only word."""
    candidates = [word.rstrip("._") for word in _WORD.findall(text)]
    if likely := [word for word in candidates if "." in word and PARAMETER.search(word)]:
        return str(likely[-1])
    if numbered := re.fullmatch(r"\W*layer\W*(\d+)\W*", text, re.IGNORECASE):
        return numbered[1]
    if not words or words[-1].lower() in (TOTAL, "global"):
        return TOTAL
    return words[0] if len(words) == 1 else ""
