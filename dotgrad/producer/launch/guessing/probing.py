"""Trying inputs on a model, to learn how far they get and which sizes do not fit.

Large inputs go in on `meta`, and a weight that meets one is taken to `meta` for that call. So a
trial computes next to nothing, and the model needs no copy.
"""

from __future__ import annotations

import ast
import linecache
import math
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from dotgrad.producer.frames import is_user_file
from dotgrad.producer.launch.devices import TooLarge
from dotgrad.producer.launch.operands import flat, new_bytes, tensors_in, with_each
from dotgrad.producer.tensors import written_by

# The axis of the data, and the axis of the weight, that a function needs to be equal.
_AXES = {
    r"linear|(layer|rms)_norm": (-1, -1),
    r"conv_transpose.d|(batch|group|instance)_norm|prelu": (1, 0),
    r"conv.d": (1, 1),
    r"_*r?matmul_*|[bp]?mm|spmm": (-1, -2),
}
_FEW_ELEMENTS = 2**14


class OutOfTime(BaseException):
    pass


class Call(NamedTuple):
    name: str = ""
    args: Sequence[Any] = ()
    tensors: Sequence[torch.Tensor] = ()


class Probe(TorchFunctionMode):
    """Watches one forward pass.

    Args:
        inputs: The tensors that were passed, by key.
        shapes: What calls gave on `meta` before, which torch is slow to work out.
        limit: The bytes of results at which `TooLarge` is raised.

    Attributes:
        call: The call that is running, or that raised.
        reached: The weights and the lines that took part.
        used: The keys of the inputs that any call took.
        blamed: The keys of the inputs behind the latest call that had any.
        scrambled: A width that a flatten found, and the one that it was told, if it mixed samples.
    """

    def __init__(
        self,
        inputs: Mapping[str, torch.Tensor],
        shapes: dict[Any, Any],
        limit: float,
        before_write: Callable[[list[torch.Tensor]], None],
        has_time: Callable[[], bool],
    ) -> None:
        super().__init__()
        self._sources: Any = WeakIdKeyDictionary({one: {key} for key, one in inputs.items()})
        self._shapes, self._room = shapes, limit
        self._before_write, self._has_time = before_write, has_time
        self.call = Call()
        self.reached: set[Any] = set()
        self.used: set[str] = set()
        self.blamed: set[str] = set()
        self.scrambled: tuple[int, int] | None = None

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._has_time():
            raise OutOfTime
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        tensors = tensors_in([*args, *kwargs.values()])
        sources = set().union(*(self._sources.get(one, ()) for one in tensors))
        self.blamed = sources or self.blamed
        self.used |= sources
        if name == "__get__":
            return self._marked(func(*args), sources)
        self.call = Call(name, args, tensors)
        if any(one.is_meta for one in tensors):
            result = self._on_meta(func, args, kwargs)
        else:
            if (
                sources
                and sum(one.numel() for one in tensors if one in self._sources) > _FEW_ELEMENTS
            ):
                with suppress(Exception):  # Its result may be too large even to make.
                    self._require_room(new_bytes(self._on_meta(func, args, kwargs), []))
            self._before_write(written_by(name, args, kwargs))
            result = func(*args, **kwargs)
        self.call = Call()
        self._room -= new_bytes(result, tensors)
        self._require_room(0)
        caller = sys._getframe(1)
        self.reached |= {(caller.f_code, caller.f_lineno, name)}
        self.reached |= {id(one) for one in tensors if isinstance(one, torch.nn.Parameter)}
        if name in ("view", "reshape") and sources and args[0].ndim > 2 == result.ndim:
            widths = [math.prod(args[0].shape[axis:]) for axis in range(args[0].ndim + 1)]
            if result.shape[1] not in widths and _numbers(args[1:])[0] == -1:
                self.scrambled = self.scrambled or (widths[1], result.shape[1])
        return self._marked(result, sources)

    def _require_room(self, size: int) -> None:
        if size > self._room:
            raise TooLarge

    def _marked(self, result: Any, sources: set[str]) -> Any:
        for tensor in tensors_in([result]) if sources else ():
            self._sources[tensor] = sources
        return result

    def _on_meta(self, func: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        layouts = with_each(_layout, [args, *kwargs.items()])
        key = func, repr(layouts)
        if key in self._shapes:
            known = self._shapes[key]
            return torch.empty_strided(**known, device="meta") if known else args[0]
        new_args, values = with_each(lambda one: one.to("meta"), [args, [*kwargs.values()]])
        result = func(*new_args, **dict(zip(kwargs, values, strict=True)))
        if isinstance(result, torch.Tensor) and result.is_floating_point() and result.is_meta:
            if args and result is args[0] and layouts[0][0] == _layout(result):
                self._shapes[key] = None  # It works in place.
            elif new_bytes(result, tensors_in(new_args)):
                self._shapes[key] = _layout(result)
        return result

    def mismatches(self, error: Any) -> list[tuple[int, int]]:
        """Each size that was found with the one that was wanted, the likeliest first."""
        numbers = [*dict.fromkeys(map(int, re.findall(r"\b\d+\b", str(error))))][:6]
        pairs = [*self._in_call(), *_in_comparison(error)]
        pairs = pairs or [(found, wanted) for found in numbers for wanted in numbers]
        return [(found, wanted) for found, wanted in pairs if 0 < found != wanted > 0]

    def _in_call(self) -> Iterator[tuple[int, int]]:
        name, args, tensors = self.call
        shaped = [one for one in tensors if not torch.nn.parameter.is_lazy(one) and one.ndim]
        if name in ("view", "reshape") and shaped:
            sizes = [size for size in _numbers(args[1:]) if size > 0]
            batch = len(shaped[0]) if _numbers(args[1:])[:1] == [-1] else 1
            yield shaped[0].numel() // max(batch, 1), math.prod(sizes)
        elif name == "split" and shaped:
            yield from ((size, sum(_numbers(args[1:2]))) for size in shaped[0].shape[:0:-1])
        elif len(shaped) > 1 and not name.startswith("embedding"):
            first, second = shaped[:2]
            axes = [pair for names, pair in _AXES.items() if re.fullmatch(names, name)]
            common = range(-1, -1 - min(first.ndim, second.ndim), -1)
            for ours, theirs in axes or zip(common, common, strict=True):
                with suppress(IndexError):
                    groups = args[6] if name.startswith("conv") and theirs and len(args) > 6 else 1
                    pair = first.shape[ours], second.shape[theirs] * groups
                    if pair[0] != pair[1] and (axes or 1 not in pair):
                        yield from [pair] * (first in self._sources or second not in self._sources)
                        yield from [pair[::-1]] * (second in self._sources or not axes)


def _in_comparison(error: BaseException) -> Iterator[tuple[int, int]]:
    """The sides of the test behind the user's own `assert` or `raise`."""
    frame, line = [*traceback.walk_tb(error.__traceback__)][-1]
    if not is_user_file(file := frame.f_code.co_filename):
        return
    for node in _tests_in(file):
        if node.lineno <= line <= (node.end_lineno or 0) <= node.lineno + 6:
            for test in (one for one in ast.walk(node.test) if isinstance(one, ast.Compare)):
                with suppress(Exception):
                    left, right = (
                        _numbers([eval(ast.unparse(side), frame.f_globals, frame.f_locals)])
                        for side in (test.left, test.comparators[0])
                    )
                    yield from zip(left + right, right + left, strict=False)


@lru_cache(maxsize=8)
def _tests_in(file: str) -> list[ast.Assert | ast.If]:
    with suppress(SyntaxError):
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
        return [node for node in nodes if isinstance(node, ast.Assert | ast.If)]
    return []


def _layout(tensor: torch.Tensor) -> dict[str, Any]:
    return {"size": tensor.shape, "stride": tensor.stride(), "dtype": tensor.dtype}


def _numbers(values: Any) -> list[int]:
    return [one for one in flat(values) if type(one) is int] or [0]
