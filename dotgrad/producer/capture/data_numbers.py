"""Tells the model's own Python numbers from those that may come from the data.

    h / x.max().item() * 0.125         the divisor is data, and 0.125 is the model's

A number cannot be followed through arithmetic. So once data has reached a module's Python code,
through its arguments or through `item()` and the like, a number there counts as data unless the
code spells it out, the module holds it, or it is the size of a tensor. Numbers that Python or NumPy
draws at random are treated alike.
"""

from __future__ import annotations

import math
import pickle
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from dotgrad.producer.capture.arguments import FROM_DATA, Frozen, Given, is_list, with_numbers
from dotgrad.producer.capture.pending import PendingCall
from dotgrad.producer.capture.records import ModuleCall
from dotgrad.producer.capture.saved_state import global_generators
from dotgrad.producer.frames import callers, is_user_file
from dotgrad.producer.tensors import attributes_of, first_items

TO_PYTHON = frozenset(
    {"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__index__", "__complex__"}
)
_FROM_PYTHON = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})
_COMMON = (0, 1, -1, math.inf, -math.inf)
_MOST_ITEMS = 1024
_NOT_SEARCHED = (type(None), bool, str, torch.Tensor, torch.Size, nn.Module)


class DataNumbers:
    """
    Args:
        given: The arguments of the run. Without them it is a script, which has data anywhere.
    """

    def __init__(self, given: Any = None) -> None:
        self._taken = set(_numbers_in(given))
        self._is_outside = given is None or bool(self._taken)
        self._generators = _random_state()

    def are_in(self, call: ModuleCall | None) -> bool:
        """Whether that call's code may hold numbers from the data."""
        return self._is_outside if call is None else call.has_data

    def note(self, found: Any, call: ModuleCall | None, *, is_new: bool = True) -> None:
        """Note that any numbers inside `found` have reached the code of `call`.

        If `is_new`, they are data. Otherwise they only come from code that may hold data.
        """
        if numbers := set(_numbers_in(found)):
            if is_new:
                self._taken = self._taken | numbers if len(self._taken) < _MOST_ITEMS else numbers
            if call is None:
                self._is_outside = True
            else:
                call.has_data = True

    def note_draws(self, call: ModuleCall | None) -> None:
        """If Python or NumPy has drawn numbers in this run, they may have reached `call`."""
        if not self.are_in(call) and _random_state() != self._generators:
            self.note(math.nan, call, is_new=False)

    def marked(self, pending: PendingCall, given: Given, tensors: list[torch.Tensor]) -> Given:
        """Put the mark `FROM_DATA` on each number in the arguments that may come from the data."""
        call, is_from_python = pending.site.call, pending.function.spelling in _FROM_PYTHON
        if is_from_python or "random" in pending.frame.f_code.co_names:
            self.note_draws(call)
        if not self.are_in(call):
            return given
        frames = [one for one in callers(pending.frame) if is_user_file(one.f_code.co_filename)]
        held: set[float] = set()

        def mark(number: float) -> Frozen:
            if number in _COMMON or any(number in _literals(one.f_code) for one in frames):
                return number
            if not held:
                held.update(_held(call.module if call else None, frames, tensors))
            # A scale is often the root of a size.
            is_own = number in held or any(_near(number, power) in held for power in (2, -2))
            return number if is_own and number not in self._taken else (FROM_DATA, number)

        if is_from_python and given[0] and is_list(items := given[0][-1]):
            # Labels and masks hold only common numbers, so the code must spell out the whole list.
            is_short = len(items) < 3 and tuple not in map(type, items)
            if not (is_short or any(items in one.f_code.co_consts for one in frames)):
                return ((FROM_DATA, 0),), ()
        marked: Given = with_numbers(mark, given)
        return marked


def _random_state() -> list[Any]:
    python, *numpy = global_generators()
    return [python.getstate(), *[pickle.dumps(each.get_state(legacy=False)) for each in numpy]]


def _near(number: float, power: int) -> int | None:
    raised = number**power if 1e-6 < abs(number) < 1e6 else 0.5
    return round(raised) if math.isclose(raised, round(raised)) else None


def _held(
    module: nn.Module | None, frames: list[FrameType], tensors: list[torch.Tensor]
) -> Iterator[float]:
    """Yield the tensors' sizes, the module's settings, and the code's literals and constants."""
    for frame in frames:
        yield from _literals(frame.f_code)
    for tensor in tensors:
        yield from () if tensor.is_nested else tensor.shape
    named = ((name, frame.f_globals) for frame in frames for name in frame.f_code.co_names)
    yield from _numbers_in([scope.get(name) for name, scope in named if name.isupper()])
    yield from _numbers_in(vars(module) if module is not None else None)


@lru_cache(maxsize=1024)
def _literals(code: CodeType) -> frozenset[float]:
    return frozenset(_numbers_in(code.co_consts))


def _numbers_in(value: Any) -> Iterator[float]:
    """Yield the numbers in containers and objects, up to a limit. NaN stands for an array."""
    seen: set[int] = set()
    stack = [value]
    while stack and len(seen) < _MOST_ITEMS:
        item = stack.pop()
        kind = type(item)
        if issubclass(kind, int | float) and kind is not bool:
            yield item
        elif kind.__module__ == "numpy":
            yield math.nan
        elif id(item) not in seen and not issubclass(kind, _NOT_SEARCHED):
            seen.add(id(item))
            items = first_items(item, _MOST_ITEMS) or first_items(attributes_of(item), _MOST_ITEMS)
            stack += [part for _, part in items]
