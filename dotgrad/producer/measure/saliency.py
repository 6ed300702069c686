"""The gradients of inputs: as a small picture for the graph, and whole for a file."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping
from pathlib import PurePath

import torch

from dotgrad.base.errors import DotgradError

_LONGEST_SIDE = 96
_SHORTEST_SIDE = 5
_MOST_CHANNELS = 16
_COLOURS = (1, 3, 4)


def saliency_map(gradient: torch.Tensor) -> str | None:
    """For a batch of images, a base64 PNG, bright where the first one's gradient is large."""
    if gradient.is_nested or gradient.layout != torch.strided:
        return None
    if gradient.dim() != 4 or not gradient.numel():
        return None
    image = gradient[0].abs()
    if len(image) not in _COLOURS and image.shape[-1] in _COLOURS:
        image = image.permute(2, 0, 1)
    channels, *sides = image.shape
    if channels > _MOST_CHANNELS or min(sides) < _SHORTEST_SIDE:
        return None
    plane = image.amax(0).cpu().double()
    if not plane.isfinite().all():
        return None
    from PIL import Image

    shrink = max(max(sides) / _LONGEST_SIDE, 1)
    height, width = (max(round(side / shrink), 1) for side in sides)
    plane = torch.nn.functional.adaptive_avg_pool2d(plane[None], (height, width))[0]
    # A few hot pixels would leave the rest black.
    white = float(plane.quantile(0.99)) or float(plane.max()) or 1.0
    pixels = (plane / white * 255).clamp(max=255).round().to(torch.uint8).flatten().tolist()
    png = io.BytesIO()
    Image.frombytes("L", (width, height), bytes(pixels)).save(png, "PNG", optimize=True)
    return base64.b64encode(png.getvalue()).decode()


def array_file(gradients: Mapping[str, torch.Tensor], path: str) -> bytes:
    """The content of a `.npz` or `.pt` file of the gradients by name, or a `.npy` file of one."""
    if not gradients:
        raise DotgradError(
            "not written: no floating-point input got a gradient; `dotgrad check` shows any cut",
            file=path,
        )
    tensors = {name: one.detach().to_dense().cpu() for name, one in gradients.items()}
    suffix, stream = PurePath(path).suffix.lower(), io.BytesIO()
    if suffix == ".pt":
        torch.save(tensors, stream)
        return stream.getvalue()
    try:
        import numpy
    except ImportError:
        raise DotgradError("needs numpy; install it, or write a .pt file", file=path) from None
    try:
        arrays = {
            name: (one.float() if one.dtype == torch.bfloat16 else one).numpy(force=True)
            for name, one in tensors.items()
        }
    except (RuntimeError, TypeError) as error:
        raise DotgradError(
            f"torch {torch.__version__} cannot pass the gradients to numpy {numpy.__version__} "
            f"({error}); write a .pt file",
            file=path,
        ) from None
    if suffix == ".npz":
        numpy.savez(stream, **arrays)  # type: ignore[arg-type]
    elif len(arrays) == 1:
        numpy.save(stream, *arrays.values())  # type: ignore[arg-type]
    else:
        raise DotgradError(
            f"holds one array, but {len(arrays)} inputs have a gradient; use .npz", file=path
        )
    return stream.getvalue()
