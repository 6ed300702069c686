"""Running code that reads a value on `meta`, where tensors have none.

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
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map

from dotgrad.base.errors import DotgradError
from dotgrad.base.wording import listed
from dotgrad.producer.frames import SourceLines, is_user_file
from dotgrad.producer.internals import without_torch_function
from dotgrad.producer.tensors import storage_key

_MOST_BYTES = 2**24
_MOST_BYTES_IN_ALL = 2**28
_MOST_BLIND_READS = 5000  # A loop that waits for a value would never end.
_NEEDS_VALUES = re.compile("meta|data.?(in)?dependent|output_size", re.IGNORECASE)


def needs_values(error: BaseException) -> bool:
    return isinstance(error, NotImplementedError) or bool(_NEEDS_VALUES.search(str(error)))


class MetaValues(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """
    Attributes:
        blind_reads: The source line of each read that got zeros.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # By storage: itself, so that its key is not used again, and its copy on the CPU.
        self._copies: dict[int | None, tuple[Any, Any]] = {}
        self._bytes = 0
        self.blind_reads: list[str] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would import dynamo, which takes a second.

    def caveats(self) -> Iterator[str]:
        if lines := list(dict.fromkeys(self.blind_reads)):
            yield (
                f"Values that meta does not have are read at {listed(lines)}. Zeros stood in, so "
                "a real run may take other branches or shapes there."
            )

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            return self._call(func, args, kwargs or {})

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        tensors = _tensors((args, kwargs))
        unknown = [one for one in tensors if one.is_meta and storage_key(one) not in self._copies]
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        writes = func._schema.is_mutable and torch.Tag.inplace_view not in func.tags
        if writes and (unknown or is_random) and args and _tensors(args[0])[0].is_meta:
            self._copies.pop(storage_key(_tensors(args[0])[0]), None)
            if len(tensors) == 1:  # A weight is initialised, for which torch takes long on `meta`.
                return args[0]
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            if "BFloat16" in str(error) and "grouped_mm" in func.__name__:  # A rule of GPUs only.
                return func(*(one.bfloat16() for one in args[:2]), *args[2:], **kwargs).to(
                    args[0].dtype
                )
            if not needs_values(error):
                raise
            self._note(bool(unknown))
            result = self._on_cpu(func, args, kwargs)
            if writes or func is torch.ops.aten._to_copy.default:
                return args[0] if writes else result
            return tree_map(lambda one: self._to_meta(one, not unknown), result)
        results = _tensors(result)
        is_known = not (unknown or is_random or func.is_view or "empty" in func.__name__)
        size = sum(one.numel() * one.element_size() for one in results)
        if is_known and results and results[0].is_meta and self._has_room(size, writes):
            values = self._on_cpu(func, args, kwargs) if writes or _is_new(results, tensors) else ()
            for one, value in zip(() if writes else results, _tensors(values), strict=False):
                self._keep(one, value)
        return result

    def _has_room(self, size: int, writes: bool) -> bool:
        return writes or (size <= _MOST_BYTES and self._bytes <= _MOST_BYTES_IN_ALL)

    def _on_cpu(self, func: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = tree_map(self._value, (args, kwargs))
        return func(*args, **kwargs)

    def _value(self, one: Any) -> Any:
        if isinstance(one, torch.device):
            return torch.device("cpu")
        if not (isinstance(one, torch.Tensor) and one.is_meta):
            return one
        blank = torch.zeros((), dtype=one.dtype, device="cpu")
        if kept := self._copies.get(storage_key(one)):
            return blank.set_(kept[1], one.storage_offset(), one.shape, one.stride())
        return blank.expand(one.shape).contiguous()

    def _to_meta(self, value: Any, is_known: bool) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        tensor = torch.empty_like(value, device="meta")
        if is_known:
            self._keep(tensor, value)
        return tensor

    def _keep(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        if tensor.layout == torch.strided and tensor.shape == value.shape:
            storage = tensor.untyped_storage()
            copy = torch.empty(storage.nbytes(), dtype=torch.uint8, device="cpu").untyped_storage()
            self._copies[storage_key(tensor)] = storage, copy
            self._bytes += storage.nbytes()
            self._value(tensor).copy_(value)

    def _note(self, is_blind: bool) -> None:
        if is_blind:
            stack = traceback.walk_stack(None)
            frame = next(one for one, _ in stack if is_user_file(one.f_code.co_filename))
            self.blind_reads.append(SourceLines().spelled(frame.f_code.co_filename, frame.f_lineno))
        if len(self.blind_reads) > _MOST_BLIND_READS:
            raise DotgradError(
                f"{self.blind_reads[-1]} keeps reading values, and tensors on meta have none; "
                "use --device cpu"
            )


class MetaLiterals(TorchFunctionMode):
    """Makes lists into tensors on the CPU. On `meta` their numbers would be lost at once."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.tensor and not _tensors(args):
            made = func(*args, **kwargs | {"device": "cpu", "requires_grad": False})
            return made.to(kwargs.get("device") or "meta").requires_grad_(
                kwargs.get("requires_grad", False)
            )
        if func is torch.Tensor.__getitem__ and type(args[1]) is tuple:
            parts = (
                torch.tensor(one, device="cpu") if _is_numbers(one) else one for one in args[1]
            )
            args = args[0], tuple(parts)
        return func(*args, **kwargs)


def _is_numbers(value: Any) -> bool:
    return type(value) is list and set(map(type, value)) == {int}


def _tensors(value: Any) -> list[torch.Tensor]:
    return [one for one in tree_flatten(value)[0] if isinstance(one, torch.Tensor)]


def _is_new(results: list[torch.Tensor], operands: list[torch.Tensor]) -> bool:
    return set(map(storage_key, results)).isdisjoint(map(storage_key, operands))
