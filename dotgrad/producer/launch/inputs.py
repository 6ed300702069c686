"""A model's inputs: from `--input`, from the file's `example_inputs`, or by a guess."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import log
from dotgrad.producer.capture.names import positional_names
from dotgrad.producer.launch.finding import Arguments
from dotgrad.producer.tensors import with_tensors

_SPEC = re.compile(r"(?:(\w+)=)?[(\[]?(\d{1,18}(?:[,x]\d{1,18})*,?|)[)\]]?(?::(?:torch\.)?(\w+))?")
_TORCHS_MASKS = ("src_mask", "tgt_mask", "memory_mask", "attn_mask", "padding_mask")
_BATCH = 2  # BatchNorm refuses to train on one sample.
_STEPS = 16
_SIDES = {1: (128,), 2: (224, 32, 28), 3: (32,)}


def from_specs(specs: Sequence[str], model: nn.Module, device: torch.device) -> Arguments:
    """Random tensors for texts such as `1,3,224,224` and `tokens=2,16:int64`."""
    floats = (one.dtype for one in model.parameters() if one.is_floating_point())
    usual = next(floats, torch.get_default_dtype())
    inputs = Arguments([], {})
    for spec in specs:
        match = _SPEC.fullmatch(spec.replace(" ", ""))
        if match is None:
            raise DotgradError(f"--input {spec}: write it like 1,3,224,224 or ids=2,16:int64")
        name, sizes, dtype_name = match.groups()
        dtype = getattr(torch, dtype_name, None) if dtype_name else usual
        if not isinstance(dtype, torch.dtype):
            raise DotgradError(f"--input {spec}: {dtype_name} is no dtype like float32 or int64")
        if name in inputs.kwargs:
            raise DotgradError(f"--input {spec}: {name} is given twice")
        try:
            shape = [int(size) for size in re.findall(r"\d+", sizes)]
            called = name or positional_names(model, len(inputs.args) + 1)[len(inputs.args)]
            tensor = _sample(shape, dtype, called, model)
        except RuntimeError as error:
            raise DotgradError(f"--input {spec}: {error}") from None
        if name:
            inputs.kwargs[name] = tensor.to(device)
        else:
            inputs.args.append(tensor.to(device))
    return inputs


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
        example = dict(example)
    moved = with_tensors(lambda one: _moved(one, device), example)
    if isinstance(moved, dict):
        return Arguments([], moved)
    return Arguments(list(moved) if isinstance(moved, tuple | list) else [moved], {})


def _moved(value: torch.Tensor, device: torch.device) -> torch.Tensor:
    if value.device == device:
        return value
    return value.detach().to(device).requires_grad_(value.requires_grad)


def guesses(model: nn.Module) -> list[str]:
    """Specs that would suit the model's first layer, the likeliest first."""
    for layer in model.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            return [f"{_BATCH},{_STEPS}:int64"]
        if isinstance(layer, nn.modules.conv._ConvNd):
            rank, channels = len(layer.kernel_size), layer.in_channels or 3
            return [f"{_BATCH},{channels}{f',{side}' * rank}" for side in _SIDES[rank]]
        if isinstance(layer, nn.RNNBase):
            return [f"{_BATCH},{_STEPS},{layer.input_size}"]
        if isinstance(layer, nn.MultiheadAttention):
            return [f"{_BATCH},{_STEPS},{layer.embed_dim}"]
        if isinstance(layer, nn.Linear | nn.RNNCellBase):
            width = layer.in_features if isinstance(layer, nn.Linear) else layer.input_size
            return [f"{_BATCH},{width or _STEPS}", f"{_BATCH},{_STEPS},{width or _STEPS}"]
    return []
