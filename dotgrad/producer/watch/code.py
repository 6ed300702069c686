"""Finding things in the user's code and variables, for a finding to name them."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import islice
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import nn

from dotgrad.producer.capture.names import ModelNames, joined
from dotgrad.producer.capture.walk import AutogradGraph
from dotgrad.producer.frames import SourceLines, callers, is_installed

_MOST_ITEMS = 64
_DEEPEST = 4
_LONGEST_CONVERSION = 3  # Ops, as in `(0.1 * weight).to(device)`.
_is_installed = cache(is_installed)  # It is asked in every step.
_USUAL_ATTRIBUTES = frozenset(vars(nn.Module()))


def own_line(lines: SourceLines, caller: FrameType) -> str | None:
    """The innermost line outside installed packages, such as a trainer's; or else in them."""
    own = (frame for frame in callers(caller) if not _is_installed(frame.f_code.co_filename))
    return lines.nearest(next(own, caller))


def line_matching(lines: SourceLines, caller: FrameType, pattern: str) -> str | None:
    """The next matching line, or else the last, in the first of the user's open files with one."""
    for frame in callers(caller):
        filename = frame.f_code.co_filename
        if not is_installed(filename):
            texts = enumerate(linecache.getlines(filename), 1)
            if found := [at for at, text in texts if re.search(pattern, text.split("#")[0])]:
                later = (at for at in found if at >= frame.f_lineno)
                return lines.spelled(filename, next(later, found[-1]))
    return None


def tensors_in(variables: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in variables, containers and attributes, each with its dotted name."""
    level = [(name, value) for name, value in variables.items() if not name.startswith("_")]
    seen = set()
    for _ in range(_DEEPEST):
        below: list[tuple[str, Any]] = []
        for name, value in level:
            kind = type(value)
            if id(value) in seen or issubclass(kind, ModuleType | type):
                continue
            seen.add(id(value))
            if issubclass(kind, torch.Tensor):
                yield name, value
            elif (items := _items(value)) is not None:
                below += [(name, item) for _, item in items]
            elif kind.__dictoffset__:
                attributes = object.__getattribute__(value, "__dict__").items()
                below += [(f"{name}.{key}", x) for key, x in islice(attributes, 4 * _MOST_ITEMS)]
        level = below


def name_unregistered(
    names: ModelNames, walk: AutogradGraph, variables: Mapping[str, Any]
) -> dict[int, str]:
    """Name the leaves that no model registers, and return how each is kept, by its id.

    That is `unregistered` in a plain attribute or container, or `converted` if what is kept is only
    a tensor made from it, as by `nn.Parameter(...).to(device)`.
    """
    unnamed = walk.leaves.keys() - names.tensors.keys()
    kept = [
        (joined(names.modules[id(module)], name), value)
        for module in (names.members if unnamed else ())
        for name, value in vars(module).items()
        if name not in _USUAL_ATTRIBUTES
    ]
    kept += [(f"{path}.{key}", item) for path, value in kept for key, item in _items(value) or ()]
    kept += [pair for pair in variables.items() if unnamed and type(pair[1]) is torch.Tensor]
    kept_as: dict[int, str] = {}
    for path, value in kept:
        found, how = set(), "unregistered"
        if issubclass(type(value), nn.Module):
            if found := unnamed.intersection(map(id, value.parameters())):
                names.add_model(value, path)
        elif issubclass(type(value), torch.Tensor) and value.requires_grad:
            made = AutogradGraph([value])
            if len(made.leaves) == 1 and len(made.ops) <= _LONGEST_CONVERSION:
                found = unnamed & made.leaves.keys()
            if found:
                how = how if value.is_leaf else "converted"
                names.add_tensor(walk.leaves[min(found)], path)
        kept_as |= dict.fromkeys(found, how)
        unnamed -= found
    return kept_as


def _items(value: Any) -> list[tuple[object, Any]] | None:
    kind = type(value)
    if issubclass(kind, dict):
        return [*islice(dict.items(value), _MOST_ITEMS)]
    if kind.__name__ in ("list", "tuple", "deque"):
        return [*islice(enumerate(value), _MOST_ITEMS)]
    return None
