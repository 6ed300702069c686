"""Lets code read a value on `meta`, where tensors have none.

Most such reads ask about positions, masks or tokens, as in `if mask.all()`. So a small tensor that
depends on no weight is also computed on the CPU, and a read gets that true value. Any other read
gets zeros, and the graph says so.
"""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dotgrad.base.errors import DotgradError
from dotgrad.base.wording import listed
from dotgrad.producer.frames import SourceLines, is_user_file
from dotgrad.producer.internals import DispatchMode, to_copy, without_torch_function, writes_values
from dotgrad.producer.launch.operands import new_bytes, with_each
from dotgrad.producer.tensors import storage_key, tensors_in

_MOST_BYTES = 2**24
_MOST_BYTES_IN_ALL = 2**28
_MOST_UNKNOWN_READS = 5000  # A loop that waits for a value would never end.
_NEEDS_VALUES = re.compile("meta|data.?(in)?dependent|output_size|set_data", re.IGNORECASE)


def needs_values(error: BaseException) -> bool:
    """Whether an error may be due only to running on `meta`."""
    return isinstance(error, NotImplementedError) or bool(_NEEDS_VALUES.search(str(error)))


class MetaValues(DispatchMode):  # type: ignore[no-untyped-call]
    """Keeps a copy on the CPU of each small `meta` tensor whose values can be known.

    Attributes:
        unknown_reads: The source line of each read that got zeros.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # By storage: itself, so that its key is not used again, and its copy on the CPU.
        self._copies: dict[int | None, tuple[Any, Any]] = {}
        self._room = _MOST_BYTES_IN_ALL
        self.unknown_reads: list[str] = []

    def caveats(self) -> Iterator[str]:
        if lines := list(dict.fromkeys(self.unknown_reads)):
            yield (
                f"Values are read at {listed(lines)}, but tensors on meta have none. Zeros were "
                "used, so a real run may take other branches or have other shapes there."
            )

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            kwargs = kwargs or {}
            return func(*args, **kwargs) if func.is_view else self._call(func, args, kwargs)

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        tensors = tensors_in([*args, *kwargs.values()])
        is_unknown = any(one.is_meta and storage_key(one) not in self._copies for one in tensors)
        is_known = not (is_unknown or torch.Tag.nondeterministic_seeded in func.tags)
        writes = writes_values(func)
        if writes and "out" not in kwargs and tensors[0].is_meta:
            if not is_known:
                self._copies.pop(storage_key(tensors[0]), None)
            else:
                self._on_cpu(func, args, kwargs)
            if is_known or len(tensors) == 1:  # Nothing is left to check, and `meta` is slow.
                return args[0]
        elif writes:
            self._copies.pop(storage_key(tensors[-1]), None)
        if "grouped_mm" in func.__name__:  # On `meta` it takes only what a GPU does.
            result = func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs)
            return result.to(args[0].dtype)
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            if not needs_values(error):
                raise
            if is_unknown:
                self._note_unknown_read()
            result = self._on_cpu(func, args, kwargs)
            if writes or func is to_copy:
                return args[0] if writes else result
            return with_each(
                lambda one: self._keep(one.to("meta"), one if is_known else None), result
            )
        results = [one for one in tensors_in([result]) if one.is_meta]
        has_room = 0 < (size := new_bytes(results, tensors)) < min(_MOST_BYTES, self._room)
        if is_known and has_room and "empty" not in func.__name__:
            self._room -= size
            for pair in zip(results, tensors_in([self._on_cpu(func, args, kwargs)]), strict=False):
                self._keep(*pair)
        return result

    def _on_cpu(self, func: Any, args: Any, kwargs: Any) -> Any:
        kwargs = {
            key: "cpu" if key == "device" else with_each(self._value, one)
            for key, one in kwargs.items()
        }
        return func(*with_each(self._value, args), **kwargs)

    def _value(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor on the CPU: a view of its copy, or else zeros."""
        if not tensor.is_meta:
            return tensor
        blank = torch.zeros((), dtype=tensor.dtype, device="cpu")
        if kept := self._copies.get(storage_key(tensor)):
            return blank.set_(kept[1], tensor.storage_offset(), tensor.shape, tensor.stride())
        return blank.expand(tensor.shape).contiguous()

    def _keep(self, tensor: torch.Tensor, value: torch.Tensor | None) -> torch.Tensor:
        if value is not None and tensor.layout == torch.strided and tensor.shape == value.shape:
            storage = tensor.untyped_storage()
            copy = torch.empty(storage.nbytes(), dtype=torch.uint8, device="cpu").untyped_storage()
            self._copies[storage_key(tensor)] = storage, copy
            self._value(tensor).copy_(value)
        return tensor

    def _note_unknown_read(self) -> None:
        stack = traceback.walk_stack(None)
        frame = next(one for one, _ in stack if is_user_file(one.f_code.co_filename))
        self.unknown_reads.append(SourceLines().spelled(frame.f_code.co_filename, frame.f_lineno))
        if len(self.unknown_reads) > _MOST_UNKNOWN_READS:
            raise DotgradError(
                f"{self.unknown_reads[-1]} keeps reading values, and tensors on meta have none; "
                "use --device cpu"
            )


class MetaLiterals(TorchFunctionMode):
    """Makes lists into tensors on the CPU. On `meta` their numbers would be lost at once."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.tensor and not (tensors_in(args) or kwargs.get("requires_grad")):
            return func(*args, **kwargs | {"device": "cpu"}).to(kwargs.get("device") or "meta")
        if func is torch.Tensor.__getitem__ and type(args[1]) is tuple:
            args = args[0], tuple(map(_as_index, args[1]))
        return func(*args, **kwargs)


def _as_index(part: Any) -> Any:
    is_numbers = type(part) is list and set(map(type, part)) == {int}
    return torch.tensor(part, device="cpu") if is_numbers else part
