"""A model's inputs: from the texts of `--input`, or from the file's `example_inputs`."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import log
from dotgrad.producer.capture.names import positional_names
from dotgrad.producer.capture.wrappers import unwrapped
from dotgrad.producer.launch import arguments
from dotgrad.producer.launch.arguments import Arguments, Config, value_of
from dotgrad.producer.tensors import with_tensors

_SPEC = re.compile(r"[(\[]?(\d{1,18}(?:[,x]\d{1,18})*,?|)[)\]]?(?::(?:torch\.)?(\w+))?")
_TORCHS_MASKS = ("src_mask", "tgt_mask", "memory_mask", "attn_mask", "padding_mask")


def forward_parameters(model: nn.Module) -> dict[str, inspect.Parameter]:
    """None are known of TorchScript."""
    return arguments.parameters(_forward(model))


def named(model: nn.Module, specs: Mapping[str, str]) -> dict[str, str]:
    """`specs`, with names in place of the positions that have one."""
    return arguments.named(_forward(model), specs)


def is_taken(model: nn.Module, key: str) -> bool:
    return arguments.accepts(_forward(model), [key])


def _forward(model: nn.Module) -> Any:
    return getattr(unwrapped(model), "forward", model)


def from_specs(
    specs: Mapping[str, str], model: nn.Module, device: torch.device, scope: Mapping[str, Any]
) -> Arguments:
    """The arguments of `forward`, for keys such as `x` and `state.0`, and texts such as `2,16`."""
    tree: dict[str, Any] = {}
    for key, spec in specs.items():
        *path, last = key.split(".")
        owner = tree
        for part in path:
            owner = owner.setdefault(part, {})
        if not isinstance(owner, dict) or last in owner:
            raise DotgradError(f"--input {key}={spec}: it is given both whole and in parts")
        value = _value(key, spec, model, scope)
        owner[last] = with_tensors(lambda tensor: _moved(tensor, device), value)
    values = {name: _assembled(value, name) for name, value in tree.items()}
    args = []
    for position, name in enumerate(positional_names(model, len(values))):
        if (key := name if name in values else str(position)) not in values:
            break
        args.append(values.pop(key))
    return Arguments(args, values)


def _assembled(value: Any, path: str) -> Any:
    """Parts with numbers as their keys make a tuple."""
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
        raise DotgradError(f"--input {spec}: {dtype_name} is no dtype like float32 or int64")
    shape = [int(size) for size in re.findall(r"\d+", sizes)]
    try:  # On `meta`, an input that is not huge can still be read.
        with torch.device("cpu") if math.prod(shape) < 2**22 else nullcontext():
            return _sample(shape, dtype, key, model)
    except RuntimeError as error:
        raise DotgradError(f"--input {spec}: {error}") from None


def _sample(shape: list[int], dtype: torch.dtype, name: str, model: nn.Module) -> torch.Tensor:
    is_real = dtype.is_floating_point or dtype.is_complex
    is_mask = "mask" in name.lower()
    if is_mask and (visible := _visible_in(name.lower(), model)) is not None:
        mask = torch.full(shape, visible, dtype=dtype)
        log.info(f"filling {name} with {_spelled(visible, dtype)}, which by its name hides nothing")
        return mask
    if is_real:
        return torch.randn(shape).to(dtype)
    if is_mask or dtype == torch.bool:
        log.info(
            f"filling {name} with {_spelled(1, dtype)} and {_spelled(0, dtype)} in turn, since "
            "either may mean hidden; for other values, define example_inputs"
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


def _spelled(value: int, dtype: torch.dtype) -> str:
    return str(bool(value) if dtype == torch.bool else value)


def from_example(example: Any, device: torch.device) -> Arguments:
    """`example` is a tensor, a sequence of arguments, or a dict of keyword arguments."""
    if isinstance(example, Mapping):
        return moved(Arguments([], dict(example)), device)
    # A named tuple of torch's own, such as a PackedSequence, is one argument.
    is_several = isinstance(example, tuple | list) and not type(example).__module__.startswith(
        "torch"
    )
    return moved(Arguments(list(example) if is_several else [example], {}), device)


def moved(given: Arguments, device: torch.device) -> Arguments:
    return Arguments(*with_tensors(lambda one: _moved(one, device), tuple(given)))


def _moved(value: torch.Tensor, device: torch.device) -> torch.Tensor:
    if value.device == device:
        return value
    return value.detach().to(device).requires_grad_(value.requires_grad)
