"""The public entry points. They import torch only when they are called."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from dotgrad.base.errors import DotgradError
from dotgrad.model.graph import Graph

_OLDEST_TORCH = (2, 6)


def capture(
    model: Callable[..., Any],
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    order: int = 1,
    grads: bool = False,
    loss: Callable[[Any], Any] | None = None,
    time: bool = False,
    values: bool = False,
) -> Graph:
    """Run `model(*inputs, **kwargs)` once and return its autograd graph.

    The model, its inputs and the random generators are left as they were.

    Args:
        model: A module, or a function that calls modules.
        order: With 2, the graph also holds the backward pass, as a double backward sees it.
        grads: Also run one backward pass, and store statistics of every gradient.
        loss: A function from the model's output to a loss, which then ends the graph. Without
            one, the backward pass starts from a seeded random cotangent.
        time: Run both passes twice, and store each op's times from the second run.
        values: Store a sketch of each parameter, input and result, for `diff` to compare. With
            `grads`, of their gradients too.
    """
    require_torch()
    from dotgrad.producer import live

    options = live.CaptureOptions(order, grads, loss, time=time, values=values)
    return live.capture(model, inputs, dict(kwargs or {}), options)


def from_tensor(output: Any, model: Any = None, *, grads: bool = False) -> Graph:
    """The autograd graph behind a tensor that already exists.

    The forward pass is over by then, so ops have no module and no source line.

    Args:
        output: A tensor, or tuples, lists, dicts and dataclasses of tensors.
        model: The module, or a dict of tensors by name, that names the parameters.
        grads: Also measure the gradients. `.grad` and the graph stay as they are. Where
            that cannot be done, as behind a selective checkpoint, `DotgradError` is raised.
    """
    require_torch()
    from dotgrad.producer import live

    return live.from_tensor(output, model, grads)


def require_torch() -> None:
    try:
        import torch

        version = str(torch.__version__)
    except Exception as error:  # A broken install raises anything from OSError to AttributeError.
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            trouble = "is not installed; run `pip install torch`"
        else:
            trouble = (
                f"fails to load ({type(error).__name__}: {error}); repair it with `pip install "
                "--force-reinstall torch`, and see that no file or folder of yours is called torch"
            )
        raise DotgradError(f"this needs PyTorch, which {trouble}") from None
    if tuple(map(int, re.findall("[0-9]+", version)[:2])) < _OLDEST_TORCH:
        raise DotgradError(
            f"this needs PyTorch {'.'.join(map(str, _OLDEST_TORCH))} or later, and {version} is "
            "installed; run `pip install --upgrade torch`"
        )
