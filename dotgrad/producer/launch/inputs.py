"""A model's inputs: from the texts of `--input`, or from the file's `example_inputs`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import log
from dotgrad.producer.capture.names import positional_names, unwrapped
from dotgrad.producer.launch.arguments import Config, value_of
from dotgrad.producer.tensors import with_tensors

_SPEC = re.compile(r"[(\[]?(\d{1,18}(?:[,x]\d{1,18})*,?|)[)\]]?(?::(?:torch\.)?(\w+))?")
_TORCHS_MASKS = ("src_mask", "tgt_mask", "memory_mask", "attn_mask", "padding_mask")


class ForwardArguments(NamedTuple):
    args: list[Any]
    kwargs: dict[str, Any]

    def to(self, device: torch.device) -> ForwardArguments:
        def moved(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.device == device:
                return tensor
            return tensor.detach().to(device).requires_grad_(tensor.requires_grad)

        return ForwardArguments(*with_tensors(moved, tuple(self)))


def forward_of(model: nn.Module) -> Any:
    return getattr(unwrapped(model), "forward", model)


def from_specs(
    specs: Mapping[str, str], model: nn.Module, device: torch.device, scope: Mapping[str, Any]
) -> ForwardArguments:
    """The arguments of `forward`, for keys such as `x` and `state.0`, and texts such as `2,16`."""
    tree: dict[str, Any] = {}
    for key, spec in specs.items():
        *path, last = key.split(".")
        owner = tree
        for part in path:
            owner = owner.setdefault(part, {})
        if not isinstance(owner, dict) or last in owner:
            raise DotgradError(f"--input {key}={spec}: it is given both whole and in parts")
        owner[last] = _value(key, spec, model, scope)
    moved = ForwardArguments([], tree).to(device).kwargs
    values = {name: _assembled(value, name) for name, value in moved.items()}
    args = []
    for position, name in enumerate(positional_names(model, len(values))):
        if (key := name if name in values else str(position)) not in values:
            break
        args.append(values.pop(key))
    return ForwardArguments(args, values)


def _assembled(value: Any, path: str) -> Any:
    """A dict of parts as a tuple if its keys are numbers, and otherwise as a `Config`."""
    if type(value) is not dict:
        return value
    parts = {key: _assembled(part, f"{path}.{key}") for key, part in value.items()}
    if parts and all(str(key).isdigit() for key in parts):
        return tuple(parts.get(str(at)) for at in range(max(map(int, parts)) + 1))
    return Config.of(parts, path)


def _value(key: str, spec: str, model: nn.Module, scope: Mapping[str, Any]) -> Any:
    if spec.startswith("py:") or spec.lower() in ("none", "true", "false"):
        return value_of(spec if spec.startswith("py:") else spec.lower(), {**scope, "model": model})
    match = _SPEC.fullmatch(spec.replace(" ", ""))
    if match is None:
        raise DotgradError(
            f"--input {spec}: write it like 1,3,224,224, ids=2,16:int64 or mask=none"
        )
    sizes, dtype_name = match.groups()
    floats = (one.dtype for one in model.parameters() if one.is_floating_point())
    usual = next(floats, torch.get_default_dtype())
    dtype = getattr(torch, dtype_name, None) if dtype_name else usual
    if not isinstance(dtype, torch.dtype):
        raise DotgradError(f"--input {spec}: {dtype_name} is not a dtype such as int64")
    shape = [int(size) for size in re.findall(r"\d+", sizes)]
    try:  # On `meta`, an input that is not huge can still be read.
        with torch.device("cpu") if math.prod(shape) < 2**22 else nullcontext():
            return _sample(shape, dtype, key, model)
    except RuntimeError as error:
        raise DotgradError(f"--input {spec}: {error}") from None


def _sample(shape: list[int], dtype: torch.dtype, name: str, model: nn.Module) -> torch.Tensor:
    is_mask = "mask" in name.lower()
    zero, one = (False, True) if dtype == torch.bool else (0, 1)
    if is_mask and (visible := _visible_in(name.lower(), model)) is not None:
        log.info(f"filling {name} with {one if visible else zero}, which should mask nothing")
        return torch.full(shape, visible, dtype=dtype)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape).to(dtype)
    if is_mask or dtype == torch.bool:
        log.info(
            f"filling {name} with {one} and {zero} in turn, since either may mean masked; "
            "for other values, define example_inputs"
        )
        return _alternating(shape).to(dtype)
    return torch.randint(2, shape).to(dtype)  # Valid for every embedding and set of classes.


def _visible_in(mask: str, model: nn.Module) -> int | None:
    """The value that hides nothing in a mask of this name, where a convention settles it."""
    # Attention that is written by hand has torch.nn's names, and often the opposite meaning.
    uses_torchs = any(isinstance(one, nn.MultiheadAttention) for one in model.modules())
    if (
        mask.endswith("key_padding_mask")
        or (uses_torchs and mask.endswith(_TORCHS_MASKS))
        or isinstance(model, nn.TransformerEncoder)
    ):
        return 0
    return 1 if mask.endswith("attention_mask") and not uses_torchs else None


def _alternating(shape: list[int]) -> torch.Tensor:
    """1, 0, 1 and so on along the last axis with room for both, so no row is wholly hidden."""
    axis = max((axis for axis, size in enumerate(shape) if size > 1), default=None)
    if axis is None:
        return torch.ones(shape)
    turns = torch.arange(1, shape[axis] + 1) % 2
    return turns.reshape(-1, *[1] * (len(shape) - axis - 1)).expand(shape).contiguous()


def from_example(example: Any) -> ForwardArguments:
    """`example` is a tensor, a sequence of arguments, or a dict of keyword arguments."""
    if isinstance(example, Mapping):
        return ForwardArguments([], dict(example))
    # A named tuple of torch's own, such as a PackedSequence, is one argument.
    is_torchs = type(example).__module__.startswith("torch")
    is_several = isinstance(example, tuple | list) and not is_torchs
    return ForwardArguments(list(example) if is_several else [example], {})
