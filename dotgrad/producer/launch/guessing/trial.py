"""Watches a trial run of a model, to learn how far its inputs get and which sizes do not fit.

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

from dotgrad.producer.capture.snapshot import Snapshot
from dotgrad.producer.frames import is_user_file
from dotgrad.producer.launch.devices import TooLarge
from dotgrad.producer.launch.operands import flat, new_bytes, with_each
from dotgrad.producer.tensors import tensors_in, written_by

# The axis of the data, and the axis of the weight, that a function needs to be equal.
_AXES = {
    r"linear|(layer|rms)_norm": (-1, -1),
    r"conv_transpose.d|(batch|group|instance)_norm|prelu": (1, 0),
    r"conv.d": (1, 1),
    r"_*r?matmul_*|[bp]?mm|spmm": (-1, -2),
}
_FEW_ELEMENTS = 2**14


class OutOfTime(BaseException):
    """Ends a trial when the time for guessing is over."""


class _RunningCall(NamedTuple):
    name: str = ""
    args: Sequence[Any] = ()
    tensors: Sequence[torch.Tensor] = ()


class Trial(TorchFunctionMode):
    """Watches one forward pass.

    Args:
        inputs: The tensors that were passed, by key.
        meta_results: The layouts that earlier calls gave on `meta`, where torch is slow.
        limit: The bytes of results at which `TooLarge` is raised.
        snapshot: Is told before a tensor is overwritten.

    Attributes:
        call: The call that is running, or that raised.
        reached: The weights and the lines that took part.
        used: The keys of the inputs that any call took.
        suspects: The keys of the inputs behind the latest call that had any.
        mixed_samples: If a `view(-1, n)` ran but mixed the samples: their true width, and `n`.
    """

    def __init__(
        self,
        inputs: Mapping[str, torch.Tensor],
        meta_results: dict[Any, Any],
        limit: float,
        snapshot: Snapshot,
        has_time: Callable[[], bool],
    ) -> None:
        super().__init__()
        self._sources: Any = WeakIdKeyDictionary({one: {key} for key, one in inputs.items()})
        self._meta_results, self._room = meta_results, limit
        self._snapshot, self._has_time = snapshot, has_time
        self.call = _RunningCall()
        self.reached: set[Any] = set()
        self.used: set[str] = set()
        self.suspects: set[str] = set()
        self.mixed_samples: tuple[int, int] | None = None

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._has_time():
            raise OutOfTime
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        tensors = tensors_in([*args, *kwargs.values()])
        sources = set().union(*(self._sources.get(one, ()) for one in tensors))
        self.suspects = sources or self.suspects
        self.used |= sources
        if name == "__get__":
            return self._marked(func(*args), sources)
        self.call = _RunningCall(name, args, tensors)
        if any(one.is_meta for one in tensors):
            result = self._on_meta(func, args, kwargs)
        else:
            if sum(one.numel() for one in tensors if one in self._sources) > _FEW_ELEMENTS:
                with suppress(Exception):  # Its result may be too large even to make.
                    self._require_room(new_bytes(self._on_meta(func, args, kwargs), []))
            self._snapshot.before_call(name, tensors, written_by(name, args, kwargs))
            result = func(*args, **kwargs)
        self.call = _RunningCall()
        self._room -= new_bytes(result, tensors)
        self._require_room(0)
        caller = sys._getframe(1)
        self.reached |= {(caller.f_code, caller.f_lineno, name)}
        self.reached |= {id(one) for one in tensors if isinstance(one, torch.nn.Parameter)}
        if name in ("view", "reshape") and sources and args[0].ndim > 2 == result.ndim:
            widths = [math.prod(args[0].shape[axis:]) for axis in range(args[0].ndim + 1)]
            if result.shape[1] not in widths and _numbers(args[1:])[0] == -1:
                self.mixed_samples = self.mixed_samples or (widths[1], result.shape[1])
        return self._marked(result, sources)

    def _require_room(self, size: int) -> None:
        if size > self._room:
            raise TooLarge

    def _marked(self, result: Any, sources: set[str]) -> Any:
        """Note that the tensors in `result` come from these inputs."""
        for tensor in tensors_in([result]) if sources else ():
            self._sources[tensor] = sources
        return result

    def _on_meta(self, func: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        layouts = with_each(_layout, [args, *kwargs.items()])
        key = func, repr(layouts)
        if key in self._meta_results:
            known = self._meta_results[key]
            return torch.empty_strided(**known, device="meta") if known else args[0]
        new_args, values = with_each(lambda one: one.to("meta"), [args, [*kwargs.values()]])
        result = func(*new_args, **dict(zip(kwargs, values, strict=True)))
        if isinstance(result, torch.Tensor) and result.is_floating_point() and result.is_meta:
            if args and result is args[0] and layouts[0][0] == _layout(result):
                self._meta_results[key] = None  # It works in place.
            elif new_bytes(result, tensors_in(new_args)):
                self._meta_results[key] = _layout(result)
        return result

    def mismatches(self, error: Any) -> list[tuple[int, int]]:
        """Pairs of a size that was found and the size that was wanted, the likeliest first."""
        numbers = [*dict.fromkeys(map(int, re.findall(r"\b\d+\b", str(error))))][:6]
        pairs = [*self._in_call(), *_in_comparison(error)]
        pairs = pairs or [(found, wanted) for found in numbers for wanted in numbers]
        return [(found, wanted) for found, wanted in pairs if 0 < found != wanted > 0]

    def _in_call(self) -> Iterator[tuple[int, int]]:
        """The sizes that do not fit in the call that raised."""
        name, args, tensors = self.call
        shaped = [one for one in tensors if not torch.nn.parameter.is_lazy(one) and one.ndim]
        if name in ("view", "reshape") and shaped:
            sizes = [size for size in _numbers(args[1:]) if size > 0]
            batch = len(shaped[0]) if _numbers(args[1:])[:1] == [-1] else 1
            yield shaped[0].numel() // max(batch, 1), math.prod(sizes)
        elif name == "split" and shaped:
            yield from ((size, sum(_numbers(args[1:2]))) for size in shaped[0].shape[:0:-1])
        elif len(shaped) > 1 and not re.search("^embedding|_cell$", name):
            first, second = shaped[:2]
            axes = [pair for names, pair in _AXES.items() if re.fullmatch(names, name)]
            common = range(-1, -1 - min(first.ndim, second.ndim), -1)
            for ours, theirs in axes or zip(common, common, strict=True):
                with suppress(IndexError):
                    groups = args[6] if name.startswith("conv") and theirs and len(args) > 6 else 1
                    pair = first.shape[ours], second.shape[theirs] * groups
                    if pair[0] == pair[1] or (1 in pair and not axes):  # A 1 is broadcast.
                        continue
                    if first in self._sources or second not in self._sources:
                        yield pair
                    if second in self._sources or not axes:
                        yield pair[1], pair[0]


def _in_comparison(error: BaseException) -> Iterator[tuple[int, int]]:
    """The numbers that the user's code compared, if its own `assert` or `raise` failed."""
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
