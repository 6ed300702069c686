"""The public entry points. They import torch only when they are called."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from dotgrad.errors import DotgradError
from dotgrad.model.graph import Graph


def capture(
    model: Callable[..., Any],
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    order: int = 1,
    grads: bool = False,
    loss: Callable[[Any], Any] | None = None,
) -> Graph:
    """Run `model(*inputs, **kwargs)` once and return its autograd graph.

    Parameters, buffers, gradients, hooks and training mode are left as they were.

    Args:
        model: A module, or a function that calls modules.
        order: With 2, the graph also holds the backward pass, as a double backward sees it.
        grads: Also run one backward pass, and store statistics of every gradient.
        loss: A function from the model's output to a loss, which then ends the graph. Without
            one, the backward pass starts from a seeded random cotangent.
    """
    require_torch()
    from dotgrad.producer import live

    return live.capture(model, inputs, dict(kwargs or {}), live.CaptureOptions(order, grads, loss))


def from_tensor(output: Any, model: Any = None, *, grads: bool = False) -> Graph:
    """The autograd graph behind a tensor that already exists.

    The forward pass is over by then, so ops have no module and no source line.

    Args:
        output: A tensor, or tuples, lists, dicts and dataclasses of tensors.
        model: The module, or a dict of tensors by name, that names the parameters.
        grads: Also measure the gradients. `.grad` and the graph stay as they are.
    """
    require_torch()
    from dotgrad.producer import live

    return live.from_tensor(output, model, grads)


def require_torch() -> None:
    try:
        import torch  # noqa: F401
    except ImportError as error:
        trouble = "is not installed" if error.name == "torch" else f"fails to load ({error})"
        raise DotgradError(
            f"this needs PyTorch, which {trouble}; run `pip install torch`"
        ) from None
