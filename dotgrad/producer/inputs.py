"""A model's inputs: from `--input`, from the file's `example_inputs`, or by a guess."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map

from dotgrad.errors import DotgradError
from dotgrad.producer.finding import Arguments

_SPEC = re.compile(r"(?:(\w+)=)?[(\[]?(\d{1,18}(?:[,x]\d{1,18})*,?|)[)\]]?(?::(?:torch\.)?(\w+))?")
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
            tensor = _sample([int(size) for size in re.findall(r"\d+", sizes)], dtype, name or "")
        except RuntimeError as error:
            raise DotgradError(f"--input {spec}: {error}") from None
        if name:
            inputs.kwargs[name] = tensor.to(device)
        else:
            inputs.args.append(tensor.to(device))
    return inputs


def _sample(shape: list[int], dtype: torch.dtype, name: str) -> torch.Tensor:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape).to(dtype)
    if "mask" in name:  # Masks hide nothing. In a padding mask, true means hidden.
        return torch.full(shape, int("padding" not in name), dtype=dtype)
    return torch.randint(2, shape).to(dtype)  # Valid for every embedding and set of classes.


def from_example(example: Any, device: torch.device) -> Arguments:
    """`example` is a tensor, a sequence of arguments, or a dict of keyword arguments."""
    if isinstance(example, Mapping):
        example = dict(example)
    moved = tree_map(lambda one: _moved(one, device), example)
    if isinstance(moved, dict):
        return Arguments([], moved)
    return Arguments(list(moved) if isinstance(moved, tuple | list) else [moved], {})


def _moved(value: Any, device: torch.device) -> Any:
    if not isinstance(value, torch.Tensor) or value.device == device:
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
