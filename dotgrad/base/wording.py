"""How numbers, shapes and users' text are spelled in every output."""

from __future__ import annotations

import re
from collections.abc import Sequence

# Control characters, direction overrides, lone surrogates and what XML forbids.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# An underscore inside a word is no markup. The last two start a list or a heading.
_MARKDOWN = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|^[-+#=]|^\d+[.)](?= |$)")
_GITHUB_LINK = re.compile(r"[@#](?=\w)|:(?=//)|www(?=\.)")
_LONG_NUMBER = r"[0-9]+\.[0-9]{6,}(?:e[-+][0-9]+)?"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """
    >>> counted(1, "op"), counted(1200, "op"), counted(2, "leaf", "leaves")
    ('1 op', '1,200 ops', '2 leaves')
    """
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def _in_units(number: float, sizes: dict[str, float]) -> str:
    """Three digits, in the first of the units that is not larger, or else in the last."""
    value = float(f"{number:.3g}")
    unit = next((unit for unit, size in sizes.items() if value >= size), [*sizes][-1])
    return f"{value / sizes[unit]:g}{unit}"


def rounded(count: float) -> str:
    """
    >>> rounded(950), rounded(9408), rounded(11_689_512), rounded(999_999)
    ('950', '9.41K', '11.7M', '1M')
    """
    return _in_units(count, {"T": 1e12, "B": 1e9, "M": 1e6, "K": 1e3, "": 1})


def setting_name(attribute: str) -> str:
    """torch calls the number in `x * 2` its `other`."""
    return "constant" if attribute == "other" else attribute


def short_numbers(texts: list[str]) -> list[str]:
    """The texts with four digits for each long fraction, unless they then cannot be told apart.

    >>> short_numbers(["0.35355339", "(1, 0.5)"]), short_numbers(["0.1000001", "0.1000002"])
    (['0.3536', '(1, 0.5)'], ['0.1000001', '0.1000002'])
    """
    short = {text: re.sub(_LONG_NUMBER, lambda x: f"{float(x[0]):.4g}", text) for text in {*texts}}
    return [short[text] for text in texts] if len({*short.values()}) == len(short) else texts


def byte_size(count: float) -> str:
    """
    >>> byte_size(12), byte_size(3_500_000)
    ('12 B', '3.5 MB')
    """
    for size, unit in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} B"


def flop_count(count: float) -> str:
    """
    >>> flop_count(640), flop_count(3_628_000_000)
    ('640 FLOPs', '3.63 GFLOPs')
    """
    prefixes = {" P": 1e15, " T": 1e12, " G": 1e9, " M": 1e6, " k": 1e3, " ": 1}
    return f"{_in_units(count, prefixes)}FLOPs"


def duration(seconds: float) -> str:
    """
    >>> duration(0.0000421), duration(0.12345), duration(12)
    ('42.1 µs', '123 ms', '12 s')
    """
    return _in_units(seconds, {" s": 1, " ms": 1e-3, " µs": 1e-6})


def shape_text(shape: Sequence[int | None]) -> str:
    """
    >>> shape_text((64, None, 7)), shape_text(())
    ('64×?×7', 'scalar')
    """
    return "×".join("?" if size is None else str(size) for size in shape) or "scalar"


def listed(names: Sequence[str], most: int = 3) -> str:
    """
    >>> listed(["a", "b"]), listed(["a", "b", "c", "d", "e"])
    ('a and b', 'a, b, c and 2 more')
    """
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most:,} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def in_place_of(extra: Sequence[str], missing: Sequence[str]) -> str:
    """How a block differs from the usual one, given what it has in addition and what it lacks.

    >>> in_place_of(["SiLU"], ["GELU"]), in_place_of(["Cast"], []), in_place_of([], ["Add"])
    ('SiLU instead of GELU', 'extra Cast', 'without Add')
    """
    if extra and missing:
        return f"{listed(extra)} instead of {listed(missing)}"
    return f"extra {listed(extra)}" if extra else f"without {listed(missing)}" if missing else ""


def printable(text: str) -> str:
    r"""The text on one line, with escapes for characters that control a terminal or break XML.

    >>> print(printable("a\x1b[31m\nb"))
    a\x1b[31m\nb
    """
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def clipped(text: str, width: int) -> str:
    """
    >>> clipped("encoder.layers.11.attention", 16)
    'encoder…ttention'
    """
    if len(text) <= width:
        return text
    head = (width - 1) // 2
    return f"{text[:head]}…{text[head + 1 - width :]}"


def markdown_text(text: str) -> str:
    r"""One line that Markdown shows as it is, and in which GitHub finds no link or mention.

    >>> print(markdown_text("1. _a_ q_proj *b* <c>"))
    1\. \_a\_ q_proj \*b\* &lt;c&gt;
    """
    text = _MARKDOWN.sub(lambda mark: f"{mark[0][:-1]}\\{mark[0][-1]}", printable(text).strip())
    text = _GITHUB_LINK.sub("\\g<0>\u2060", text)  # An invisible word joiner breaks it.
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
